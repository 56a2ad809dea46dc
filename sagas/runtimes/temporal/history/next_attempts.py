"""When a saga's failed steps and compensations are next attempted."""

from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic_core import from_json

from sagas.engine.events import CallStarted, to_datetime
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot


@dataclass(frozen=True)
class NextAttempt:
    """The field names are keys of the `sagas show --json` output."""

    name: str
    call: int | None
    """`None` if several calls of `name` may own the retry timer."""
    at: datetime


async def read_next_attempts(snapshot: SagaSnapshot) -> list[NextAttempt]:
    """Return the attempts that are waiting out a retry delay, earliest first."""
    run, attempts = snapshot.latest, []
    if run.closed_at is not None or not snapshot.description:
        return []
    for pending in snapshot.description.raw_description.pending_activities:
        call, _ = run.pending_activities.get(pending.activity_id, (None, None))
        if call and pending.HasField("next_attempt_schedule_time") and not pending.paused:
            scheduled_at = pending.next_attempt_schedule_time.ToDatetime(UTC)
            attempts.append(NextAttempt(call.name, call.call_number or None, scheduled_at))
    # The engine retries an external or a local step itself, after a timer that names the step.
    calls = [event for event in run.events if isinstance(event, CallStarted)]
    for fires_at, summary in run.pending_timers.values():
        text = from_json((await summary.decode_json())[0]) if calls else None
        if matches := {
            (call.name, call.call_number) for call in calls if text == f"retry {call.name}"
        }:
            name, call_number = min(matches)
            is_unique = len(matches) == 1 and call_number > 0
            attempts.append(
                NextAttempt(name, call_number if is_unique else None, to_datetime(fires_at))
            )
    return sorted(attempts, key=lambda attempt: attempt.at)
