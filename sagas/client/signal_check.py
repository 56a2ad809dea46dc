"""Asks a saga's worker whether a signal is valid, before the signal is sent."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from functools import partial

from pydantic_core import from_json, to_json
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.serialization import Json
from sagas.runtimes.temporal.history.names import (
    CHECK_SIGNAL_QUERY,
    CHECK_TYPED_SIGNAL_QUERY,
    VERIFY_SIGNAL,
)
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.throttling import is_throttled, retry_throttled

_QUERY_TIMEOUT = timedelta(seconds=3)
# The server lists a stopped worker for five minutes, and each `send` then waits for the timeout.
_TYPED_QUERY_TIMEOUT = timedelta(seconds=1.5)
_POLLER_CHECK_DELAY = 0.25


async def fetch_signal_error(
    client: Client, saga_id: str, name: str, data: Json, *, is_typed: bool
) -> str:
    """Return why the worker refuses the signal, or `""` if it accepts it or does not respond."""
    query = asyncio.create_task(_query_worker(client, saga_id, name, data, is_typed))
    try:
        # Without a worker, the server holds a query until its timeout.
        await asyncio.wait([query], timeout=_POLLER_CHECK_DELAY)
        message = await query if query.done() or await _may_have_worker(client, saga_id) else None
    finally:
        query.cancel()
    if message is None:
        # If the next worker's code has renamed the signal, this makes it block the saga.
        try:
            await client.get_workflow_handle(saga_id).signal(
                VERIFY_SIGNAL, wrap_json(to_json(name))
            )
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
    return message or ""


async def _query_worker(
    client: Client, saga_id: str, name: str, data: Json, is_typed: bool
) -> str | None:
    """Return the worker's error message; `""` for a valid signal; `None` for no response."""
    query_name = CHECK_TYPED_SIGNAL_QUERY if is_typed else CHECK_SIGNAL_QUERY
    send_query = partial(
        client.get_workflow_handle(saga_id).query,
        query_name,
        args=[name, wrap_json(data)],
        result_type=RawValue,
        rpc_timeout=_TYPED_QUERY_TIMEOUT if is_typed else _QUERY_TIMEOUT,
    )
    try:
        response: RawValue = await retry_throttled(send_query)
    except WorkflowQueryFailedError, WorkflowQueryRejectedError:
        return None
    except RPCError as error:
        if is_throttled(error):
            raise
        return None
    # The response may be encoded by another codec, or come from a dynamic query handler.
    with suppress(ValueError):
        match from_json(response.payload.data):
            case {"signal_error": str(message)}:
                return message
            case str(message) if not is_typed:
                return message
    return None


async def _may_have_worker(client: Client, saga_id: str) -> bool:
    with suppress(RPCError):
        description = await client.get_workflow_handle(saga_id).describe()
        request = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=description.task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        return bool((await client.workflow_service.describe_task_queue(request)).pollers)
    return True
