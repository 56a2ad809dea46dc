"""The library's log messages. They contain no argument, result or exception message."""

import logging
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING, Any

from sagas.engine.events import (
    CallOverdue,
    CallRetried,
    Event,
    EventPublished,
    IncidentOpened,
    IncidentRepaired,
    PivotPassed,
    RollbackStarted,
    SagaClosed,
    TransactionClosed,
    TransactionOpened,
    UpdateHandled,
)
from sagas.engine.runtime import Outcome
from sagas.telemetry.redaction import redact_exception, should_redact

if TYPE_CHECKING:
    from sagas.definitions.context import StepContext

logger = logging.getLogger("sagas")

_ENGINE_PACKAGES = ("sagas.engine", "sagas.definitions")

type Fields = dict[str, Any]

saga_body_fields: ContextVar[Fields | None] = ContextVar("sagas.body_fields", default=None)
"""The fields to add to every record that is logged from a saga body."""
attempt_saga_name: ContextVar[str | None] = ContextVar("sagas.attempt_saga_name", default=None)
"""The name of the saga whose attempt the current task runs. It stays set after the attempt."""


def get_log_level(event: Event) -> int:
    """Return ERROR if the saga needs an operator after `event`, and INFO otherwise."""
    if isinstance(event, CallOverdue) and event.cause is None:
        return logging.INFO
    needs_operator = isinstance(event, IncidentOpened | CallOverdue) or (
        isinstance(event, SagaClosed) and event.status.needs_person
    )
    return logging.ERROR if needs_operator else logging.INFO


def log_event(event: Event, fields: Fields) -> None:
    """Log the lifecycle event `event`, with `fields` as attributes of the record."""
    match event:
        case PivotPassed():
            message = "passed the pivot"
        case EventPublished():
            message = f"published event {event.name}"
        case UpdateHandled():
            outcome = f", which raised {event.error_type}" if event.error_type else ""
            message = f"handled update {event.name}{outcome}"
        case TransactionOpened():
            message = "opened an independent transaction"
        case TransactionClosed():
            effects = "with side effects" if event.has_effect else "with no side effect"
            message = f"closed an independent transaction {effects}"
        case RollbackStarted():
            message = f"rolling back after {event.cause.type}"
        case IncidentOpened():
            message, fields = f"stuck at {event.name}", fields | {"step": event.name}
        case IncidentRepaired():
            message = f"repaired by an operator: {event.action}"
        case CallOverdue():
            state = "overdue" if event.cause else "no longer overdue"
            message, fields = f"{state} at {event.name}", fields | {"step": event.name}
        case CallRetried():
            message = "repaired by an operator: retry"
        case SagaClosed(is_continued=True):
            message = "continued as new"
        case SagaClosed():
            message = f"closed as {event.status}"
        case _:
            message = "started"
    logger.log(get_log_level(event), "saga %s", message, extra=fields)


def log_attempt(
    context: StepContext, outcome: Outcome, error: BaseException | None, fields: Fields
) -> None:
    """Log the `outcome` of one attempt. A failure includes the redacted traceback of `error`."""
    failure, step_name = outcome.failure, context.step
    if failure is None:
        logger.info("%s succeeded", step_name, extra=fields)
    elif failure.is_rejection:
        logger.info("%s was rejected with %s", step_name, failure.type, extra=fields)
    elif failure.is_deferral:
        logger.info("%s requested a retry after %g s", step_name, failure.retry_delay, extra=fields)
    else:
        if error is not None and should_redact():
            error = redact_exception(error)
        logger.warning(
            "%s failed on attempt %d with %s",
            step_name,
            context.attempt,
            failure.type,
            exc_info=None if error is None else (type(error), error, _skip_engine_frames(error)),
            extra=fields,
        )


def _skip_engine_frames(error: BaseException) -> TracebackType | None:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__package__") in _ENGINE_PACKAGES:
        traceback = traceback.tb_next
    return traceback
