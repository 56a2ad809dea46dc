"""Rewrites a history so that a replay executes its last, failed workflow task."""

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent, WorkflowTaskCompletedEventAttributes
from temporalio.client import WorkflowHistory


def mark_failed_task_completed(history: WorkflowHistory) -> WorkflowHistory:
    """If the last closed workflow task of `history` failed, truncate there and mark it completed.

    The SDK's replayer skips a failed workflow task, but executes a completed one. This shows
    whether the new code fixes a `BLOCKED` saga.
    """
    for index, event in reversed(list(enumerate(history.events))):
        if event.HasField("workflow_task_completed_event_attributes"):
            break
        if event.HasField("workflow_task_failed_event_attributes"):
            attributes = event.workflow_task_failed_event_attributes
            completed_event = HistoryEvent(
                event_id=event.event_id,
                event_time=event.event_time,
                event_type=EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED,
                workflow_task_completed_event_attributes=WorkflowTaskCompletedEventAttributes(
                    scheduled_event_id=attributes.scheduled_event_id,
                    started_event_id=attributes.started_event_id,
                ),
            )
            return WorkflowHistory(history.workflow_id, [*history.events[:index], completed_event])
    return history
