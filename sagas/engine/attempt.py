"""The worker's side of a call: one attempt, which ends only when the user's function has exited."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from sagas.definitions.context import StepContext, running_step
from sagas.definitions.errors import InvalidValue, UsageError
from sagas.definitions.invocation import invoke_function
from sagas.definitions.retry import Predicate
from sagas.definitions.retry_after import RetryAfter
from sagas.definitions.serialization import NULL, Json
from sagas.definitions.step import ActivityDefinition, Step, deserialize_activity_arguments
from sagas.engine.call_policy import CallPolicy, Progress
from sagas.engine.failures import serialize_exception, unwrap_group
from sagas.engine.limits import get_size_error
from sagas.engine.runtime import Outcome

_MIN_RETRY_DELAY = 0.001

logger = logging.getLogger("sagas")


async def run_attempt(
    definition: ActivityDefinition,
    data: Sequence[Json],
    policy: CallPolicy,
    context: StepContext,
    elapsed: float,
    fn: Callable[..., Any] | None = None,
    create_timer: Callable[[float], asyncio.Timeout] = asyncio.timeout,
) -> tuple[Outcome, BaseException | None]:
    """Run one attempt of `definition`.

    Args:
        definition: The step or compensation.
        data: The serialized arguments.
        policy: The timeout and retry policy, and the progress of the earlier attempts.
        context: The value of `current()` during the attempt.
        elapsed: The seconds since the request was scheduled.
        fn: A replacement for `definition.fn`.
        create_timer: A replacement for `asyncio.timeout`.

    Returns:
        The outcome, and the exception of a failed attempt, which has the traceback.

    Raises:
        asyncio.CancelledError: The attempt was cancelled, and the function did not return a result.
    """
    earlier = policy.progress or Progress()
    context.checkpoint_store.data = earlier.checkpoint
    outcome, error = await _invoke_definition(
        definition, data, policy, context, elapsed, fn or definition.fn, create_timer
    )
    if outcome.failure:
        deferred_attempts = earlier.deferred_attempts + outcome.failure.is_deferral
        if deferred_attempts or context.checkpoint_store.data is not None:
            outcome.progress = Progress(context.checkpoint_store.data, deferred_attempts)
    return outcome, error


async def _invoke_definition(
    definition: ActivityDefinition,
    data: Sequence[Json],
    policy: CallPolicy,
    context: StepContext,
    elapsed: float,
    fn: Callable[..., Any],
    create_timer: Callable[[float], asyncio.Timeout],
) -> tuple[Outcome, BaseException | None]:
    timeout = min(policy.timeout, policy.remaining_seconds - elapsed)
    try:
        if timeout <= 0:
            raise TimeoutError(f"Retry.within expired before attempt {context.attempt} could start")
        args, kwargs = deserialize_activity_arguments(definition, data)
    except (InvalidValue, TimeoutError) as error:
        failure = serialize_exception(error)
        failure.has_no_effect = isinstance(error, InvalidValue)
        return Outcome(failure=failure, is_non_retryable=True), error
    task = asyncio.current_task()
    assert task
    timer = create_timer(timeout)
    try:
        with running_step.set(context):
            async with timer:
                result = await invoke_function(fn, args, kwargs)
    except (Exception, asyncio.CancelledError, BaseExceptionGroup, SystemExit) as caught:
        if task.cancelling():
            raise asyncio.CancelledError from caught
        raised = caught
        if timer.expired():
            raised = TimeoutError(f"attempt {context.attempt} timed out after {timeout:.3g} s")
            raised = raised.with_traceback(caught.__traceback__)
        return _build_failed_outcome(definition, policy, raised), raised
    except BaseException as caught:
        # The class is private to the SDK, which this package does not import.
        if type(caught).__name__ != "_CompleteAsyncError":
            raise
        refusal = UsageError(
            f"{definition.name} called raise_complete_async(), which only an @activity.defn "
            "function on a Temporal worker may do; declare one and use step(an_activity), or wait "
            "for a Signal in the saga"
        )
        return Outcome(failure=serialize_exception(refusal), is_non_retryable=True), refusal
    try:
        return Outcome(_serialize_result(definition, result, policy.max_result_bytes)), None
    except InvalidValue as error:
        return Outcome(failure=serialize_exception(error), is_non_retryable=True), error


async def run_with_cancel_grace[T](
    attempt: Coroutine[Any, Any, T], get_grace: Callable[[], float]
) -> T:
    """Await `attempt`. On cancellation, cancel it only after `get_grace()` seconds."""
    task = asyncio.create_task(attempt)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(asyncio.CancelledError):  # A second cancellation ends the grace period.
            await asyncio.wait([task], timeout=get_grace())
        task.cancel()
        return await task


def matches_unless_predicate(predicate: Predicate | None, error: BaseException) -> bool:
    """Return whether `predicate` marks `error` non-retryable. False if `predicate` raises."""
    try:
        return bool(predicate and isinstance(error, Exception) and predicate(error))
    except Exception:
        logger.exception("the `unless` predicate of a Retry raised, so the call is retried")
        return False


def get_declared_predicate(definition: ActivityDefinition | None) -> Predicate | None:
    """Return the `unless` predicate in the `Retry` of `definition` itself, if any."""
    retry = definition.settings.retry if definition else None
    return retry.unless if retry and callable(retry.unless) else None


def get_requested_delay(error: BaseException) -> float | None:
    """Return the delay of a `RetryAfter`, or the `next_retry_delay` of an `ApplicationError`."""
    if isinstance(error, RetryAfter):
        return max(error.delay, _MIN_RETRY_DELAY)
    delay = getattr(error, "next_retry_delay", None)
    return max(delay.total_seconds(), _MIN_RETRY_DELAY) if isinstance(delay, timedelta) else None


def _build_failed_outcome(
    definition: ActivityDefinition, policy: CallPolicy, error: BaseException
) -> Outcome:
    failure = serialize_exception(error)
    if isinstance(error, BaseExceptionGroup) and (failure.is_rejection or failure.has_no_effect):
        # One task raised `Rejected`, but the other tasks of its group may have had side effects.
        failure = serialize_exception(RuntimeError(f"one of its tasks raised {failure}"))
    if not failure.has_no_effect:
        failure.retry_delay = get_requested_delay(unwrap_group(error))
    if isinstance(error, RetryAfter) and failure.retry_delay and not failure.is_rejection:
        failure.has_no_effect = True
        return Outcome(failure=failure)
    predicate = get_declared_predicate(definition) if policy.uses_declared_predicate else None
    is_non_retryable = (
        failure.is_rejection
        or failure.has_no_effect
        or getattr(error, "non_retryable", False) is True
        or not set(policy.non_retryable_classes).isdisjoint(failure.classes)
        or matches_unless_predicate(predicate, error)
    )
    return Outcome(failure=failure, is_non_retryable=is_non_retryable)


def _serialize_result(definition: ActivityDefinition, result: object, max_size: int) -> Json:
    if not isinstance(definition, Step) or definition.is_confirmation:
        return NULL
    data = definition.signature.result_type.serialize(result)
    if message := get_size_error(f"the result of {definition.name}", len(data), max_size):
        raise InvalidValue(message)
    return data
