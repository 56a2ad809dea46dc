"""`transaction(independent=True)`: a block of a saga with its own compensation stack and pivot.

The saga has no pending compensation when the block opens, and starts no other step until it
closes. The block therefore uses the saga's stack and pivot state, and restores the latter.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from sagas.definitions.errors import UsageError
from sagas.engine.admission import Admission
from sagas.engine.cancellation import wait_deferring_cancellation, wait_for_first
from sagas.engine.compensation import Compensator
from sagas.engine.event_log import EventLog
from sagas.engine.failures import Failure
from sagas.engine.lifecycle import Lifecycle, OpenTransaction
from sagas.engine.locks import SagaLocks
from sagas.engine.runtime import Runtime
from sagas.engine.scope import Scope
from sagas.engine.stall_monitor import StallMonitor
from sagas.engine.task_tracker import TaskTracker

_LABEL = "transaction(independent=True)"
_STALL_MESSAGE = (
    f"a task's step waits for the open {_LABEL}, which is waiting for neither a step, a signal "
    "nor a timer; if it awaits that task, create the task inside the block"
)
_EXTERNAL_WAITS = ("sleep", "receive_signal", "wait_condition")
"""The functions in which a block waits for something other than a task of its saga."""


@dataclass(eq=False)
class IndependentTransactions:
    _runtime: Runtime
    _log: EventLog
    _tasks: TaskTracker
    _lifecycle: Lifecycle
    _admission: Admission
    _compensator: Compensator
    _locks: SagaLocks
    _stalls: StallMonitor

    @asynccontextmanager
    async def open_transaction(self, scope: Scope) -> AsyncIterator[None]:
        """Make `scope` the open transaction. The caller commits or compensates it in the block."""
        lifecycle, parent = self._lifecycle, scope.parent
        assert parent
        self._check_enclosing_scopes(parent)
        await self._admission.admit_step(parent)
        lifecycle.reserve_transaction(scope)
        try:
            await self._tasks.wait_for_tasks()
            lifecycle.check_interrupts(parent)
            if pending := self._log.state.stack.get_pending_entries():
                raise UsageError(
                    f"{_LABEL} requires a saga with no pending compensation, but "
                    f"{pending[-1].name} has one; move that call into an independent transaction "
                    "of its own, or use savepoint()"
                )
        except BaseException:
            lifecycle.release_transaction()
            raise
        lifecycle.begin_transaction()
        outer_lock_ids = self._locks.get_lock_ids()
        transaction, block_task = lifecycle.transaction, asyncio.current_task()
        assert transaction
        asyncio.get_running_loop().create_task(self._monitor_waiters(transaction, block_task))
        try:
            yield
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            if self._runtime.is_evicting():
                raise
            if lifecycle.is_pivoted or self._runtime.should_fail_task(error):
                # The block is neither applied nor compensated, whatever the saga body catches.
                failure = self._tasks.create_task(lifecycle.fail_saga(error))
                await wait_deferring_cancellation(self._runtime, failure)
            elif parent.is_unwinding and not lifecycle.is_closing:
                # Another task is rolling back an enclosing savepoint, which includes this block.
                rollback = self._tasks.create_task(self._compensator.compensate_scope(scope))
                await wait_deferring_cancellation(self._runtime, rollback)
            if not (lifecycle.is_pivoted or lifecycle.is_closing):
                lifecycle.end_transaction(is_committed=False)
                if await self._locks.release_later_locks(outer_lock_ids):
                    raise asyncio.CancelledError from error
            raise
        lifecycle.end_transaction(is_committed=True)
        if await self._locks.release_later_locks(outer_lock_ids):
            raise asyncio.CancelledError
        # A cancellation or a deadline that arrived after the block's pivot applies now.
        lifecycle.check_interrupts(parent)

    async def _monitor_waiters(
        self, transaction: OpenTransaction, block_task: asyncio.Task[Any] | None
    ) -> None:
        """A block that awaits the step of an outside task is in a deadlock with that task."""

        async def find_stall() -> Failure | None:
            graph = asyncio.capture_call_graph(block_task)
            names = {entry.frame.f_code.co_name for entry in (graph.call_stack if graph else ())}
            is_idle = not self._tasks.task_count and names.isdisjoint(_EXTERNAL_WAITS)
            is_stalled = is_idle and transaction.waiter_count
            return Failure("Deadlock", _STALL_MESSAGE) if is_stalled else None

        await wait_for_first(transaction.has_waiter, transaction.released)
        async with self._stalls.monitor_wait(0, _LABEL, find_stall):
            await wait_for_first(transaction.released)

    def _check_enclosing_scopes(self, parent: Scope) -> None:
        if parent.transaction or any(scope.is_pivot_argument for scope in parent.scope_chain):
            raise UsageError(
                f"{_LABEL} is inside another one, or inside the argument of pivot(); "
                "move it out, or use savepoint()"
            )
        if message := parent.scope_chain[-1].pivot_error:
            raise UsageError(f"{_LABEL} commits its steps as a pivot does, and {message}")
