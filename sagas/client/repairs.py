"""Sends an operator's repair to a saga on Temporal."""

import asyncio
from typing import Any

from temporalio.client import (
    Client,
    WorkflowUpdateFailedError,
    WorkflowUpdateHandle,
    WorkflowUpdateRPCTimeoutOrCancelledError,
    WorkflowUpdateStage,
)
from temporalio.service import RPCError, RPCStatusCode

from sagas.client.blocked import abandon_blocked_saga, retry_workflow_task
from sagas.client.pollers import require_worker
from sagas.client.repair_targets import (
    RepairRequest,
    RepairTarget,
    list_repair_targets,
    select_targets,
)
from sagas.client.requests import WorkflowClosedError, get_run_handle, send_request
from sagas.definitions.errors import Refused, Unreachable
from sagas.definitions.report import RepairAction
from sagas.definitions.status import Status
from sagas.engine.active_calls import CallRepair
from sagas.engine.events import IncidentRepaired
from sagas.runtimes.temporal.history.names import REPAIR_CALL_UPDATE, REPAIR_UPDATE
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.history.schema import CALL_REPAIR, REPAIR
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot
from sagas.runtimes.temporal.throttling import throttling_errors

_ACCEPTANCE_TIMEOUT = 30.0
_RETRY_INTERVAL = 1.0


def list_snapshot_targets(snapshot: SagaSnapshot) -> list[RepairTarget]:
    return list_repair_targets(snapshot.report, snapshot.latest.events, snapshot.retrying_calls)


async def send_repair(client: Client, snapshot: SagaSnapshot, request: RepairRequest) -> None:
    """Apply `request` to the saga in `snapshot`. It raises as `Handle.resolve` does."""
    repair = request.repair
    if snapshot.report.status is Status.BLOCKED and request.call is None and not repair.incident_id:
        if repair.action is RepairAction.RETRY:
            return await retry_workflow_task(client, snapshot, repair)
        if repair.action is RepairAction.ABANDON:
            return await abandon_blocked_saga(client, snapshot, repair)
    targets = select_targets(snapshot.report, list_snapshot_targets(snapshot), request)
    child_id = targets[0].incident.child
    run = await fetch_run_history(client, child_id, "") if child_id else snapshot.latest
    await require_worker(client, run)
    for target in targets:
        await _execute_update(client, snapshot.report.id, run, target.build_message(repair))
    return None


async def _execute_update(
    client: Client, saga_id: str, run: RunHistory, message: IncidentRepaired | CallRepair
) -> None:
    if isinstance(message, CallRepair):
        name, payload = REPAIR_CALL_UPDATE, CALL_REPAIR.to_payload(message)
    else:
        name, payload = REPAIR_UPDATE, REPAIR.to_payload(message)
    workflow = get_run_handle(client, run)
    retried_errors: list[RPCError] = []

    async def start_update() -> WorkflowUpdateHandle[Any]:
        stage = WorkflowUpdateStage.ACCEPTED
        while True:
            try:
                return await workflow.start_update(name, payload, wait_for_stage=stage)
            except RPCError as error:
                # The server also refuses updates while an overloaded worker's tasks time out.
                if error.status is not RPCStatusCode.FAILED_PRECONDITION:
                    raise
                if (await fetch_run_history(client, run.workflow_id, run.run_id)).task_failure:
                    raise
            await asyncio.sleep(_RETRY_INTERVAL)

    try:
        async with asyncio.timeout(_ACCEPTANCE_TIMEOUT):
            with throttling_errors.set(retried_errors):
                update = await send_request(start_update())
        # An accepted repair is durable. It may wait for a running attempt, up to its timeout.
        await send_request(update.result())
    except WorkflowUpdateFailedError as error:
        raise Refused(getattr(error.cause, "message", str(error.cause))) from None
    except WorkflowClosedError:
        raise Refused(f"saga {saga_id!r} has closed, so its incident is not open") from None
    except RPCError as error:
        if error.status is not RPCStatusCode.FAILED_PRECONDITION:
            raise
        raise Refused(
            f"the workflow task of saga {saga_id!r} is failing; read its report for the cause"
        ) from None
    except TimeoutError, WorkflowUpdateRPCTimeoutOrCancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from None  # The SDK converts a cancellation.
        problem = f"no worker on task queue {run.task_queue!r} responded; start one"
        if retried_errors:
            problem = (
                f"Temporal throttled the repair for {_ACCEPTANCE_TIMEOUT:g} s "
                f"({retried_errors[-1].message}); reduce the load on the namespace"
            )
        raise Unreachable(
            f"{problem}, then read the report of saga {saga_id!r}, "
            "because the repair may still be applied"
        ) from None
