"""Takes over the compensation stack of another run: to continue it, or to recover it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from sagas.definitions.context_var import context_values
from sagas.engine.cancellation import wait_deferring_cancellation
from sagas.engine.confirmation import Confirmer
from sagas.engine.event_log import EventLog
from sagas.engine.events import (
    CommitReverted,
    EventPublished,
    SavedLocks,
    SavedStack,
    StackEntry,
    StackRestored,
)
from sagas.engine.failures import CompensationRequested
from sagas.engine.incidents import IncidentManager
from sagas.engine.keys import KeyGenerator
from sagas.engine.lifecycle import Lifecycle, SagaResult
from sagas.engine.limits import HistoryBudget
from sagas.engine.locks import SagaLocks
from sagas.engine.reconciliation import LOST_TASK_REASON, Reconciler
from sagas.engine.recovery import confirm_outcome, must_confirm_outcome, restore_record
from sagas.engine.runtime import Runtime
from sagas.engine.saved_stack import get_saga_entry_name
from sagas.engine.scope import Scope
from sagas.engine.task_tracker import TaskTracker


@dataclass(eq=False)
class StackRestorer:
    """`_finish_body` closes the saga as if its body had returned or had raised the argument."""

    _runtime: Runtime
    _root: Scope
    _log: EventLog
    _keys: KeyGenerator
    _tasks: TaskTracker
    _budget: HistoryBudget
    _lifecycle: Lifecycle
    _incidents: IncidentManager
    _reconciler: Reconciler
    _confirmer: Confirmer
    _locks: SagaLocks
    _finish_body: Callable[[BaseException | None], Awaitable[SagaResult]]
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def restore_stack(self, stack: SavedStack, *, is_pivoted: bool, committed_count: int) -> None:
        """Take over the `stack` and the pivot state of the run that this one continues."""
        event = StackRestored(stack.timestamp, stack.entries or [], committed_count)
        self._log.emit_event(event, is_implied=True)
        self._restore_records(stack.entries or [], stack.timestamp)
        if stack.locks:
            self._locks.restore_locks(stack.locks)
        if is_pivoted:
            self._lifecycle.pass_pivot(is_implied=True)

    def restore_events(self, events: Sequence[EventPublished]) -> None:
        """Take over the latest `Event` values of the run that this one continues."""
        for event in events:
            self._log.state.apply_event(event)
            self._log.events.append(event)

    async def recover_stack(
        self,
        entries: Sequence[StackEntry],
        *,
        interrupted_at: float,
        has_lost_task: bool,
        read_error: str,
        cause: BaseException,
        reverts_commit: bool = False,
        locks: SavedLocks | None = None,
    ) -> SagaResult:
        """Restore the pending `entries` of a closed saga, and roll them back.

        If `reverts_commit`, the saga has completed, so its report shows none of them as pending.
        """
        self._lifecycle.open_saga(self._loop.time())
        self._log.state.stack.restore_entries(entries)
        if reverts_commit:
            self._log.emit_event(CommitReverted(self._loop.time()))
        self._restore_records(entries, interrupted_at)
        if locks:
            self._locks.restore_locks(locks)
        if locks and entries:
            await self._reacquire_locks()
        if has_lost_task:
            await self._reconciler.wait_for_operator(LOST_TASK_REASON)
        await self._reconciler.check_read_error(read_error)
        return await self._finish_body(cause)

    async def recover_saved_stack(self, stack: SavedStack, parent_id: str | None) -> SagaResult:
        """Roll back the entries of `stack`, for the saga `parent_id` or else for an operator."""
        if stack.should_confirm:
            return await self._confirm_page(stack)
        entries, requester = stack.entries or [], f"saga {parent_id!r}" if parent_id else "a caller"
        self._locks.is_retaining = not stack.is_page
        is_replaced = bool(entries) and entries[0].name == get_saga_entry_name(stack.saga_name)
        return await self.recover_stack(
            entries,
            interrupted_at=stack.timestamp,
            has_lost_task=False,
            read_error="",
            cause=CompensationRequested(f"{requester} requested the compensation"),
            reverts_commit=not (stack.is_page or is_replaced),
            locks=stack.locks,
        )

    async def _reacquire_locks(self) -> None:
        """A cancellation does not end a recovery."""
        task = self._tasks.create_task(self._locks.reacquire_locks())
        await wait_deferring_cancellation(self._runtime, task)

    async def _confirm_page(self, stack: SavedStack) -> SagaResult:
        entries = stack.entries or []
        self._lifecycle.open_saga(self._loop.time())
        self._keys.call_count = max(entry.call_number for entry in entries)
        self._restore_records(entries, stack.timestamp)
        self._lifecycle.pass_pivot()
        await self._confirmer.confirm_records()
        return await self._finish_body(None)

    def _restore_records(self, entries: Sequence[StackEntry], ended_at: float) -> None:
        steps = self._runtime.children.get_steps()
        for entry in entries:
            with context_values.set(entry.context):
                record = restore_record(entry, steps, self._root.settings, ended_at)
            self._root.add_record(record)
            self._budget.set_reservation(record.call_number, 1, record.payload_size)
            if entry.compensation.confirmation:
                self._confirmer.add_record(record)
            if must_confirm_outcome(entry):
                record.step_task = self._tasks.create_task(confirm_outcome(self._incidents, record))
