"""Derives a saga's locks from its events."""

from collections.abc import Iterable, Sequence

from sagas.definitions.report import LockReport, LockState
from sagas.engine.events import (
    Event,
    LockChanged,
    LocksRetained,
    SagaClosed,
    SavedLocks,
    to_datetime,
)


def collect_locks(events: Iterable[Event], carried: SavedLocks | None = None) -> list[SavedLocks]:
    """Return the locks of each saga or `transaction()` block in `events`, released or not."""
    by_token = {carried.owners[-1].token: carried} if carried else {}
    for event in events:
        if not isinstance(event, LockChanged | LocksRetained):
            continue
        locks = by_token.setdefault(event.owners[-1].token, SavedLocks(event.owners))
        if isinstance(event, LocksRetained):
            locks.retained += event.lock_ids
        elif event.state is LockState.WAITING:
            locks.requested = [*dict.fromkeys([*locks.requested, event.lock_id])]
        elif event.state is LockState.RELEASED:
            locks.acquired.pop(event.lock_id, None)
        else:
            locks.requested = [id for id in locks.requested if id != event.lock_id]
            # The key of a retained lock is unknown, so its events have the id instead.
            if event.state is LockState.HELD and event.lock_key != event.lock_id:
                locks.acquired[event.lock_id] = event.lock_key
    return list(by_token.values())


def update_lock_reports(reports: dict[str, LockReport], event: LockChanged | SagaClosed) -> None:
    """Apply `event` to `reports`, which is keyed by lock id."""
    since = to_datetime(event.timestamp)
    if isinstance(event, LockChanged):
        reports[event.lock_id] = LockReport(
            id=event.lock_id,
            key=event.lock_key,
            state=event.state,
            since=since,
            holder=event.holder,
        )
    elif not (event.status.needs_person or event.is_continued):
        release_lock_reports(list(reports.values()))


def release_lock_reports(reports: Sequence[LockReport] | None) -> None:
    for report in reports or ():
        is_held = report.state in (LockState.HELD, LockState.RELEASED)
        report.state, report.holder = LockState.RELEASED if is_held else LockState.WITHDRAWN, None
