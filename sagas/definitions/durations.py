"""Validation of durations, which are a `timedelta` or a number of seconds."""

from datetime import timedelta

from sagas.definitions.errors import InvalidValue

type Duration = timedelta | float

# Temporal's timers overflow at about 290 years.
_MAX_SECONDS = timedelta(days=36_500).total_seconds()


def to_seconds(duration: object, *, allow_zero: bool = False) -> float:
    """Convert `duration` to seconds.

    Raises:
        ValueError: `duration` is invalid. The caller prefixes the message with `name=value`.
    """
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise ValueError("must be a timedelta or a number of seconds")
    if not (0 < duration <= _MAX_SECONDS or (allow_zero and duration == 0)):
        raise ValueError(
            f"must be {'zero or more' if allow_zero else 'above zero'}, up to 100 years"
        )
    return float(duration)


def validate_duration_argument(duration: object, label: str) -> float:
    """Convert the argument `duration`, which may be zero, to seconds.

    Raises:
        InvalidValue: `duration` is invalid. `label` names the parameter in the message.
    """
    try:
        return to_seconds(duration, allow_zero=True)
    except ValueError as error:
        raise InvalidValue(f"{label}={duration!r} {error}") from None
