"""The workflow tasks whose commands were discarded, with the record of any local steps."""

from dataclasses import dataclass, field

from sagas.definitions.report import Phase
from sagas.engine.events import CallStarted, Event, RollbackStarted


@dataclass(slots=True)
class LostTask:
    """A lost workflow task that may have run local steps.

    Attributes:
        event_id: The event that ended the task.
        follows_cancellation: Whether it received a cancellation, and so began no local sequence.
        was_interrupted: Whether it may have had an attempt in flight when it ended.
        is_repeatable: False if its retry may take another code path: its code has a defect, or a
            timer fired that it did not receive.
    """

    event_id: int
    follows_cancellation: bool
    was_interrupted: bool = True
    is_repeatable: bool = True


@dataclass(slots=True)
class LostTasks:
    """The lost tasks of one run that may have run steps, as opposed to compensations."""

    _tasks: list[LostTask] = field(default_factory=list)
    _retried_count: int = 0

    def add_task(self, task: LostTask, events: list[Event], format_version: int) -> None:
        """Add `task`, unless `events`, which precede it, show that it cannot have run a step."""
        rollback = find_rollback(events)
        # Format 1 does not record whether a local step was in flight.
        if rollback is None or rollback.has_running_step or format_version == 1:
            self._tasks.append(task)

    def record_completed_task(self) -> None:
        self._retried_count = len(self._tasks)

    def record_fired_timer(self) -> None:
        for task in self._tasks[self._retried_count :]:
            task.is_repeatable = False

    def select_tasks(self, events: list[Event], checkpoint_event_id: int = 0) -> list[LostTask]:
        """Return the tasks after `checkpoint_event_id` that the rollback in `events` may miss."""
        tasks = [task for task in self._tasks if task.event_id > checkpoint_event_id]
        return [] if tasks and _has_begun_compensating(events) else tasks


def find_rollback(events: list[Event]) -> RollbackStarted | None:
    return next((event for event in events if type(event) is RollbackStarted), None)


def _has_begun_compensating(events: list[Event]) -> bool:
    """A rollback waits for the steps in flight, and accounts for lost tasks, before that."""
    rollback = find_rollback(events)
    return rollback is not None and any(
        type(event) is CallStarted and event.phase is Phase.COMPENSATION
        for event in events[events.index(rollback) :]
    )
