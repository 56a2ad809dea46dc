"""Reads the calls in a history: activities, local activities and child workflows."""

import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from pydantic_core import from_json, to_json
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    WorkflowSerializationContext,
)

from sagas.definitions.report import Phase
from sagas.definitions.serialization import Json
from sagas.engine.active_calls import RetryingCall
from sagas.engine.events import (
    CallEnded,
    CallStarted,
    Event,
    SagaOpened,
)
from sagas.engine.failures import Failure
from sagas.runtimes.temporal.history.failure_conversion import decode_failure
from sagas.runtimes.temporal.history.local_batch import read_local_batch
from sagas.runtimes.temporal.history.names import (
    CONTEXT_HEADER,
    NOT_REGISTERED_ERROR_TYPE,
    PARENT_MEMO_KEY,
    READ_OUTCOME_ACTIVITY,
    RESERVED_PREFIX,
)
from sagas.runtimes.temporal.history.payloads import StoredPayloads, wrap_json
from sagas.runtimes.temporal.history.run_history import RunHistory
from sagas.runtimes.temporal.history.schema import (
    LocalResult,
    Record,
    read_record,
)

_IDEMPOTENCY_KEY = re.compile(r"\w{8}-\w{4}-4\w{3}-8\w{3}-\w{12}")


async def read_parent_call(converter: DataConverter, attributes: Any) -> CallStarted | None:
    """Return the call in the memo of the event that starts or initiates a child workflow."""
    if PARENT_MEMO_KEY not in attributes.memo.fields:
        return None
    (data,) = await StoredPayloads(
        converter, [attributes.memo.fields[PARENT_MEMO_KEY]]
    ).decode_json()
    record = read_record(data, is_required=True)
    assert record
    (call,) = record.get_events()
    assert isinstance(call, CallStarted)
    if CONTEXT_HEADER in (headers := attributes.header.fields):
        (context,) = await StoredPayloads(converter, [headers[CONTEXT_HEADER]]).decode_json()
        return replace(call, context=from_json(context))
    return call


class CallReader:
    """Adds the calls of one run, and the records that they store, to `history`."""

    def __init__(self, converter: DataConverter, namespace: str, history: RunHistory) -> None:
        self.history, self._base_converter, self._namespace = history, converter, namespace
        self._unscheduled_calls: dict[str, CallStarted] = {}
        # Both are keyed by the id of the ActivityTaskScheduled event.
        self._activity_ids: dict[int, str] = {}
        self._attempts: dict[int, int] = {}
        # Both are keyed by the id of the StartChildWorkflowExecutionInitiated event.
        self._children: dict[int, tuple[CallStarted, DataConverter]] = {}
        self._unstarted_children: dict[int, CallStarted] = {}
        self.records_lifecycle_events = False

    def read_started_activity(self, attributes: Any) -> None:
        self._attempts[attributes.scheduled_event_id] = attributes.attempt

    def read_started_child(self, attributes: Any) -> None:
        """Read the event of a start that succeeded or failed."""
        self._unstarted_children.pop(attributes.initiated_event_id, None)

    def end_unstarted_children(self, timestamp: float) -> None:
        # The server runs no child whose start it has not recorded in an open parent.
        self.history.events += [
            CallEnded(timestamp, call.call_number, call.name, attempts=0, is_definite=True)
            for call in self._unstarted_children.values()
            if call.phase is Phase.STEP and not call.previous_attempts
        ]

    async def read_initiated_child(self, event_id: int, attributes: Any) -> None:
        context = WorkflowSerializationContext(self._namespace, attributes.workflow_id)
        converter = self._base_converter.with_context(context)
        if call := await read_parent_call(converter, attributes):
            self.history.events.append(call)
            self._children[event_id], self._unstarted_children[event_id] = (call, converter), call
            if call.phase is Phase.STEP:
                args = StoredPayloads(converter, attributes.input.payloads, call.is_external)
                self.history.args[call.call_number] = args

    def read_completed_child(self, timestamp: float, attributes: Any) -> None:
        """For any other close, the engine records a `CallEnded` of its own."""
        if child := self._children.pop(attributes.initiated_event_id, None):
            call, converter = child
            attempts = call.previous_attempts + 1
            ended = CallEnded(timestamp, call.call_number, call.name, call.phase, attempts)
            self.history.events.append(ended)
            if call.phase is Phase.STEP:
                result = StoredPayloads(converter, attributes.result.payloads, call.is_external)
                self.history.results[call.call_number] = result

    def _add_failed_call(self, call: CallStarted, attempts: int, failure: Failure) -> None:
        failed = RetryingCall(call.key, call.call_number, attempts, failure)
        self.history.failed_calls[call.key] = failed

    def read_record(self, data: Json, *, is_required: bool) -> bool:
        """Add the events of `data`, and return whether it is a record."""
        record = read_record(data, is_required=is_required)
        for event in self._get_events(record) if record else ():
            self.history.events.append(event)
            # A workflow that records `SagaOpened` also records every `SagaClosed`.
            self.records_lifecycle_events |= isinstance(event, SagaOpened)
            if isinstance(event, CallStarted) and event.args is None:
                self._unscheduled_calls[event.key] = event
            elif isinstance(event, CallStarted) and event.phase is Phase.STEP:
                args = [from_json(arg) for arg in event.args or ()]
                self.history.args[event.call_number] = _wrap_decoded_values(args)
        return record is not None

    def _get_events(self, record: Record) -> list[Event]:
        self.history.format_version = min(self.history.format_version, record.version)
        events, failed_calls = record.get_events(), self.history.failed_calls
        ended_numbers = {event.call_number for event in events if isinstance(event, CallEnded)}
        for call in [call for call in failed_calls.values() if call.call_number in ended_numbers]:
            del failed_calls[call.key]
        return events

    async def read_scheduled_activity(self, event_id: int, attributes: Any) -> None:
        activity_id, payloads = attributes.activity_id, attributes.input.payloads
        converter = self._get_activity_converter(
            activity_id, attributes.activity_type.name, attributes.task_queue.name
        )
        # The memo precedes an external step with its event. A managed step's last argument has it.
        is_announced = activity_id in self._unscheduled_calls
        args = StoredPayloads(converter, payloads, is_external=is_announced)
        if not is_announced and payloads and _IDEMPOTENCY_KEY.fullmatch(activity_id):
            other_args, last_argument = await args.split_last_value()
            # An activity of the application may have an id in the same format.
            error_types = attributes.retry_policy.non_retryable_error_types
            is_managed = list(error_types) == [NOT_REGISTERED_ERROR_TYPE]
            if self.read_record(last_argument, is_required=is_managed):
                args = other_args
        if call := self._unscheduled_calls.pop(activity_id, None):
            self._activity_ids[event_id] = activity_id
            self.history.pending_activities[activity_id] = call, converter
            if call.phase is Phase.STEP:
                self.history.args[call.call_number] = args

    async def read_ended_activity(self, timestamp: float, attributes: Any) -> None:
        """A failure has an unknown outcome until the engine's own `CallEnded` classifies it."""
        activity_id = self._activity_ids.pop(attributes.scheduled_event_id, None)
        if activity_id is None:
            return
        call, converter = self.history.pending_activities.pop(activity_id)
        attempts = call.previous_attempts + self._attempts.pop(attributes.scheduled_event_id, 1)
        ended = CallEnded(timestamp, call.call_number, call.name, call.phase, attempts)
        if hasattr(attributes, "failure"):
            failure = await decode_failure(converter, attributes.failure)
            ended.error, self.history.outcomes[call.key] = str(failure), failure
            self._add_failed_call(call, attempts, failure)
        elif not hasattr(attributes, "result"):
            ended.error = "CancelledError"
        else:
            result = StoredPayloads(converter, attributes.result.payloads, call.is_external)
            self._set_result(call, result)
            self.history.failed_calls.pop(call.key, None)
        self.history.events.append(ended)

    def _set_result(self, call: CallStarted, result: StoredPayloads) -> None:
        self.history.outcomes[call.key] = result
        if call.phase is Phase.STEP:
            self.history.results[call.call_number] = result

    async def read_local_activity(self, attributes: Any) -> None:
        marker = from_json(attributes.details["data"].payloads[0].data)
        activity_type = marker["activity_type"]
        if activity_type != READ_OUTCOME_ACTIVITY and (
            activity_type.startswith(RESERVED_PREFIX) or self.records_lifecycle_events
        ):
            return
        converter = self._get_activity_converter(marker["activity_id"], activity_type, None)
        payloads = StoredPayloads(converter, attributes.details["result"].payloads)
        (data,) = await payloads.decode_json()
        # The marker event's own time is the end of the whole workflow task.
        completed_at = marker["complete_time"]["seconds"] + marker["complete_time"]["nanos"] / 1e9
        for timestamp, group in groupby(
            read_local_batch(data), lambda entry: entry.result.timestamp
        ):
            entries = list(group)
            for entry in entries:
                self.history.events += self._get_events(entry.result.record)
            for entry in entries:
                self._end_local_call(entry.call, entry.result, timestamp or completed_at)

    def _end_local_call(self, call: CallStarted, result: LocalResult, timestamp: float) -> None:
        failed = result.attempt_failure
        error = str(failed.failure) if failed else None
        ended = CallEnded(timestamp, call.call_number, call.name, call.phase, error=error)
        self.history.events.append(ended)
        # Without a compensation, the arguments are omitted in format 1 or if they are too large.
        if call.phase is Phase.STEP and (call.compensation or result.args):
            self.history.args[call.call_number] = _wrap_decoded_values(result.args)
        if failed:
            self.history.outcomes[call.key] = failed.failure
            self._add_failed_call(call, 1, failed.failure)
        else:
            self._set_result(call, _wrap_decoded_values([result.result]))

    def _get_activity_converter(
        self, activity_id: str, activity_type: str, task_queue: str | None
    ) -> DataConverter:
        history = self.history
        context = ActivitySerializationContext(
            namespace=self._namespace,
            activity_id=activity_id,
            activity_type=activity_type,
            activity_task_queue=task_queue or history.task_queue,
            workflow_id=history.workflow_id,
            workflow_type=history.workflow_type,
            is_local=task_queue is None,
        )
        return self._base_converter.with_context(context)


def _wrap_decoded_values(values: list[Any]) -> StoredPayloads:
    return StoredPayloads(None, [wrap_json(to_json(value)).payload for value in values])
