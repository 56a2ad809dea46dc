"""The status of a saga id covers its earlier runs, and missing information is never a success."""

import time
import uuid
from datetime import timedelta

import pytest
from temporalio.common import RetryPolicy, TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

import sagas
from sagas import Failed, Refused, Status, Unreachable, pivot, saga
from sagas.definitions.errors import UnreadableRecord
from sagas.runtimes.temporal import stack_reader
from sagas.runtimes.temporal.history import call_reader, reader, runs
from sagas.runtimes.temporal.history.lookup import fetch_latest_snapshot
from sagas.runtimes.temporal.history.schema import read_local_result, read_record
from tests.cli.terminal import Terminal
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import Declined, define_sequence
from tests.temporal.test_recovery import (
    define_waiting_saga,
    proceed_signal,
    start_and_terminate_saga,
    terminate_workflow,
    wait_for_listed_statuses,
)
from tests.temporal.test_resets import reset_run, wait_for_signal_wait


async def start_with_sdk(temporal, saga_id, **options):
    return await temporal.client.start_workflow(
        "place_order", id=saga_id, task_queue=temporal.queue, **options
    )


async def complete_with_sdk(temporal, saga_id, **options):
    workflow_handle = await start_with_sdk(temporal, saga_id, **options)
    await workflow_handle.signal(proceed_signal.name)
    await workflow_handle.result()


async def find_entries(temporal, saga_id, **filters):
    return [entry async for entry in sagas.find(temporal.client, **filters) if entry.id == saga_id]


@pytest.mark.parametrize("id_prefix", ["order", '"a\\b"'])
async def test_terminated_run_stays_listed_after_id_is_reused(temporal, ledger, id_prefix):
    order_saga = define_waiting_saga(ledger.define_step("A"))
    handle = await temporal.start_saga(order_saga, id=f"{id_prefix} {uuid.uuid4()}")
    await wait_for_signal_wait(handle)
    await terminate_workflow(temporal, handle.id)
    await complete_with_sdk(temporal, handle.id)
    assert (await wait_for_error(Failed, handle)).report.status is Status.INTERRUPTED
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED])
    await wait_for_listed_statuses(temporal, handle, [], status="completed")
    await wait_for_listed_statuses(temporal, handle, [], needs_person=False)

    (entry,) = await find_entries(temporal, handle.id, needs_person=True)
    assert (await entry.handle(temporal.client).recover()).status is Status.COMPENSATED
    assert list(ledger.effects) == ledger.get_keys("A")[1:]
    await handle.result()
    assert (await handle.recover()).status is Status.COMPENSATED
    await wait_for_listed_statuses(temporal, handle, [Status.COMPLETED])
    await wait_for_listed_statuses(temporal, handle, [Status.COMPLETED], needs_person=False)


@pytest.mark.parametrize(
    "options",
    [
        {"retry_policy": RetryPolicy(timedelta(seconds=0.01), maximum_attempts=2)},
        {"cron_schedule": "@every 1s"},
    ],
    ids=["retry", "cron"],
)
async def test_timed_out_run_stays_listed_after_next_run_starts(temporal, ledger, options):
    await temporal.start_worker(define_waiting_saga(ledger.define_step("A")))
    handle = sagas.attach(temporal.client, temporal.queue)
    await start_with_sdk(temporal, handle.id, run_timeout=timedelta(seconds=1.5), **options)
    await ledger.wait_for_entry("A", times=2)
    await handle.send(proceed_signal)
    await wait_until(lambda: find_entries(temporal, handle.id, needs_person=True))
    assert (await handle.report()).status is Status.INTERRUPTED
    await handle.recover()
    first_key, second_key, *_ = ledger.get_keys("A")
    assert (first_key in ledger.effects, second_key in ledger.effects) == (False, True)
    if "cron_schedule" in options:
        await terminate_workflow(temporal, handle.id)


async def test_commands_reach_earlier_runs_while_latest_run_is_open(
    temporal, ledger, address, tmp_path
):
    handle = await start_and_terminate_saga(temporal, define_waiting_saga(ledger.define_step("A")))
    await start_with_sdk(temporal, handle.id)
    await ledger.wait_for_entry("A", times=2)
    await wait_until(lambda: find_entries(temporal, handle.id, needs_person=True))
    description = await temporal.client.get_workflow_handle(handle.id).describe()
    await wait_until(lambda: is_latest_run_waiting(temporal, handle.id))
    await terminate_workflow(temporal, handle.id)
    # Temporal's UI copies the search attributes when it starts a workflow again.
    await start_with_sdk(temporal, handle.id, search_attributes=copy_saga_name(description))
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED] * 2, needs_person=True)
    async with Terminal(tmp_path, TEMPORAL_ADDRESS=address) as terminal:
        listed = (await terminal("list", "--needs-person", "--json")).json
        assert all(entry["earlier_run_id"] for entry in listed if entry["id"] == handle.id)
        assert (await terminal("show", handle.id, "--json")).json["status"] == "INTERRUPTED"
        (result,) = (await terminal("recover", handle.id, "--json")).json
    assert result["status"] == "COMPENSATED"
    await wait_for_listed_statuses(temporal, handle, [Status.RUNNING])
    assert list(ledger.effects) == ledger.get_keys("A")[2:]


async def is_latest_run_waiting(temporal, saga_id):
    return (await fetch_latest_snapshot(temporal.client, saga_id)).report.waiting_for


def copy_saga_name(description):
    return TypedSearchAttributes(
        [pair for pair in description.typed_search_attributes if pair.key.name == "Saga"]
    )


@pytest.mark.parametrize("status", [Status.FAILED, Status.COMPENSATION_FAILED])
async def test_abandoned_run_stays_listed_after_id_is_reused(temporal, ledger, status):
    step_a = ledger.define_step("A", compensation=Declined())
    step_b = ledger.define_step("B", before=[Declined()])
    is_after_pivot = status is Status.FAILED

    @saga(when_stuck="fail")
    async def place_order() -> None:
        await step_a()
        if is_after_pivot:
            await pivot()
        await step_b()
        await proceed_signal.wait()

    handle = await temporal.start_saga(place_order)
    await wait_for_error(Failed, handle)
    await complete_with_sdk(temporal, handle.id)
    assert (await wait_for_error(Failed, handle)).report.status is status
    await wait_for_listed_statuses(temporal, handle, [status])
    with pytest.raises(Refused, match=status):
        await handle.recover()


async def test_ordinary_saga_needs_no_request_about_earlier_runs(temporal, ledger, monkeypatch):
    handle = await temporal.start_saga(define_sequence(ledger.define_step("A")))
    with monkeypatch.context() as patch:
        patch.setattr(temporal.client.workflow_service, "describe_workflow_execution", None)
        handle.started_at = time.monotonic()  # The machine may have paused since the start.
        assert await handle.result(wait_for_repair=True)
    monkeypatch.setattr(temporal.client, "list_workflows", None)
    assert (await handle.report()).status is Status.COMPLETED
    assert await sagas.attach(temporal.client, handle.id).result(wait_for_repair=True)


@pytest.mark.parametrize("error_type", [RPCError, Unreachable], ids=["throttled", "lagging"])
async def test_result_raises_if_earlier_runs_are_unknown(temporal, ledger, monkeypatch, error_type):
    handle = await start_and_terminate_saga(temporal, define_waiting_saga(ledger.define_step("A")))
    await complete_with_sdk(temporal, handle.id)

    async def list_workflows(query):
        if error_type is RPCError:
            raise RPCError("rate limit exceeded", RPCStatusCode.RESOURCE_EXHAUSTED, b"")
        for run in ():
            yield run

    monkeypatch.setattr(temporal.client, "list_workflows", list_workflows)
    monkeypatch.setattr(runs, "_VISIBILITY_TIMEOUT", 0.1)
    await wait_for_error(error_type, handle)


@pytest.mark.parametrize(
    "record",
    [
        b'{"sagas":1,"events":[{"called":{"at":',
        b'{"sagas":1,"events":[{"called":{}}]}',
        b'{"sagas":1,"events":[{"unknown":{}}]}',
        b'{"sagas":99,"events":[]}',
        b'{"sagas":99}',
        b'{"sagas":"x"}',
    ],
)
def test_corrupt_record_or_unknown_version_raises(record):
    with pytest.raises(UnreadableRecord):
        read_record(record)
    with pytest.raises(UnreadableRecord):
        read_local_result(b'{"result":null,"failed":null,"args":[],"record":%b}' % record)


@pytest.mark.parametrize("location", ["activity", "memo"])
async def test_history_with_overwritten_record_raises(temporal, ledger, location):
    handle = await start_and_terminate_saga(temporal, define_waiting_saga(ledger.define_step("A")))
    history = await temporal.fetch_history(handle.id)
    for event in history.events:
        payloads = event.activity_task_scheduled_event_attributes.input.payloads
        if location == "memo":
            payloads = (
                event.workflow_properties_modified_event_attributes.upserted_memo.fields.values()
            )
        for payload in payloads:
            payload.data = b"corrupt"
    with pytest.raises(UnreadableRecord):
        await reader.read_saved_history(history, temporal.client.data_converter, "default")


def raise_unreadable_record(*_, **__):
    raise UnreadableRecord("the record is corrupt")


async def test_saga_stays_interrupted_if_worker_cannot_read_stack(temporal, ledger, monkeypatch):
    handle = await start_and_terminate_saga(temporal, define_waiting_saga(ledger.define_step("A")))
    with monkeypatch.context() as patch:
        patch.setattr(stack_reader, "fetch_run_history", raise_unreadable_record)
        with pytest.raises(Failed, match=r"INTERRUPTED.*corrupt"):
            await handle.recover()
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED], needs_person=True)
    await handle.recover()
    assert ledger.remaining_effects == []


async def test_reset_run_gets_stuck_if_worker_cannot_read_record(temporal, ledger, monkeypatch):
    handle = await start_and_terminate_saga(temporal, define_waiting_saga(ledger.define_step("A")))
    with monkeypatch.context() as patch:
        patch.setattr(call_reader, "read_record", raise_unreadable_record)
        await reset_run(temporal, handle.id)
        await wait_for_listed_statuses(temporal, handle, [Status.STUCK], needs_person=True)
    assert "corrupt" in (await wait_for_report(handle, Status.STUCK)).cause
