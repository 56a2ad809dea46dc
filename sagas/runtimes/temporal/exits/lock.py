"""Lets one operator at a time choose the exit of a closed run.

The lock is a workflow that no worker runs: Temporal allows one open run of its id. Its execution
timeout releases the lock of a client that has crashed.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from uuid import uuid4

from temporalio.api.common.v1 import Payload, Payloads, WorkflowType
from temporalio.api.enums.v1 import WorkflowIdReusePolicy
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import Refused, Unreachable
from sagas.runtimes.temporal.exits.run_state import RunState, fetch_run_state
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.polling import PollBackoff

_LEASE_SECONDS = 60.0
_MAX_HOLD_SECONDS = 45.0


@asynccontextmanager
async def lock_run(client: Client, saga_id: str, run_id: str) -> AsyncIterator[RunState]:
    """Hold the lock of `saga_id`, and yield the state that run `run_id` has under the lock."""
    lock_id, backoff = names.get_exit_lock_id(saga_id), PollBackoff()
    while not (
        lock_run_id := await start_bare_workflow(
            client, names.EXIT_LOCK_WORKFLOW, lock_id, timeout=_LEASE_SECONDS
        )
    ):
        await backoff.sleep()
    try:
        async with asyncio.timeout(_MAX_HOLD_SECONDS):
            yield await fetch_run_state(client, saga_id, run_id)
    except TimeoutError:
        raise Unreachable(
            f"the server did not apply the change to saga {saga_id!r} in {_MAX_HOLD_SECONDS:g} s; "
            "try again"
        ) from None
    finally:
        with suppress(RPCError):  # The lease expires.
            lock = client.get_workflow_handle(lock_id, run_id=lock_run_id)
            await lock.terminate(reason="the lock was released")


def check_not_acknowledged(saga_id: str, verb: str, *, is_acknowledged: bool) -> None:
    if is_acknowledged:
        raise Refused(
            f"an operator has acknowledged saga {saga_id!r} as corrected manually, so {verb} could "
            "apply its side effects twice"
        )


async def start_bare_workflow(
    client: Client,
    workflow_type: str,
    workflow_id: str,
    *,
    timeout: float = 0,
    task_queue: str = names.UNPOLLED_TASK_QUEUE,
    identity: str = "",
    args: Sequence[Payload] = (),
) -> str | None:
    """Start a workflow with the encoded `args`. Return its run id, or `None` if its id is open."""
    # The service call bypasses the client's interceptors, which would trace this as a saga.
    request = StartWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_id=workflow_id,
        workflow_type=WorkflowType(name=workflow_type),
        task_queue=TaskQueue(name=task_queue),
        input=Payloads(payloads=args) if args else None,
        identity=identity or client.identity,
        request_id=str(uuid4()),
        workflow_id_reuse_policy=WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE,
    )
    request.workflow_execution_timeout.FromTimedelta(timedelta(seconds=timeout))
    try:
        return (await client.workflow_service.start_workflow_execution(request, retry=True)).run_id
    except RPCError as error:
        if error.status is RPCStatusCode.ALREADY_EXISTS:
            return None
        raise
