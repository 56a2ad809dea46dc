"""Classifies the failures of external activities, which report only an error type and a message."""

from dataclasses import replace

from sagas.definitions.errors import Rejected
from sagas.definitions.step import Step
from sagas.engine.failures import MAX_MESSAGE_LENGTH, Failure, get_class_path
from sagas.engine.runtime import Outcome, Request


def get_non_retryable_types(request: Request) -> list[str]:
    """Return the error types not to retry. Temporal identifies a type by its class name alone."""
    assert isinstance(request.definition, Step)
    class_paths = request.policy.non_retryable_classes
    class_names = [path.rpartition(":")[2].rpartition(".")[2] for path in class_paths]
    return [*request.definition.settings.rejects, *class_names]


def build_external_outcome(
    request: Request,
    error_type: str,
    message: str,
    *,
    is_non_retryable: bool,
    retry_delay: float | None,
) -> Outcome:
    """Return the outcome for an error, which is a rejection if `rejects=` lists `error_type`."""
    assert isinstance(request.definition, Step)
    message = message[:MAX_MESSAGE_LENGTH]
    failure = Failure(
        error_type, message, ["builtins:Exception"], [message], retry_delay=retry_delay
    )
    if rejection := request.definition.settings.rejects.get(error_type):
        classes = [get_class_path(cls) for cls in rejection.__mro__ if issubclass(cls, Rejected)]
        failure = replace(failure, type=rejection.__name__, classes=classes)
    is_non_retryable = is_non_retryable or error_type in get_non_retryable_types(request)
    return Outcome(failure=failure, is_non_retryable=is_non_retryable)
