"""Reads a saga's locks from its history, for its recovery or its acknowledgement."""

from sagas.engine.events import SagaOpened, SavedLocks
from sagas.engine.lock_coordinator import LockReply
from sagas.engine.lock_history import collect_locks
from sagas.engine.lock_table import LockEntry
from sagas.runtimes.temporal.history.reader import RunHistory
from sagas.runtimes.temporal.history.schema import StoredType

LOCK_ENTRIES = StoredType(list[LockEntry])
LOCK_REPLY = StoredType(LockReply)


def read_all_locks(run: RunHistory) -> list[SavedLocks]:
    """Return the locks of the saga, or of each `transaction()` block, of `run`."""
    return collect_locks(run.events, _get_carried_locks(run))


def read_latest_locks(run: RunHistory) -> SavedLocks | None:
    """Return the locks of the saga, or of the last `transaction()` block, of `run`."""
    openings = [index for index, event in enumerate(run.events) if type(event) is SagaOpened]
    carried = _get_carried_locks(run)
    return next(iter(collect_locks(run.events[max(openings, default=0) :], carried)), None)


def _get_carried_locks(run: RunHistory) -> SavedLocks | None:
    return run.continued_state.stack.locks if run.continued_state else None
