"""Forwards `logging` records to an OpenTelemetry logger provider."""

import logging

from opentelemetry import context, trace
from opentelemetry.logs import LoggerProvider, SeverityNumber

from sagas.telemetry.logs import get_record_fields, saga_filter

# Exporting the exporters' own log records would cause a feedback loop.
_EXPORTER_LOGGER_PREFIXES = ("opentelemetry", "urllib3", "requests", "grpc")
_exporter_logger = logging.getLogger("opentelemetry.sagas")
_SEVERITIES = (
    (logging.CRITICAL, SeverityNumber.FATAL),
    (logging.ERROR, SeverityNumber.ERROR),
    (logging.WARNING, SeverityNumber.WARN),
    (logging.INFO, SeverityNumber.INFO),
    (logging.NOTSET, SeverityNumber.DEBUG),
)


class ExportingHandler(logging.Handler):
    """A handler that emits each record to `provider`, with its saga fields and trace context."""

    def __init__(self, provider: LoggerProvider) -> None:
        super().__init__()
        self._provider = provider
        self.addFilter(lambda record: not record.name.startswith(_EXPORTER_LOGGER_PREFIXES))
        self.addFilter(saga_filter)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._export_record(record)
        except Exception:
            # `handleError` would write the record's arguments to stderr as plain text.
            _exporter_logger.warning(
                "the log record from %s:%d was not exported", record.pathname, record.lineno
            )

    def _export_record(self, record: logging.LogRecord) -> None:
        fields, trace_context = get_record_fields(record), context.get_current()
        trace_id, span_id = fields.pop("trace_id", None), fields.pop("span_id", None)
        if trace_id and span_id and not trace.get_current_span().get_span_context().is_valid:
            span_context = trace.SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=False)
            trace_context = trace.set_span_in_context(trace.NonRecordingSpan(span_context))
        if record.exc_info and (error := record.exc_info[1]):
            fields["exception.type"] = _get_qualified_name(type(error))
            fields["exception.message"] = str(error)
            fields["exception.stacktrace"] = logging.Formatter().formatException(record.exc_info)
        self._provider.get_logger(record.name).emit(
            timestamp=int(record.created * 1e9),
            context=trace_context,
            severity_number=next(
                severity for min_level, severity in _SEVERITIES if record.levelno >= min_level
            ),
            severity_text=record.levelname,
            body=record.getMessage(),
            attributes=fields,
        )


def _get_qualified_name(error_type: type) -> str:
    return f"{error_type.__module__}.{error_type.__qualname__}".removeprefix("builtins.")
