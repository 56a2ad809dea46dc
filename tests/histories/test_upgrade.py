"""The current code must continue, repair, cancel and recover sagas that a release started.

The scenarios are subtests of one test, so that they share one server and one released worker
however pytest-xdist distributes the tests.
"""

import asyncio
from contextlib import closing, suppress

import pytest
from temporalio.worker import Replayer

import sagas
from tests.histories import driver, fulfillment
from tests.histories.checkout import Checkout
from tests.histories.internals import start_dev_server
from tests.histories.ledger import Ledger
from tests.histories.release import ROOT, run_released_code
from tests.histories.scenarios import REPEATABLE_SCENARIOS

COMPENSATED_STEPS = {
    "release_stock": "reserve_stock",
    "void_authorization": "authorize_payment",
    "return_funds": "transfer_funds",
    "discard_label": "print_label",
    "release_dock": "book_dock",
    "revoke_coupon": "issue_coupon",
}
# An inline compensation calls this step, so it has an idempotency key of its own.
INLINE_STEP = "revoke_coupon"
RETRY_FIELDS = {"attempts", "error", "undo_attempts", "undo_error"}
# The visibility store shows these as RUNNING, the second until several workflow tasks have failed.
UNLISTED_STATUSES = {"PENDING", "BLOCKED"}
NEEDS_OPERATOR = {"STUCK", "INTERRUPTED", "FAILED", "COMPENSATION_FAILED"}


@pytest.fixture
async def private_address():
    """The address of a server that no other test uses, so that `find` lists only these sagas."""
    async with await start_dev_server() as server:
        yield server.client.service_client.config.target_host


@pytest.fixture
def file_ledger(tmp_path):
    with closing(Ledger(tmp_path / "ledger.db")) as ledger:
        yield ledger


def remove_retry_fields(report):
    steps = [{name: step[name] for name in step.keys() - RETRY_FIELDS} for step in report["steps"]]
    return report | {"steps": steps}


def remove_redacted_text(report):
    """Reduce the text that the memo omits, where a released client reads it, to its presence."""
    steps = [
        step | {name: bool(step[name]) for name in ("error", "undo_error")}
        for step in report["steps"]
    ]
    repairs = [repair | {"by": "", "reason": ""} for repair in report["repairs"]]
    return report | {"cause": bool(report["cause"]), "steps": steps, "repairs": repairs}


def remove_times(report):
    """Reduce times to their presence. A released client has no access to the workflow's clock."""

    def reduce_times(fields):
        return fields | {name: bool(fields[name]) for name in fields if name.endswith("_at")}

    return reduce_times(report) | {"steps": list(map(reduce_times, report["steps"]))}


async def assert_report_equals(run, released_report, *, is_written_by_current_code=False):
    report = (await run.handle.report()).model_dump(mode="json")
    # The released report omits recoveries.
    report["repairs"] = [repair for repair in report["repairs"] if repair["action"] != "recover"]
    if is_written_by_current_code and not run.has_codec:
        report, released_report = map(remove_redacted_text, (report, released_report))
    if is_written_by_current_code:
        report, released_report = map(remove_times, (report, released_report))
    if run.scenario.has_pending_activity and report["closed_at"] is None:
        # The server can time out an attempt between the two reads.
        report, released_report = map(remove_retry_fields, (report, released_report))
    assert report == released_report


async def assert_find_lists(client, statuses):
    """Assert that `find` returns `statuses`, by saga id, with and without `needs_person`."""
    ignored_ids = {saga_id for saga_id, status in statuses.items() if status in UNLISTED_STATUSES}
    expected = [
        {saga_id: statuses[saga_id] for saga_id in statuses.keys() - ignored_ids},
        {saga_id: status for saga_id, status in statuses.items() if status in NEEDS_OPERATOR},
    ]

    async def list_statuses():
        return [
            {row.id: row.status async for row in rows if row.id not in ignored_ids}
            for rows in (sagas.find(client), sagas.find(client, needs_person=True))
        ]

    # After a timeout, the assertion shows the difference.
    with suppress(TimeoutError):
        await driver.wait_until(list_statuses, lambda listed: listed == expected)
    assert await list_statuses() == expected


def assert_call_order(scenario, new_calls):
    # A retry has the same idempotency keys, and an overloaded machine can cause one.
    requests = dict.fromkeys((call.name, call.key, call.undo_key) for call in new_calls)
    names = [name for name, _, _ in requests]
    for expected in scenario.expected_calls:
        group = expected if isinstance(expected, set) else {expected}
        assert set(names[: len(group)]) == group
        del names[: len(group)]
    assert names == []


def assert_repeated_calls_match(scenario, released_calls, new_calls):
    """Assert that a call which both workers made keeps its arguments and idempotency keys."""
    latest_calls = {call.name: call for call in released_calls}
    for call in new_calls:
        if released_call := latest_calls.get(call.name):
            assert call.arguments == released_call.arguments
            has_same_keys = (call.key, call.undo_key) == (released_call.key, released_call.undo_key)
            assert has_same_keys == (call.name not in scenario.renewed_keys), call


def assert_compensations_match_steps(scenario, calls):
    """Assert that each compensation received its step's idempotency keys, arguments and result."""
    latest_calls = {}
    for call in calls:
        latest_calls[call.name] = call
        if call.name not in COMPENSATED_STEPS:
            continue
        step_call = latest_calls[COMPENSATED_STEPS[call.name]]
        expected_result = step_call.result
        if call.name in scenario.compensation_results:
            expected_result = repr(scenario.compensation_results[call.name])
        assert (call.compensated_key, call.arguments, call.result) == (
            step_call.key,
            step_call.arguments,
            expected_result,
        )
        # An external activity does not know its `undo_key`.
        if step_call.undo_key and call.name not in (INLINE_STEP, *scenario.renewed_keys):
            assert call.undo_key == step_call.undo_key


async def assert_result(run):
    scenario = run.scenario
    if scenario.final_status == "COMPLETED":
        result = await run.handle.result(timeout=driver.TIMEOUT_SECONDS)
        if scenario.saga is Checkout:
            result = fulfillment.Receipt(**result)
        assert repr(result) == run.ledger.get_calls(run.saga_id, "ship_order")[-1].result
        return
    error_type = sagas.Failed if scenario.final_status in NEEDS_OPERATOR else sagas.RolledBack
    with pytest.raises(error_type) as raised:
        await run.handle.result(timeout=driver.TIMEOUT_SECONDS)
    cause = raised.value.__cause__
    if isinstance(scenario.expected_cause, type):
        assert type(cause) is scenario.expected_cause
    else:
        assert cause == scenario.expected_cause


async def assert_final_state(run, released_calls):
    scenario, calls = run.scenario, run.ledger.get_calls(run.saga_id)
    new_calls = calls[len(released_calls) :]
    assert_call_order(scenario, new_calls)
    assert_repeated_calls_match(scenario, released_calls, new_calls)
    assert_compensations_match_steps(scenario, calls)
    assert run.ledger.get_effects(run.saga_id) == sorted(scenario.expected_effects)
    report = await run.handle.report()
    assert report.status == scenario.final_status
    latest_keys = {call.name: call.key for call in calls}
    assert [step.key for step in report.steps] == [latest_keys[step.name] for step in report.steps]
    await assert_result(run)


async def assert_histories_replay(runs):
    """Assert that the histories, which both versions wrote to, replay on the current code."""

    async def fetch_histories(client):
        for run in runs:
            if run.client is client:
                for history in await run.fetch_histories():
                    serialized = b"".join(event.SerializeToString() for event in history.events)
                    is_readable = driver.ORDER.sku.encode() in serialized
                    assert not (run.has_codec and is_readable), run.saga_id
                    yield history

    for client in {run.client for run in runs}:
        replayer = Replayer(
            workflows=[Checkout],
            plugins=[sagas.Plugin(fulfillment)],
            data_converter=client.data_converter,
            namespace=client.namespace,
        )
        await replayer.replay_workflows(fetch_histories(client))


@pytest.mark.timeout(400)
async def test_current_worker_finishes_sagas_of_released_worker(
    private_address, file_ledger, subtests
):
    assert sagas.__file__ == str(ROOT / "sagas" / "__init__.py")
    arguments = private_address, file_ledger.path
    released_reports = await run_released_code("start-sagas", *arguments)
    runs = await driver.create_runs(private_address, file_ledger, REPEATABLE_SCENARIOS)
    released_calls = {run.saga_id: file_ledger.get_calls(run.saga_id) for run in runs}
    client = runs[0].client

    for run in runs:
        with subtests.test("current client reads the open saga", saga_id=run.saga_id):
            await assert_report_equals(run, released_reports[run.saga_id])
    with subtests.test("find lists the open sagas"):
        await assert_find_lists(client, {run.saga_id: run.scenario.handover_status for run in runs})

    async with driver.run_workers(runs):
        errors = await asyncio.gather(
            *(run.run_to_completion() for run in runs), return_exceptions=True
        )

    # During a rolling deploy, released clients and workers read what the current code writes.
    released_reports = await run_released_code("read-server-reports", *arguments)
    for run, error in zip(runs, errors, strict=True):
        with subtests.test("current worker finishes the saga", saga_id=run.saga_id):
            if error:
                raise error
            await assert_final_state(run, released_calls[run.saga_id])
            await assert_report_equals(
                run, released_reports[run.saga_id], is_written_by_current_code=True
            )
    with subtests.test("find lists the closed sagas"):
        await assert_find_lists(client, {run.saga_id: run.scenario.final_status for run in runs})
    with subtests.test("the histories replay"):
        await assert_histories_replay(runs)
