"""Locks in this process. A `Harness` has its own, and all `run_in_process` calls share theirs."""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sagas.definitions.report import Report
from sagas.engine.events import LockOwner
from sagas.engine.lock_coordinator import LockCoordinator, LockReply
from sagas.engine.lock_history import release_lock_reports
from sagas.engine.lock_table import LockEntry, LockOperation, LockTable
from sagas.engine.locks import list_lock_entries
from sagas.runtimes.process.children import Workflow


class _MemoryLockStore:
    """No method suspends, so a thread that has `mutex` runs a coordinator's method atomically."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.tables: dict[str, LockTable] = {}
        self.waiting_workflows: dict[str, Workflow] = {}
        """By the run id in their entries."""

    async def apply_operation(self, table_id: str, operation: LockOperation) -> LockTable:
        table = self.tables.pop(table_id, None) or LockTable()
        table.apply_operation(operation)
        if table:
            self.tables[table_id] = table
        return table

    async def fetch_table(self, table_id: str) -> LockTable:
        return self.tables.get(table_id) or LockTable()

    async def wake_saga(self, entry: LockEntry) -> bool:
        workflow = self.waiting_workflows.get(entry.run_id)
        if workflow is None or workflow.execution is None or not await self.is_run_open(entry):
            return False
        loop, wake_waits = workflow.loop, workflow.execution.locks.wake_waits
        if loop.is_virtual:
            loop.call_soon(wake_waits)
        else:  # It may run in another thread.
            with suppress(RuntimeError):
                loop.host.call_soon_threadsafe(loop.call_soon, wake_waits)
        return True

    async def is_run_open(self, entry: LockEntry) -> bool:
        workflow = self.waiting_workflows.get(entry.run_id)
        if workflow is None:
            return False
        return not (workflow.loop.is_evicting or workflow.loop.host.is_closed())

    async def is_lock_needed(self, holder: LockEntry, waiter: LockEntry) -> bool:
        return holder.run_id not in self.waiting_workflows


_shared_store = _MemoryLockStore()


class ProcessLocks:
    """The `LockRuntime` of `owner`."""

    monitor_delay = math.inf

    def __init__(self, owner: Workflow) -> None:
        self._owner, self._run_id = owner, owner.seed
        self._entries: dict[tuple[str, str, bool], LockEntry] = {}
        self.parent_owners: list[LockOwner] = (
            owner.request and owner.request.policy.lock_owners
        ) or []

    @property
    def _store(self) -> _MemoryLockStore:
        loop = self._owner.loop
        if not loop.is_virtual:
            return _shared_store
        store: _MemoryLockStore = loop.lock_store or _MemoryLockStore()
        loop.lock_store = store
        return store

    async def request_locks(self, entries: Sequence[LockEntry]) -> LockReply:
        store, entries = self._store, [replace(entry, run_id=self._run_id) for entry in entries]
        self._entries |= {entry.identity: entry for entry in entries}
        with store.mutex:
            store.waiting_workflows[self._run_id] = self._owner
            return await LockCoordinator(store).request_locks(entries)

    async def end_wait(self, entry: LockEntry, is_monitored: bool) -> None:
        with self._store.mutex:
            await LockCoordinator(self._store).end_wait(replace(entry, run_id=self._run_id))

    async def release_locks(self, entries: Sequence[LockEntry], passes_to_parent: bool) -> None:
        with self._store.mutex:
            for entry in entries:
                coordinator = LockCoordinator(self._store)
                await coordinator.release_lock(entry, passes_to_parent=passes_to_parent)

    async def start_monitor(self, entry: LockEntry) -> None:
        """Nothing is lost in process."""

    async def record_close(self, lock_id: str) -> None:
        """No decision is repeated in process."""

    async def discard_locks(self) -> None:
        """Release everything, for a saga that was acknowledged or that cannot be repaired."""
        execution, entries = self._owner.execution, list(self._entries.values())
        if locks := execution and execution.locks.save_locks():
            entries += list_lock_entries(locks)
        if entries:
            await self.release_locks(entries, False)
            self._store.waiting_workflows.pop(self._run_id, None)

    def update_report(self, report: Report) -> None:
        """Set the current holder of each lock that the saga waits for."""
        if report.acknowledged:
            release_lock_reports(report.locks)
        for lock in report.awaited_locks:
            with self._store.mutex:
                table = self._store.tables.get(lock.id) or LockTable()
                lock.holder = table.get_holder_id(report.id) or lock.holder
