"""The resolved idempotency keys, timeout and retry policy of one call."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sagas.definitions.retry import Predicate, Retry
from sagas.engine.events import LockOwner
from sagas.engine.failures import Failure, get_class_path
from sagas.engine.limits import MAX_PAYLOAD_BYTES

DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_ATTEMPTS = 3
DEFAULT_INITIAL_DELAY = 0.5
DEFAULT_MAX_DELAY = 60.0
DEFAULT_TOTAL_SECONDS = 3600.0


@dataclass(frozen=True, slots=True)
class Progress:
    """What the attempts of a call pass to the next attempt."""

    checkpoint: str | None = None
    """The JSON of `current().checkpoint`."""
    deferred_attempts: int = 0
    """The attempts that raised `RetryAfter`, which do not count against `max_attempts`."""
    heartbeat_details: str = ""
    """The application's heartbeat details, in an encoding that is private to the runtime."""


@dataclass(slots=True)
class CallPolicy:
    """Sent with each request, so that the worker that runs it needs only the step's code.

    Histories omit the fields that equal their default, so these defaults must not change.
    """

    key: str
    compensation_key: str
    timeout: float = DEFAULT_TIMEOUT
    max_attempts: int | None = DEFAULT_MAX_ATTEMPTS
    initial_delay: float = DEFAULT_INITIAL_DELAY
    max_delay: float = DEFAULT_MAX_DELAY
    remaining_seconds: float = DEFAULT_TOTAL_SECONDS
    """What is left of `Retry.within` when this request is scheduled."""
    non_retryable_classes: tuple[str, ...] = ()
    """The class paths of `Retry.unless`."""
    uses_declared_predicate: bool = False
    """Whether the worker evaluates the `unless` predicate of the step's own `Retry`."""
    previous_attempts: int = 0
    """The attempts made under this policy by earlier requests."""
    max_result_bytes: int = MAX_PAYLOAD_BYTES
    is_single_attempt: bool = False
    """Whether a failed attempt returns to the engine, instead of being retried by the runtime."""
    recovered_saga: tuple[str, str] | None = None
    """In a recovery, the name and the id of the saga that is being compensated."""
    reports_delay: bool = False
    """Whether a failed or slow attempt signals the saga, which then publishes its status."""
    root_id: str | None = None
    """For a child saga: the outermost saga that may compensate it."""
    lock_owners: list[LockOwner] | None = None
    """For a child saga: its ancestors, whose locks it shares."""
    lock_id: str | None = None
    run_id: str | None = None
    """An attempt in a run other than `run_id`, after a reset, waits for the lock `lock_id`."""
    progress: Progress | None = None
    """The progress of earlier requests."""
    overdue_after: float | None = None
    """For a call that must succeed: the seconds after which it returns to the engine if failing."""

    @property
    def max_queue_seconds(self) -> float:
        """How long an attempt may wait for a worker."""
        return min(self.remaining_seconds, self.overdue_after or math.inf)

    def get_backoff(self, attempt: int) -> float:
        """Return the delay after attempt number `attempt`, in seconds."""
        return min(self.max_delay, self.initial_delay * 2.0 ** min(attempt - 1, 64))

    def get_retry_delay(
        self, attempt: int, elapsed: float, failure: Failure, progress: Progress | None
    ) -> float | None:
        """Return the delay after the `failure` of `attempt`, or `None` if no retry is allowed."""
        attempt -= progress.deferred_attempts if progress else 0
        if attempt >= (self.max_attempts or math.inf) and not failure.is_deferral:
            return None
        delay = failure.retry_delay or self.get_backoff(attempt)
        return delay if elapsed + delay < self.remaining_seconds else None


def resolve_call_policy(
    key: str,
    compensation_key: str,
    timeout: float | None,
    retries: Iterable[Retry | None],
    *,
    has_default_attempt_limit: bool,
) -> tuple[CallPolicy, Predicate | None]:
    """Take each field from the first of `retries` that sets it.

    An `unless` predicate cannot be serialized, so it is returned separately.
    """
    fields: dict[str, Any] = {}
    for retry in retries:
        if retry:
            explicit = {name: value for name, value in vars(retry).items() if value is not None}
            fields = explicit | fields
    default_attempts = DEFAULT_MAX_ATTEMPTS if has_default_attempt_limit else None
    if not (fields or timeout):
        return CallPolicy(key, compensation_key, max_attempts=default_attempts), None
    timeout = timeout or DEFAULT_TIMEOUT
    attempts = fields.get("attempts", default_attempts or math.inf)
    initial_delay = fields.get("base", DEFAULT_INITIAL_DELAY)
    max_delay = fields.get("cap", max(DEFAULT_MAX_DELAY, initial_delay))
    max_attempts = None if attempts == math.inf else attempts
    policy = CallPolicy(key, compensation_key, timeout, max_attempts, initial_delay, max_delay)
    needed_seconds = min(attempts, DEFAULT_MAX_ATTEMPTS) * (timeout + max_delay)
    policy.remaining_seconds = fields.get("within", max(DEFAULT_TOTAL_SECONDS, needed_seconds))
    unless = fields.get("unless", ())
    if callable(unless):
        return policy, unless
    if unless:
        policy.non_retryable_classes = tuple(map(get_class_path, unless))
    return policy, None
