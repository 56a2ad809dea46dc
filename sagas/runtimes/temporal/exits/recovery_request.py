"""Lets a client without the payload codec have a worker start the recovery of a run.

The request is a workflow without payloads. Its id names the run, and the identity of its start
request is the operator and the reason.
"""

from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from sagas.definitions.saga_ids import get_recovered_run_id, get_recovered_saga_id
from sagas.definitions.status import Status
from sagas.runtimes.temporal.exits.lock import start_bare_workflow
from sagas.runtimes.temporal.exits.recover import start_recovery
from sagas.runtimes.temporal.exits.run_state import RunState
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.lookup import fetch_run_snapshot
from sagas.runtimes.temporal.history.read_errors import describe_read_error
from sagas.runtimes.temporal.throttling import get_retrying_client

_MAX_IDENTITY_BYTES = 250
_TIMEOUT = timedelta(minutes=2)


async def request_recovery(client: Client, state: RunState, operator: str, reason: str) -> None:
    """Start the request for the run in `state`. It fails if the run cannot be recovered."""
    identity = f"{operator}: {reason}".encode()[:_MAX_IDENTITY_BYTES].decode(errors="ignore")
    await start_bare_workflow(
        client,
        names.RECOVERY_REQUEST_WORKFLOW,
        names.get_recovery_request_id(state.saga_id, state.run_id),
        task_queue=state.latest.task_queue,
        identity=identity,
    )


@workflow.defn(name=names.RECOVERY_REQUEST_WORKFLOW)
class RecoveryRequestWorkflow:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_local_activity(
            names.START_RECOVERY_ACTIVITY, start_to_close_timeout=_TIMEOUT
        )


@activity.defn(name=names.START_RECOVERY_ACTIVITY)
async def start_requested_recovery() -> None:
    client, info = get_retrying_client(activity.client()), activity.info()
    assert info.workflow_id
    try:
        request = client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
        event = await anext(request.fetch_history_events())
        identity = event.workflow_execution_started_event_attributes.identity
        operator, _, reason = identity.partition(": ")
        saga_id = get_recovered_saga_id(info.workflow_id)
        run_id = get_recovered_run_id(info.workflow_id)
        snapshot = await fetch_run_snapshot(client, saga_id, run_id)
        if snapshot.report.status is Status.INTERRUPTED and snapshot.histories[0].run_id == run_id:
            await start_recovery(client, snapshot, operator, reason)
    except Exception as error:
        message = describe_read_error(error)
        raise ApplicationError(message, type="Refused", non_retryable=True) from None
