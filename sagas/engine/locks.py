"""The locks of one saga: waiting for them, keeping them until its close, and releasing them."""

import asyncio
import hashlib
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

from sagas.definitions.errors import Conflict, UsageError
from sagas.definitions.report import LockState
from sagas.engine.cancellation import (
    set_result_if_pending,
    sleep_unless_cancelled,
    wait_deferring_cancellation,
    wait_for_first,
)
from sagas.engine.event_log import EventLog
from sagas.engine.events import LockChanged, LockOwner, LocksRetained, SavedLocks
from sagas.engine.lock_coordinator import LockReply
from sagas.engine.lock_table import MAX_LOCK_ENTRIES, LockEntry
from sagas.engine.runtime import Runtime
from sagas.engine.scope import Scope
from sagas.engine.task_tracker import TaskTracker

MAX_ACQUIRED_LOCKS = 1_000
MAX_RETAINED_LOCKS = 20_000
_MAX_DISPLAYED_KEY_LENGTH = 200
_BATCH_SIZE = 100


def get_lock_id(key: str) -> str:
    """Return a short id of `key` that is valid in a workflow id, which no codec encodes."""
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def list_lock_entries(locks: SavedLocks) -> list[LockEntry]:
    """Return an entry to release for each of `locks`, including those that were only requested."""
    return [
        LockEntry(lock_id, locks.owners, is_tracked=lock_id in locks.requested)
        for lock_id in dict.fromkeys([*locks.requested, *locks.acquired, *locks.retained])
    ]


class SagaLocks:
    """`token` identifies the saga as a holder, unless it takes over the locks of another run.

    Attributes:
        passes_to_parent: Whether the close passes the locks to the parent, which may compensate.
        is_retaining: False in the recovery of a stored page, whose saga has the children's locks.
        reconcile_task: Acquires the locks again after a reset that found a call in flight.
        report_deadlock: Waits for an operator, if a request that must not fail is in a deadlock.
    """

    def __init__(self, runtime: Runtime, log: EventLog, tasks: TaskTracker, token: str) -> None:
        self._runtime, self._log, self._tasks = runtime, log, tasks
        self._loop = asyncio.get_running_loop()
        self._owners = [*runtime.locks.parent_owners, LockOwner(token, runtime.saga_id)]
        self._acquired: dict[str, str] = {}
        """The displayed keys, by lock id."""
        self._retained: dict[str, None] = {}
        self._inherited_requests: list[str] = []
        self._calls: dict[asyncio.Future[None], tuple[str, Scope]] = {}
        """The lock id and scope of each call in progress, by the future that cancels it."""
        self._mutexes: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._wake_ups: list[asyncio.Future[None]] = []
        self._release_task: asyncio.Task[None] | None = None
        self._is_tracked = len(self._owners) > 1
        self.passes_to_parent, self.is_retaining = False, True
        self.reconcile_task: asyncio.Task[None] | None = None
        self.report_deadlock: Callable[[str], Awaitable[None]]

    @property
    def is_waiting(self) -> bool:
        return bool(self._wake_ups)

    @property
    def has_locks(self) -> bool:
        return bool(self._acquired or self._retained)

    async def acquire_lock(self, scope: Scope, key: str, timeout: float | None) -> None:
        lock_id = get_lock_id(key)
        if lock_id in self._acquired:
            return
        if len(self._acquired) + len(self._calls) >= MAX_ACQUIRED_LOCKS:
            raise OverflowError(
                f"a saga can acquire at most {MAX_ACQUIRED_LOCKS:,} locks; use fewer, coarser keys"
            )
        if self.has_locks or self._calls:
            self._start_tracking()
        cancel_requested: asyncio.Future[None] = self._loop.create_future()
        self._calls[cancel_requested] = lock_id, scope
        task = self._tasks.create_task(self._run_call(_format_key(key), timeout, cancel_requested))
        was_cancelled = await wait_deferring_cancellation(
            self._runtime, task, lambda: set_result_if_pending(cancel_requested)
        )
        if was_cancelled or cancel_requested.done():
            raise asyncio.CancelledError
        if error := task.result():
            raise error

    def wake_waits(self) -> None:
        """Make each wait repeat its request."""
        for wake_up in self._wake_ups:
            set_result_if_pending(wake_up)

    def cancel_waits(self) -> None:
        """Cancel the waits of the scopes that are unwinding."""
        for cancel_requested, (_, scope) in self._calls.items():
            if scope.is_unwinding:
                set_result_if_pending(cancel_requested)

    def check_can_start_child(self) -> None:
        if len(self._retained) >= MAX_RETAINED_LOCKS and self._log.state.pivoted_at is None:
            raise OverflowError(
                f"a saga can retain at most {MAX_RETAINED_LOCKS:,} locks of its completed "
                "children; use fewer, coarser keys"
            )

    def check_no_locks(self) -> None:
        if self.has_locks:
            raise UsageError(
                "workflow.continue_as_new would release the saga's locks; call it after the "
                "transaction() block, or use `await sagas.continue_as_new(...)` in a @saga"
            )

    def register_child(self) -> list[LockOwner]:
        """Return the ancestors of a child saga that is about to start."""
        self._start_tracking()
        return self._owners

    def retain_locks(self, child: SavedLocks) -> None:
        """Take over the locks that the completed `child` has passed to this saga."""
        if not self.is_retaining:
            return
        self._owners = child.owners[:-1]
        if ids := [id for id in (*child.acquired, *child.retained) if id not in self._retained]:
            self._retained |= dict.fromkeys(ids)
            self._log.emit_event(LocksRetained(self._loop.time(), ids, self._owners))

    def save_locks(self) -> SavedLocks | None:
        if not self.has_locks:
            return None
        return SavedLocks(self._owners, dict(self._acquired), list(self._retained))

    def restore_locks(self, locks: SavedLocks) -> None:
        """Take over the identity and the `locks` of an earlier run, without requesting them."""
        self._owners, self._is_tracked = locks.owners, True
        self._acquired, self._retained = dict(locks.acquired), dict.fromkeys(locks.retained)
        self._inherited_requests = locks.requested
        for lock_id in self._acquired:
            self._emit_change(lock_id, self._acquired[lock_id], LockState.HELD)

    async def reacquire_locks(self) -> None:
        """Wait for each lock that the saga has had. A closed run may have released them."""
        # The order is the same in every saga, so that two compensations do not deadlock.
        ids = sorted(
            [*((id, False) for id in self._acquired), *((id, True) for id in self._retained)]
        )
        entries = [
            self._build_entry(lock_id, is_retained=is_retained, is_required=True)
            for lock_id, is_retained in ids
        ]
        abort_requested = self._tasks.abort_requested
        while entries and not abort_requested.done():
            batch = entries[:_BATCH_SIZE]
            granted_count = (await self._runtime.locks.request_locks(batch)).granted_count
            del entries[:granted_count]
            if granted_count == len(batch):
                continue
            entry = entries.pop(0)
            key = self._acquired.get(entry.lock_id, entry.lock_id)
            reply = await self._wait_for_grant(entry, key, math.inf, abort_requested)
            if not (reply.granted_count or abort_requested.done()):
                await self.report_deadlock(str(_build_error(key, None, reply)))
            self._emit_change(entry.lock_id, key, LockState.HELD)

    async def wait_for_last_lock(self) -> str | None:
        """Return the id of the lock that `reacquire_locks` gets last, once the saga holds it."""
        if self.reconcile_task:
            await asyncio.shield(self.reconcile_task)
        return max([*self._acquired, *self._retained], default=None)

    async def release_locks(self) -> None:
        if not (self.has_locks or self._inherited_requests):
            return
        locks = self.save_locks() or SavedLocks(self._owners)
        locks.requested = self._inherited_requests
        await self._release_entries(locks, passes_to_parent=self.passes_to_parent)

    def get_lock_ids(self) -> set[str]:
        return {*self._acquired, *self._retained}

    async def release_later_locks(self, kept_ids: set[str]) -> bool:
        """Release all locks but `kept_ids`. Return whether the caller was cancelled meanwhile."""
        locks = SavedLocks(self._owners)
        locks.acquired = {id: key for id, key in self._acquired.items() if id not in kept_ids}
        locks.retained = [id for id in self._retained if id not in kept_ids]
        if not (locks.acquired or locks.retained):
            return False
        self._acquired = {id: key for id, key in self._acquired.items() if id in kept_ids}
        self._retained = {id: None for id in self._retained if id in kept_ids}

        async def release_entries() -> None:
            await self._release_entries(locks, passes_to_parent=False)
            for lock_id, key in locks.acquired.items():
                self._emit_change(lock_id, key, LockState.RELEASED)

        self._release_task = self._tasks.create_task(release_entries())
        return await wait_deferring_cancellation(self._runtime, self._release_task)

    async def wait_for_release(self) -> None:
        """Call before a request or a child's start, whose lock an earlier release would remove."""
        if self._release_task:
            await asyncio.shield(self._release_task)

    async def _release_entries(self, locks: SavedLocks, *, passes_to_parent: bool) -> None:
        entries = list_lock_entries(locks)
        await self._runtime.locks.record_close(entries[0].lock_id)
        for batch in batched(entries, _BATCH_SIZE, strict=False):
            await self._runtime.locks.release_locks(batch, passes_to_parent)

    async def _run_call(
        self, key: str, timeout: float | None, cancel_requested: asyncio.Future[None]
    ) -> Exception | None:
        lock_id, _ = self._calls[cancel_requested]
        expires_at = self._loop.time() + (math.inf if timeout is None else timeout)
        mutex = self._mutexes[lock_id]
        await self.wait_for_release()
        try:
            # Concurrent calls for one key share one entry, so their waits are serialized.
            if mutex.locked():
                turn = asyncio.create_task(mutex.acquire())
                await self._sleep_until(expires_at, turn, cancel_requested)
                if not turn.done():
                    turn.cancel()
                    return _build_error(key, timeout, LockReply())
            else:
                await mutex.acquire()
            try:
                if lock_id in self._acquired or cancel_requested.done():
                    return None
                self._emit_change(lock_id, key, LockState.WAITING)
                entry = self._build_entry(lock_id)
                reply = await self._wait_for_grant(entry, key, expires_at, cancel_requested)
                if reply.granted_count:
                    self._acquired[lock_id] = key
                self._emit_change(
                    lock_id, key, LockState.HELD if reply.granted_count else LockState.WITHDRAWN
                )
                return None if reply.granted_count else _build_error(key, timeout, reply)
            finally:
                if not self._runtime.is_evicting():
                    mutex.release()
        finally:
            del self._calls[cancel_requested]

    async def _wait_for_grant(
        self, entry: LockEntry, key: str, expires_at: float, cancel_requested: asyncio.Future[None]
    ) -> LockReply:
        """Return the last reply. Unless it is a grant, `entry` has left the queue."""
        locks, get_time = self._runtime.locks, self._loop.time
        monitor_at, is_monitored, has_waited = get_time() + locks.monitor_delay, False, False
        while True:
            self._wake_ups.append(wake_up := self._loop.create_future())
            entry = replace(entry, is_tracked=self._is_tracked)
            reply = await locks.request_locks([entry])
            is_final = reply.granted_count or reply.cycle or reply.is_refused
            if not (is_final or cancel_requested.done() or get_time() >= expires_at):
                if not has_waited:
                    self._emit_change(entry.lock_id, key, LockState.WAITING, reply.holder)
                has_waited = True
                if not is_monitored and monitor_at < expires_at:
                    is_monitored = await self._sleep_until(monitor_at, wake_up, cancel_requested)
                    if is_monitored:
                        await locks.start_monitor(entry)
                if await self._sleep_until(expires_at, wake_up, cancel_requested):
                    expires_at = 0  # The last request reads the holder, or claims a late grant.
                is_final = cancel_requested.done()
            else:
                is_final = True
            self._wake_ups.remove(wake_up)
            if is_final:
                break
        if not reply.granted_count or (has_waited and (entry.is_tracked or is_monitored)):
            await locks.end_wait(replace(entry, is_claimed=bool(reply.granted_count)), is_monitored)
        return reply

    async def _sleep_until(self, due_at: float, *ends: asyncio.Future[Any]) -> bool:
        """Wait until `due_at` or one of `ends`. Return whether none of `ends` is done."""
        if due_at == math.inf:
            await wait_for_first(*ends)
        else:
            delay = due_at - self._loop.time()
            await sleep_unless_cancelled(self._runtime, delay, "wait for a lock", *ends)
        return not any(end.done() for end in ends)

    def _start_tracking(self) -> None:
        if not self._is_tracked:
            self._is_tracked = True
            self.wake_waits()

    def _build_entry(self, lock_id: str, **flags: bool) -> LockEntry:
        entry = LockEntry(lock_id, self._owners, timestamp=self._loop.time())
        return replace(entry, is_tracked=self._is_tracked, **flags)  # type: ignore[arg-type]

    def _emit_change(
        self,
        lock_id: str,
        key: str,
        state: LockState,
        holder: str | None = None,
    ) -> None:
        event = LockChanged(self._loop.time(), lock_id, key, state, self._owners, holder)
        self._log.emit_event(event)


def _format_key(key: str) -> str:
    text = key.encode(errors="backslashreplace").decode()
    return (
        text if len(text) <= _MAX_DISPLAYED_KEY_LENGTH else f"{text[:_MAX_DISPLAYED_KEY_LENGTH]}…"
    )


def _build_error(key: str, timeout: float | None, reply: LockReply) -> Exception:
    if reply.cycle:
        return Conflict(
            f"waiting for lock {key!r}, which saga {reply.holder!r} holds, is a deadlock of the "
            f"sagas {_join_ids(reply.cycle)}; acquire locks in the same order in every saga"
        )
    if reply.is_refused:
        return OverflowError(
            f"lock {key!r} has {MAX_LOCK_ENTRIES:,} waiters, which is the limit; use finer keys"
        )
    holder = f"; saga {reply.holder!r} holds it" if reply.holder else ""
    return TimeoutError(f"lock {key!r} was not acquired within {timeout or 0:g} s{holder}")


def _join_ids(saga_ids: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(saga_ids)))
