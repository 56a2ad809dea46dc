"""Removes runtime values from exceptions, and from the log records of the SDK and of asyncio."""

import logging
import re
from collections.abc import Iterable
from traceback import walk_tb
from types import FrameType

messages_logger = logging.getLogger("sagas.messages")
"""Exception messages are logged only if DEBUG is set on this logger itself, not inherited."""

REDACTED_MESSAGE = "(message redacted because it may contain an argument; see the saga's history)"

_MAX_CAUSE_DEPTH = 5
_TASK_LOCATION = re.compile(r"coro=<([\w.<>]+)\(\) (?:done, defined|running) at ([^\s>]+)")


def should_redact() -> bool:
    return messages_logger.level != logging.DEBUG


def redact_exception(error: BaseException, depth: int = 0) -> BaseException:
    """Return a copy of `error` without runtime values, which any log handler can format.

    The copy has the same class name and traceback, and up to `_MAX_CAUSE_DEPTH` redacted causes.
    """
    error_type = type(error)
    namespace = {"__module__": error_type.__module__, "__qualname__": error_type.__qualname__}
    if isinstance(error, BaseExceptionGroup):
        members = [redact_exception(member, depth + 1) for member in error.exceptions]
        group_type = type(error_type.__name__, (BaseExceptionGroup,), namespace)
        redacted: BaseException = group_type("", members)
    else:
        redacted = type(error_type.__name__, (Exception,), namespace)(_redact_message(error))
    if depth < _MAX_CAUSE_DEPTH:
        if error.__cause__:
            redacted.__cause__ = redact_exception(error.__cause__, depth + 1)
        elif error.__context__ and not error.__suppress_context__:
            redacted.__context__ = redact_exception(error.__context__, depth + 1)
    return redacted.with_traceback(error.__traceback__)


def is_literal(text: object, frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Return whether `text` is a constant of one of `frames`, and so has no runtime value."""
    return any(text is constant for frame, _ in frames for constant in frame.f_code.co_consts)


def redact_traceback(record: logging.LogRecord) -> bool:
    """A logging filter that replaces the exception of `record` with a redacted copy."""
    if should_redact() and record.exc_info and (error := record.exc_info[1]):
        redacted = redact_exception(error)
        record.exc_info, record.exc_text = (type(redacted), redacted, record.exc_info[2]), None
    return True


def redact_event_loop_record(record: logging.LogRecord) -> bool:
    """A logging filter for an event loop's exception handler, which logs the repr of objects.

    The repr of a future has its result or exception, and that of a callback has its arguments.
    """
    if should_redact():
        message = record.getMessage()
        summary = re.split(r"[\n(<]", message, maxsplit=1)[0].rstrip()
        task = _TASK_LOCATION.search(message)
        record.msg, record.args = f"{summary} ({task[1]} at {task[2]})" if task else summary, ()
    return redact_traceback(record)


def _redact_message(error: BaseException) -> str:
    match error.args:
        case ():
            return ""
        case (str() as message,) if is_literal(message, walk_tb(error.__traceback__)):
            return message
    return REDACTED_MESSAGE
