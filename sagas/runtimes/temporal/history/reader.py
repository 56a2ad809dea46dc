"""Reads the engine's events from a history. It needs no worker and no application code."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from temporalio.api.enums.v1 import TimeoutType, WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHistory
from temporalio.converter import (
    DataConverter,
    WorkflowSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import NotFound
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.engine.carried_state import CarriedState
from sagas.engine.events import (
    DEADLINE_SUMMARY,
    PivotPassed,
    SagaClosed,
    SagaOpened,
    StackRestored,
    to_datetime,
)
from sagas.engine.failures import serialize_exception
from sagas.runtimes.temporal.history.call_reader import CallReader, read_parent_call
from sagas.runtimes.temporal.history.composition import read_continued_input
from sagas.runtimes.temporal.history.exit_records import parse_reset_reason
from sagas.runtimes.temporal.history.failure_conversion import decode_failure
from sagas.runtimes.temporal.history.lost_tasks import LostTask
from sagas.runtimes.temporal.history.memo import decode_record_memo
from sagas.runtimes.temporal.history.names import (
    CARRIED_STATE_HEADER,
    CARRIED_STATE_MEMO_KEY,
    CONTEXT_HEADER,
    CONTEXT_MEMO_KEY,
    OPTIONS_MEMO_KEY,
    RECORD_MEMO_KEY,
    RETRY_TASK_SIGNAL,
)
from sagas.runtimes.temporal.history.payloads import StoredPayloads, wrap_json
from sagas.runtimes.temporal.history.rollback_details import decode_rollback_details
from sagas.runtimes.temporal.history.run_history import RunHistory
from sagas.runtimes.temporal.history.schema import (
    CARRIED_STATE,
    REPAIR,
)
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE, STATUS_ATTRIBUTE

__all__ = [
    "HistoryReader",
    "RunHistory",
    "build_not_found_error",
    "fetch_run_history",
    "get_workflow_converter",
    "read_carried_state",
    "read_saved_history",
]

_UNHANDLED_COMMAND = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND
# Temporal retries the workflow task immediately after these, and they do not indicate a defect.
_TRANSIENT_CAUSES = {
    _UNHANDLED_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_STICKY_TASK_QUEUE,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FAILOVER_CLOSE_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW,
}


async def fetch_run_history(client: Client, workflow_id: str, run_id: str) -> RunHistory:
    """Read run `run_id`. If it is empty, read the latest run, and use its seed as its run id."""
    reader = HistoryReader(client.data_converter, client.namespace, RunHistory(workflow_id, run_id))
    handle = client.get_workflow_handle(workflow_id, run_id=run_id)
    try:
        async for event in handle.fetch_history_events():
            await reader.read_event(event)
    except RPCError as error:
        if error.status is RPCStatusCode.NOT_FOUND:
            raise build_not_found_error(client, workflow_id) from None
        raise
    return reader.history


async def read_saved_history(
    saved: WorkflowHistory, converter: DataConverter, namespace: str
) -> RunHistory:
    reader = HistoryReader(converter, namespace, RunHistory(saved.workflow_id, saved.run_id))
    for event in saved.events:
        await reader.read_event(event)
    return reader.history


def build_not_found_error(client: Client, saga_id: str) -> NotFound:
    return NotFound(
        f"there is no saga {saga_id!r} in namespace {client.namespace!r}; check the id, "
        "and that the namespace's retention has not deleted the saga"
    )


def get_workflow_converter(client: Client, workflow_id: str) -> DataConverter:
    context = WorkflowSerializationContext(client.namespace, workflow_id)
    return client.data_converter.with_context(context)


async def read_carried_state(converter: DataConverter, started: Any) -> CarriedState:
    """Return the state in `started`, the attributes of a WorkflowExecutionStarted event."""
    if CARRIED_STATE_MEMO_KEY not in started.memo.fields:
        return CarriedState()
    memo = StoredPayloads(converter, [started.memo.fields[CARRIED_STATE_MEMO_KEY]])
    if CARRIED_STATE_HEADER in started.header.fields:
        memo = StoredPayloads(None, [started.header.fields[CARRIED_STATE_HEADER]])
    return CARRIED_STATE.deserialize((await memo.decode_json())[0]).select_for_run(
        started.continued_execution_run_id,
        attempt=started.attempt,
        is_cron=bool(started.cron_schedule),
    )


class HistoryReader:
    def __init__(self, converter: DataConverter, namespace: str, history: RunHistory) -> None:
        self.history = history
        self._calls = CallReader(converter, namespace, history)
        self._converter = converter.with_context(
            WorkflowSerializationContext(namespace, history.workflow_id)
        )

    async def read_event(self, event: HistoryEvent) -> None:
        history, attributes_name = self.history, event.WhichOneof("attributes")
        if attributes_name is None:
            return
        # Each access to a member of protobuf's `EventType` is a slow Python call.
        event_type = attributes_name.removesuffix("_event_attributes")
        if event_type.startswith("workflow_task_"):
            history.is_task_in_flight = event_type == "workflow_task_started"
            if history.is_task_in_flight or event_type == "workflow_task_scheduled":
                return
        attributes, event_time = getattr(event, attributes_name), event.event_time
        timestamp = (event_time.seconds * 1_000_000_000 + event_time.nanos) / 1e9
        match event_type:
            case "workflow_execution_started":
                history.workflow_type = attributes.workflow_type.name
                history.task_queue = attributes.task_queue.name
                history.seed = attributes.original_execution_run_id
                history.run_id = history.run_id or history.seed
                history.input = StoredPayloads(self._converter, attributes.input.payloads)
                history.requested_at = timestamp
                history.carried_state = await read_carried_state(self._converter, attributes)
                history.is_first_run = (
                    SAGA_ATTRIBUTE.name in attributes.search_attributes.indexed_fields
                    and history.seed == history.run_id
                    and not attributes.continued_execution_run_id
                )
                if OPTIONS_MEMO_KEY in (fields := attributes.memo.fields):
                    history.overrides = StoredPayloads(self._converter, [fields[OPTIONS_MEMO_KEY]])
                history.headers = dict(attributes.header.fields)
                if CONTEXT_HEADER in history.headers:
                    converter = replace(self._converter, payload_codec=None)
                    history.context = StoredPayloads(converter, [history.headers[CONTEXT_HEADER]])
                elif CONTEXT_MEMO_KEY in fields:
                    history.context = StoredPayloads(self._converter, [fields[CONTEXT_MEMO_KEY]])
                await self._read_related_runs(attributes)
            case "start_child_workflow_execution_initiated":
                await self._calls.read_initiated_child(event.event_id, attributes)
            case "child_workflow_execution_started" | "start_child_workflow_execution_failed":
                self._calls.read_started_child(attributes)
            case "child_workflow_execution_completed":
                self._calls.read_completed_child(timestamp, attributes)
            case "workflow_task_completed":
                history.task_failure, history.is_last_task_lost = None, False
                history.lost_tasks.record_completed_task()
                history.task_offsets[event.event_id] = len(history.events)
                if not history.events:
                    history.events.append(SagaOpened(timestamp))
            case "workflow_task_timed_out":
                if attributes.timeout_type == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE:
                    history.add_lost_task(LostTask(event.event_id, history.is_cancel_requested))
            case "workflow_task_failed":
                await self._read_task_failure(event.event_id, timestamp, attributes)
            case "workflow_properties_modified":
                if RECORD_MEMO_KEY in (fields := attributes.upserted_memo.fields):
                    data = await decode_record_memo(self._converter, fields)
                    self._calls.read_record(data, is_required=True)
            case "upsert_workflow_search_attributes":
                self._read_status(timestamp, attributes.search_attributes.indexed_fields)
            case "activity_task_scheduled":
                await self._calls.read_scheduled_activity(event.event_id, attributes)
            case "activity_task_started":
                self._calls.read_started_activity(attributes)
            case (
                "activity_task_completed"
                | "activity_task_failed"
                | "activity_task_timed_out"
                | "activity_task_canceled"
            ):
                await self._calls.read_ended_activity(timestamp, attributes)
            case "marker_recorded" if "result" in attributes.details:
                await self._calls.read_local_activity(attributes)
            case "workflow_execution_signaled":
                await self._read_signal(timestamp, attributes)
            case "timer_started" if event.user_metadata.HasField("summary"):
                fires_at = timestamp + attributes.start_to_fire_timeout.ToNanoseconds() / 1e9
                summary = StoredPayloads(self._converter, [event.user_metadata.summary])
                history.pending_timers[attributes.timer_id] = fires_at, summary
            case "timer_fired":
                await self._read_fired_timer(attributes.timer_id)
            case "timer_canceled":
                history.pending_timers.pop(attributes.timer_id, None)
            case "workflow_execution_cancel_requested":
                history.is_cancel_requested = True
            case "workflow_execution_completed" | "workflow_execution_continued_as_new":
                history.closed_at = timestamp
                history.has_continued_as_new = hasattr(attributes, "backoff_start_interval")
                if not history.has_continued_as_new:
                    history.result = StoredPayloads(self._converter, attributes.result.payloads)
                if not self._calls.records_lifecycle_events:
                    history.events.append(SagaClosed(timestamp, Status.COMPLETED))
            case "workflow_execution_failed":
                history.closed_at = timestamp
                history.close_failure = await decode_failure(self._converter, attributes.failure)
                if history.is_first_run and (
                    details := await decode_rollback_details(self._converter, attributes.failure)
                ):
                    history.rollback_report = details.report
            case "workflow_execution_terminated":
                message = f"the workflow was terminated: {attributes.reason}".removesuffix(": ")
                self._set_interruption(timestamp, message)
            case "workflow_execution_timed_out":
                self._set_interruption(timestamp, "the workflow timed out")
            case "workflow_execution_canceled":
                self._set_interruption(timestamp, "the workflow was canceled")

    def _read_status(self, timestamp: float, fields: Any) -> None:
        """Add the `SagaClosed` that the final status of a rollback implies."""
        if STATUS_ATTRIBUTE.name in fields and not self._calls.records_lifecycle_events:
            status, events = (
                fields[STATUS_ATTRIBUTE.name].data.decode().strip('"'),
                self.history.events,
            )
            if status in ROLLED_BACK and not any(type(event) is SagaClosed for event in events):
                events.append(SagaClosed(timestamp, Status(status)))

    async def _read_fired_timer(self, timer_id: str) -> None:
        timer = self.history.pending_timers.pop(timer_id, None)
        if self.history.is_last_task_lost and not (
            timer and await timer[1].decode_json() == [to_json(DEADLINE_SUMMARY)]
        ):
            self.history.lost_tasks.record_fired_timer()

    async def _read_signal(self, timestamp: float, attributes: Any) -> None:
        self.history.signal_count += 1
        if attributes.signal_name == RETRY_TASK_SIGNAL:
            for data in await StoredPayloads(
                self._converter, attributes.input.payloads
            ).decode_json():
                with suppress(ValueError):  # Only the first signal of a retry has the repair.
                    repair = replace(REPAIR.deserialize(data), timestamp=timestamp)
                    self.history.task_retries.append(repair)

    def _set_interruption(self, timestamp: float, message: str) -> None:
        self.history.closed_at = timestamp
        self.history.close_failure = serialize_exception(InterruptedError(message))
        self._calls.end_unstarted_children(timestamp)

    async def _read_related_runs(self, started: Any) -> None:
        history = self.history
        history.parent_id = started.parent_workflow_execution.workflow_id
        history.parent_call = await read_parent_call(self._converter, started)
        if not started.continued_execution_run_id:
            return
        assert history.input
        values = await history.input.decode_json()
        args, state = read_continued_input(values, started.continued_execution_run_id)
        history.input = StoredPayloads(None, [wrap_json(arg).payload for arg in args])
        history.continued_state = state
        if state:
            history.requested_at, stack = state.requested_at, state.stack
            history.is_cancel_requested = state.is_cancel_requested
            history.events += [
                SagaOpened(stack.timestamp),
                StackRestored(stack.timestamp, stack.entries or [], state.committed_count),
                *[PivotPassed(stack.timestamp)] * state.is_pivoted,
                *state.published_events,
            ]

    async def _read_task_failure(self, event_id: int, timestamp: float, attributes: Any) -> None:
        is_lost = True
        if attributes.cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW:
            self.history.reset_base_run_ids.append(attributes.base_run_id)
            record = await parse_reset_reason(self._converter, attributes.failure.message)
            self.history.resumed_at = timestamp if record else 0
            is_lost = bool(record and record.has_lost_task)
            if record:
                record.repairs[-1].at = to_datetime(timestamp)  # The client's clock may differ.
                self.history.resumptions[event_id], self.history.task_failure = record, None
        if is_lost:
            task = LostTask(event_id, self.history.is_cancel_requested)
            task.was_interrupted = attributes.cause != _UNHANDLED_COMMAND
            task.is_repeatable = attributes.cause in _TRANSIENT_CAUSES
            self.history.add_lost_task(task)
        if attributes.cause not in _TRANSIENT_CAUSES:
            self.history.task_failure = await decode_failure(self._converter, attributes.failure)
