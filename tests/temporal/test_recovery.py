"""Recovery of terminated sagas, and reconciliation after a workflow reset."""

import asyncio
import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

import sagas
from sagas import Failed, Refused, RolledBack, Signal, Status, Stuck, pivot, saga
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever, define_sequence

proceed_signal = Signal[None]("proceed")


def define_waiting_saga(*steps, **options):
    """Return a saga that calls `steps` in order, then waits for `proceed_signal`."""

    @saga(**options)
    async def place_order() -> None:
        for item, next_step in enumerate(steps):
            await next_step(item)
        await proceed_signal.wait()

    return place_order


async def terminate_workflow(temporal, workflow_id):
    await temporal.client.get_workflow_handle(workflow_id).terminate(reason="by mistake")


async def start_and_terminate_saga(temporal, waiting_saga):
    """Start `waiting_saga`, terminate it once it waits for a signal, and return its handle."""
    handle = await temporal.start_saga(waiting_saga)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await terminate_workflow(temporal, handle.id)
    return handle


async def wait_for_listed_statuses(temporal, handle, expected, **filters):
    """Wait until the statuses that `find(**filters)` lists for `handle` equal `expected`."""

    async def has_expected_statuses():
        summaries = sagas.find(temporal.client, **filters)
        return [
            summary.status async for summary in summaries if summary.id == handle.id
        ] == expected

    await wait_until(has_expected_statuses)


async def test_recover_compensates_terminated_saga_once(temporal, ledger):
    handle = await temporal.start_saga(
        define_sequence(*ledger.define_steps("AB"), ledger.define_step("C", after=block_forever)),
        id=f"""it's "a\\b" {uuid.uuid4()}""",
    )
    await ledger.wait_for_entry("C")
    with pytest.raises(Refused, match="RUNNING"):
        await handle.recover()
    await terminate_workflow(temporal, handle.id)
    report = (await wait_for_error(Failed, handle)).report
    assert (report.status, [step_report.name for step_report in report.owed]) == (
        "INTERRUPTED",
        ["C", "B", "A"],
    )
    assert "by mistake" in report.cause
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED], needs_person=True)

    for report in [
        *await asyncio.gather(handle.recover(), handle.recover()),
        await handle.recover(),
    ]:
        assert (report.status, report.owed) == (Status.COMPENSATED, [])
    assert ledger.applied_entries == ["A", "B", "C", "compensate C", "compensate B", "compensate A"]
    assert ledger.compensation_results == {"A": "A result", "B": "B result", "C": None}
    assert {context.saga_id for context in ledger.contexts} == {handle.id}
    await wait_for_error(RolledBack, handle)
    await wait_for_listed_statuses(temporal, handle, [], needs_person=True)
    await wait_for_listed_statuses(temporal, handle, [Status.COMPENSATED])


async def test_recover_resumes_rollback_after_stuck_recovery_is_terminated(temporal, ledger):
    step_b = ledger.define_step(
        "B", compensation=[OSError(), OSError()], compensation_options={"retry": ONE_ATTEMPT}
    )
    steps = (
        ledger.define_step("A"),
        step_b,
        ledger.define_step("C"),
        ledger.define_step("D", before=Declined()),
    )
    handle = await temporal.start_saga(define_sequence(*steps))
    await wait_for_error(Stuck, handle)
    await terminate_workflow(temporal, handle.id)
    with pytest.raises(Stuck):
        await handle.recover()
    await wait_for_listed_statuses(temporal, handle, [Status.STUCK], needs_person=True)
    # Terminate the recovery workflow too.
    await terminate_workflow(temporal, (await handle.fetch_snapshot()).latest.workflow_id)
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED], needs_person=True)
    assert (await handle.recover()).status is Status.COMPENSATED
    assert ledger.applied_entries[3:] == ["compensate C", "compensate B", "compensate A"]
    await wait_for_listed_statuses(temporal, handle, [], needs_person=True)


async def test_recover_compensates_local_steps_with_their_results(temporal, ledger):
    handle = await start_and_terminate_saga(
        temporal, define_waiting_saga(*ledger.define_steps("AB"), local=True)
    )
    await handle.recover()
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.compensation_results == {"A": "A result", "B": "B result"}


async def test_recover_reads_compensation_stack_larger_than_payload_limit(temporal):
    compensation_args = []

    @sagas.step
    async def store_data(data: str) -> int:
        return len(data)

    @store_data.compensation
    async def delete_data(result: int | None, data: str) -> None:
        compensation_args.append((result, len(data)))

    @saga
    async def store_large_values() -> None:
        for extra_size in range(5):
            await store_data("x" * (900_000 + extra_size))
        await proceed_signal.wait()

    await (await start_and_terminate_saga(temporal, store_large_values)).recover()
    assert compensation_args == [(900_000 + extra_size,) * 2 for extra_size in reversed(range(5))]


@pytest.mark.parametrize("is_pivot_passed", [True, False])
async def test_recover_raises_refused_after_pivot_or_with_unknown_pivot_outcome(
    temporal, ledger, is_pivot_passed
):
    step_a, pivot_step = ledger.define_step("A"), ledger.define_step("P", after=block_forever)

    @saga
    async def place_order(is_pivot_passed: bool) -> None:
        await step_a()
        await (pivot() if is_pivot_passed else pivot(pivot_step()))
        await asyncio.sleep(3600)

    handle = await temporal.start_saga(place_order, is_pivot_passed)
    await wait_for_report(handle, lambda report: report.pivoted or report.undecided)
    await terminate_workflow(temporal, handle.id)
    with pytest.raises(Refused, match="pivot"):
        await handle.recover()
    assert "A" in ledger.remaining_effects


async def reset_workflow(temporal, handle, task_index):
    """Reset the workflow of `handle` to just before workflow task `task_index` completed."""
    history = await temporal.fetch_history(handle.id)
    completed_events = [
        event
        for event in history.events
        if event.HasField("workflow_task_completed_event_attributes")
    ]
    await temporal.client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=completed_events[task_index].event_id,
            request_id=str(uuid.uuid4()),
            reason="try again",
        )
    )


@pytest.mark.parametrize("task_index", [0, 1, 2])
async def test_saga_reset_after_rollback_rolls_back_again(temporal, ledger, task_index):
    handle = await temporal.start_saga(
        define_sequence(*ledger.define_steps("AB"), ledger.define_step("C", before=[Declined()]))
    )
    await wait_for_error(RolledBack, handle)
    await reset_workflow(temporal, handle, task_index)
    assert "reset" in (await wait_for_error(RolledBack, handle)).report.cause
    assert (ledger.remaining_effects, "C" in ledger.applied_entries) == ([], False)


@pytest.mark.parametrize("task_index", [0, 1])
async def test_reset_preserves_idempotency_keys(temporal, ledger, task_index):
    handle = await start_and_terminate_saga(
        temporal, define_waiting_saga(*ledger.define_steps("AB"))
    )
    await reset_workflow(temporal, handle, task_index)
    await handle.send(proceed_signal)
    await handle.result()
    assert (
        ledger.remaining_effects,
        len(ledger.get_keys("B")),
        len(set(ledger.get_keys("B"))),
    ) == (
        ["A", "B"],
        2,
        1,
    )
    await wait_for_listed_statuses(temporal, handle, [], needs_person=True)


async def test_saga_reset_after_recovery_rolls_back(temporal, ledger):
    handle = await start_and_terminate_saga(
        temporal, define_waiting_saga(*ledger.define_steps("AB"))
    )
    await handle.recover()
    await reset_workflow(temporal, handle, -1)
    await handle.send(proceed_signal)
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_saga_reset_to_before_passed_pivot_gets_stuck_instead_of_rolling_back(
    temporal, ledger
):
    step_a, pivot_step = ledger.define_step("A"), ledger.define_step("P")
    step_b = ledger.define_step("B", before=[None, Declined()])

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()
        await pivot(pivot_step())

    handle = await temporal.start_saga(place_order)
    await handle.result()
    await reset_workflow(temporal, handle, 1)
    assert "may have passed the pivot" in str(await wait_for_error(Stuck, handle))
    assert ledger.remaining_effects == ["A", "B", "P"]
