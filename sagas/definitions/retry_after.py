"""The exception with which an attempt defers its call. Histories store its module and name."""

from sagas.definitions.durations import Duration, validate_duration_argument


class RetryAfter(Exception):
    """Raised by a step or a compensation whose attempt had no side effect, to be retried later.

    The attempt does not count against `Retry.attempts`. If `delay` would exceed `Retry.within`,
    the call fails instead.

    Args:
        delay: The time until the next attempt.

    Attributes:
        delay: The time until the next attempt, in seconds.

    Raises:
        InvalidValue: `delay` is negative or is not a duration.
    """

    def __init__(self, delay: Duration) -> None:
        self.delay = validate_duration_argument(delay, "RetryAfter: delay")
        super().__init__(self.delay)

    def __str__(self) -> str:
        return f"the attempt requested a retry after {self.delay:g} s"
