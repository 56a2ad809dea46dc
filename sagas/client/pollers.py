"""Detection of the workers that poll a task queue."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest, ResetStickyTaskQueueRequest
from temporalio.client import Client, WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import Unreachable
from sagas.definitions.serialization import NULL
from sagas.runtimes.temporal.history.names import CHECK_SIGNAL_QUERY
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.history.reader import RunHistory

WORKFLOW_QUEUE = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW
ACTIVITY_QUEUE = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY

# A long poll lasts one minute, and the server lists a stopped worker for five minutes.
_MAX_POLLER_AGE = timedelta(seconds=75)
# A worker may be starting, or reconnecting after a server restart. The wait is a number of checks
# instead of a deadline, so that a pause of this process is not mistaken for a missing worker.
_CHECK_COUNT, _CHECK_INTERVAL = 20, 0.25
_STICKY_QUERY_TIMEOUT = 1.0


async def list_pollers(
    client: Client, task_queue: str, queue_type: TaskQueueType.ValueType
) -> list[str] | None:
    """Return the identities of the recent pollers of `task_queue`, or None if access is denied."""
    access_times = await _fetch_access_times(client, task_queue, queue_type)
    if access_times is None:
        return None
    cutoff = datetime.now(UTC) - _MAX_POLLER_AGE
    return sorted(
        identity for identity, accessed_at in access_times.items() if accessed_at > cutoff
    )


def format_no_pollers(task_queue: str) -> str:
    return f"no worker polls task queue {task_queue!r}"


def build_no_worker_error(task_queue: str) -> Unreachable:
    return Unreachable(
        f"{format_no_pollers(task_queue)}, so nothing was changed; start a worker and try again"
    )


async def wait_for_poller(client: Client, task_queue: str) -> bool:
    """Return False if `task_queue` has no recent poller, and gets none within five seconds."""
    for _ in range(_CHECK_COUNT):
        if await list_pollers(client, task_queue, WORKFLOW_QUEUE) != []:
            return True
        await asyncio.sleep(_CHECK_INTERVAL)
    return False


async def require_worker(client: Client, run: RunHistory) -> None:
    """Raise `Unreachable` within seconds unless a worker is alive to process `run`.

    A worker that has just stopped has the same access time as an idle one. So this sends a query,
    which a live worker either answers or follows with a new poll.
    """
    if not await wait_for_poller(client, run.task_queue):
        raise build_no_worker_error(run.task_queue)
    if run.task_failure:
        return  # The server does not deliver queries to a workflow whose task is failing.
    queries = [asyncio.create_task(_send_query(client, run))]
    try:
        if (await asyncio.wait(queries, timeout=_STICKY_QUERY_TIMEOUT))[0]:
            return
        access_times = await _fetch_access_times(client, run.task_queue, WORKFLOW_QUEUE)
        if access_times is None:
            return
        # The query may be waiting for a stopped worker that had the workflow in its cache.
        execution = WorkflowExecution(workflow_id=run.workflow_id, run_id=run.run_id)
        request = ResetStickyTaskQueueRequest(namespace=client.namespace, execution=execution)
        with suppress(RPCError):
            await client.workflow_service.reset_sticky_task_queue(request)
        queries.append(asyncio.create_task(_send_query(client, run)))
        for _ in range(_CHECK_COUNT):
            answered, _ = await asyncio.wait(
                queries, timeout=_CHECK_INTERVAL, return_when=asyncio.FIRST_COMPLETED
            )
            latest_times = await _fetch_access_times(client, run.task_queue, WORKFLOW_QUEUE)
            if answered or (latest_times or {}).items() - access_times.items():
                return
        raise build_no_worker_error(run.task_queue)
    finally:
        for query in queries:
            query.cancel()


async def _send_query(client: Client, run: RunHistory) -> None:
    """Return when the query is answered or refused. The repair itself reports a refusal."""
    workflow = client.get_workflow_handle(run.workflow_id, run_id=run.run_id)
    args: list[Any] = ["", wrap_json(NULL)]
    with suppress(RPCError, WorkflowQueryFailedError, WorkflowQueryRejectedError):
        await workflow.query(CHECK_SIGNAL_QUERY, args=args, result_type=RawValue)


async def _fetch_access_times(
    client: Client, task_queue: str, queue_type: TaskQueueType.ValueType
) -> dict[str, datetime] | None:
    """Return the time of each worker's last poll by its identity, or None if access is denied."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=queue_type,
    )
    try:
        response = await client.workflow_service.describe_task_queue(request, retry=True)
    except RPCError as error:
        if error.status is RPCStatusCode.PERMISSION_DENIED:
            return None
        raise
    return {poller.identity: poller.last_access_time.ToDatetime(UTC) for poller in response.pollers}
