"""What clients report while a lost workflow task may have run local steps."""

from contextlib import suppress

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.workflowservice.v1 import RespondWorkflowTaskFailedRequest
from temporalio.service import RPCError

from sagas import Status, Stuck
from sagas.cli.causes import CauseReader
from sagas.client.cancellation import wait_for_cancellation
from sagas.client.find import find
from sagas.runtimes.temporal.history.lookup import fetch_latest_snapshot
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import define_sequence
from tests.temporal.test_recovery import terminate_workflow, wait_for_listed_statuses
from tests.temporal.test_resume import poll_workflow_task


async def lose_workflow_task(temporal):
    request = RespondWorkflowTaskFailedRequest(
        namespace=temporal.client.namespace,
        task_token=await poll_workflow_task(temporal),
        cause=WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_STICKY_TASK_QUEUE,
    )
    with suppress(RPCError):  # The task has timed out, which also loses it.
        await temporal.client.workflow_service.respond_workflow_task_failed(request)


async def test_cancel_promises_no_rollback_until_a_lost_task_is_retried(temporal, ledger):
    """The retry of the task continues a local pivot step that the history does not show."""
    order_saga = define_sequence(ledger.define_step("A"), local=True)
    handle = await temporal.start_saga(order_saga, serve=False)
    await lose_workflow_task(temporal)
    await temporal.client.get_workflow_handle(handle.id).cancel()
    snapshots = [await fetch_latest_snapshot(temporal.client, handle.id)]

    async def fetch_after_retry():
        if len(snapshots) == 1:
            await temporal.start_worker(order_saga)
        snapshots.append(await fetch_latest_snapshot(temporal.client, handle.id))
        return snapshots[-1]

    assert await wait_for_cancellation(snapshots[0], fetch_after_retry)
    assert not snapshots[-1].latest.is_last_task_lost


async def test_list_gives_the_cause_of_a_stuck_recovery_of_an_earlier_run(temporal, ledger):
    order_saga = define_sequence(ledger.define_step("A"), local=True)
    handle = await temporal.start_saga(order_saga, serve=False)
    await lose_workflow_task(temporal)
    await terminate_workflow(temporal, handle.id)
    await temporal.start_worker(order_saga)
    await temporal.client.execute_workflow(order_saga.name, id=handle.id, task_queue=temporal.queue)
    await wait_for_report(handle, Status.INTERRUPTED)
    await handle.recover(wait=False)
    await wait_for_error(Stuck, handle)
    await wait_for_listed_statuses(temporal, handle, [Status.STUCK], needs_person=True)
    listed = [row async for row in find(temporal.client, Status.STUCK) if row.id == handle.id]
    (cause,) = await CauseReader(temporal.client).read_causes(listed)
    assert str(cause) == "unaccounted side effects" and "was lost" in cause.message
