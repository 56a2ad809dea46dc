"""The retry policy of steps and compensations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sagas.definitions.durations import Duration, to_seconds
from sagas.definitions.errors import DefinitionError

type Predicate = Callable[[Exception], bool]


@dataclass(frozen=True, init=False)
class Retry:
    """A retry policy with bounded exponential backoff.

    An omitted field is inherited from the call, then the step, the saga and the default.

    Args:
        attempts: The maximum number of attempts, including the first. `math.inf` removes an
            inherited limit.
        base: The delay after the first failure. It doubles after each further failure.
        cap: The maximum delay.
        within: The time limit for the whole call, including delays and time in the task queue.
        unless: Exception classes that are not retried, or a predicate that returns True for them.

    Raises:
        DefinitionError: A value is invalid, or `base` exceeds `cap`.
    """

    attempts: float | None
    base: float | None
    cap: float | None
    within: float | None
    unless: tuple[type[Exception], ...] | Predicate | None

    def __init__(
        self,
        attempts: float | None = None,
        base: Duration | None = None,
        cap: Duration | None = None,
        within: Duration | None = None,
        unless: type[Exception] | Sequence[type[Exception]] | Predicate | None = None,
    ) -> None:
        problems = []
        fields = {
            "attempts": attempts,
            "base": base,
            "cap": cap,
            "within": within,
            "unless": unless,
        }
        for name, value in fields.items():
            try:
                validated = None if value is None else _VALIDATORS.get(name, to_seconds)(value)
                object.__setattr__(self, name, validated)
            except ValueError as error:
                problems.append(f"Retry: {name}={value!r} {error}")
        if not problems and self.base and self.cap and self.base > self.cap:
            problems.append(f"Retry: base={base!r} is above cap={cap!r}; raise cap or lower base")
        if problems:
            raise DefinitionError(problems)


def remove_limits(retry: Retry | None) -> Retry | None:
    """Return `retry` without its `attempts` and `within` limits."""
    return retry and Retry(base=retry.base, cap=retry.cap, unless=retry.unless)


def validate_exception_classes[E: Exception](value: object, base: type[E]) -> tuple[type[E], ...]:
    """Return `value`, a subclass of `base` or a collection of them, as a tuple."""
    classes = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    if not all(isinstance(cls, type) and issubclass(cls, base) for cls in classes):
        raise ValueError(f"must be a subclass of {base.__name__}, or a tuple of them")
    return classes


def _validate_attempts(value: object) -> object:
    if value != math.inf and not (type(value) is int and 1 <= value < 2**31):
        raise ValueError("must be an integer of at least 1, or math.inf for no limit")
    return value


def _validate_unless(value: object) -> object:
    if callable(value) and not isinstance(value, type):
        return value
    return validate_exception_classes(value, Exception)


_VALIDATORS: dict[str, Callable[[object], object]] = {
    "attempts": _validate_attempts,
    "unless": _validate_unless,
}
