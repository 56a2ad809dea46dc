"""The holders and the queue of one lock, as a deterministic fold of operations.

The rules are those of nested transactions. A saga shares a lock that one of its ancestors acquired.
A completed child that can still be compensated passes its locks to its parent, which retains them:
that excludes other sagas, and admits the parent's descendants one at a time.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from sagas.engine.events import LockOwner

MAX_LOCK_ENTRIES = 3_000
"""A table must fit in one payload."""


@dataclass(slots=True)
class LockEntry:
    """One saga's request for a lock. It is serializable.

    Attributes:
        lock_id: The hash of the lock's key.
        owners: The saga's ancestors, outermost first, and then the saga.
        workflow_id: The workflow to wake: the saga or its recovery.
        run_id: The run of that workflow.
        timestamp: When the wait began.
        is_retained: Whether the saga has the lock from a completed child.
        is_required: Whether steps have already run under the lock, so the request must not fail.
        is_tracked: Whether the saga or a related one may have another lock, and so may deadlock.
        granted_by: The token of the saga whose operation granted the lock, or `""` while waiting.
        is_claimed: Whether the saga may know that it has the lock.
    """

    lock_id: str
    owners: list[LockOwner]
    workflow_id: str = ""
    run_id: str = ""
    timestamp: float = 0
    is_retained: bool = False
    is_required: bool = False
    is_tracked: bool = False
    granted_by: str = ""
    is_claimed: bool = False

    @property
    def identity(self) -> tuple[str, str, bool]:
        return self.lock_id, self.owners[-1].token, self.is_retained

    @property
    def saga_id(self) -> str:
        return self.owners[-1].saga_id

    def is_within(self, other: LockEntry) -> bool:
        """Return whether this saga is the saga of `other`, or one of its descendants."""
        return self.owners[: len(other.owners)] == other.owners


class LockAction(StrEnum):
    ACQUIRE = "acquire"
    """Join the queue, or claim the lock if it has been granted."""
    WITHDRAW = "withdraw"
    """End the saga's own wait. A lost workflow task may have claimed the lock."""
    EVICT = "evict"
    """Remove a closed run's entry, unless it is claimed or another run has repeated the request."""
    RELEASE = "release"
    RETAIN = "retain"
    """Pass the lock to the parent."""


@dataclass(slots=True)
class LockOperation:
    """It is idempotent and serializable. The saga whose token is `sender` wakes new holders."""

    action: LockAction
    entry: LockEntry
    sender: str


type _Entries = dict[tuple[str, str, bool], LockEntry]


class LockTable:
    """`holders` and `waiters` are in order of arrival. An entry is never mutated."""

    def __init__(self, entries: Iterable[LockEntry] = ()) -> None:
        self.holders: _Entries = {}
        self.waiters: _Entries = {}
        self._waiters_by_root: defaultdict[str, _Entries] = defaultdict(dict)
        for entry in entries:
            self._store_entry(entry)

    def __len__(self) -> int:
        return len(self.holders) + len(self.waiters)

    def list_entries(self) -> list[LockEntry]:
        return [*self.holders.values(), *self.waiters.values()]

    def get_entry(self, entry: LockEntry) -> LockEntry | None:
        """Return the current version of `entry`."""
        return self.holders.get(entry.identity) or self.waiters.get(entry.identity)

    def list_blockers(self, entry: LockEntry) -> list[LockEntry]:
        """Return the holders that `entry` has to wait for."""
        blockers = []
        for holder in self.holders.values():
            if not entry.is_within(holder):
                blockers.append(holder)
            elif holder.is_claimed and not holder.is_retained:
                return []
        return blockers

    def get_holder_id(self, saga_id: str) -> str | None:
        """Return the id of the saga that the waiter `saga_id` has to wait for, if there is one."""
        waits = (entry for entry in self.waiters.values() if entry.saga_id == saga_id)
        return next((holder.saga_id for wait in waits for holder in self.list_blockers(wait)), None)

    def apply_operation(self, operation: LockOperation) -> None:
        entry, current = operation.entry, self.get_entry(operation.entry)
        match operation.action:
            case LockAction.ACQUIRE:
                if (current and current.granted_by) or not self.list_blockers(entry):
                    self._remove_waiter(entry)
                    self._store_entry(replace(entry, granted_by=operation.sender, is_claimed=True))
                elif current or len(self) < MAX_LOCK_ENTRIES:
                    self._store_entry(entry)
            case LockAction.WITHDRAW:
                self._remove_entry(entry)
            case LockAction.EVICT:
                if current and not current.is_claimed and current.run_id == entry.run_id:
                    self._remove_entry(entry)
            case LockAction.RELEASE | LockAction.RETAIN:
                removed = [
                    self._remove_entry(replace(entry, is_retained=is_retained))
                    for is_retained in (False, True)
                ]
                if operation.action is LockAction.RETAIN and any(removed):
                    self._store_retained_entry(entry, operation.sender)
        self._grant_waiters(operation.sender)

    def _store_retained_entry(self, child: LockEntry, sender: str) -> None:
        owners = child.owners[:-1]
        parent = LockEntry(child.lock_id, owners, owners[-1].saga_id, is_retained=True)
        self._remove_waiter(parent)
        self._store_entry(replace(parent, granted_by=sender, is_claimed=True, is_tracked=True))

    def _grant_waiters(self, sender: str) -> None:
        """Only sagas of the holder's tree bypass the queue: the holder may await them."""
        if first := next(iter((self.holders or self.waiters).values()), None):
            for entry in list(self._waiters_by_root.get(first.owners[0].token, {}).values()):
                if not self.list_blockers(entry):
                    self._remove_waiter(entry)
                    self._store_entry(replace(entry, granted_by=sender))

    def _store_entry(self, entry: LockEntry) -> None:
        if entry.granted_by:
            self.holders[entry.identity] = entry
        else:
            self.waiters[entry.identity] = entry
            self._waiters_by_root[entry.owners[0].token][entry.identity] = entry

    def _remove_entry(self, entry: LockEntry) -> bool:
        """Return whether `entry` was a holder."""
        self._remove_waiter(entry)
        return self.holders.pop(entry.identity, None) is not None

    def _remove_waiter(self, entry: LockEntry) -> None:
        if self.waiters.pop(entry.identity, None):
            root = entry.owners[0].token
            del self._waiters_by_root[root][entry.identity]
            if not self._waiters_by_root[root]:
                del self._waiters_by_root[root]
