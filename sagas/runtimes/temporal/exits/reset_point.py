"""Chooses the workflow task from which a closed run continues.

Temporal can reset a run only to a workflow task, which the new run executes again. The latest
possible task is chosen, because the code that runs again may read another time or random value.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from sagas.definitions.errors import Refused
from sagas.definitions.report import Phase, RepairAction
from sagas.engine.events import (
    CallEnded,
    CallStarted,
    IncidentRepaired,
    SagaClosed,
    SagaOpened,
)
from sagas.runtimes.temporal.history.names import REPAIR_CALL_UPDATE, REPAIR_UPDATE
from sagas.runtimes.temporal.history.reader import RunHistory

_TASK_EVENT_TYPES = (
    EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED,
    EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED,
)


@dataclass(frozen=True, slots=True)
class ResetPoint:
    event_id: int
    """The first event that the new run does not inherit."""
    is_abandoned: bool
    """Whether an `abandon` follows it, which Temporal must not apply again."""


def find_reset_point(run: RunHistory, events: Sequence[HistoryEvent]) -> ResetPoint:
    """Return the point for `run`, whose raw history is `events`, or raise `Refused`."""
    task_ids = [event.event_id for event in events if event.event_type in _TASK_EVENT_TYPES]
    if not task_ids:
        raise Refused("it closed before its first workflow task was scheduled; use recover")
    event_id, index = task_ids[-1] + 1, _find_stop_index(run)
    if index is not None:
        event_id = max(id for id, offset in run.task_offsets.items() if offset <= index)
    # The server would dispatch an activity again if the new run inherited it without its result.
    for event in reversed(events):
        completed = event.activity_task_completed_event_attributes
        if 0 < completed.scheduled_event_id < event_id <= event.event_id:
            event_id = max(id for id in run.task_offsets if id < completed.scheduled_event_id)
    offset = run.task_offsets.get(event_id, len(run.events))
    is_abandoned = any(map(_is_abandonment, run.events[offset:]))
    if is_abandoned and any(map(_is_application_update, events[event_id - 1 :])):
        raise Refused("it accepted an update together with the abandon, and would lose that update")
    return ResetPoint(event_id, is_abandoned)


def _find_stop_index(run: RunHistory) -> int | None:
    """Return the index of the event with which the last saga or transaction stopped, if it did."""
    start = max((i for i, event in enumerate(run.events) if type(event) is SagaOpened), default=0)
    events = dict(enumerate(run.events[start:], start))
    for index, event in events.items():
        if _is_abandonment(event):
            return index
    closed = next((event for event in events.values() if type(event) is SagaClosed), None)
    if closed and not closed.status.needs_person:
        raise Refused("its workflow has run another transaction since the one that failed")
    cause = closed.cause if closed else None
    if cause and cause.type == "PartiallyApplied":
        raise Refused("it has rolled back, and the run that applied its other steps has completed")
    if closed is None:
        return None
    # `when_stuck="fail"` and the saga body record no decision, so the failed call marks it.
    started: dict[int, int] = {}
    failed: dict[tuple[int, Phase], int] = {}
    for index, event in events.items():
        if type(event) is CallStarted and event.phase is Phase.STEP:
            started[event.call_number] = index
        if type(event) is CallStarted and event.phase is not Phase.AUXILIARY:
            failed.pop((event.call_number, event.phase), None)
        elif type(event) is CallEnded and event.error and event.error == str(cause):
            # The reader derives one such event from the activity, and the engine records the last.
            failed[event.call_number, event.phase] = index
    last_started = max(started.values(), default=0)
    candidates = [
        (index, number, phase)
        for (number, phase), index in failed.items()
        if phase is Phase.COMPENSATION or (phase is Phase.STEP and index > last_started)
    ]
    if not candidates:
        return next(index for index, event in events.items() if event is closed)
    compensations = [candidate for candidate in candidates if candidate[2] is Phase.COMPENSATION]
    index, number, phase = min(compensations or candidates)
    # The saga body may have received a rejection, so that step is scheduled again.
    return started[number] if phase is Phase.STEP and cause and cause.is_rejection else index


def _is_abandonment(event: object) -> bool:
    return isinstance(event, IncidentRepaired) and event.action is RepairAction.ABANDON


def _is_application_update(event: HistoryEvent) -> bool:
    request = event.workflow_execution_update_accepted_event_attributes.accepted_request
    return request.input.name not in ("", REPAIR_UPDATE, REPAIR_CALL_UPDATE)
