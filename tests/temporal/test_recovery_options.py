"""A recovery uses the options that were in effect for each step call."""

import pytest
from temporalio import workflow
from temporalio.worker import UnsandboxedWorkflowRunner

import sagas
from sagas import Failed, Report, Retry, Status, Stuck, saga, savepoint, step
from tests.temporal.test_recovery import (
    define_waiting_saga,
    proceed_signal,
    start_and_terminate_saga,
    terminate_workflow,
)
from tests.temporal.test_resets import wait_for_signal_wait

OPTIONS = {"keep_compensating": True, "when_stuck": "fail", "timeout": 77}


def define_steps(ledger):
    """Return steps A and B. The compensation of B always fails, and has no retry policy."""
    step_b = ledger.define_step("B", compensation=OSError(), compensation_options={"retry": None})
    return ledger.define_step("A"), step_b


async def assert_recovery_uses_options(temporal, ledger, handle, attempt_count):
    with pytest.raises(Failed) as exc_info:
        await handle.recover()
    assert exc_info.value.report.status is Status.COMPENSATION_FAILED
    assert (ledger.remaining_effects, ledger.log.count(">compensate B")) == (["B"], attempt_count)
    history = await temporal.fetch_history((await handle.fetch_snapshot()).latest.workflow_id)
    assert any(b'"timeout":77' in event.SerializeToString() for event in history.events)


async def test_recovery_uses_start_options(temporal, ledger):
    order_saga = define_waiting_saga(*define_steps(ledger))
    await temporal.start_worker(order_saga)
    variant = order_saga.options(compensation_retry=Retry(attempts=2, base=0.01), **OPTIONS)
    handle = await start_and_terminate_saga(temporal, variant)
    await assert_recovery_uses_options(temporal, ledger, handle, attempt_count=2)


@workflow.defn
class BookingWorkflow:
    steps, options = (), None

    @workflow.run
    async def run(self) -> None:
        async with sagas.transaction(**self.options):
            for next_step in self.steps:
                await next_step()
            await proceed_signal.wait()


async def test_recovery_uses_transaction_options(temporal, ledger):
    reports = []

    @step
    async def page_operator(report: Report) -> None:
        reports.append(report)

    BookingWorkflow.steps = steps = define_steps(ledger)
    retry = Retry(attempts=float("inf"), unless=OSError)
    BookingWorkflow.options = OPTIONS | {"compensation_retry": retry, "dead_letter": page_operator}
    await temporal.start_worker(
        *steps,
        page_operator,
        workflows=[BookingWorkflow],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    handle = sagas.attach(temporal.client, temporal.queue)
    await temporal.client.start_workflow(
        BookingWorkflow.run, id=handle.id, task_queue=temporal.queue
    )
    await wait_for_signal_wait(handle)
    await terminate_workflow(temporal, handle.id)
    await assert_recovery_uses_options(temporal, ledger, handle, attempt_count=1)
    assert [report.status for report in reports] == [Status.COMPENSATION_FAILED]


async def test_recovery_uses_options_of_savepoint_and_nested_saga(temporal, ledger):
    step_a, step_b = define_steps(ledger)

    @saga(compensation_retry=Retry(attempts=2, base=0.01))
    async def book_extras() -> None:
        async with savepoint(keep_compensating=True):
            await step_b()

    @saga
    async def place_order() -> None:
        await step_a()
        await book_extras()
        await proceed_signal.wait()

    handle = await start_and_terminate_saga(temporal, place_order)
    with pytest.raises(Stuck):
        await handle.recover()
    await ledger.wait_for_entry("compensate A")
    assert ledger.log.count(">compensate B") == 2
