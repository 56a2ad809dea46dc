"""Writes the engine's events to the history, and its status to the search attribute."""

from collections.abc import Sequence
from itertools import batched

from temporalio import workflow

from sagas.definitions.status import ROLLED_BACK, Status
from sagas.engine.events import Event, EventPublished, IncidentOpened, IncidentRepaired, SagaClosed
from sagas.engine.publications import MAX_EVENT_BYTES
from sagas.runtimes.temporal.history.memo import build_record_memo
from sagas.runtimes.temporal.history.names import (
    LATE_ATTRIBUTES_PATCH,
    SEARCH_ATTRIBUTES_PATCH,
)
from sagas.runtimes.temporal.history.search_attributes import (
    OVERDUE_VALUES,
    SAGA_ATTRIBUTE,
    STATUS_ATTRIBUTE,
)
from sagas.runtimes.temporal.worker_context import WorkerContext, record_flag
from sagas.runtimes.temporal.workflow.local_activity_tracker import get_workflow_task_id
from sagas.runtimes.temporal.workflow.run_chain import get_run_chain
from sagas.runtimes.temporal.workflow.short_rollback import ShortRollback

_MAX_EVENTS_PER_RECORD = 20


class EventWriter:
    """Buffers events until an activity's input or a memo upsert stores them.

    Unless `publishes_every_status`, the search attribute stays unset for `RUNNING` and `COMPLETED`.
    """

    def __init__(
        self, saga_name: str, worker: WorkerContext, *, publishes_every_status: bool
    ) -> None:
        self._saga_name, self._worker = saga_name, worker
        self._publishes_every_status = publishes_every_status
        self._buffered_events: list[Event] = []
        self._needs_memo = False
        self.short_rollback = ShortRollback()
        attributes = workflow.info().typed_search_attributes
        self._has_search_attributes = attributes.get(SAGA_ATTRIBUTE) is not None
        self._attribute_check_count = 0
        self._published_status: str | None = attributes.get(STATUS_ATTRIBUTE)
        self._status = Status.RUNNING
        self._is_overdue = False
        abandonment = get_run_chain().abandonment
        self._abandoned_status = abandonment.status if abandonment else None
        self._is_status_stale = (
            not self._has_search_attributes or self._published_status is not None
        )

    @property
    def needs_flush(self) -> bool:
        return (self._is_status_stale and not self._is_status_deferred) or bool(
            self._buffered_events
        )

    @property
    def can_defer_status(self) -> bool:
        """Whether the saga is rolling back, and its search attribute is still unset."""
        return (
            self._status is Status.COMPENSATING
            and self._published_status is None
            and self._has_search_attributes
            and not (self._publishes_every_status or self._abandoned_status or self._is_overdue)
        )

    @property
    def _is_status_deferred(self) -> bool:
        return self.can_defer_status and self.short_rollback.defers_status

    def buffer_event(self, event: Event) -> None:
        if type(event) is EventPublished:
            self._reserve_value_size(event)
        self._buffered_events.append(event)
        # Waiting clients poll the memo for these events.
        self._needs_memo |= isinstance(event, IncidentOpened | IncidentRepaired | SagaClosed)

    def set_status(self, status: Status) -> None:
        if status is not self._status:
            self._status, self._is_status_stale = status, True
            if status.needs_person and not status.is_open:
                self._abandoned_status = status

    def set_overdue(self, is_overdue: bool) -> None:
        if is_overdue is not self._is_overdue:
            self._is_overdue, self._is_status_stale = is_overdue, True

    def add_missing_attributes(self) -> None:
        """Publish the status again if the namespace has gained the search attributes."""
        if not self._has_search_attributes:
            self._is_status_stale |= record_flag(
                self._worker.has_search_attributes,
                LATE_ATTRIBUTES_PATCH.format(get_workflow_task_id()),
            )

    def take_events(self) -> list[Event]:
        """Remove and return the buffered events that the next activity's input can store."""
        if self._needs_memo or len(self._buffered_events) > _MAX_EVENTS_PER_RECORD:
            self.flush_events()
        events, self._buffered_events = self._buffered_events, []
        return events

    def flush_events(self) -> None:
        """Write the buffered events to the memo, and publish the status if it has changed."""
        events, self._buffered_events, self._needs_memo = self._buffered_events, [], False
        if self._is_implied_by_status(events):
            events = []
        for batch in _split_into_records(events):
            workflow.upsert_memo(build_record_memo(batch, self._status, self._worker.has_codec))
        is_unpublished = self._publishes_every_status and self._published_status is None
        if (self._is_status_stale and not self._is_status_deferred) or is_unpublished:
            self._is_status_stale = False
            self._publish_status()

    def _is_implied_by_status(self, events: list[Event]) -> bool:
        """Return whether the status upsert alone records `events`, which saves a billed Action.

        A patch marker would cost more than it saves. No open saga replays its closing commands, so
        it suffices that neither the caller nor the last call's worker is of format 1.
        """
        return (
            self._status in ROLLED_BACK
            and [type(event) for event in events] == [SagaClosed]
            and self._published_status in (None, Status.COMPENSATING)
            and self._has_search_attributes
            and not (self._publishes_every_status or self._abandoned_status)
            and self.short_rollback.is_format_2
        )

    def _reserve_value_size(self, published: EventPublished) -> None:
        """Drop the value that `published` replaces, and keep each record within the size limit."""
        self._buffered_events = events = [
            event
            for event in self._buffered_events
            if type(event) is not EventPublished or event.name != published.name
        ]
        values = [event.value for event in (*events, published) if type(event) is EventPublished]
        if len(values) > 1 and len("".join(values).encode()) > MAX_EVENT_BYTES:
            self.flush_events()

    def _publish_status(self) -> None:
        status = self._status
        # A later `transaction()` block must not unlist a workflow whose earlier block failed.
        if self._abandoned_status and status is not Status.STUCK:
            status = self._abandoned_status
        updates = []
        if not self._has_search_attributes:
            # Upserting an attribute that the namespace does not have would block the workflow.
            self._attribute_check_count += 1
            self._has_search_attributes = record_flag(
                self._worker.has_search_attributes,
                SEARCH_ATTRIBUTES_PATCH.format(self._attribute_check_count),
            )
            updates.append(SAGA_ATTRIBUTE.value_set(self._saga_name))
        value = OVERDUE_VALUES.get(status, status.value) if self._is_overdue else status.value
        is_implied = (
            value in (Status.RUNNING, Status.COMPLETED)
            and not self._publishes_every_status
            and self._published_status is None
        )
        if value != self._published_status and not is_implied:
            updates.append(STATUS_ATTRIBUTE.value_set(value))
        if self._has_search_attributes and updates:
            workflow.upsert_search_attributes(updates)
            self._published_status = workflow.info().typed_search_attributes.get(STATUS_ATTRIBUTE)


def _split_into_records(events: list[Event]) -> list[Sequence[Event]]:
    """The last record stays in the memo, so it has no `Event` value, not even an encoded one."""
    records: list[Sequence[Event]] = list(batched(events, _MAX_EVENTS_PER_RECORD, strict=False))
    last = records[-1] if records else ()
    if ends := [index + 1 for index, event in enumerate(last) if type(event) is EventPublished]:
        records[-1:] = last[: ends[-1]], last[ends[-1] :]
    return records
