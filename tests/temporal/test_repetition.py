"""A cancellation, a deadline or an automatic recovery after a lost task with local steps."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.api.history.v1 import HistoryEvent
from temporalio.converter import DataConverter

from sagas import Retry, RolledBack, Status, Stuck, now, pivot, saga, savepoint, transaction
from sagas.client.cancellation import wait_for_cancellation
from sagas.engine import repetition
from sagas.runtimes.temporal.exits import resume, sweep_schedule
from sagas.runtimes.temporal.history.names import get_sweep_id
from sagas.runtimes.temporal.history.reader import HistoryReader, RunHistory
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import Declined, block_forever, define_sequence
from tests.temporal.test_lost_tasks import lose_workflow_task
from tests.temporal.test_recovery import proceed_signal, terminate_workflow

COMPENSATED_ENTRIES = ["A", "B", "compensate B", "compensate A"]


async def start_with_long_task(temporal, definition):
    """Start a saga whose first workflow task does not end while a local step is blocked."""
    await temporal.client.start_workflow(
        definition.name,
        id=temporal.queue,
        task_queue=temporal.queue,
        task_timeout=timedelta(seconds=120),
    )
    temporal.push_async_callback(temporal.replay_history, definition, temporal.queue)
    return definition.handle(temporal.client, temporal.queue)


async def cancel_after_lost_task(temporal, definition, **worker_options):
    handle = await temporal.start_saga(definition, serve=False)
    await lose_workflow_task(temporal)
    await temporal.client.get_workflow_handle(handle.id).cancel()
    await temporal.start_worker(definition, **worker_options)
    return handle


@pytest.mark.parametrize("has_pivot", [False, True])
async def test_cancel_that_races_the_completion_reports_the_outcome(temporal, ledger, has_pivot):
    release_event = asyncio.Event()
    # The default `settle` does not apply, because the discarded task had finished its attempts.
    step_a = ledger.define_step("A", after=release_event.wait, settle=None, timeout=600)
    step_b = ledger.define_step("B")

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        await (pivot(step_b()) if has_pivot else step_b())

    await temporal.start_worker(place_order)
    handle = await start_with_long_task(temporal, place_order)
    await ledger.wait_for_entry("A")
    await temporal.client.get_workflow_handle(handle.id).cancel()
    release_event.set()
    assert await handle.cancel() is not has_pivot
    await wait_for_report(handle, Status.COMPLETED if has_pivot else Status.COMPENSATED)
    assert ledger.remaining_effects == (["A", "B"] if has_pivot else [])
    assert (ledger.log.count("B"), len(set(ledger.get_keys("B")))) == (2, 1)


@pytest.mark.parametrize(
    "end", ["regular", "pivot", "clock", "signal", "sleep", "error", "return", "transaction"]
)
async def test_repetition_stops_at_the_end_of_the_local_sequence(temporal, ledger, end):
    step_a, step_c = ledger.define_steps("AC")
    step_b = ledger.define_step("B", before=[OSError()])
    regular_step = ledger.define_step("R", local=False)

    @saga(local=True)
    async def place_order() -> None:
        async with transaction(independent=end == "transaction"):
            await step_a()
            await step_b()
            if end == "transaction":
                await regular_step()
        match end:
            case "regular":
                await regular_step()
            case "pivot":
                await pivot(regular_step())
            case "clock":
                now()
            case "signal":
                await proceed_signal.wait()
            case "sleep":
                await asyncio.sleep(3600)
            case "error":
                raise Declined
            case "return":
                return
        await step_c()

    handle = await cancel_after_lost_task(temporal, place_order, max_cached_workflows=0)
    assert await handle.cancel()
    assert "cancelled" in (await wait_for_error(RolledBack, handle)).report.cause
    assert ledger.applied_entries == COMPENSATED_ENTRIES


async def test_expired_deadline_applies_after_the_repetition(temporal, ledger):
    order_saga = define_sequence(*ledger.define_steps("AB"), local=True, deadline=0.001)
    handle = await temporal.start_saga(order_saga, serve=False)
    await lose_workflow_task(temporal)
    await temporal.start_worker(order_saga)
    assert (await wait_for_error(RolledBack, handle)).report.status is Status.EXPIRED
    assert ledger.applied_entries == COMPENSATED_ENTRIES


async def test_task_lost_after_the_cancellation_is_not_repeated(temporal, ledger):
    order_saga = define_sequence(*ledger.define_steps("AB"), local=True)
    handle = await temporal.start_saga(order_saga, serve=False)
    assert await handle.cancel()
    await lose_workflow_task(temporal)
    await temporal.start_worker(order_saga)
    await wait_for_error(RolledBack, handle)
    assert ledger.log == []


async def test_rejection_in_the_repetition_needs_an_operator(temporal, ledger):
    steps = ledger.define_step("A"), ledger.define_step("B", before=Declined())
    handle = await cancel_after_lost_task(temporal, define_sequence(*steps, local=True))
    with pytest.raises(Stuck):
        await handle.cancel()
    assert ledger.remaining_effects == ["A"]


async def test_repetition_that_times_out_needs_an_operator(temporal, ledger, monkeypatch):
    monkeypatch.setattr(repetition, "MAX_REPETITION_SECONDS", 0.01)
    step_a = ledger.define_step(
        "A", after=OSError(), retry=Retry(3, base=600, cap=600, within=7200)
    )
    handle = await cancel_after_lost_task(temporal, define_sequence(step_a, local=True))
    assert "without a record" in str(await wait_for_error(Stuck, handle))
    await handle.resolve()
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_interrupted_saga_repeats_its_lost_task_and_rolls_back(temporal, ledger, monkeypatch):
    monkeypatch.setattr(sweep_schedule, "SWEEP_INTERVAL", timedelta(seconds=1))
    monkeypatch.setattr(resume, "MIN_ORPHAN_TIMEOUT", 0)
    release_event = asyncio.Event()
    step_a, step_b = ledger.define_step("A"), ledger.define_step("B", after=[release_event.wait])
    pivot_step = ledger.define_step("P", local=False)

    @saga(local=True, when_interrupted="recover")
    async def place_order() -> None:
        await step_a()
        await step_b()
        await pivot(pivot_step())

    await temporal.start_worker(place_order)
    schedule = temporal.client.get_schedule_handle(get_sweep_id(temporal.queue))
    temporal.push_async_callback(schedule.delete)
    handle = await temporal.start_saga(place_order)
    await ledger.wait_for_entry("B")
    await terminate_workflow(temporal, handle.id)
    release_event.set()
    report = await wait_for_report(handle, Status.COMPENSATED)
    assert [(item.action, item.by) for item in report.repairs] == [("resume", "when_interrupted")]
    assert (ledger.remaining_effects, ledger.log.count(">P")) == ([], 0)


async def test_recovery_ignores_a_task_lost_during_the_rollback(temporal, ledger):
    step_a = ledger.define_step("A", compensation=[block_forever], heartbeat_timeout=1)
    order_saga = define_sequence(step_a, ledger.define_step("B", before=Declined()), local=True)
    await temporal.start_worker(order_saga, max_cached_workflows=0)
    handle = await temporal.start_saga(order_saga)
    await ledger.wait_for_entry(">compensate A")
    await temporal.stop_worker()
    await temporal.client.get_workflow_handle(handle.id).signal("unused")
    await lose_workflow_task(temporal)
    await terminate_workflow(temporal, handle.id)
    await temporal.start_worker(order_saga)
    assert (await handle.recover()).status is Status.COMPENSATED
    assert ledger.remaining_effects == []


async def test_task_lost_during_a_regular_retry_cannot_hide_a_step(temporal, ledger):
    step_a = ledger.define_step("A")
    step_b = ledger.define_step(
        "B", before=[OSError()], after=[block_forever, Declined()], heartbeat_timeout=2
    )
    order_saga = define_sequence(step_a, step_b, local=True)
    await temporal.start_worker(order_saga, max_cached_workflows=0)
    handle = await start_with_long_task(temporal, order_saga)
    await ledger.wait_for_entry("B")
    await temporal.stop_worker()
    await temporal.client.get_workflow_handle(handle.id).signal("unused")
    await lose_workflow_task(temporal)
    await temporal.start_worker(order_saga)
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_step_beside_a_retry_does_not_end_the_local_sequence(temporal, ledger):
    """The lost task may have continued after `A`, which this run has yet to repeat."""
    step_a = ledger.define_step(
        "A", before=OSError(), retry=Retry(3, base=600, cap=600, within=7200)
    )
    step_b = ledger.define_step("B", local=False)

    @saga(local=True)
    async def place_order() -> None:
        async def call_later() -> None:
            await asyncio.sleep(0.01)
            await step_b()

        await asyncio.gather(step_a(), call_later())

    handle = await cancel_after_lost_task(temporal, place_order)
    assert "without a record" in str(await wait_for_error(Stuck, handle))


@pytest.mark.parametrize("is_deadline", [False, True])
async def test_task_is_repeatable_after_no_other_timer_than_the_deadline(is_deadline):
    summary = DataConverter.default.payload_converter.to_payload(
        "deadline" if is_deadline else "pause"
    )
    events = [
        HistoryEvent(
            event_id=1,
            event_type="EVENT_TYPE_TIMER_STARTED",
            timer_started_event_attributes={"timer_id": "1"},
            user_metadata={"summary": summary},
        ),
        HistoryEvent(
            event_id=2,
            event_type="EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT",
            workflow_task_timed_out_event_attributes={
                "timeout_type": "TIMEOUT_TYPE_START_TO_CLOSE"
            },
        ),
        HistoryEvent(
            event_id=3,
            event_type="EVENT_TYPE_TIMER_FIRED",
            timer_fired_event_attributes={"timer_id": "1"},
        ),
    ]
    reader = HistoryReader(DataConverter.default, "default", RunHistory("order-1", "run-1"))
    for event in events:
        await reader.read_event(event)
    assert [task.is_repeatable for task in reader.history.get_lost_tasks()] == [is_deadline]


async def test_parallel_steps_and_a_savepoint_are_repeated(temporal, ledger):
    step_a, step_b, step_c, step_d = ledger.define_steps("ABCD")

    @saga(local=True)
    async def place_order() -> None:
        await asyncio.gather(step_a(), step_b())
        async with savepoint():
            await step_c()
            raise Declined
        await step_d()

    await wait_for_error(RolledBack, await cancel_after_lost_task(temporal, place_order))
    assert (sorted(ledger.compensation_results), ledger.remaining_effects) == (["A", "B", "C"], [])


async def test_timeout_that_discards_a_result_after_a_lost_task_needs_an_operator(temporal, ledger):
    """The lost task had no expired timer, and may have continued with `B`."""
    step_a, step_b = ledger.define_steps("AB")

    @saga(local=True)
    async def place_order() -> None:
        async with asyncio.timeout(0):
            await step_a()
            await step_b()

    handle = await temporal.start_saga(place_order, serve=False)
    await lose_workflow_task(temporal)
    await temporal.start_worker(place_order)
    assert "without a record" in str(await wait_for_error(Stuck, handle))


async def test_cancel_promises_no_rollback_while_lost_tasks_block_the_saga(temporal, ledger):
    order_saga = define_sequence(ledger.define_step("A"), local=True)
    handle = await temporal.start_saga(order_saga, serve=False)
    await lose_workflow_task(temporal)
    snapshot = await handle.fetch_snapshot()
    snapshot.report.status = Status.BLOCKED  # As after five timeouts, which take a minute.

    async def fetch_snapshot():
        return snapshot

    with pytest.raises(Stuck):
        await wait_for_cancellation(snapshot, fetch_snapshot)
