"""What the requests that change a saga on Temporal have in common."""

from collections.abc import Awaitable
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from sagas.runtimes.temporal.history.reader import RunHistory


class WorkflowClosedError(Exception):
    """The workflow closed before the request reached it."""


async def send_request[T](request: Awaitable[T]) -> T:
    """Return the response to `request`, or raise `WorkflowClosedError`."""
    try:
        return await request
    except RPCError as error:
        if error.status is RPCStatusCode.NOT_FOUND:
            raise WorkflowClosedError from None
        raise


def get_run_handle(client: Client, run: RunHistory) -> WorkflowHandle[Any, Any]:
    return client.get_workflow_handle(run.workflow_id, run_id=run.run_id)
