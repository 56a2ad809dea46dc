"""Failed compensations, incidents, operator repairs and dead letters."""

import asyncio

import pytest

from sagas import Failed, Refused, Report, RolledBack, Status, Stuck, saga, savepoint, step
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import TWO_ATTEMPTS, Declined, define_sequence


def define_step_with_failing_compensation(ledger, name="B", failure_count=2):
    """Return a step whose compensation fails `failure_count` times, with 2 attempts per call."""
    return ledger.define_step(
        name,
        compensation=[OSError("refunds down")] * failure_count,
        compensation_options={"retry": TWO_ATTEMPTS},
    )


def define_rejected_saga(ledger, *steps, **options):
    """Return a saga that calls `steps`, then a step `C` that raises `Declined`."""
    return define_sequence(*steps, ledger.define_step("C", before=Declined("no")), **options)


async def test_failed_compensation_blocks_rollback_until_retried(backend, ledger):
    handle = await backend.start_saga(
        define_rejected_saga(
            ledger, ledger.define_step("A"), define_step_with_failing_compensation(ledger)
        )
    )
    error = await wait_for_error(Stuck, handle)
    assert (error.report.status, error.report.cause) == (Status.STUCK, "Declined: no")
    assert error.report.steps[1].undo_error == "OSError: refunds down"
    assert "Declined: no; compensate B: OSError: refunds down" in str(error)
    assert [step_report.name for step_report in error.report.owed] == ["B", "A"]
    assert ledger.remaining_effects == ["A", "B"]
    await handle.retry(reason="refunds are back")
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert (
        len({context.undo_key for context in ledger.contexts if context.step == "compensate B"})
        == 1
    )


async def test_rejected_compensation_is_retried_with_new_undo_key(backend, ledger):
    handle = await backend.start_saga(
        define_rejected_saga(ledger, ledger.define_step("B", compensation=[Declined()]))
    )
    await wait_for_error(Stuck, handle)
    await handle.retry()
    await wait_for_error(RolledBack, handle)
    first_context, second_context = (
        context for context in ledger.contexts if context.step == "compensate B"
    )
    assert (first_context.key, first_context.undo_key != second_context.undo_key) == (
        second_context.key,
        True,
    )


async def test_resolve_marks_compensation_as_completed(backend, ledger):
    handle = await backend.start_saga(
        define_rejected_saga(
            ledger, ledger.define_step("A"), define_step_with_failing_compensation(ledger)
        )
    )
    await wait_for_error(Stuck, handle)
    await handle.resolve()
    assert (await wait_for_error(RolledBack, handle)).report.owed == []
    assert ledger.applied_entries == ["A", "B", "compensate A"]


async def test_abandon_closes_saga_with_pending_compensations(backend, ledger):
    handle = await backend.start_saga(
        define_rejected_saga(
            ledger, ledger.define_step("A"), define_step_with_failing_compensation(ledger)
        )
    )
    await wait_for_error(Stuck, handle)
    await handle.abandon()
    report = (await wait_for_error(Failed, handle)).report
    assert (report.status, [step_report.name for step_report in report.owed]) == (
        "COMPENSATION_FAILED",
        ["B", "A"],
    )
    assert ledger.remaining_effects == ["A", "B"]


async def test_incident_accepts_only_one_repair(backend, ledger):
    handle = await backend.start_saga(
        define_rejected_saga(ledger, define_step_with_failing_compensation(ledger, failure_count=4))
    )
    (first_incident,) = (await wait_for_error(Stuck, handle)).report.incidents
    retry_calls = [
        handle.retry(incident=first_incident.id),
        handle.retry(incident=first_incident.id),
    ]
    results = await asyncio.gather(*retry_calls, return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["NoneType", "Refused"]
    await wait_for_report(handle, lambda report: report.incidents)
    with pytest.raises(Refused, match="is not open"):
        await handle.abandon(incident=first_incident.id)
    await handle.retry()
    await wait_for_error(RolledBack, handle)
    with pytest.raises(Refused, match=r"retry requires status STUCK.* is COMPENSATED"):
        await handle.retry()


async def test_concurrent_incidents_are_repaired_individually(backend, ledger):
    step_a = define_step_with_failing_compensation(ledger, "A")
    step_b = define_step_with_failing_compensation(ledger, "B")

    @saga
    async def gather_steps_and_reject() -> None:
        await asyncio.gather(step_a(), step_b())
        raise Declined

    handle = await backend.start_saga(gather_steps_and_reject)
    await wait_for_report(handle, lambda report: len(report.incidents) == 2)
    result_task = asyncio.create_task(wait_for_error(RolledBack, handle, wait_for_repair=True))
    with pytest.raises(Refused, match="several steps are stuck"):
        await handle.retry()
    await handle.retry(call=2)
    await ledger.wait_for_entry("compensate B")
    assert (await handle.report()).status is Status.STUCK
    await handle.retry(call="compensate A")
    await result_task
    assert ledger.remaining_effects == []


@pytest.mark.parametrize(
    ("keep_compensating", "expected_effects"), [(False, ["A", "B"]), (True, ["B"])]
)
async def test_when_stuck_fail_closes_saga_without_waiting_for_repair(
    backend, ledger, keep_compensating, expected_effects
):
    steps = ledger.define_step("A"), define_step_with_failing_compensation(ledger)
    order_saga = define_rejected_saga(
        ledger, *steps, when_stuck="fail", keep_compensating=keep_compensating
    )
    report = (await backend.run_expecting_error(Failed, order_saga)).report
    assert (report.status, report.cause) == (Status.COMPENSATION_FAILED, "Declined: no")
    assert ledger.remaining_effects == expected_effects


async def test_keep_compensating_on_savepoint_continues_after_failed_compensation(backend, ledger):
    step_a = ledger.define_step("A")
    step_b = ledger.define_step("B")
    step_c = define_step_with_failing_compensation(ledger, "C")

    @saga
    async def place_order() -> None:
        await step_a()
        async with savepoint(keep_compensating=True):
            await step_b()
            await step_c()
            raise Declined

    handle = await backend.start_saga(place_order)
    await ledger.wait_for_entry("compensate B")
    assert (await wait_for_error(Stuck, handle)).report.incidents[0].name == "compensate C"
    assert ledger.remaining_effects == ["A", "C"]
    await handle.retry()
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


@pytest.mark.parametrize("when_stuck", ["wait", "fail"])
async def test_dead_letter_step_receives_report_and_its_failure_does_not_block_saga(
    backend, ledger, when_stuck
):
    received_reports = []

    @step(retry=TWO_ATTEMPTS)
    async def notify_operator(report: Report) -> None:
        received_reports.append(report)
        raise OSError("the pager is down too")

    order_saga = define_rejected_saga(
        ledger,
        define_step_with_failing_compensation(ledger),
        dead_letter=notify_operator,
        when_stuck=when_stuck,
    )
    handle = await backend.start_saga(order_saga)
    error = await wait_for_error(Stuck if when_stuck == "wait" else Failed, handle)
    await wait_until(lambda: received_reports)
    assert (received_reports[0].id, received_reports[0].status) == (handle.id, error.report.status)
    assert [step_report.name for step_report in received_reports[0].owed] == ["B"]
    if when_stuck == "wait":
        await handle.retry()
        await wait_for_error(RolledBack, handle)
