"""Logging for a worker process: text or JSON, with saga, step and trace fields on each record."""

import json
import logging
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, TextIO

from temporalio import activity, workflow

from sagas.definitions.context import running_step
from sagas.definitions.errors import UsageError
from sagas.definitions.text import escape_control_characters
from sagas.telemetry.log_messages import Fields, attempt_saga_name, saga_body_fields
from sagas.telemetry.redaction import messages_logger
from sagas.telemetry.spans import get_trace_fields

FIELD_NAMES = ("saga", "saga_id", "step", "attempt", "trace_id", "span_id")

_HANDLER_NAME = "sagas"
_UNQUOTED_VALUE = re.compile(r'[^\s"=]+')
_STANDARD_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def configure_logging(
    format: Literal["text", "json"] = "text", level: str = "INFO", *, messages: bool = False
) -> None:
    """Write the records of all loggers to stderr, with the fields that `saga_filter` adds.

    A second call replaces the handler that the first one installed.

    Args:
        format: `"text"` for a line with `name=value` fields, or `"json"` for one object per line.
        level: The name of the root logger's level, in any case.
        messages: Whether the records of the library and the SDK include exception messages, which
            may contain a step's arguments. They are always included if `level` is `"DEBUG"`.

    Raises:
        UsageError: `format` or `level` is not a valid name.
    """
    formatter_type = _FORMATTER_TYPES.get(format.strip().lower())
    if formatter_type is None:
        raise UsageError(f"format={format!r} is not a log format; use text or json")
    level_number = logging.getLevelNamesMapping().get(level.strip().upper())
    if level_number is None:
        raise UsageError(f"level={level!r} is not a log level; use DEBUG, INFO, WARNING or ERROR")
    root_logger = logging.getLogger()
    for existing_handler in list(root_logger.handlers):
        if existing_handler.name == _HANDLER_NAME:
            root_logger.removeHandler(existing_handler)
    handler = _StderrHandler(sys.stderr)
    handler.name = _HANDLER_NAME
    handler.setFormatter(formatter_type())
    handler.addFilter(saga_filter)
    root_logger.addHandler(handler)
    root_logger.setLevel(level_number)
    include_messages = messages or level_number <= logging.DEBUG
    messages_logger.setLevel(logging.DEBUG if include_messages else logging.NOTSET)


def saga_filter(record: logging.LogRecord) -> bool:
    """Add saga fields to `record`, and drop it if a saga body logged it during replay.

    Pass this function to `logging.Handler.addFilter`. It sets the attributes `saga`, `saga_id`,
    `step`, `attempt`, `trace_id` and `span_id`, unless the record already has them. One that does
    not apply is set to `None`.

    Args:
        record: The log record, which is modified in place.

    Returns:
        Whether the handler should emit the record.
    """
    in_saga_body = saga_body_fields.get() is not None and workflow.in_workflow()
    is_replaying = in_saga_body and workflow.unsafe.is_replaying_history_events()
    # The SDK's loggers have their own replay filtering.
    if is_replaying and not record.name.startswith("temporalio."):
        return False
    context_fields = _get_context_fields()
    for name in FIELD_NAMES:
        vars(record).setdefault(name, context_fields.get(name))
    return True


def get_record_fields(record: logging.LogRecord) -> Fields:
    """Return the attributes of `record` that are in `FIELD_NAMES` and are not `None`."""
    return {
        name: value for name in FIELD_NAMES if (value := getattr(record, name, None)) is not None
    }


def _get_context_fields() -> Fields:
    fields = dict(saga_body_fields.get() or {})
    if step := running_step.get():
        fields |= {"saga_id": step.saga_id, "step": step.step, "attempt": step.attempt}
        fields["saga"] = attempt_saga_name.get() or fields.get("saga")
    elif not fields and activity.in_activity():
        info = activity.info()
        fields |= {"saga_id": info.workflow_id, "step": info.activity_type, "attempt": info.attempt}
        fields["saga"] = info.workflow_type
    return fields | get_trace_fields(None)


def _format_timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _quote_value(value: str) -> str:
    return value if _UNQUOTED_VALUE.fullmatch(value) else json.dumps(value, ensure_ascii=False)


class _StderrHandler(logging.StreamHandler[TextIO]):
    def handleError(self, record: logging.LogRecord) -> None:
        """Log the call's location. The default writes the record's arguments as plain text."""
        error_name = type(sys.exception()).__name__
        message = f"the log call at {record.pathname}:{record.lineno} failed with {error_name}"
        fields = {"name": record.name, "levelname": record.levelname, "msg": message}
        with suppress(OSError, ValueError):  # The stream is closed.
            self.stream.write(self.format(logging.makeLogRecord(fields)) + self.terminator)
            self.flush()


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        pairs = [
            f"{name}={_quote_value(text)}"
            for name, value in get_record_fields(record).items()
            if name != "span_id" and (text := str(value))
        ]
        prefix = f"{_format_timestamp(record)} {record.levelname:<7} {record.name}:"
        lines = [" ".join([prefix, record.getMessage(), *pairs])]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        if record.stack_info:
            lines += record.stack_info.split("\n")
        # Continuation lines are indented so that traceback text cannot forge a log record.
        return "\n    ".join(map(escape_control_characters, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _format_timestamp(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        } | get_record_fields(record)
        for name, value in vars(record).items():
            if name not in _STANDARD_RECORD_ATTRIBUTES and name not in FIELD_NAMES:
                entry.setdefault(name, value)
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            entry["stack"] = record.stack_info
        line = json.dumps(entry, default=str, skipkeys=True)
        if "NaN" in line or "Infinity" in line:  # JSON has no literal for these floats.
            return json.dumps(json.loads(line, parse_constant=str))
        return line


_FORMATTER_TYPES: dict[str, type[logging.Formatter]] = {
    "text": _TextFormatter,
    "json": _JsonFormatter,
}
