"""Requests that an operator sends with Temporal's own tools, retried across server restarts."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

import sagas

_RETRY_TIMEOUT = 600.0


async def retry_rpc[T](send_request: Callable[[], Awaitable[T]]) -> T:
    """Retry `send_request` on `RPCError`, as a client would while the server is unavailable."""
    async with asyncio.timeout(_RETRY_TIMEOUT):
        while True:
            try:
                return await send_request()
            except RPCError as error:
                if error.status is RPCStatusCode.INVALID_ARGUMENT:
                    raise
                await asyncio.sleep(0.5)


async def connect_with_plugin(address: str) -> Client:
    """Connect to `address` with `sagas.Plugin`, and wait until its namespace exists."""
    # Not `sagas.connect()`: the environment may configure another server's namespace and keys.
    async with asyncio.timeout(_RETRY_TIMEOUT):
        while True:
            with suppress(RuntimeError, RPCError):
                client = await Client.connect(
                    address, data_converter=pydantic_data_converter, plugins=[sagas.Plugin()]
                )
                await client.count_workflows()
                return client
            await asyncio.sleep(0.2)


async def cancel_workflow(client: Client, workflow_id: str) -> bool:
    """Request cancellation. Return False if the workflow has closed."""
    return await _send_unless_closed(client.get_workflow_handle(workflow_id).cancel)


async def terminate_workflow(client: Client, workflow_id: str) -> bool:
    """Terminate the workflow. Return False if it had closed in another way."""
    handle = client.get_workflow_handle(workflow_id)
    await _send_unless_closed(handle.terminate)
    return (await retry_rpc(handle.describe)).status is WorkflowExecutionStatus.TERMINATED


async def restart_workflow(client: Client, workflow_id: str, argument: object) -> bool:
    """Start `workflow_id` again with the SDK. Return False unless its latest run is terminated."""
    handle = client.get_workflow_handle(workflow_id)
    terminated_run = await retry_rpc(handle.describe)
    if terminated_run.status is not WorkflowExecutionStatus.TERMINATED:
        return False

    async def start_once() -> None:
        if (await handle.describe()).run_id == terminated_run.run_id:
            await client.start_workflow(
                terminated_run.workflow_type,
                argument,
                id=workflow_id,
                task_queue=terminated_run.task_queue,
            )

    with suppress(WorkflowAlreadyStartedError):
        await retry_rpc(start_once)
    return True


async def reset_workflow(client: Client, workflow_id: str, fraction: float) -> bool:
    """Reset the latest run. Return False if it has not completed a workflow task.

    `fraction` selects the reset point among the completed workflow tasks: 0 is the first.
    """
    run_id = (await retry_rpc(client.get_workflow_handle(workflow_id).describe)).run_id
    history = await retry_rpc(client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history)
    event_ids = [
        event.event_id
        for event in history.events
        if event.HasField("workflow_task_completed_event_attributes")
    ]
    if not event_ids:
        return False
    request = ResetWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
        workflow_task_finish_event_id=event_ids[int(fraction * len(event_ids))],
        request_id=str(uuid.uuid4()),
        reason="fault injection",
    )
    await retry_rpc(lambda: client.workflow_service.reset_workflow_execution(request))
    return True


async def _send_unless_closed(send_request: Callable[[], Awaitable[object]]) -> bool:
    async def send_once() -> bool:
        try:
            await send_request()
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True

    return await retry_rpc(send_once)
