"""The status of a saga covers the runs that its resets replaced."""

import uuid

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    ResetWorkflowExecutionRequest,
)
from temporalio.worker import UnsandboxedWorkflowRunner

import sagas
from sagas import Refused, RolledBack, Signal, Status, Stuck, current, pivot, saga, step
from sagas.runtimes.temporal.history import runs
from sagas.runtimes.temporal.history.runs import describe_workflow
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import Declined
from tests.temporal.test_recovery import (
    define_waiting_saga,
    proceed_signal,
    terminate_workflow,
    wait_for_listed_statuses,
)

amount_signal = Signal[int]("amount")
FIRST_TASK_EVENT_ID = 4


async def get_run_id(temporal, workflow_id):
    return (await describe_workflow(temporal.client, workflow_id)).run_id


async def reset_run(temporal, workflow_id, run_id=""):
    """Reset a run, by default the latest, to its first workflow task, and drop its signals."""
    await temporal.client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
            workflow_task_finish_event_id=FIRST_TASK_EVENT_ID,
            request_id=str(uuid.uuid4()),
            reset_reapply_exclude_types=["RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL"],
        )
    )


def hide_run(monkeypatch, deleted_run_id):
    """Simulate the deletion of a run, which the server delays by up to a minute."""

    async def describe_remaining_run(client, workflow_id, run_id):
        is_deleted = run_id == deleted_run_id
        return None if is_deleted else await describe_workflow(client, workflow_id, run_id)

    monkeypatch.setattr(runs, "describe_workflow", describe_remaining_run)


async def wait_for_signal_wait(handle, signal=proceed_signal):
    await wait_for_report(handle, lambda report: signal.name in report.waiting_for)


def define_gated_saga(*steps, **options):
    """Return a saga that calls the first `amount_signal` of `steps`, then waits again."""

    @saga(**options)
    async def place_order() -> None:
        for next_step in steps[: await amount_signal.wait()]:
            await next_step()
        await proceed_signal.wait()

    return place_order


async def send_amount(handle, amount):
    """Send `amount` after the first workflow task, so that a reset to that task drops it."""
    await wait_for_report(handle, lambda report: report.status is not Status.PENDING)
    await handle.send(amount_signal, amount)


async def run_steps(handle, step_count):
    await send_amount(handle, step_count)
    await wait_for_signal_wait(handle)


@pytest.mark.parametrize(("reset_count", "is_local"), [(1, False), (3, False), (1, True)])
async def test_recover_compensates_steps_of_runs_before_reset(
    temporal, ledger, reset_count, is_local
):
    order_saga = define_waiting_saga(*ledger.define_steps("AB"), local=is_local)
    handle = await temporal.start_saga(order_saga)
    await wait_for_signal_wait(handle)
    await temporal.stop_worker()
    for _ in range(reset_count):
        await reset_run(temporal, handle.id)
    await terminate_workflow(temporal, handle.id)
    assert [step.name for step in (await handle.report()).owed] == ["B", "A"]
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED], needs_person=True)
    await temporal.start_worker(order_saga)
    report = await handle.recover()
    assert (report.status, report.owed) == (Status.COMPENSATED, [])
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.compensation_results == {"A": "A result", "B": "B result"}
    await wait_for_listed_statuses(temporal, handle, [Status.COMPENSATED])

    # A run after that recovery must not complete with the compensated idempotency keys.
    await reset_run(temporal, handle.id)
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_recover_compensates_steps_of_sibling_reset(temporal, ledger):
    handle = await temporal.start_saga(define_gated_saga(*ledger.define_steps("ABC")))
    await wait_for_signal_wait(handle, amount_signal)
    original_run_id = await get_run_id(temporal, handle.id)
    for step_count in (3, 1):
        await reset_run(temporal, handle.id, original_run_id)
        await run_steps(handle, step_count)
    await terminate_workflow(temporal, handle.id)
    await handle.recover()
    assert ledger.applied_entries[4:] == ["compensate C", "compensate B", "compensate A"]


async def test_recover_is_refused_if_run_before_reset_passed_pivot(temporal, ledger):
    handle = await temporal.start_saga(define_gated_saga(ledger.define_step("A"), pivot))
    await run_steps(handle, 2)
    await reset_run(temporal, handle.id)
    await run_steps(handle, 1)
    await terminate_workflow(temporal, handle.id)
    with pytest.raises(Refused, match="pivot"):
        await handle.recover()
    assert ledger.remaining_effects == ["A"]


@pytest.mark.parametrize("ending", ["cancel", "complete", "expire"])
async def test_reset_run_gets_stuck_instead_of_closing_with_earlier_effect(
    temporal, ledger, ending
):
    deadline = 2 if ending == "expire" else None
    order_saga = define_gated_saga(*ledger.define_steps("AB"), deadline=deadline)
    handle = await temporal.start_saga(order_saga)
    await run_steps(handle, 2)
    await reset_run(temporal, handle.id)
    if ending == "cancel":
        await handle.cancel()
    elif ending == "complete":
        await run_steps(handle, 1)
        await handle.send(proceed_signal)
    assert "made step calls" in str(await wait_for_error(Stuck, handle))


async def test_step_rejected_after_reset_is_compensated_for_earlier_run(temporal, ledger):
    step_a = ledger.define_step("A", before=[None, Declined()], settle=0)
    handle = await temporal.start_saga(define_waiting_saga(step_a))
    await wait_for_signal_wait(handle)
    await reset_run(temporal, handle.id)
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_reset_run_gets_stuck_if_earlier_compensation_failed(temporal, ledger):
    step_a = ledger.define_step("A", compensation=Declined())
    handle = await temporal.start_saga(define_gated_saga(step_a))
    await run_steps(handle, 1)
    await handle.cancel()
    await wait_for_error(Stuck, handle)
    await reset_run(temporal, handle.id)
    await wait_for_signal_wait(handle, amount_signal)
    await handle.cancel()
    assert "made step calls" in str(await wait_for_error(Stuck, handle))
    assert ledger.remaining_effects == ["A"]


def define_payment_saga(requests, *, is_after_pivot=False, **options):
    """Return a saga that charges `amount_signal`, and appends each request to `requests`."""

    @step
    async def charge_card(amount: int) -> None:
        requests.append((current().key, amount))
        if amount < 0:
            raise Declined

    @charge_card.compensation
    async def refund_card(result: None, amount: int) -> None: ...

    @saga(**options)
    async def pay() -> None:
        amount = await amount_signal.wait()
        if is_after_pivot:
            await pivot()
        await charge_card(amount)
        await proceed_signal.wait()

    return pay


@pytest.mark.parametrize("is_after_pivot", [False, True])
async def test_step_with_other_arguments_after_reset_waits_for_operator(temporal, is_after_pivot):
    requests = []
    handle = await temporal.start_saga(define_payment_saga(requests, is_after_pivot=is_after_pivot))
    await run_steps(handle, 10)
    await reset_run(temporal, handle.id)
    await send_amount(handle, 20)
    assert "charge_card with other arguments" in str(await wait_for_error(Stuck, handle))
    assert len(requests) == 1
    await handle.resolve()
    await handle.send(proceed_signal)
    await handle.result()
    assert list(dict(requests).values()) == [10, 20]


async def test_abandoned_step_with_other_arguments_is_not_sent(temporal):
    requests = []
    handle = await temporal.start_saga(define_payment_saga(requests, is_after_pivot=True))
    await run_steps(handle, 10)
    await reset_run(temporal, handle.id)
    await send_amount(handle, 20)
    await wait_for_error(Stuck, handle)
    await handle.abandon()
    await wait_for_report(handle, Status.FAILED)
    assert len(requests) == 1


async def test_rejected_step_gets_new_key_for_other_arguments_after_reset(temporal):
    requests = []
    handle = await temporal.start_saga(define_payment_saga(requests))
    for amount in (-1, -2):
        await send_amount(handle, amount)
        await wait_for_error(RolledBack, handle)
        await reset_run(temporal, handle.id)
    await run_steps(handle, 10)
    assert list(dict(requests).values()) == [-1, -2, 10]


@pytest.mark.parametrize("is_local", [False, True])
async def test_equivalent_arguments_keep_key_after_reset(temporal, is_local):
    keys = []

    def define_saga(tags):
        @step
        async def add_tags(tags: dict[str, int]) -> None:
            keys.append(current().key)

        @saga(local=is_local)
        async def tag_order() -> None:
            await pivot()
            await add_tags(tags)

        return tag_order

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(define_saga({"a": 1, "b": 2}))
    await handle.result()
    await temporal.start_worker(define_saga({"b": 2, "a": 1}))
    await reset_run(temporal, handle.id)
    await handle.result()
    assert (len(keys), len(set(keys))) == (2, 1)


@pytest.mark.parametrize("is_terminated", [False, True])
async def test_deleted_history_of_run_before_reset_needs_operator(
    temporal, ledger, monkeypatch, is_terminated
):
    handle = await temporal.start_saga(define_gated_saga(*ledger.define_steps("AB")))
    await run_steps(handle, 2)
    original_run_id = await get_run_id(temporal, handle.id)
    hide_run(monkeypatch, original_run_id)
    await reset_run(temporal, handle.id)
    if is_terminated:
        await terminate_workflow(temporal, handle.id)
        await handle.recover(wait=False)
    else:
        await handle.cancel()
    assert f"{original_run_id} was deleted" in str(await wait_for_error(Stuck, handle))


async def test_run_stays_listed_if_its_reset_skips_transaction(temporal, ledger):
    step_a = ledger.define_step("A")
    BookingWorkflow.steps = [step_a]
    runner = UnsandboxedWorkflowRunner()
    await temporal.start_worker(step_a, workflows=[BookingWorkflow], workflow_runner=runner)
    client, saga_id = temporal.client, temporal.queue
    await client.start_workflow(BookingWorkflow.run, id=saga_id, task_queue=temporal.queue)
    handle, workflow_handle = sagas.attach(client, saga_id), client.get_workflow_handle(saga_id)
    await wait_for_report(handle, Status.RUNNING)
    await workflow_handle.signal(BookingWorkflow.set_step_count, 1)
    await wait_for_signal_wait(handle)
    await reset_run(temporal, saga_id)
    await workflow_handle.signal(BookingWorkflow.set_step_count, 0)
    await wait_for_error(sagas.Failed, handle)
    await wait_for_listed_statuses(temporal, handle, [Status.INTERRUPTED], needs_person=True)
    await handle.recover()
    assert ledger.remaining_effects == []


@workflow.defn
class BookingWorkflow:
    steps = ()
    step_count = None

    @workflow.signal
    def set_step_count(self, step_count: int) -> None:
        self.step_count = step_count

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: self.step_count is not None)
        if self.step_count:
            async with sagas.transaction():
                await self.steps[0]()
                await proceed_signal.wait()
