"""When a local step runs as a local activity, and when it runs as a regular activity."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import workflow

from sagas import RolledBack, Signal, now, pivot, saga, step
from tests.support.backends import wait_until
from tests.support.ledger import Declined, define_sequence

proceed_signal = Signal[None]("proceed")


async def fetch_regular_activity_names(temporal, handle):
    """Return the names of the regular (not local) activities in the history of `handle`."""
    history = await temporal.fetch_history(handle.id)
    scheduled_attributes = [
        event.activity_task_scheduled_event_attributes for event in history.events
    ]
    return [
        attributes.activity_type.name
        for attributes in scheduled_attributes
        if attributes.activity_type.name
    ]


async def test_sequential_local_steps_run_in_one_workflow_task(temporal, ledger):
    step_a, step_b, pivot_step, step_d, step_e = ledger.define_steps("ABPDE")

    @saga(local=True)
    async def place_order() -> str:
        await step_a()
        await step_b()
        await pivot(pivot_step())
        await step_d()
        return await step_e()

    handle = await temporal.start_saga(place_order)
    assert await handle.result() == "E result"
    assert len((await temporal.fetch_history(handle.id)).events) == 6
    report = await handle.report()
    assert ([step_report.state for step_report in report.steps], report.pivoted) == (
        ["DONE"] * 5,
        True,
    )


async def test_local_step_failure_is_recorded_before_compensation_starts(temporal, ledger):
    steps = (
        *ledger.define_steps("AB", local=True),
        ledger.define_step("C", before=Declined("no"), local=True),
    )
    error = await temporal.run_expecting_error(RolledBack, define_sequence(*steps))
    assert (ledger.applied_entries, type(error.__cause__)) == (
        ["A", "B", "compensate B", "compensate A"],
        Declined,
    )
    assert [step_report.state for step_report in error.report.steps] == [
        "UNDONE",
        "UNDONE",
        "REJECTED",
    ]
    assert await fetch_regular_activity_names(temporal, error.report) == ["compensate B"]


async def test_failing_local_step_is_retried_as_regular_activity(temporal, ledger):
    step_b = ledger.define_step("B", before=[OSError() for _ in range(20)])
    step_c = ledger.define_step("C")

    @saga(local=True)
    async def place_order() -> None:
        await pivot(step_b())
        await step_c()

    handle = await temporal.start_saga(place_order)
    await handle.result()
    assert await fetch_regular_activity_names(temporal, handle) == ["B"]
    assert ((await handle.report()).steps[0].attempts, len(set(ledger.get_keys("B")))) == (21, 1)
    assert len((await temporal.fetch_history(handle.id)).events) < 25


@pytest.mark.parametrize("operation", ["read", "clock", "signal"])
async def test_step_after_nondeterministic_operation_runs_as_regular_activity(
    temporal, ledger, operation
):
    step_a, step_b, step_c = ledger.define_steps("ABC")
    read_only_step = ledger.define_step("R", read_only=True)

    @saga(local=True)
    async def place_order(operation: str) -> None:
        await step_a()
        if operation == "clock":
            now()
        else:
            await (read_only_step() if operation == "read" else proceed_signal.wait())
        await step_b()
        await step_c()

    handle = await temporal.start_saga(place_order, operation)
    if operation == "signal":
        await handle.send(proceed_signal)
    await handle.result()
    assert await fetch_regular_activity_names(temporal, handle) == ["B"]


async def test_saga_that_calls_workflow_now_uses_only_regular_activities(temporal, ledger):
    step_a = ledger.define_step("A")

    @saga(local=True)
    async def place_order() -> None:
        workflow.now()
        await step_a()

    handle = await temporal.start_saga(place_order)
    await handle.result()
    assert await fetch_regular_activity_names(temporal, handle) == ["A"]


async def test_local_option_applies_to_single_call(temporal, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def place_order() -> None:
        await step_a.options(local=True)()
        await step_a()

    handle = await temporal.start_saga(place_order)
    await handle.result()
    assert await fetch_regular_activity_names(temporal, handle) == ["A"]


async def test_large_local_steps_stay_within_workflow_task_size_limit(temporal):
    @step
    async def echo_data(data: str) -> str:
        return data

    @echo_data.compensation
    async def discard_data(result: str | None, data: str) -> None: ...

    @saga(local=True)
    async def process_large_values() -> int:
        return sum([len(await echo_data("x" * 600_000)) for _ in range(8)])

    assert await temporal.run_saga(process_large_values) == 4_800_000


async def test_cancel_waits_for_unrecorded_local_pivot_step(temporal, ledger):
    release_event = asyncio.Event()
    pivot_step = ledger.define_step("P", before=release_event.wait)

    @saga(local=True)
    async def place_order() -> None:
        await pivot(pivot_step())

    await temporal.start_worker(place_order)
    options = {"id": temporal.queue, "task_queue": temporal.queue}
    workflow_handle = await temporal.client.start_workflow(
        "place_order", task_timeout=timedelta(seconds=3), **options
    )
    handle = place_order.handle(temporal.client, workflow_handle.id)
    await ledger.wait_for_entry(">P")
    cancel_task = asyncio.create_task(handle.cancel())

    async def is_cancel_recorded():
        return (await handle.fetch_snapshot()).latest.is_cancel_requested

    await wait_until(is_cancel_recorded)
    release_event.set()
    assert not await cancel_task
    await handle.result()
