"""The state of a saga, from the history of its run and of any recoveries of that run."""

from bisect import insort
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client, WorkflowExecutionDescription

from sagas.definitions.errors import NotFound
from sagas.definitions.report import ExitAction, Phase, RepairAction, Report, StepReport, StepState
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.status import Status
from sagas.engine.active_calls import RetryingCall
from sagas.engine.child_incidents import get_original_incident_id
from sagas.engine.events import CallStarted, IncidentRepaired, SagaClosed, to_datetime
from sagas.engine.failures import Failure
from sagas.engine.report_builder import ReportBuilder, build_repair
from sagas.engine.stack import PAGE_COMPENSATION_NAME, CompensationStack
from sagas.engine.state import SagaState, derive_status
from sagas.runtimes.temporal.history.exit_records import build_exit_repair, fetch_acknowledgement
from sagas.runtimes.temporal.history.failure_conversion import decode_failure
from sagas.runtimes.temporal.history.names import NOT_COMPENSABLE_ERROR_TYPE
from sagas.runtimes.temporal.history.reader import (
    RunHistory,
    build_not_found_error,
    fetch_run_history,
)
from sagas.runtimes.temporal.history.rollback_details import copy_times
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.schema import RECOVERY_INPUT, RecoveryInput
from sagas.runtimes.temporal.history.visibility import has_reported_problems

# The attempt at which the server sets `TemporalReportedProblems`, unless that is disabled.
_BLOCKED_TASK_ATTEMPT = 5
_UNRECORDED_TASK_FAILURE = Failure(
    "Blocked",
    "its workflow task keeps failing or timing out, and Temporal recorded only a timeout; "
    "the cause is in the worker's log",
)


@dataclass(slots=True)
class SagaSnapshot:
    histories: list[RunHistory]
    """The saga's run, then the runs of its recovery, oldest first."""
    report: Report
    cause: Failure | None
    stack: CompensationStack
    description: WorkflowExecutionDescription | None = None
    """The description of `latest`."""
    is_earlier_run: bool = False
    """Whether the saga id has a later run, which does not account for this one."""
    retrying_calls: list[RetryingCall] = field(default_factory=list)

    @property
    def latest(self) -> RunHistory:
        return self.histories[-1]

    @property
    def has_recovery(self) -> bool:
        """Whether a recovery is open or has begun to compensate. A refused one does not count."""
        return any(run.closed_at is None or len(run.events) > 1 for run in self.histories[1:])

    @property
    def has_completed(self) -> bool:
        """Whether the saga's own run completed, whatever a compensation has done since."""
        run = self.histories[0]
        return bool(run.result) and build_snapshot([run]).report.status is Status.COMPLETED

    @property
    def was_interrupted(self) -> bool:
        """Whether the saga is `INTERRUPTED`, or has a recovery."""
        return self.report.status is Status.INTERRUPTED or len(self.histories) > 1


async def fetch_snapshot(client: Client, saga_id: str, run_id: str | None = None) -> SagaSnapshot:
    """Return the snapshot of one run alone, by default the latest, or raise `NotFound`."""
    description = await describe_workflow(client, saga_id, run_id)
    if description is None:
        raise build_not_found_error(client, saga_id)
    saga_run = await fetch_run_history(client, saga_id, description.run_id)
    if run_id is None and saga_run.has_continued_as_new:
        return await fetch_snapshot(client, saga_id)  # It continued after it was described.
    _add_unrecorded_task_failure(saga_run, description)
    snapshot = build_snapshot([saga_run])
    if snapshot.report.status in (Status.INTERRUPTED, Status.COMPLETED) and (
        recovery := await describe_workflow(client, get_recovery_id(saga_id, saga_run.run_id))
    ):
        last_recovery = await fetch_run_history(client, recovery.id, recovery.run_id)
        _add_unrecorded_task_failure(last_recovery, recovery)
        earlier = await fetch_earlier_recoveries(client, await read_recovery_input(last_recovery))
        if earlier or not get_compensation_refusal(last_recovery):
            snapshot, description = build_snapshot([saga_run, *earlier, last_recovery]), recovery
    if stale := await _find_repaired_mirrors(client, snapshot.report):
        snapshot.latest.events += stale
        snapshot = build_snapshot(snapshot.histories)
    snapshot.description = description
    await add_pending_attempts(snapshot)
    await add_exits(client, snapshot)
    if snapshot.report.locks:
        from sagas.runtimes.temporal.history.lock_log import update_lock_holders

        await update_lock_holders(client, snapshot.report)
    return snapshot


def _add_unrecorded_task_failure(
    run: RunHistory, description: WorkflowExecutionDescription
) -> None:
    """The history has only the first of consecutive failed tasks, which may be a timeout."""
    attempt = description.raw_description.pending_workflow_task.attempt
    is_failing = attempt >= _BLOCKED_TASK_ATTEMPT or has_reported_problems(description)
    if is_failing and run.is_last_task_lost:
        run.task_failure = run.task_failure or _UNRECORDED_TASK_FAILURE


async def add_exits(client: Client, snapshot: SagaSnapshot) -> None:
    """Add the run's compensation, recoveries and acknowledgement."""
    report, (saga_run, *recoveries) = snapshot.report, snapshot.histories
    for recovery in recoveries:
        request = await read_recovery_input(recovery)
        action = ExitAction.RESUME if request.is_resumption else ExitAction.RECOVER
        if recovery is recoveries[0] and snapshot.has_completed:
            action = ExitAction.COMPENSATE
        elif not (request.is_resumption or request.operator):
            continue  # The saga's parent started it.
        repair = build_exit_repair(action, report.saga, request.operator, request.reason)
        repair.at = to_datetime(recovery.requested_at)
        insort(report.repairs, repair, key=attrgetter("at"))
    if report.status.needs_person and snapshot.latest.closed_at is not None:
        acknowledgement = await fetch_acknowledgement(client, report.id, saga_run.run_id)
        report.repairs += filter(None, [acknowledgement])


async def _find_repaired_mirrors(client: Client, report: Report) -> list[IncidentRepaired]:
    """Return a repair for each mirrored incident that its descendant has closed in the meantime."""
    repairs = []
    for incident in report.incidents:
        with suppress(NotFound):
            if incident.child:
                origin = build_snapshot([await fetch_run_history(client, incident.child, "")])
                open_ids = [open_incident.id for open_incident in origin.report.incidents]
                if get_original_incident_id(incident.id) not in open_ids:
                    repairs.append(IncidentRepaired(0, incident.id, RepairAction.RETRY))
    return repairs


def get_compensation_refusal(recovery: RunHistory) -> str | None:
    """Return why `recovery` closed without changing its completed saga, if it did."""
    failure = recovery.close_failure
    return failure.message if failure and failure.type == NOT_COMPENSABLE_ERROR_TYPE else None


async def read_recovery_input(recovery: RunHistory) -> RecoveryInput:
    assert recovery.input
    return RECOVERY_INPUT.deserialize((await recovery.input.decode_json())[0])


async def fetch_earlier_recoveries(client: Client, request: RecoveryInput) -> list[RunHistory]:
    recovery_id = get_recovery_id(request.saga_id, request.run_id)
    runs = [await fetch_run_history(client, recovery_id, id) for id in request.earlier_run_ids]
    for run in runs:
        # A recovery that was abandoned is continued like one that was terminated.
        run.events = [event for event in run.events if not isinstance(event, SagaClosed)]
    return runs


def build_snapshot(histories: list[RunHistory]) -> SagaSnapshot:
    saga_run, latest = histories[0], histories[-1]
    events = chain.from_iterable(history.events for history in histories)
    builder = ReportBuilder(saga_run.workflow_id, saga_run.workflow_type, events)
    builder.state.abandonment = builder.state.abandonment or saga_run.carried_state.abandonment
    report, cause = builder.build_report(), builder.state.failure
    report.started_at = to_datetime(saga_run.requested_at)
    if saga_run.rollback_report:
        copy_times(saga_run.rollback_report, report)
    if retries := [retry for history in histories for retry in history.task_retries]:
        repairs = [build_repair(retry, retry.action, None, report.saga) for retry in retries]
        report.repairs = sorted(report.repairs + repairs, key=lambda repair: repair.at)
    _apply_resumptions(report, builder.state, saga_run)
    if latest is not saga_run:
        _apply_page_compensations(report, histories[1:])
    # A recovery that has not opened yet has only the event that its first workflow task implies.
    has_opened = len(latest.events) > (latest is not saga_run)
    recorded_status = report.status if has_opened else Status.PENDING
    report.status = derive_status(
        recorded_status,
        is_workflow_closed=latest.closed_at is not None,
        is_task_failing=latest.task_failure is not None,
        is_recovery=latest is not saga_run,
    )
    if report.status is Status.INTERRUPTED:
        assert latest.closed_at is not None
        cause = latest.close_failure or Failure(
            "InterruptedError", "the workflow closed before the saga"
        )
        report.cause, report.closed_at = str(cause), to_datetime(latest.closed_at)
        report.incidents, report.waiting_for = [], []
        for step in report.steps:
            if step.state is StepState.RUNNING:
                step.state = StepState.IN_DOUBT
    elif report.status is Status.BLOCKED:
        cause = latest.task_failure
        assert cause
        report.cause = cause.message.removeprefix("Blocked: ") or str(cause)
    elif report.status is not recorded_status:
        report.incidents = []  # They belong to the run that the recovery replaces.
    return SagaSnapshot(histories, report, cause, builder.state.stack)


def _apply_page_compensations(report: Report, recoveries: list[RunHistory]) -> None:
    """A child's recovery records one compensation for each page, under the page's last call."""
    page_calls = {
        event.call_number
        for recovery in recoveries
        for event in recovery.events
        if type(event) is CallStarted and event.name == PAGE_COMPENSATION_NAME
    }
    page: StepReport | None = None
    for step in reversed(report.steps if page_calls else []):
        if step.call in page_calls:
            page = step
            continue
        # Where a page begins is known only once the page before it has started.
        is_in_page = step.call > min(page_calls) or report.status is Status.COMPENSATED
        if page and page.state is StepState.UNDONE and is_in_page and step.owed:
            step.state, step.owed, step.undo_attempts = page.state, False, 1
            step.undo_started_at = page.undo_started_at
            step.undo_finished_at = page.undo_finished_at


def _apply_resumptions(report: Report, state: SagaState, run: RunHistory) -> None:
    """Add the repairs of `resume`, and omit the incidents that it retries once a worker runs."""
    if not run.resumptions:
        return
    report.repairs += [repair for record in run.resumptions.values() for repair in record.repairs]
    report.repairs.sort(key=attrgetter("at"))
    retried_ids = {
        incident_id
        for incident_id, incident in state.open_incidents.items()
        if incident.timestamp < run.resumed_at and RepairAction.RETRY in incident.actions
    }
    report.incidents = [item for item in report.incidents if item.id not in retried_ids]
    if retried_ids and not report.incidents:
        report.status = Status.COMPENSATING if state.cause else Status.RUNNING
        report.cause = str(state.cause) if state.cause else None


async def add_pending_attempts(snapshot: SagaSnapshot) -> None:
    """Add the attempts of activities that Temporal is retrying, which the history omits."""
    assert snapshot.description
    steps = {step.call: step for step in snapshot.report.steps}
    retrying = dict(snapshot.latest.failed_calls)
    for pending in snapshot.description.raw_description.pending_activities:
        call, converter = snapshot.latest.pending_activities.get(pending.activity_id, (None, None))
        is_running = pending.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
        if pending.activity_id in retrying:
            retrying[pending.activity_id].is_attempt_running = is_running
        if not call or not converter or not pending.HasField("last_failure"):
            continue
        attempts = call.previous_attempts + pending.attempt
        failure = await decode_failure(converter, pending.last_failure)
        error = str(failure)
        retrying[call.key] = RetryingCall(
            call.key, call.call_number, attempts - 1, failure, is_running
        )
        if call.phase is Phase.STEP:
            step = steps[call.call_number]
            step.attempts, step.error = attempts, error
        elif call.phase is Phase.COMPENSATION:
            step = steps[call.call_number]
            step.undo_attempts, step.undo_error = attempts, error
    if snapshot.report.status.is_open:
        # A dead letter has no call number.
        snapshot.retrying_calls = [call for call in retrying.values() if call.call_number]
