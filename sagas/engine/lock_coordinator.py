"""Acquires and releases locks in a `LockStore`. It runs outside workflow code, and is idempotent.

No process owns a lock. The saga whose operation grants a lock wakes the grantee, which then repeats
its request, so a repeated or stale wake-up is harmless.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sagas.engine.lock_table import LockAction, LockEntry, LockOperation, LockTable


class LockStore(Protocol):
    """Stores tables by id. The operations on one table have a total order."""

    async def apply_operation(self, table_id: str, operation: LockOperation) -> LockTable:
        """Apply `operation`, and return the table at that time or later."""

    async def fetch_table(self, table_id: str) -> LockTable: ...

    async def wake_saga(self, entry: LockEntry) -> bool:
        """Make the run of `entry` repeat its requests. Return False if it has closed."""

    async def is_run_open(self, entry: LockEntry) -> bool: ...

    async def is_lock_needed(self, holder: LockEntry, waiter: LockEntry) -> bool:
        """Return whether the saga of `holder`, whose run has closed, continues or needs an exit."""


@dataclass(slots=True)
class LockReply:
    """The outcome of a sequence of requests. It is serializable.

    Attributes:
        granted_count: How many requests were granted. The other fields concern the next one.
        holder: The id of the saga that it waits for.
        cycle: The ids of the sagas in a deadlock that this request must end by failing.
        is_refused: Whether the lock's queue is full.
        lock_id: The lock of the first request, which a replay compares.
    """

    granted_count: int = 0
    holder: str | None = None
    cycle: list[str] = field(default_factory=list)
    is_refused: bool = False
    lock_id: str = ""


class LockCoordinator:
    def __init__(self, store: LockStore) -> None:
        self._store = store

    async def request_locks(self, entries: Sequence[LockEntry]) -> LockReply:
        """Acquire `entries` in order, up to the first that has to wait, which stays queued."""
        for index, entry in enumerate(entries):
            table = await self._apply_action(LockAction.ACQUIRE, entry, entry)
            if entry.identity in table.waiters:
                table = await self._remove_stale_holders(table, entry)
            if (holder := table.holders.get(entry.identity)) and not holder.is_claimed:
                table = await self._apply_action(LockAction.ACQUIRE, entry, entry)
            if (current := table.get_entry(entry)) and current.is_claimed:
                # A grant closes a cycle if the saga or a relative is waiting for another lock.
                if entry.is_tracked and table.waiters:
                    await self._check_waits(entry)
                continue
            blockers = table.list_blockers(entry)
            reply = LockReply(index, blockers[0].saga_id if blockers else None)
            reply.is_refused = current is None
            if current and entry.is_tracked:
                registration = LockOperation(LockAction.ACQUIRE, entry, entry.owners[-1].token)
                await self._store.apply_operation(_get_wait_list_id(entry), registration)
                reply.cycle = await self._resolve_deadlocks(entry)
            return reply
        return LockReply(len(entries))

    async def end_wait(self, entry: LockEntry) -> None:
        """Call after a request that had to wait. Unless it was granted, it leaves the queue."""
        if not entry.is_claimed:
            await self._apply_action(LockAction.WITHDRAW, entry, entry)
        if entry.is_tracked:
            await self._unregister_wait(entry)

    async def release_lock(self, entry: LockEntry, *, passes_to_parent: bool = False) -> None:
        """Release the lock of `entry`, or end its wait. Set `is_tracked` if it may be waiting."""
        action = LockAction.RETAIN if passes_to_parent else LockAction.RELEASE
        table = await self._apply_action(action, entry, entry)
        if entry.is_tracked:
            await self._unregister_wait(entry)
        if passes_to_parent and table.waiters:
            await self._check_waits(entry)

    async def check_wait(self, entry: LockEntry) -> bool:
        """Repair what a crash or a deleted history has left. Return whether `entry` still waits."""
        store = self._store
        if not await store.is_run_open(entry):
            await self._apply_action(LockAction.EVICT, entry, entry)
            return False
        table = await self._remove_stale_holders(await store.fetch_table(entry.lock_id), entry)
        if entry.identity not in table.waiters:
            return await store.wake_saga(entry)
        for holder in table.list_blockers(entry):
            if not holder.is_claimed:
                await store.wake_saga(holder)
        if entry.is_tracked and await self._resolve_deadlocks(entry):
            await store.wake_saga(entry)
        return True

    async def _apply_action(
        self, action: LockAction, entry: LockEntry, sender: LockEntry
    ) -> LockTable:
        """Apply `action`, and wake the sagas that it grants the lock to. Skip the closed ones."""
        store, token = self._store, sender.owners[-1].token
        operations, woken = [LockOperation(action, entry, token)], {sender.identity}
        while operations:
            table = await store.apply_operation(entry.lock_id, operations.pop())
            for holder in list(table.holders.values()):
                is_new = not holder.is_claimed and holder.identity not in woken
                if is_new and holder.granted_by == token:
                    woken.add(holder.identity)
                    if not await store.wake_saga(holder):
                        operations.append(LockOperation(LockAction.EVICT, holder, token))
        return table

    async def _remove_stale_holders(self, table: LockTable, waiter: LockEntry) -> LockTable:
        for holder in table.list_blockers(waiter):
            if await self._store.is_run_open(holder):
                break
            if not holder.is_claimed:
                table = await self._apply_action(LockAction.EVICT, holder, waiter)
            elif not await self._store.is_lock_needed(holder, waiter):
                table = await self._apply_action(LockAction.RELEASE, holder, waiter)
            else:
                break
        return table

    async def _unregister_wait(self, entry: LockEntry) -> None:
        operation = LockOperation(LockAction.RELEASE, entry, entry.owners[-1].token)
        await self._store.apply_operation(_get_wait_list_id(entry), operation)

    async def _check_waits(self, relative: LockEntry) -> None:
        graph = _WaitGraph(self._store)
        for wait in await graph.list_waits(relative):
            if await self._resolve_deadlocks(wait, graph):
                await self._store.wake_saga(wait)

    async def _resolve_deadlocks(
        self, entry: LockEntry, graph: _WaitGraph | None = None
    ) -> list[str]:
        """Return a cycle in which `entry` must fail. Wake the requests that must fail in others.

        Every request is registered before it searches, so the last one of a cycle finds it.
        """
        graph, rank = graph or _WaitGraph(self._store), _get_failure_rank(entry)
        excluded: list[LockEntry] = []
        while cycle := await graph.find_cycle(
            entry, lambda wait: wait not in excluded and _get_failure_rank(wait) <= rank
        ) or await graph.find_cycle(entry, lambda wait: wait not in excluded):
            closed = [wait for wait in cycle[1:] if not await self._store.is_run_open(wait)]
            failing = max(cycle, key=_get_failure_rank)
            if closed:
                await self._apply_action(LockAction.EVICT, closed[0], entry)
            elif failing is entry:
                return [wait.saga_id for wait in cycle]
            else:
                await self._store.wake_saga(failing)
            excluded.append(closed[0] if closed else failing)
        return []


class _WaitGraph:
    """A request waits for the requests of its lock's holders and of their descendants."""

    def __init__(self, store: LockStore) -> None:
        self._store = store
        self._tables: dict[str, LockTable] = {}

    async def list_waits(self, relative: LockEntry) -> list[LockEntry]:
        """Return the registered waits of the sagas with the same outermost ancestor."""
        return (await self._fetch_table(_get_wait_list_id(relative))).list_entries()

    async def find_cycle(
        self, start: LockEntry, is_included: Callable[[LockEntry], bool]
    ) -> list[LockEntry]:
        """Return a cycle that begins with `start`, or an empty list."""
        paths, visited = [[start]], {start.identity}
        while paths:
            path = paths.pop()
            table = await self._fetch_table(path[-1].lock_id)
            if path[-1].identity not in table.waiters:
                continue
            for holder in table.list_blockers(path[-1]):
                for wait in await self.list_waits(holder):
                    if not wait.is_within(holder):
                        continue
                    if wait.identity == start.identity:
                        return path
                    if wait.identity not in visited and is_included(wait):
                        visited.add(wait.identity)
                        paths.append([*path, wait])
        return []

    async def _fetch_table(self, table_id: str) -> LockTable:
        if table_id not in self._tables:
            self._tables[table_id] = await self._store.fetch_table(table_id)
        return self._tables[table_id]


def _get_wait_list_id(entry: LockEntry) -> str:
    """Return the id of the table that lists the waits of the sagas in one tree."""
    return f"waits:{entry.owners[0].token}"


def _get_failure_rank(entry: LockEntry) -> tuple[object, ...]:
    """The request with the highest rank in a cycle fails: the latest one that is allowed to."""
    return not entry.is_required, entry.timestamp, entry.identity
