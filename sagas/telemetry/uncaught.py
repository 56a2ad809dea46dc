"""Logs what Python would write directly to stderr: warnings and uncaught exceptions."""

import logging
import re
import sys
import threading
import warnings
from traceback import walk_stack
from typing import Any

from sagas.telemetry.log_messages import logger
from sagas.telemetry.redaction import (
    REDACTED_MESSAGE,
    is_literal,
    redact_event_loop_record,
    redact_exception,
    redact_traceback,
    should_redact,
)

_NEVER_AWAITED = re.compile(r"coroutine '[\w.<>]+' was never awaited")


def capture_uncaught_errors() -> None:
    """Log the process's warnings and uncaught exceptions, without runtime values.

    This replaces `warnings.showwarning` and the exception hooks of `sys` and `threading`.
    """
    logging.getLogger("asyncio").addFilter(redact_event_loop_record)
    logging.getLogger("concurrent.futures").addFilter(redact_traceback)
    warnings.showwarning = _log_warning
    sys.excepthook = lambda _type, error, _traceback: _log_exception("uncaught exception", error)
    sys.unraisablehook = lambda args: _log_exception("unraisable exception", args.exc_value)
    threading.excepthook = _log_thread_exception


def _log_exception(message: str, error: BaseException | None) -> None:
    logger.error(message, exc_info=redact_exception(error) if error and should_redact() else error)


def _log_thread_exception(args: threading.ExceptHookArgs) -> None:
    if args.exc_type is not SystemExit:
        _log_exception("uncaught exception in a thread", args.exc_value)


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: Any = None,
    line: str | None = None,
) -> None:
    text = str(message)
    # The SDK's warnings and deprecations describe code. Others may quote a value, as pydantic's do.
    describes_code = (
        category.__module__.startswith("temporalio.")
        or issubclass(category, DeprecationWarning | PendingDeprecationWarning)
        or _NEVER_AWAITED.fullmatch(text)
    )
    if should_redact() and not (describes_code or is_literal(text, walk_stack(sys._getframe()))):
        text = REDACTED_MESSAGE
    logging.getLogger("py.warnings").warning(
        "%s:%d: %s: %s", filename, lineno, category.__name__, text
    )
