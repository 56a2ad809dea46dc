"""What an attempt of a regular activity knows about the attempts before it.

Temporal retries an activity without telling the workflow how earlier attempts ended, and passes
only heartbeat details to the next attempt. Their last value is an `AttemptSummary`.

A heartbeat is billed, so an early failure that is not an interruption saves no summary. The next
attempt infers that: the server needs a heartbeat timeout to detect a lost attempt, and an
interrupted attempt always saves a summary.
"""

from dataclasses import dataclass, replace
from datetime import timedelta

from pydantic_core import to_json
from temporalio import activity

from sagas.runtimes.temporal.history.schema import ATTEMPT_SUMMARY, AttemptSummary

_SUMMARY_KEY = "sagas_attempt"


@dataclass(frozen=True, slots=True)
class AttemptHistory:
    attempt_count: int = 1
    """The attempts so far, including this one and any before a reset of the activity."""
    was_interrupted: bool = False
    """Whether an earlier attempt timed out, was cancelled or was lost."""
    was_previous_lost: bool = False
    was_reset: bool = False
    """Whether `temporal activity reset` restarted the attempt numbers since the last summary."""


FIRST_ATTEMPT = AttemptHistory()


def split_heartbeat_details(info: activity.Info) -> tuple[activity.Info, AttemptSummary | None]:
    """Return `info` with only the application's heartbeat details, and the summary if any."""
    details = info.heartbeat_details
    if not (details and isinstance(details[-1], dict) and _SUMMARY_KEY in details[-1]):
        return info, None
    summary = ATTEMPT_SUMMARY.deserialize(to_json(details[-1]))
    return replace(info, heartbeat_details=details[:-1]), summary


def read_attempt_history(info: activity.Info, summary: AttemptSummary | None) -> AttemptHistory:
    # A reset sets `attempt` to 1 again, but not the time of first scheduling.
    elapsed = info.current_attempt_scheduled_time - info.scheduled_time
    if info.is_local or not (info.attempt > 1 or elapsed > timedelta(0) or summary):
        return FIRST_ATTEMPT
    if summary is None:
        was_reset = info.attempt == 1
        may_be_lost = elapsed >= (info.heartbeat_timeout or timedelta(0))
        return AttemptHistory(
            max(info.attempt, 2), was_reset or may_be_lost, may_be_lost and not was_reset, was_reset
        )
    new_attempt_count = info.attempt - summary.attempt_number
    if new_attempt_count < 1:
        return AttemptHistory(summary.attempts + info.attempt, was_interrupted=True, was_reset=True)
    was_lost = new_attempt_count > 1 or not summary.is_finished
    return AttemptHistory(
        summary.attempts + new_attempt_count, summary.was_interrupted or was_lost, was_lost
    )


def can_infer_clean_failure(info: activity.Info, next_attempt_seconds: float) -> bool:
    """Return whether an attempt that starts at this offset can infer that none was lost."""
    timeout = info.heartbeat_timeout
    return timeout is not None and next_attempt_seconds < timeout.total_seconds() / 2
