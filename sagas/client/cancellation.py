"""Cancels a saga on Temporal, and determines whether it rolls back."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from temporalio.client import WorkflowHandle

from sagas.client.requests import WorkflowClosedError, send_request
from sagas.client.saga_errors import build_saga_error
from sagas.definitions.errors import Refused
from sagas.definitions.report import has_passed_own_pivot, is_completed_by_cancellation
from sagas.definitions.status import Status
from sagas.engine.reconciliation import LOST_TASK_REASON, LOST_TASK_SUFFIX
from sagas.runtimes.temporal.history.lost_tasks import find_rollback
from sagas.runtimes.temporal.history.run_history import RunHistory
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot
from sagas.runtimes.temporal.polling import PollBackoff


async def request_cancellation(
    workflow: WorkflowHandle[Any, Any], snapshot: SagaSnapshot, reason: str
) -> None:
    """Record the cancellation, unless it is too late. This needs no worker."""
    report = snapshot.report
    if report.status is Status.INTERRUPTED:
        raise Refused(f"saga {report.id!r} is INTERRUPTED, so it has closed; use recover")
    if not has_passed_own_pivot(report) and snapshot.histories[0].closed_at is None:
        with suppress(WorkflowClosedError):
            await send_request(workflow.cancel(reason=reason))


async def wait_for_cancellation(
    snapshot: SagaSnapshot, fetch_snapshot: Callable[[], Awaitable[SagaSnapshot]]
) -> bool:
    """Return whether the saga rolls back. `snapshot` was read before `request_cancellation`."""
    first_run_id, backoff, is_current = snapshot.histories[0].run_id, PollBackoff(), False
    while True:
        report, saga_run = snapshot.report, snapshot.histories[0]
        if saga_run.run_id != first_run_id and not saga_run.is_cancel_requested:
            return False  # The request reached a run that passed its pivot and continued.
        if has_passed_own_pivot(report) or report.status is Status.COMPLETED:
            return is_completed_by_cancellation(report)
        # Once the request is recorded, only a pivot step in flight can still pass the pivot.
        # A local pivot step appears in the history only when a workflow task completes after it.
        may_run_local_step = (
            saga_run.is_task_in_flight or saga_run.is_last_task_lost or _may_repeat_steps(saga_run)
        )
        is_cancel_recorded = saga_run.is_cancel_requested and not may_run_local_step
        is_closing = saga_run.closed_at is not None or find_rollback(saga_run.events) is not None
        # The server buffers the request for as long as it delays a failing task.
        is_blocked = is_current and report.status is Status.BLOCKED
        if report.undecided or _has_unknown_local_steps(snapshot, is_blocked=is_blocked):
            if report.status.needs_person:
                cause = snapshot.cause.to_exception() if snapshot.cause else None
                raise build_saga_error(report, cause)
        elif is_cancel_recorded or is_closing or is_blocked or report.status is Status.COMPENSATING:
            return not saga_run.has_earlier_effects
        await backoff.sleep()
        snapshot, is_current = await fetch_snapshot(), True


def _may_repeat_steps(run: RunHistory) -> bool:
    """Return whether the saga may repeat the steps of a lost task before it applies the request."""
    return not all(task.follows_cancellation for task in run.get_lost_tasks())


def _has_unknown_local_steps(snapshot: SagaSnapshot, *, is_blocked: bool) -> bool:
    """Return whether unrecorded local steps, which may include the pivot step, need an operator."""
    report, run = snapshot.report, snapshot.histories[0]
    if any(
        incident.reason.startswith(LOST_TASK_REASON) or incident.reason.endswith(LOST_TASK_SUFFIX)
        for incident in report.incidents
    ):
        return True
    if not _may_repeat_steps(run) or find_rollback(run.events):
        return False
    if is_blocked:  # Unless a defect is recorded, its tasks only time out, and a retry may succeed.
        return all(task.is_repeatable for task in run.get_lost_tasks())
    is_closed_early = run.closed_at is not None and report.status.needs_person
    return is_closed_early or any(incident.call is None for incident in report.incidents)
