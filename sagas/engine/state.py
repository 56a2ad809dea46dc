"""The status, pivot state and compensation stack of a saga, derived from its events."""

from collections.abc import Callable
from typing import Any

from sagas.definitions.report import Phase, RepairAction
from sagas.definitions.status import ROLLED_BACK, Status, validate_transition
from sagas.engine.events import (
    CallEnded,
    CallOverdue,
    CallStarted,
    CommitReverted,
    Event,
    EventPublished,
    IncidentOpened,
    IncidentRepaired,
    PivotPassed,
    RollbackStarted,
    SagaClosed,
    SagaOpened,
    StackRestored,
    TransactionClosed,
    TransactionOpened,
)
from sagas.engine.failures import Failure
from sagas.engine.stack import CompensationStack


def derive_status(
    recorded: Status,
    *,
    is_workflow_closed: bool = False,
    is_task_failing: bool = False,
    is_recovery: bool = False,
) -> Status:
    """Return the status to report, from the `recorded` status and the state of the workflow.

    Args:
        recorded: The last status that the engine recorded.
        is_workflow_closed: Whether the workflow has closed, possibly without the engine.
        is_task_failing: Whether the latest workflow task failed.
        is_recovery: Whether the workflow is the recovery of an interrupted saga.
    """
    if is_workflow_closed:
        return Status.INTERRUPTED if recorded.is_open else recorded
    if is_task_failing:
        return Status.BLOCKED
    if is_recovery and recorded in (Status.PENDING, Status.RUNNING):
        return Status.COMPENSATING
    return recorded


class SagaState:
    """Folds events. The engine applies them as it emits them, and readers from a history."""

    def __init__(self) -> None:
        self.status = Status.PENDING
        """The status of the saga, or of the workflow's latest `transaction()` block."""
        self.cause: Failure | None = None
        """Why the saga is rolling back or has failed."""
        self.open_incidents: dict[str, IncidentOpened] = {}
        self.overdue_calls: dict[int, CallOverdue] = {}
        """By call number."""
        self.pivoted_at: float | None = None
        """Of the open independent transaction if there is one, or else of the saga."""
        self.outer_pivoted_at: float | None = None
        """Of the saga, while an independent transaction is open."""
        self.is_in_transaction = False
        self.committed_count = 0
        """The independent transactions that have committed side effects."""
        self.abandonment: SagaClosed | None = None
        """The last close that needs an operator. A later `transaction()` block does not undo it."""
        self.stack = CompensationStack()
        self.published_events: dict[str, EventPublished] = {}
        """The latest value of each `Event`, by name."""
        self._is_rolling_back = False
        self._pivot_call_number: int | None = None

    @property
    def failure(self) -> Failure | None:
        """`cause`, or else the cause of the first open incident."""
        causes = (incident.cause for incident in self.open_incidents.values())
        return self.cause or next(causes, None)

    def apply_event(self, event: Event) -> None:
        if handler := _HANDLERS.get(type(event)):
            handler(self, event)

    def _apply_saga_opened(self, _: SagaOpened) -> None:
        if self.status in ROLLED_BACK:
            self.published_events.clear()
        # Each `transaction()` block of a workflow starts with its own status and pivot.
        self.status, self.cause, self._is_rolling_back = Status.RUNNING, None, False
        self.pivoted_at = self.outer_pivoted_at = None
        self.is_in_transaction = False
        self.open_incidents.clear()

    def _apply_stack_restored(self, event: StackRestored) -> None:
        self.stack.restore_entries(event.entries)
        self.committed_count = event.committed_count

    def _apply_transaction_opened(self, _: TransactionOpened) -> None:
        self.outer_pivoted_at, self.pivoted_at, self.is_in_transaction = self.pivoted_at, None, True

    def _apply_transaction_closed(self, event: TransactionClosed) -> None:
        self.pivoted_at, self.outer_pivoted_at = self.outer_pivoted_at, None
        self.is_in_transaction = False
        self.committed_count += event.has_effect
        self.stack.commit_entries()

    def _apply_call_started(self, event: CallStarted) -> None:
        self.stack.record_start(event)
        if event.is_pivot_step:
            self._pivot_call_number = event.call_number

    def _apply_call_overdue(self, event: CallOverdue) -> None:
        if event.cause:
            self.overdue_calls[event.call_number] = event
        else:
            self.overdue_calls.pop(event.call_number, None)

    def _apply_call_ended(self, event: CallEnded) -> None:
        self.overdue_calls.pop(event.call_number, None)
        self.stack.record_end(event)
        if event.call_number == self._pivot_call_number and event.phase is Phase.STEP:
            if event.error is None:
                self._apply_pivot_passed(event)
            elif self.pivoted_at is not None:
                # The activity completed, and then the engine could not deserialize its result.
                self.pivoted_at = None
                self.stack.revert_commit()

    def _apply_pivot_passed(self, event: Event) -> None:
        if self.pivoted_at is None:
            self.pivoted_at = event.timestamp
            self.stack.commit_entries()

    def _apply_event_published(self, event: EventPublished) -> None:
        self.published_events[event.name] = event

    def _apply_rollback_started(self, event: RollbackStarted) -> None:
        self._set_status(Status.STUCK if self.open_incidents else Status.COMPENSATING)
        self._is_rolling_back, self.cause = True, event.cause

    def _apply_incident_opened(self, event: IncidentOpened) -> None:
        self._set_status(Status.STUCK)
        self.open_incidents[event.incident_id] = event

    def _apply_incident_repaired(self, event: IncidentRepaired) -> None:
        if event.action is RepairAction.ABANDON:
            return  # The saga stays STUCK, and so listed, until it has closed.
        if len(self.open_incidents) == 1:
            self._set_status(Status.COMPENSATING if self._is_rolling_back else Status.RUNNING)
        incident = self.open_incidents.pop(event.incident_id)
        if incident.call_number is None or event.action is RepairAction.RETRY:
            return
        result = event.result if event.action is RepairAction.RESOLVE else None
        self.stack.record_repair(incident.call_number, incident.phase, result)
        if incident.call_number == self._pivot_call_number and result is not None:
            self._apply_pivot_passed(event)

    def _apply_saga_closed(self, event: SagaClosed) -> None:
        self._set_status(event.status)
        self.cause = self.cause or event.cause
        self.open_incidents.clear()
        if event.status is Status.COMPLETED:
            self.stack.commit_entries()
        elif event.status.needs_person:
            self.abandonment = event
            self.stack.abandon_entries()

    def _set_status(self, status: Status) -> None:
        self.status = validate_transition(self.status, status)


_HANDLERS: dict[type, Callable[[SagaState, Any], None]] = {
    SagaOpened: SagaState._apply_saga_opened,
    CallStarted: SagaState._apply_call_started,
    CallEnded: SagaState._apply_call_ended,
    CallOverdue: SagaState._apply_call_overdue,
    StackRestored: SagaState._apply_stack_restored,
    TransactionOpened: SagaState._apply_transaction_opened,
    TransactionClosed: SagaState._apply_transaction_closed,
    CommitReverted: lambda state, _: state.stack.revert_commit(),
    PivotPassed: SagaState._apply_pivot_passed,
    EventPublished: SagaState._apply_event_published,
    RollbackStarted: SagaState._apply_rollback_started,
    IncidentOpened: SagaState._apply_incident_opened,
    IncidentRepaired: SagaState._apply_incident_repaired,
    SagaClosed: SagaState._apply_saga_closed,
}
