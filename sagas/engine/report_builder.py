"""Builds a saga's `Report` from its events."""

from collections.abc import Iterable

from sagas.definitions.report import (
    Incident,
    LockReport,
    Phase,
    Repair,
    RepairAction,
    Report,
    StepReport,
    StepState,
)
from sagas.engine.events import (
    CallEnded,
    CallRetried,
    CallStarted,
    Event,
    IncidentOpened,
    IncidentRepaired,
    LockChanged,
    SagaClosed,
    SagaOpened,
    SignalWait,
    StackRestored,
    to_datetime,
)
from sagas.engine.lock_history import update_lock_reports
from sagas.engine.report_values import parse_value
from sagas.engine.state import SagaState


def build_report(saga_id: str, saga_name: str, events: Iterable[Event]) -> Report:
    return ReportBuilder(saga_id, saga_name, events).build_report()


class ReportBuilder:
    """Folds `events` into a report. `state` has their status and compensation stack."""

    def __init__(self, saga_id: str, saga_name: str, events: Iterable[Event]) -> None:
        self.state = SagaState()
        self._report = Report(id=saga_id, saga=saga_name)
        self._steps: dict[int, StepReport] = {}
        self._locks: dict[str, LockReport] = {}
        for event in events:
            self._apply_event(event)
            self.state.apply_event(event)

    def build_report(self) -> Report:
        report, state = self._report, self.state
        report.status = state.status
        if (pivoted_at := state.outer_pivoted_at or state.pivoted_at) is not None:
            report.pivoted, report.pivoted_at = True, to_datetime(pivoted_at)
            if state.is_in_transaction and state.outer_pivoted_at is None:
                report.is_transaction_pivot = True
        report.committed_transactions = state.committed_count or None
        report.steps = sorted(self._steps.values(), key=lambda step: step.call)
        for step in report.steps:
            step.owed = state.stack.is_pending(step.call)
        report.events = {
            name: parse_value(event.value.encode())
            for name, event in state.published_events.items()
        }
        report.locks = list(self._locks.values()) or None
        report.incidents = list(map(_build_incident, state.open_incidents.values()))
        reasons = (f"{incident.name}: {incident.reason}" for incident in report.incidents)
        report.cause = str(state.cause) if state.cause else next(reasons, None)
        if state.abandonment and not (report.status.is_open or report.status.needs_person):
            report.status, report.cause = state.abandonment.status, str(state.abandonment.cause)
        return report

    def _apply_event(self, event: Event) -> None:
        report = self._report
        match event:
            case SagaOpened():
                report.started_at = report.started_at or to_datetime(event.timestamp)
                report.closed_at = None
            case CallStarted() if event.phase is not Phase.AUXILIARY:
                self._apply_call_started(event)
            case CallEnded(phase=Phase.STEP, attempts=0):
                self._steps.pop(event.call_number, None)  # Cancelled before it was scheduled.
            case CallEnded() if event.phase is not Phase.AUXILIARY:
                self._apply_call_ended(event)
            case StackRestored():
                self._add_restored_steps(event)
            case SignalWait(is_finished=False):
                report.waiting_for.append(event.signal)
            case SignalWait() if event.signal in report.waiting_for:
                report.waiting_for.remove(event.signal)
            case IncidentRepaired(is_resumption=False):
                self._apply_repair(event)
            case CallRetried():
                report.repairs.append(
                    build_repair(event, RepairAction.RETRY, event.call_number, event.name)
                )
            case LockChanged():
                update_lock_reports(self._locks, event)
            case SagaClosed():
                update_lock_reports(self._locks, event)
                report.closed_at, report.waiting_for = to_datetime(event.timestamp), []

    def _add_restored_steps(self, event: StackRestored) -> None:
        for entry in event.entries:
            number, spec = entry.call_number, entry.compensation
            started = CallStarted(event.timestamp, number, entry.name, entry.key, compensation=spec)
            started.child_id, started.confirmation = spec.child_id, spec.confirmation
            self._apply_call_started(started)
            self._apply_call_ended(CallEnded(event.timestamp, number, entry.name))

    def _apply_call_started(self, event: CallStarted) -> None:
        if event.call_number not in self._steps:
            self._steps[event.call_number] = StepReport(
                call=event.call_number,
                name=event.name,
                key=event.key,
                started_at=to_datetime(event.timestamp),
                decides=event.is_pivot_step,
                past_pivot=self.state.pivoted_at is not None,
                undo=event.compensation.name if event.compensation else None,
                child=event.child_id,
                confirmation=event.confirmation,
                confirms=event.confirms,
            )
        step, attempt = self._steps[event.call_number], event.previous_attempts + 1
        if event.phase is Phase.STEP:
            step.key, step.state = event.key, StepState.RUNNING
            step.attempts, step.finished_at = max(step.attempts, attempt), None
        else:
            step.state, step.undo_attempts = StepState.UNDOING, attempt
            step.undo_started_at = step.undo_started_at or to_datetime(event.timestamp)

    def _apply_call_ended(self, event: CallEnded) -> None:
        step = self._steps.get(event.call_number)
        if step is None:
            return
        if event.phase is Phase.COMPENSATION:
            step.undo_attempts = max(step.undo_attempts, event.attempts)
            step.undo_finished_at = to_datetime(event.timestamp)
            step.undo_error = event.error or step.undo_error
            step.state = StepState.UNDO_FAILED if event.error else StepState.UNDONE
            return
        step.attempts = max(step.attempts, event.attempts)
        step.finished_at, step.error = to_datetime(event.timestamp), event.error
        if event.error is None:
            step.state = StepState.DONE
        else:
            step.state = StepState.REJECTED if event.is_definite else StepState.IN_DOUBT

    def _apply_repair(self, event: IncidentRepaired) -> None:
        incident = self.state.open_incidents[event.incident_id]
        if incident.child_id:  # The descendant's own report has the repair.
            return
        number = incident.call_number
        self._report.repairs.append(build_repair(event, event.action, number, incident.name))
        if number in self._steps and event.action in (RepairAction.RESOLVE, RepairAction.REJECT):
            ended = CallEnded(event.timestamp, number, incident.name, incident.phase, attempts=0)
            if event.action is RepairAction.REJECT:
                ended.error = self._steps[number].error or "rejected by an operator"
                ended.is_definite = True
            self._apply_call_ended(ended)


def build_repair(
    event: IncidentRepaired | CallRetried, action: RepairAction, call: int | None, name: str
) -> Repair:
    at = to_datetime(event.timestamp)
    return Repair(
        action=action, call=call, name=name, by=event.operator, reason=event.reason, at=at
    )


def _build_incident(event: IncidentOpened) -> Incident:
    return Incident(
        id=event.incident_id,
        call=event.call_number,
        name=event.name,
        phase=event.phase,
        reason=event.reason,
        in_doubt=event.is_outcome_unknown,
        actions=event.actions,
        since=to_datetime(event.timestamp),
        result_type=event.result_type,
        child=event.child_id,
    )
