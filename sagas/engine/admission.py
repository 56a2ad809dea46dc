"""The checks before a step starts, and before the saga passes its pivot or completes."""

import asyncio
from dataclasses import dataclass

from sagas.definitions.errors import UsageError
from sagas.engine.cancellation import set_result_if_pending
from sagas.engine.lifecycle import Lifecycle, PivotBarrier
from sagas.engine.reconciliation import Reconciler
from sagas.engine.repetition import Repetition
from sagas.engine.runtime import DurableRuntime, Runtime
from sagas.engine.scope import Scope
from sagas.engine.task_tracker import TaskTracker


@dataclass(eq=False)
class Admission:
    _runtime: Runtime
    _durable_runtime: DurableRuntime | None
    _tasks: TaskTracker
    _lifecycle: Lifecycle
    _reconciler: Reconciler
    _repetition: Repetition | None

    async def admit_step(self, scope: Scope) -> None:
        """Return when a step may start in `scope`. Raise `CancelledError` if it is unwinding."""
        while True:
            self._lifecycle.check_interrupts(scope)
            if self._is_outside_transaction(scope):
                await self.wait_for_transaction(scope)
            elif barrier := self._get_blocking_barrier(scope):
                await asyncio.shield(barrier.released)
                # If the pivot failed, its exception must start the rollback before a step starts.
                await self._runtime.wait_until_idle()
            elif self._reconciler.needs_reconciliation():
                await self._reconciler.reconcile_history()
            elif self._repetition and self._repetition.is_blocking_steps():
                await self._repetition.wait_for_findings()
            else:
                return

    async def wait_for_transaction(self, scope: Scope) -> None:
        """Return when the saga's pivot state is that of `scope`, not of another transaction."""
        while self._is_outside_transaction(scope):
            if scope.transaction:
                raise UsageError(
                    "a task called a step or pivot() after its independent transaction had ended; "
                    "await the task inside the block"
                )
            transaction = self._lifecycle.transaction
            assert transaction
            set_result_if_pending(transaction.has_waiter)
            transaction.waiter_count += 1
            try:
                await asyncio.shield(transaction.released)
            finally:
                transaction.waiter_count -= 1
            # If the transaction failed, its exception must start the rollback before a step starts.
            await self._runtime.wait_until_idle()
            self._lifecycle.check_interrupts(scope)

    def check_no_open_transaction(self) -> None:
        if self._lifecycle.transaction:
            raise UsageError(
                "the saga returned or continued as new while an independent transaction was open; "
                "do so after the block, and await the task that runs it"
            )

    async def check_interrupts(self, scope: Scope) -> None:
        """Raise `CancelledError` for an interrupt, unless a lost task must be repeated first."""
        self._lifecycle.check_interrupts(scope)
        while self._repetition and self._repetition.is_blocking_steps():
            await self._repetition.wait_for_findings()
            self._lifecycle.check_interrupts(scope)

    async def admit_body(self) -> None:
        """Return when the saga body may continue after a wait."""
        await self._reconciler.restore_clock()

    async def confirm_success(self, scope: Scope) -> None:
        """Wait for all calls in flight. Raise if one fails, or if `scope` must roll back."""
        await self._tasks.wait_and_raise_failures()
        if self._durable_runtime:
            await self._durable_runtime.apply_pending_cancellation()
        await self._reconciler.reconcile_history()
        await self._reconciler.check_earlier_compensations()
        await self.check_interrupts(scope)

    def _is_outside_transaction(self, scope: Scope) -> bool:
        transaction = self._lifecycle.transaction
        return scope.transaction is not (transaction.scope if transaction else None)

    def _get_blocking_barrier(self, scope: Scope) -> PivotBarrier | None:
        barrier = self._lifecycle.pivot_barrier
        return barrier if barrier and barrier.scope not in scope.scope_chain else None
