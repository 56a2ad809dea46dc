"""Redacts the log records of the Temporal SDK and of its Rust core, for every log handler."""

import logging
import re
from pathlib import Path

import temporalio
from temporalio.runtime import LogForwardingConfig, LoggingConfig

from sagas.telemetry.log_messages import attempt_saga_name
from sagas.telemetry.redaction import redact_event_loop_record, redact_traceback, should_redact

# A logger's filters do not apply to its children, so each logger is listed.
SDK_LOGGER_NAMES = (
    "temporalio.activity",
    "temporalio.worker._activity",
    "temporalio.worker._worker",
    "temporalio.worker._workflow",
    "temporalio.worker._workflow_instance",
)

_SDK_WORKER_DIRECTORY = str(Path(temporalio.__file__).with_name("worker"))
_INTERPOLATED_ERROR = re.compile(r"(with error of type <[^>]*>|original error): .*", re.DOTALL)
_RUST_DEBUG_OUTPUT = re.compile(r'\s*(\w+\()*(\w+ )?[{"].*', re.DOTALL)
_CORE_IDENTIFIER_FIELDS = {
    "activity_id",
    "activity_type",
    "attempt",
    "namespace",
    "run_id",
    "task_queue",
    "workflow_id",
    "workflow_type",
}
_GRPC_STATUS = re.compile(r"(Status \{ )?(code|status): ")


def install_sdk_log_filters() -> None:
    """Add the redacting filter to the SDK's worker loggers. A second call has no effect."""
    for name in SDK_LOGGER_NAMES:
        logging.getLogger(name).addFilter(_filter_sdk_record)


def build_core_logging_config() -> LoggingConfig:
    """Return the configuration that forwards core's records to the `temporalio.core` logger."""
    logger = logging.getLogger("temporalio.core")
    logger.addFilter(_redact_core_record)
    forwarding = LogForwardingConfig(logger, append_target_to_name=False)
    return LoggingConfig(LoggingConfig.default.filter, forwarding)


def _filter_sdk_record(record: logging.LogRecord) -> bool:
    # Application code also logs to `temporalio.activity`, and chooses what its records contain.
    if not record.pathname.startswith(_SDK_WORKER_DIRECTORY):
        return True
    is_activity_failure = getattr(record, "__temporal_error_identifier", None) == "ActivityFailure"
    if is_activity_failure and attempt_saga_name.get() is not None:
        return False  # `log_attempt` has logged this failure.
    if record.funcName == "default_exception_handler":
        return redact_event_loop_record(record)
    if should_redact():
        record.msg = _INTERPOLATED_ERROR.sub(r"\1", str(record.msg))
        if record.levelno <= logging.DEBUG:
            record.args = ()  # They are protobuf messages, with payloads.
    return redact_traceback(record)


def _redact_core_record(record: logging.LogRecord) -> bool:
    """Keep identifiers and gRPC statuses. Other fields, such as `failure`, may have user values."""
    entry = vars(record).pop("temporal_log", None)
    if entry is not None and should_redact():
        fields = [
            f"{name}={value}"
            for name, value in entry.fields.items()
            if name in _CORE_IDENTIFIER_FIELDS or _GRPC_STATUS.match(str(value))
        ]
        record.msg = " ".join([_RUST_DEBUG_OUTPUT.sub("", entry.message), *fields])
    return True
