"""Continues a closed saga in a new run, through a Temporal reset, which keeps its keys."""

import asyncio
import time
from contextlib import suppress
from uuid import uuid4

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import Refused
from sagas.definitions.report import ExitAction, RepairAction
from sagas.engine.events import to_datetime
from sagas.engine.settling import MIN_ORPHAN_TIMEOUT
from sagas.runtimes.temporal.exits.lock import check_not_acknowledged, lock_run
from sagas.runtimes.temporal.exits.recover import start_recovery
from sagas.runtimes.temporal.exits.reset_point import ResetPoint, find_reset_point
from sagas.runtimes.temporal.history.exit_records import (
    ExitRecord,
    build_exit_repair,
    format_reset_reason,
)
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot
from sagas.runtimes.temporal.history.versions import upgrade_if_unserved

MAX_ORPHAN_WAIT_SECONDS = 40.0


class TemporarilyRefused(Refused):
    """The saga can be resumed later."""


def select_run_to_resume(snapshots: list[SagaSnapshot]) -> SagaSnapshot | None:
    """Return the most urgent closed run that needs an operator, or `None` if one was resumed.

    Raises:
        Refused: No run can be resumed.
    """
    for snapshot in snapshots:
        if snapshot.report.needs_person and not snapshot.report.status.is_open:
            return snapshot
    report = snapshots[0].report
    check_not_acknowledged(report.id, "resume", is_acknowledged=report.acknowledged)
    exits = [repair.action for repair in report.repairs if isinstance(repair.action, ExitAction)]
    if exits[-1:] == [ExitAction.RESUME] and not report.status.needs_person:
        return None
    hint = "; use retry" if report.status.needs_person else ""
    raise Refused(
        "resume requires status INTERRUPTED, FAILED or COMPENSATION_FAILED; "
        f"saga {report.id!r} is {report.status}{hint}"
    )


async def get_resume_error(client: Client, snapshot: SagaSnapshot) -> str | None:
    """Return why the closed run of `snapshot` can never be resumed, or `None` if it can."""
    try:
        if not snapshot.has_recovery:
            await _plan_reset(client, snapshot)
    except Refused as error:
        return str(error)
    return None


async def resume_run(
    client: Client,
    snapshot: SagaSnapshot,
    operator: str,
    reason: str,
    max_wait: float = MAX_ORPHAN_WAIT_SECONDS,
    *,
    should_roll_back: bool = False,
) -> None:
    """Resume the closed run of `snapshot`, unless another operator has just done so.

    If `should_roll_back`, the new run only repeats the steps of a lost task, and then rolls back.

    Raises:
        TemporarilyRefused: An attempt may run for more than `max_wait` seconds, or the saga id has
            an open run.
        Refused: The run cannot be resumed.
    """
    if snapshot.has_recovery:
        await start_recovery(client, snapshot, operator, reason, is_resumption=True)
        return
    run, point, record = await _plan_reset(client, snapshot)
    record.should_roll_back = should_roll_back
    await _wait_for_orphans(run, max_wait)
    async with lock_run(client, run.workflow_id, run.run_id) as state:
        if state.run_id != run.run_id:
            return
        check_not_acknowledged(run.workflow_id, "resume", is_acknowledged=state.is_acknowledged)
        if state.latest.run_id != snapshot.latest.run_id:
            raise Refused(f"another operator has just recovered saga {run.workflow_id!r}")
        latest = await describe_workflow(client, run.workflow_id)
        if latest and latest.close_time is None:
            raise TemporarilyRefused(
                f"saga {run.workflow_id!r} has the open run {latest.run_id}, which resuming run "
                f"{run.run_id} would terminate; resume it after that run has closed"
            )
        record.repairs.append(
            build_exit_repair(ExitAction.RESUME, run.workflow_type, operator, reason)
        )
        run_id = await _reset_run(client, run, point, record)
    await upgrade_if_unserved(client, run.workflow_id, run_id)


async def _plan_reset(
    client: Client, snapshot: SagaSnapshot
) -> tuple[RunHistory, ResetPoint, ExitRecord]:
    # The snapshot's history may include the calls of earlier runs.
    run = await fetch_run_history(client, snapshot.report.id, snapshot.histories[0].run_id)
    handle = client.get_workflow_handle(run.workflow_id, run_id=run.run_id)
    events = (await handle.fetch_history()).events
    try:
        if run.carried_state.abandonment:
            raise Refused("its workflow has continued as new since the transaction that failed")
        point = find_reset_point(run, events)
    except Refused as error:
        raise Refused(f"saga {run.workflow_id!r} cannot be resumed: {error}") from None
    repairs = [
        repair
        for event_id, record in run.resumptions.items()
        if event_id >= point.event_id
        for repair in record.repairs
    ]
    if point.is_abandoned:
        abandons = [item for item in snapshot.report.repairs if item.action is RepairAction.ABANDON]
        repairs.append(abandons[-1])
    has_lost_task = run.is_last_task_lost or run.lost_task_event_id >= point.event_id
    return run, point, ExitRecord(repairs=repairs, has_lost_task=has_lost_task)


async def _wait_for_orphans(run: RunHistory, max_wait: float) -> None:
    """Wait until the attempts that were in flight when `run` closed have stopped."""
    timeouts = [call.orphan_timeout for call, _ in run.pending_activities.values()]
    if not (timeouts or run.is_last_task_lost):
        return
    assert run.closed_at
    # An attempt is notified of the termination only by its next heartbeat.
    timeout = max([MIN_ORPHAN_TIMEOUT, *timeouts])
    delay = min(run.closed_at + timeout - time.time(), timeout)
    if delay > max_wait:
        stops_at = to_datetime(run.closed_at + timeout).isoformat(timespec="seconds")
        raise TemporarilyRefused(
            f"saga {run.workflow_id!r} has an attempt that may be running until {stops_at}, "
            "when its timeout expires; resume it then"
        )
    await asyncio.sleep(max(delay, 0))


async def _reset_run(client: Client, run: RunHistory, point: ResetPoint, record: ExitRecord) -> str:
    """Return the id of the new run."""
    updates = [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_UPDATE]
    request = ResetWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=run.workflow_id, run_id=run.run_id),
        reason=await format_reset_reason(client, run.workflow_id, record),
        workflow_task_finish_event_id=point.event_id,
        request_id=str(uuid4()),
        reset_reapply_exclude_types=updates if point.is_abandoned else [],
        identity=client.identity,
    )
    try:
        response = await client.workflow_service.reset_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise Refused(f"saga {run.workflow_id!r} cannot be resumed: {error.message}") from None
    if run.is_cancel_requested:  # Temporal does not reapply a request that follows the reset point.
        with suppress(RPCError):
            await client.get_workflow_handle(run.workflow_id, run_id=response.run_id).cancel()
    return response.run_id
