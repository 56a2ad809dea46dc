"""The exits of a `BLOCKED` saga: a new workflow task, a rollback from its history, termination."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.client import Client

from sagas.client.handle import MAX_REASON_LENGTH, get_operator
from sagas.client.pollers import require_worker
from sagas.client.requests import WorkflowClosedError, get_run_handle, send_request
from sagas.definitions.errors import Refused
from sagas.definitions.serialization import NULL
from sagas.definitions.status import Status
from sagas.engine.events import IncidentRepaired
from sagas.runtimes.temporal.exits.recover import start_recovery
from sagas.runtimes.temporal.history.exit_rules import may_have_pivoted
from sagas.runtimes.temporal.history.lookup import fetch_run_snapshot
from sagas.runtimes.temporal.history.names import RETRY_TASK_SIGNAL
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.history.schema import REPAIR
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot

# A worker drops a task that fails repeatedly, and the server retries it when it times out. From the
# fourth attempt that timeout grows, up to ten minutes. Signals wait in a buffer meanwhile, and the
# server fails a started task early only if that buffer exceeds 100 events.
_MAX_BUFFERED_EVENTS = 100
_MAX_ATTEMPT_WITHOUT_BACKOFF = 3
_DEFAULT_TASK_TIMEOUT = timedelta(seconds=10)
_SIGNALS_PER_BATCH = 10
# The server refuses signals after 10,000, and the application may need some.
_MAX_SIGNAL_COUNT = 2_000
_OUTCOME_TIMEOUT, _CHECK_INTERVAL = 15.0, 0.5


async def retry_workflow_task(
    client: Client, snapshot: SagaSnapshot, repair: IncidentRepaired
) -> None:
    """Make the server schedule a new workflow task, and wait up to 15 s for its outcome."""
    run = snapshot.latest
    if run.signal_count >= _MAX_SIGNAL_COUNT:
        raise Refused(
            f"saga {snapshot.report.id!r} has received {run.signal_count:,} signals, too many for "
            "retry; it continues within ten minutes of a deploy of fixed code"
        )
    await require_worker(client, run)
    workflow = get_run_handle(client, run)

    async def fetch_delayed_task_time() -> int | None:
        """Return when the pending task started, if its timeout is longer than the default."""
        description = (await workflow.describe()).raw_description
        task, config = description.pending_workflow_task, description.execution_config
        has_long_timeout = (
            config.default_workflow_task_timeout.ToTimedelta() > _DEFAULT_TASK_TIMEOUT
        )
        if task.state != PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED:
            return None
        is_delayed = task.attempt > (1 if has_long_timeout else _MAX_ATTEMPT_WITHOUT_BACKOFF)
        return task.started_time.ToNanoseconds() if is_delayed else None

    with suppress(WorkflowClosedError):
        await send_request(workflow.signal(RETRY_TASK_SIGNAL, REPAIR.to_payload(repair)))
        started_at = await fetch_delayed_task_time()
        for _ in range(_MAX_BUFFERED_EVENTS // _SIGNALS_PER_BATCH):
            if started_at is None or await fetch_delayed_task_time() != started_at:
                break
            for _ in range(_SIGNALS_PER_BATCH):
                await send_request(workflow.signal(RETRY_TASK_SIGNAL, wrap_json(NULL)))
    # The server records no event if the worker drops the new task too.
    deadline = time.monotonic() + _OUTCOME_TIMEOUT
    while time.monotonic() < deadline:
        current = await _refresh_snapshot(client, snapshot)
        has_failed_again = current.latest.lost_task_event_id > run.lost_task_event_id
        if has_failed_again or current.report.status is not Status.BLOCKED:
            return
        await asyncio.sleep(_CHECK_INTERVAL)


def validate_forced_cancel(snapshot: SagaSnapshot) -> None:
    """Raise `Refused` unless the saga is `BLOCKED` before its pivot, or its rollback has begun."""
    report = snapshot.report
    if report.status is not Status.BLOCKED and not snapshot.was_interrupted:
        raise Refused(
            f"cancel --force requires status BLOCKED; saga {report.id!r} is {report.status}"
        )
    if may_have_pivoted(snapshot):
        next_command = "resume it"
        if report.status is Status.BLOCKED:
            next_command = "deploy fixed code and use retry, or close it with abandon"
        raise Refused(
            f"saga {report.id!r} is at or past its pivot, so it cannot roll back; {next_command}"
        )


async def force_rollback(client: Client, snapshot: SagaSnapshot, reason: str) -> bool:
    """Terminate a `BLOCKED` saga and start its recovery. Repeating this completes a partial call.

    Returns:
        Whether the recovery removes every side effect of the saga.
    """
    validate_forced_cancel(snapshot)
    if snapshot.report.status is Status.BLOCKED:
        await _terminate_run(client, snapshot, "cancel --force", get_operator(), reason)
        snapshot = await _refresh_snapshot(client, snapshot)
    # Fixed code may have closed the saga or passed its pivot before the termination.
    if snapshot.report.status is Status.INTERRUPTED:
        await start_recovery(client, snapshot, get_operator(), reason[:MAX_REASON_LENGTH])
    elif snapshot.report.status is Status.COMPLETED:
        return False
    is_final = snapshot.report.pivoted or snapshot.report.committed_transactions
    return not (snapshot.histories[0].has_earlier_effects or is_final)


def validate_blocked_abandon(snapshot: SagaSnapshot) -> None:
    """Raise `Refused` if the `BLOCKED` saga can still roll back."""
    if not may_have_pivoted(snapshot):
        raise Refused(
            f"saga {snapshot.report.id!r} is BLOCKED before its pivot; deploy fixed code and use "
            "retry, or roll it back with cancel --force"
        )


async def abandon_blocked_saga(
    client: Client, snapshot: SagaSnapshot, repair: IncidentRepaired
) -> None:
    """Terminate a saga that is `BLOCKED` at or past its pivot, whose code cannot close it."""
    validate_blocked_abandon(snapshot)
    await _terminate_run(client, snapshot, repair.action, repair.operator, repair.reason)


async def _terminate_run(
    client: Client, snapshot: SagaSnapshot, command: str, operator: str, reason: str
) -> None:
    message = f"{command} by {operator}: {reason[:MAX_REASON_LENGTH]}".removesuffix(": ")
    with suppress(WorkflowClosedError):
        await send_request(get_run_handle(client, snapshot.latest).terminate(reason=message))


async def _refresh_snapshot(client: Client, snapshot: SagaSnapshot) -> SagaSnapshot:
    return await fetch_run_snapshot(client, snapshot.report.id, snapshot.histories[0].run_id)
