"""The options of sagas and `transaction()` blocks."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from sagas.definitions.durations import Duration, to_seconds
from sagas.definitions.report import Report
from sagas.definitions.request_options import REQUEST_VALIDATORS, RequestOptions
from sagas.definitions.retry import Retry
from sagas.definitions.step import Step
from sagas.definitions.validation import (
    Validator,
    build_choice_validator,
    build_type_validator,
    validate_bool,
    validate_name,
    validate_retry,
)

DEFAULT_TASK_QUEUE = "sagas"


class TransactionOptions(TypedDict, total=False):
    """The options of `transaction()`."""

    deadline: Duration | None
    timeout: Duration | None
    retry: Retry | None
    compensation_retry: Retry | None
    roll_forward: Retry | None
    policy: Literal["enforce", "warn", "off"]
    dead_letter: Step[[Report], Any] | None
    when_stuck: Literal["wait", "fail"]
    keep_compensating: bool


class _RoutingOptions(TransactionOptions, total=False):
    task_queue: str | None
    local: bool


class StartOptions(_RoutingOptions, RequestOptions, total=False):
    """The options of `a_saga.options()`."""


class SagaOptions(_RoutingOptions, total=False):
    """The options of `@saga`."""

    name: str | None
    when_interrupted: Literal["wait", "recover"]


@dataclass(frozen=True, slots=True)
class SagaSettings:
    """The validated options of a saga."""

    task_queue: str = DEFAULT_TASK_QUEUE
    deadline: float | None = None
    timeout: float | None = None
    retry: Retry | None = None
    compensation_retry: Retry | None = None
    roll_forward: Retry | None = None
    policy: Literal["enforce", "warn", "off"] = "enforce"
    dead_letter: Step[[Report], Any] | None = None
    when_stuck: Literal["wait", "fail"] = "wait"
    keep_compensating: bool = False
    local: bool = False
    when_interrupted: Literal["wait", "recover"] = "wait"
    declared_task_queue: str | None = None
    """The task queue of `@saga`, in a copy that `options()` returned."""
    nested_task_queue: str | None = None
    """In a nested saga: the default task queue of its steps, unless it is the workflow's."""
    nested_dead_letters: tuple[tuple[Step[[Report], Any], str | None], ...] = ()
    """The `dead_letter` and the `nested_task_queue` of each enclosing nested saga that has one."""


SAGA_VALIDATORS: dict[str, Validator] = {
    "name": validate_name,
    "task_queue": validate_name,
    "timeout": to_seconds,
    "deadline": to_seconds,
    "retry": validate_retry,
    "compensation_retry": validate_retry,
    "roll_forward": validate_retry,
    "local": validate_bool,
    "keep_compensating": validate_bool,
    "policy": build_choice_validator("enforce", "warn", "off"),
    "when_stuck": build_choice_validator("wait", "fail"),
    "when_interrupted": build_choice_validator("wait", "recover"),
    "dead_letter": build_type_validator(Step, "a @step that takes the Report"),
    **REQUEST_VALIDATORS,
}
