"""The options of steps and compensations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from sagas.definitions.durations import Duration, to_seconds
from sagas.definitions.errors import Rejected
from sagas.definitions.retry import Retry, validate_exception_classes
from sagas.definitions.validation import (
    Validator,
    build_choice_validator,
    validate_bool,
    validate_name,
    validate_retry,
)

type ErrorType = str | type[Exception]


class CompensationOptions(TypedDict, total=False):
    """The options of `@a_step.compensation`."""

    name: str | None
    timeout: Duration | None
    heartbeat_timeout: Duration | None
    retry: Retry | None


class _BaseStepOptions(TypedDict, total=False):
    timeout: Duration | None
    heartbeat_timeout: Duration | None
    retry: Retry | None
    read_only: bool
    on_doubt: Literal["compensate", "hold"]
    settle: Duration | None
    local: bool
    raises: type[Rejected] | tuple[type[Rejected], ...]


class CallOptions(_BaseStepOptions, total=False):
    """The options of `a_step.options()`."""

    task_queue: str | None


class RemoteOptions(_BaseStepOptions, total=False):
    """The keyword options of `@remote_step`."""

    rejects: Mapping[Any, type[Rejected]] | Iterable[ErrorType] | type[Exception]


class StepOptions(RemoteOptions, total=False):
    """The options of `@step` and `method_step`."""

    name: str | None
    task_queue: str | None


@dataclass(frozen=True, slots=True)
class StepSettings:
    """The validated options of a step or a compensation. `None` means inherited."""

    timeout: float | None = None
    heartbeat_timeout: float | None = None
    retry: Retry | None = None
    read_only: bool = False
    task_queue: str | None = None
    on_doubt: Literal["compensate", "hold"] = "compensate"
    settle: float | None = None
    local: bool | None = None
    raises: tuple[type[Rejected], ...] = ()
    rejects: Mapping[str, type[Rejected]] = field(default_factory=dict)


def _validate_rejects(value: Any) -> dict[str, type[Rejected]]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    pairs = value.items() if isinstance(value, Mapping) else [(item, None) for item in value]
    rejections = {}
    for error_type, rejection in pairs:
        if not isinstance(error_type, str | type):
            raise ValueError("must list error types, or map each to a subclass of Rejected")
        is_rejection = isinstance(error_type, type) and issubclass(error_type, Rejected)
        default = error_type if is_rejection else Rejected
        name = error_type if isinstance(error_type, str) else error_type.__name__
        rejections[name] = validate_exception_classes(rejection or default, Rejected)[0]
    return rejections


def _validate_heartbeat_timeout(value: object) -> float:
    if (seconds := to_seconds(value)) < 1:
        raise ValueError("must be at least 1 s, which is the resolution of the server's timers")
    return seconds


STEP_VALIDATORS: dict[str, Validator] = {
    "name": validate_name,
    "task_queue": validate_name,
    "timeout": to_seconds,
    "heartbeat_timeout": _validate_heartbeat_timeout,
    "settle": lambda value: to_seconds(value, allow_zero=True),
    "retry": validate_retry,
    "read_only": validate_bool,
    "local": validate_bool,
    "on_doubt": build_choice_validator("compensate", "hold"),
    "raises": lambda value: validate_exception_classes(value, Rejected),
    "rejects": _validate_rejects,
}


def find_option_conflicts(
    options: Mapping[str, Any], inherited: StepSettings, *, is_managed: bool, is_workflow: bool
) -> list[str]:
    """Return the reasons why `options` cannot take effect on a step that has `inherited`."""
    conflicts = []
    if options.get("local") and not is_managed:
        conflicts.append("an external activity or workflow cannot be local; remove local=True")
    if options.get("heartbeat_timeout") and is_workflow:
        conflicts.append("a workflow does not heartbeat; remove heartbeat_timeout")
    if options.get("local") and (task_queue := options.get("task_queue") or inherited.task_queue):
        conflicts.append(
            f"a local step runs in the saga's worker, not on task_queue={task_queue!r}; "
            "remove local or task_queue"
        )
    if options.get("on_doubt") == "hold" and options.get("read_only", inherited.read_only):
        conflicts.append(
            "a read-only step never waits for an operator before the pivot; "
            "remove on_doubt='hold' or read_only=True"
        )
    return conflicts
