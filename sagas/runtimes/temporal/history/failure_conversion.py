"""Converts Temporal's exceptions to the engine's `Failure`."""

import asyncio
from copy import deepcopy

from pydantic_core import to_json
from temporalio import exceptions
from temporalio.api.failure.v1 import Failure as FailureProto
from temporalio.converter import DataConverter

from sagas.engine.failures import MAX_MESSAGE_LENGTH, Blocked, Failure, serialize_exception
from sagas.runtimes.temporal.history.schema import ATTEMPT_FAILURE, AttemptFailure

_TIMEOUT_MESSAGES: dict[object, str] = {
    exceptions.TimeoutType.SCHEDULE_TO_START: "no worker started it (schedule-to-start timeout)",
    exceptions.TimeoutType.HEARTBEAT: "its worker stopped responding (heartbeat timeout)",
    exceptions.TimeoutType.SCHEDULE_TO_CLOSE: "Retry.within expired (schedule-to-close timeout)",
}


def get_attempt_failure(error: BaseException | None) -> AttemptFailure | None:
    """Return the details that a managed activity attached to `error`, if any."""
    if isinstance(error, exceptions.ApplicationError) and error.details:
        try:
            return ATTEMPT_FAILURE.deserialize(to_json(error.details[0], fallback=repr))
        except ValueError:  # The details are the application's own.
            return None
    return None


def convert_temporal_error(error: BaseException) -> Failure:
    if details := get_attempt_failure(error):
        return details.failure
    error_type = getattr(error, "type", None)
    if error_type == Blocked.__name__ and (details := get_attempt_failure(error.__cause__)):
        return details.failure
    if isinstance(error, exceptions.ServerError) and error.cause:
        return convert_temporal_error(error.cause)  # The server wraps a failure that it truncates.
    if isinstance(error, exceptions.CancelledError):
        return serialize_exception(asyncio.CancelledError())
    if isinstance(error, exceptions.TimeoutError):
        message = _TIMEOUT_MESSAGES.get(error.type, "it timed out")
        if error.cause and not isinstance(error.cause, exceptions.TimeoutError):
            message += f"; previous failure: {convert_temporal_error(error.cause)}"
        return serialize_exception(TimeoutError(message))
    message = getattr(error, "message", "")[:MAX_MESSAGE_LENGTH]
    return Failure(str(error_type or type(error).__name__), message, ["builtins:Exception"])


async def decode_failure(converter: DataConverter, failure: FailureProto) -> Failure:
    # The SDK decodes in place, and the same history may be read again or replayed.
    failure = deepcopy(failure)
    try:
        return convert_temporal_error(await converter.decode_failure(failure))
    except Exception:  # `converter` lacks the codec, the key or the storage driver of the details.
        return Failure(failure.application_failure_info.type or "Error", failure.message)
