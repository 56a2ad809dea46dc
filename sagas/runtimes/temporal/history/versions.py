"""Reads the worker deployment versions of runs and task queues."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from google.protobuf.field_mask_pb2 import FieldMask
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingWorkflowTaskState, TaskQueueType, VersioningBehavior
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import VersioningOverride, WorkflowExecutionOptions
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    DescribeTaskQueueResponse,
    UpdateWorkflowExecutionOptionsRequest,
)
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import PinnedVersioningOverride, WorkerDeploymentVersion
from temporalio.service import RPCError, RPCStatusCode

from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.throttling import retry_throttled

# The server lists a poller for five minutes. A live worker renews its long poll every minute.
_MAX_POLLER_AGE_SECONDS = 90
FIRST_TASK_TIMEOUT = 10.0
_FIRST_TASK_POLL_INTERVAL = 0.25
_RPC_TIMEOUT = timedelta(seconds=30)


def get_pinned_version(run: WorkflowExecutionDescription) -> WorkerDeploymentVersion | None:
    """Return the version that `run` is pinned to, or `None` if it follows the current version."""
    info = run.raw_description.workflow_execution_info.versioning_info
    override = info.versioning_override
    if override.HasField("pinned"):
        version = override.pinned.version
    elif not override.ByteSize() and info.behavior == VersioningBehavior.VERSIONING_BEHAVIOR_PINNED:
        version = info.deployment_version
    else:
        return None
    return WorkerDeploymentVersion(version.deployment_name, version.build_id)


async def fetch_versioning_override(
    client: Client, workflow_id: str, run_id: str
) -> PinnedVersioningOverride | None:
    """Return the `versioning_override` of a workflow that takes over the closed run `run_id`.

    The run's own version has its compensations. A closed run does not keep that version from
    draining, so if it has no worker left, the result is `None`, which selects the current version.
    A worker that has just stopped is still listed, so call `unpin_if_unserved` after the start.
    """
    run = await describe_workflow(client, workflow_id, run_id)
    if run is None or (version := get_pinned_version(run)) is None:
        return None
    description = await describe_task_queue(client, run.task_queue, retry=True)
    has_poller = any(
        poller.deployment_options.deployment_name == version.deployment_name
        and poller.deployment_options.build_id == version.build_id
        and time.time() - poller.last_access_time.seconds < _MAX_POLLER_AGE_SECONDS
        for poller in description.pollers
    )
    return PinnedVersioningOverride(version) if has_poller else None


async def unpin_if_unserved(client: Client, workflow_id: str) -> None:
    """Remove the workflow's override if no worker takes its first task in `FIRST_TASK_TIMEOUT`."""
    await _override_if_unserved(
        client, workflow_id, None, _is_waiting_for_pinned_version, WorkflowExecutionOptions()
    )


async def upgrade_if_unserved(client: Client, workflow_id: str, run_id: str) -> None:
    """Move a resumed run to the current version if its own takes no task in the same timeout."""
    first_length = 0

    def is_waiting(run: WorkflowExecutionDescription) -> bool:
        nonlocal first_length
        first_length, task = (
            first_length or run.history_length,
            run.raw_description.pending_workflow_task,
        )
        is_scheduled = task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
        return is_scheduled and run.history_length == first_length and bool(get_pinned_version(run))

    options = WorkflowExecutionOptions(versioning_override=VersioningOverride(auto_upgrade=True))
    await _override_if_unserved(client, workflow_id, run_id, is_waiting, options)


async def _override_if_unserved(
    client: Client,
    workflow_id: str,
    run_id: str | None,
    is_waiting: Callable[[WorkflowExecutionDescription], bool],
    options: WorkflowExecutionOptions,
) -> None:
    for poll_count in range(int(FIRST_TASK_TIMEOUT / _FIRST_TASK_POLL_INTERVAL) + 1):
        await asyncio.sleep(_FIRST_TASK_POLL_INTERVAL if poll_count else 0)
        run = await describe_workflow(client, workflow_id, run_id)
        if run is None or not is_waiting(run):
            return
    request = UpdateWorkflowExecutionOptionsRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id or ""),
        workflow_execution_options=options,
        update_mask=FieldMask(paths=["versioning_override"]),
    )
    try:
        await client.workflow_service.update_workflow_execution_options(request, retry=True)
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise


def _is_waiting_for_pinned_version(run: WorkflowExecutionDescription) -> bool:
    # The history has only the start and the scheduled task until a worker takes that task.
    info = run.raw_description.workflow_execution_info
    return run.history_length <= 2 and info.versioning_info.versioning_override.HasField("pinned")


async def describe_task_queue(
    client: Client, task_queue: str, *, retry: bool = False
) -> DescribeTaskQueueResponse:
    """Return the workflow pollers of `task_queue`, and its current and ramping versions."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    service = client.workflow_service
    send_request = partial(service.describe_task_queue, request, retry=retry, timeout=_RPC_TIMEOUT)
    return await (retry_throttled(send_request) if retry else send_request())
