"""Schedules a request as an activity, and converts the activity's result or error to an outcome."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from pydantic_core import to_json
from temporalio import exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from sagas.definitions.serialization import Json
from sagas.definitions.step import Step
from sagas.engine.attempt import get_requested_delay
from sagas.engine.call_policy import Progress
from sagas.engine.events import Event
from sagas.engine.external_failures import build_external_outcome, get_non_retryable_types
from sagas.engine.failures import Blocked, serialize_exception
from sagas.engine.runtime import Outcome, Request
from sagas.engine.settling import get_heartbeat_timeout
from sagas.runtimes.temporal.context_propagation import external_request
from sagas.runtimes.temporal.external_heartbeats import get_heartbeat_details
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.failure_conversion import (
    convert_temporal_error,
    get_attempt_failure,
)
from sagas.runtimes.temporal.history.local_batch import remove_record
from sagas.runtimes.temporal.history.names import NOT_REGISTERED_ERROR_TYPE
from sagas.runtimes.temporal.history.payloads import (
    extract_external_json,
    extract_json,
    wrap_bytes,
    wrap_external_json,
    wrap_json,
)
from sagas.runtimes.temporal.history.schema import LOCAL_RESULT, write_record
from sagas.runtimes.temporal.ui.summaries import DisplayOptions

# The worker enforces a call's timeouts. The server's are longer, for code that does not stop.
_SERVER_TIMEOUT_MARGIN = 300.0
_INTERNAL_ACTIVITY_TIMEOUT = timedelta(minutes=2)
_SINGLE_ATTEMPT = RetryPolicy(maximum_attempts=1)
_TIMEOUTS_OF_RUNNING_ATTEMPTS = (
    exceptions.TimeoutType.SCHEDULE_TO_CLOSE,
    exceptions.TimeoutType.START_TO_CLOSE,
)


def start_internal_activity(name: str, *args: object) -> workflow.ActivityHandle[RawValue]:
    """Start one of the library's own activities. They are local, so need no activity poller."""
    return workflow.start_local_activity(
        name, args=args, result_type=RawValue, start_to_close_timeout=_INTERNAL_ACTIVITY_TIMEOUT
    )


async def execute_internal_activity(name: str, *args: object) -> Json:
    return extract_json(await start_internal_activity(name, *args))


async def execute_local_step(
    request: Request,
    buffered_events: Sequence[Event],
    display_options: DisplayOptions,
    on_batch: Callable[[], None],
) -> Outcome:
    """Run one attempt as a local activity. Local steps are short, so they are never cancelled.

    `on_batch` is called if the step shared its local activity with an earlier one.
    """
    name, timeout = request.event.name, request.policy.timeout + _SERVER_TIMEOUT_MARGIN
    try:
        handle = workflow.start_local_activity(
            name,
            args=_build_managed_arguments(request, buffered_events),
            result_type=RawValue,
            start_to_close_timeout=timedelta(seconds=timeout),
            retry_policy=_SINGLE_ATTEMPT,
            **display_options,
        )
    except ValueError as error:
        raise Blocked(f"local step {name} is not registered on this worker") from error
    try:
        result = await handle
    except exceptions.FailureError as error:
        failure = serialize_exception(error)
        return Outcome(
            failure=failure, may_be_running=True, is_non_retryable=True, was_interrupted=True
        )
    outcome = convert_local_result(extract_json(result))
    outcome.is_local = True
    if names.BATCHED_METADATA_KEY in result.payload.metadata:
        on_batch()
    return outcome


def convert_local_result(data: Json) -> Outcome:
    local_result = LOCAL_RESULT.deserialize(remove_record(data))
    outcome = Outcome(digest=local_result.digest)
    if failed := local_result.attempt_failure:
        outcome.failure, outcome.is_non_retryable = failed.failure, failed.is_last_attempt
        outcome.progress = failed.progress
        outcome.should_repeat = failed.failure.classes == [names.UNRECORDED_RESULT_ERROR_TYPE]
    else:
        outcome.result = to_json(local_result.result)
    return outcome


def start_managed_activity(
    request: Request, buffered_events: Sequence[Event], display_options: DisplayOptions
) -> workflow.ActivityHandle[Any]:
    seconds = request.policy.remaining_seconds
    return _start_activity(
        request,
        _build_managed_arguments(request, buffered_events),
        schedule_to_start_timeout=timedelta(seconds=request.policy.max_queue_seconds),
        schedule_to_close_timeout=timedelta(seconds=seconds + _SERVER_TIMEOUT_MARGIN),
        heartbeat_timeout=timedelta(seconds=get_heartbeat_timeout(request.definition)),
        retry_policy=_build_retry_policy(request, [NOT_REGISTERED_ERROR_TYPE]),
        **display_options,
    )


def start_external_activity(
    request: Request, display_options: DisplayOptions
) -> workflow.ActivityHandle[Any]:
    policy, step = request.policy, request.definition
    assert isinstance(step, Step)
    retry_policy = _build_retry_policy(request, get_non_retryable_types(request))
    remaining_attempts = max((policy.max_attempts or 0) - policy.previous_attempts, 0)
    retry_policy.maximum_attempts = 1 if policy.is_single_attempt else remaining_attempts
    heartbeat_timeout = step.settings.heartbeat_timeout
    with external_request.set(request):
        return _start_activity(
            request,
            build_external_arguments(request),
            schedule_to_start_timeout=timedelta(seconds=policy.max_queue_seconds)
            if policy.overdue_after
            else None,
            schedule_to_close_timeout=timedelta(seconds=policy.remaining_seconds),
            start_to_close_timeout=timedelta(seconds=policy.timeout),
            heartbeat_timeout=timedelta(seconds=heartbeat_timeout) if heartbeat_timeout else None,
            retry_policy=retry_policy,
            **display_options,
        )


def build_external_arguments(request: Request) -> list[RawValue]:
    step = request.definition
    assert isinstance(step, Step)
    return [
        wrap_bytes(data) if value_type.annotation is bytes else wrap_external_json(data)
        for value_type, data in zip(step.signature.parameter_types, request.args, strict=True)
    ]


def convert_activity_result(request: Request, result: RawValue) -> Outcome:
    metadata = result.payload.metadata
    return Outcome(
        extract_external_json(result) if request.is_external else extract_json(result),
        attempts=int(metadata.get(names.ATTEMPT_METADATA_KEY, 1)),
        was_interrupted=names.INTERRUPTED_METADATA_KEY in metadata,
        digest=metadata.get(names.DIGEST_METADATA_KEY, b"").decode() or None,
    )


def convert_activity_error(request: Request, error: exceptions.ActivityError) -> Outcome:
    cause, policy, is_external = error.cause, request.policy, request.is_external
    if is_external and isinstance(cause, exceptions.ApplicationError):
        outcome = build_external_outcome(
            request,
            cause.type or "Error",
            cause.message,
            is_non_retryable=cause.non_retryable or not policy.is_single_attempt,
            retry_delay=get_requested_delay(cause),
        )
    elif failed := get_attempt_failure(cause):
        outcome = Outcome(None, failed.failure, failed.attempt, failed.is_last_attempt)
        outcome.was_interrupted, outcome.digest = failed.was_interrupted, failed.digest
        outcome.progress = failed.progress
    else:
        # A worker that does not have the step cannot count its attempts, so the engine retries it.
        is_unregistered = getattr(cause, "type", None) == NOT_REGISTERED_ERROR_TYPE
        should_retry = policy.is_single_attempt if is_external else is_unregistered
        failure = convert_temporal_error(cause or error)
        outcome = Outcome(failure=failure, is_non_retryable=not should_retry)
        if isinstance(cause, exceptions.TimeoutError) and not is_external:
            has_started = error.started_event_id > 0
            outcome.may_be_running = has_started and cause.type in _TIMEOUTS_OF_RUNNING_ATTEMPTS
        outcome.was_attempt_cancelled = (
            isinstance(cause, exceptions.CancelledError) and error.started_event_id > 0
        )
        if getattr(cause, "type", None) is exceptions.TimeoutType.SCHEDULE_TO_START:
            outcome.attempts_before_queue_timeout = _count_earlier_attempts(cause)
    if is_external and (details := get_heartbeat_details(cause)):
        outcome.progress = Progress(heartbeat_details=details)
    if is_external and error.retry_state is exceptions.RetryState.MAXIMUM_ATTEMPTS_REACHED:
        remaining_attempts = (policy.max_attempts or 1) - policy.previous_attempts
        outcome.attempts = 1 if policy.is_single_attempt else remaining_attempts
    return outcome


def _count_earlier_attempts(timeout: BaseException | None) -> int:
    """Return a lower bound for the attempts before `timeout`, which is 0 only if none ran."""
    assert isinstance(timeout, exceptions.TimeoutError)
    if failed := get_attempt_failure(timeout.cause):
        return failed.attempt
    return 1 if timeout.cause or timeout.last_heartbeat_details else 0


def _build_managed_arguments(request: Request, buffered_events: Sequence[Event]) -> list[RawValue]:
    record = write_record([*buffered_events, request.event], request.policy)
    return [*map(wrap_json, request.args), record]


def _start_activity(
    request: Request, args: list[RawValue], **options: Any
) -> workflow.ActivityHandle[Any]:
    return workflow.start_activity(
        request.event.name,
        args=args,
        result_type=RawValue,
        task_queue=request.task_queue,
        # An external activity, in any language, reads its idempotency key from its activity id.
        activity_id=request.event.key,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        **options,
    )


def _build_retry_policy(request: Request, non_retryable_types: list[str]) -> RetryPolicy:
    policy = request.policy
    initial_delay = max(policy.get_backoff(policy.previous_attempts + 1), 0.001)
    return RetryPolicy(
        initial_interval=timedelta(seconds=initial_delay),
        backoff_coefficient=2,
        maximum_interval=timedelta(seconds=max(policy.max_delay, initial_delay)),
        non_retryable_error_types=non_retryable_types,
    )
