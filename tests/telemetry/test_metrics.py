import logging
import uuid

import sagas
from sagas import Failed, RolledBack, Signal, Stuck, pivot, saga
from tests.support.backends import wait_for_error, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever
from tests.telemetry.capture import format_span_tree, sum_points

proceed = Signal[int]("proceed")


def generate_saga_name():
    """Return a unique saga name, because gauges are reported for 5 s after a worker stops."""
    return f"order's {uuid.uuid4().hex[:8]}"


async def wait_for_gauges(telemetry, name, expected):
    async def has_expected_gauges():
        return await telemetry.collect_gauges(name) == expected

    await wait_until(has_expected_gauges)


async def test_rollback_counts_each_attempt_by_step_name_and_outcome(telemetry, backend, ledger):
    step_a = ledger.define_step("A", before=[OSError()], compensation=[OSError()])
    step_b = ledger.define_step("B", before=Declined())

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()

    await backend.run_expecting_error(RolledBack, place_order)

    assert await telemetry.collect_totals() == {
        "sagas.started": 1,
        "sagas.compensated": 1,
        "sagas.duration": 1,
        "sagas.steps.executed": 3,
        "sagas.steps.failed": 2,
        "sagas.steps.retried": 1,
        "sagas.compensations.run": 2,
        "sagas.compensations.failed": 1,
        "sagas.step.duration": 5,
    }
    points = await telemetry.collect_points()
    assert (
        sum_points(points, "sagas.steps.failed", saga="place_order", step="A", outcome="failed")
        == 1
    )
    assert (
        sum_points(points, "sagas.steps.failed", saga="place_order", step="B", outcome="rejected")
        == 1
    )
    assert sum_points(points, "sagas.step.duration", phase="undo", outcome="succeeded") == 1
    assert sum_points(points, "sagas.duration", outcome="compensated") == 1


async def test_gauges_count_saga_as_in_flight_until_closed_and_stuck_until_repaired(
    telemetry, backend, ledger
):
    name, step_a = generate_saga_name(), ledger.define_step("A", before=[Declined()])

    @saga(name=name)
    async def place_order() -> None:
        await pivot()
        await step_a()
        await proceed.wait()

    handle = await backend.start_saga(place_order)
    await wait_for_error(Stuck, handle)
    await wait_for_gauges(telemetry, name, (1, 1, 0))
    await handle.retry()
    await wait_for_gauges(telemetry, name, (1, 0, 0))
    await handle.send(proceed, 1)
    await handle.result()
    await wait_for_gauges(telemetry, name, (0, 0, 0))

    totals = await telemetry.collect_totals()
    assert (totals["sagas.stuck"], totals["sagas.steps.retried"]) == (1, 1)


async def test_two_workers_in_one_process_do_not_double_count_gauges(telemetry, temporal, address):
    name = generate_saga_name()

    @saga(name=name)
    async def place_order() -> None:
        await proceed.wait()

    async with sagas.Worker(await sagas.connect(address), place_order, task_queue=temporal.queue):
        for _ in range(3):
            await temporal.start_saga(place_order)
        await wait_for_gauges(telemetry, name, (3, 0, 0))


async def test_blocked_saga_is_counted_and_retried_workflow_task_is_exported_once(
    telemetry, temporal, ledger, caplog
):
    caplog.set_level(logging.INFO, "sagas")
    name, step_a = generate_saga_name(), ledger.define_step("A")

    @saga(name=name)
    async def place_order() -> None:
        await step_a()
        await pivot()
        raise KeyError("a bug")

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(place_order)
    await wait_for_gauges(telemetry, name, (1, 0, 1))
    await temporal.client.get_workflow_handle(handle.id).terminate()

    assert len(telemetry.find_spans("pivot")) == 1
    assert caplog.messages.count("saga passed the pivot") == 1


async def test_abandoned_saga_increments_failed_counter(telemetry, backend, ledger):
    step_a = ledger.define_step("A", before=OSError())

    @saga(when_stuck="fail", roll_forward=ONE_ATTEMPT)
    async def place_order() -> None:
        await pivot()
        await step_a()

    await backend.run_expecting_error(Failed, place_order)

    assert (await telemetry.collect_totals())["sagas.failed"] == 1
    assert telemetry.find_spans("end place_order")[0].is_error


async def test_worker_restarts_and_replays_do_not_duplicate_spans_logs_or_metrics(
    telemetry, temporal, ledger, caplog
):
    """The worker has no workflow cache, and restarts during a step and during the rollback."""
    caplog.set_level(logging.INFO, "sagas")
    step_a = ledger.define_step("A", compensation=[block_forever])
    step_b = ledger.define_step("B", before=[block_forever])
    step_c = ledger.define_step("C", before=Declined())

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()
        await step_c()

    await temporal.start_worker(place_order, max_cached_workflows=0)
    handle = await temporal.start_saga(place_order)
    for interrupted_entry in (">B", ">compensate A"):
        await ledger.wait_for_entry(interrupted_entry)
        await temporal.start_worker(place_order, max_cached_workflows=0)
    await wait_for_error(RolledBack, handle)
    await temporal.client.get_workflow_handle(handle.id).query("__temporal_workflow_metadata")
    await temporal.replay_history(place_order, handle.id)

    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.remaining_effects == []
    assert format_span_tree(telemetry.spans) == [
        "saga place_order",
        "  step A 1 succeeded",
        "  step B 1 cancelled",
        "  step B 2 succeeded",
        "  step C 1 rejected",
        "  rollback",
        "  undo compensate B 1 succeeded",
        "  undo compensate A 1 cancelled",
        "  undo compensate A 2 succeeded",
        "  end place_order compensated",
    ]
    saga_records = [record for record in caplog.records if vars(record).get("saga_id") == handle.id]
    assert [record.message for record in saga_records] == [
        "saga started",
        "A succeeded",
        "B succeeded",
        "C was rejected with Declined",
        "saga rolling back after Declined",
        "compensate B succeeded",
        "compensate A succeeded",
        "saga closed as COMPENSATED",
    ]
    assert await telemetry.collect_totals() == {
        "sagas.started": 1,
        "sagas.compensated": 1,
        "sagas.duration": 1,
        "sagas.steps.executed": 4,
        "sagas.steps.failed": 1,
        "sagas.steps.retried": 1,
        "sagas.compensations.run": 3,
        "sagas.step.duration": 7,
    }
