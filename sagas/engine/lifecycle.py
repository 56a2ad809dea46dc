"""The state machine of a saga: the pivot, cancellation, deadlines and the decision to close."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from sagas.definitions.errors import UsageError
from sagas.definitions.status import Status
from sagas.engine.cancellation import set_result_if_pending, wait_deferring_cancellation
from sagas.engine.event_log import EventLog
from sagas.engine.events import (
    DEADLINE_SUMMARY,
    PivotPassed,
    RollbackStarted,
    SagaOpened,
    TransactionClosed,
    TransactionOpened,
)
from sagas.engine.failures import (
    AFTER_PIVOT_SUFFIX,
    Blocked,
    Failure,
    has_only_rejections,
    serialize_exception,
    unwrap_group,
)
from sagas.engine.limits import HistoryBudget
from sagas.engine.recorded_options import serialize_options
from sagas.engine.runtime import Runtime
from sagas.engine.scope import Scope

_EARLIER_EFFECTS_MESSAGE = (
    "an earlier run applied steps before continue_as_new, and this run compensates only its own; "
    "finish or compensate the earlier steps manually"
)
_COMMITTED_MESSAGE = (
    "its committed independent transactions and the steps before its pivot are final; "
    "finish or compensate them manually"
)


@dataclass(slots=True)
class SagaResult:
    """The final status of a saga, and its cause."""

    status: Status
    cause: Failure | None = None
    error: BaseException | None = None
    """The exception that `cause` was serialized from, if this process has it."""
    is_cancelled: bool = False


@dataclass(slots=True)
class PivotBarrier:
    """While a pivot is in progress, only steps within `scope` may start before `released`."""

    scope: Scope
    released: asyncio.Future[None]


@dataclass(slots=True)
class OpenTransaction:
    """Only steps within `scope`, an independent transaction, may start before `released`."""

    scope: Scope
    released: asyncio.Future[None]
    has_waiter: asyncio.Future[None]
    """Done once another task has waited for `released`."""
    waiter_count: int = 0
    was_pivoted: bool = False
    """Whether the saga had passed its own pivot."""
    outer_deadlines: dict[asyncio.Timeout, float | None] = field(default_factory=dict)
    """The deadlines of the enclosing nested sagas, which the transaction's pivot suspends."""


class InterruptDeferral(Protocol):
    """Defers a rollback while the saga repeats the local steps of a lost workflow task."""

    def defer_interrupt(self, result: SagaResult) -> bool: ...

    def end_repetition(self, *, is_complete: bool) -> None: ...


class Lifecycle:
    """Decides whether and how a saga closes. Other objects only read its attributes.

    `start_closing` is called once, synchronously, with the result that the saga is to close with.
    """

    def __init__(
        self,
        runtime: Runtime,
        log: EventLog,
        root: Scope,
        budget: HistoryBudget,
        start_closing: Callable[[SagaResult], None],
    ) -> None:
        self._runtime, self._log, self._root, self._budget = runtime, log, root, budget
        self._start_closing = start_closing
        self._loop = asyncio.get_running_loop()
        self.is_pivoted = False
        """Of the open independent transaction if there is one, or else of the saga."""
        self.transaction: OpenTransaction | None = None
        self.is_rolling_back = False
        self.is_closing = False
        self.pivot_task: asyncio.Task[Any] | None = None
        """The task of the pivot step, while it is in flight."""
        self.pivot_barrier: PivotBarrier | None = None
        self.abandoned_result: SagaResult | None = None
        self.was_body_cancelled = False
        """Whether the decision to close cancelled the task of the saga body."""
        self.defer_expiry: Callable[[], bool] = lambda: False
        """Returns True if it will call `expire_saga` later instead."""
        self.repetition: InterruptDeferral | None = None
        self._has_earlier_effects = False
        self._body_task: asyncio.Task[Any] | None = None
        self._deferred_rollback: SagaResult | None = None
        self._expires_at = math.inf
        self._deadline_task: asyncio.Task[None] | None = None
        self._nested_deadlines: list[asyncio.Timeout] = []

    def open_saga(self, requested_at: float) -> None:
        """Register the current task as the saga body. The deadline counts from `requested_at`."""
        self._body_task = asyncio.current_task()
        event = SagaOpened(self._loop.time(), serialize_options(self._root.settings))
        self._log.emit_event(event, is_implied=True)
        if deadline := self._root.settings.deadline:
            self._expires_at = requested_at + deadline
            if self._expires_at > self._loop.time():
                self._deadline_task = self._loop.create_task(self._expire_at_deadline())

    def inherit_effects(self) -> None:
        """Note that an earlier run left side effects, so that a rollback closes as `FAILED`."""
        self._has_earlier_effects = True

    def has_applied_effects(self) -> bool:
        """Return whether the saga has passed its pivot, or has a step that is not compensated."""
        has_applied_step = any(record.is_applied for record in self._root.records)
        return self.is_pivoted or self.has_final_effects() or has_applied_step

    def has_final_effects(self) -> bool:
        """Return whether side effects before the current compensation stack are committed."""
        return self._log.state.committed_count > 0 or self._is_saga_pivoted()

    def get_final_result(self, result: SagaResult) -> SagaResult:
        """Return the result to close with, after the compensations for `result` have ended."""
        if self._has_earlier_effects and self.is_rolling_back:
            result = replace(result, status=Status.FAILED)
        elif self.has_final_effects() and self.is_rolling_back:
            # Each transaction is applied or compensated, and the caller cancelled any further one.
            status = Status.COMPLETED if result.is_cancelled else Status.FAILED
            result = replace(result, status=status)
        return self.abandoned_result or result

    def detach_body_task(self) -> asyncio.Task[Any] | None:
        """Return the task of the finished saga body, which closing no longer needs to cancel."""
        task, self._body_task = self._body_task, None
        return task

    def cancel_deadline(self) -> None:
        if self._deadline_task:
            self._deadline_task.cancel()

    def check_interrupts(self, scope: Scope) -> None:
        """Apply a cancellation or an expired deadline, which take priority over other events.

        Raises:
            asyncio.CancelledError: `scope` is unwinding.
            UsageError: The saga has completed.
        """
        if self._runtime.is_cancel_requested():
            self.cancel_saga()
        elif self._loop.time() >= self._expires_at:
            self.expire_saga()
        if self._log.state.status is Status.COMPLETED:
            raise UsageError(
                "a task called a step after its saga or transaction had completed; "
                "await the task before the saga returns"
            )
        if scope.is_unwinding:
            raise asyncio.CancelledError

    def complete_saga(self) -> None:
        self._end_repetition(is_complete=True)
        if not self.is_closing:
            self._root.start_unwinding()
            self._close_with(SagaResult(Status.COMPLETED))

    async def fail_saga(self, error: BaseException) -> None:
        """Handle `error`, which propagated out of the saga body or one of its handlers.

        Raises:
            Blocked: `error` is a code defect, or an unexpected exception after the pivot.
        """
        if self._runtime.should_fail_task(error):
            raise Blocked(f"{serialize_exception(error)}") from error
        await self.wait_for_pivot_step()
        if not self.is_pivoted:
            if isinstance(error, asyncio.CancelledError) and self._runtime.is_cancel_requested():
                self.cancel_saga()
            self._end_repetition(is_complete=True)
            self.roll_back_after(error)
        elif has_only_rejections(error):
            self._root.start_unwinding(cancel_calls=False)
            cause = serialize_exception(error)
            self._close_with(SagaResult(Status.FAILED, cause, unwrap_group(error)))
        elif not self.is_closing:
            raise Blocked(f"{serialize_exception(error)}{AFTER_PIVOT_SUFFIX}") from error

    def cancel_saga(self) -> None:
        if self._is_saga_pivoted():
            return
        error = asyncio.CancelledError("the saga was cancelled")
        cause = serialize_exception(error)
        self.interrupt_saga(SagaResult(Status.COMPENSATED, cause, error, is_cancelled=True))

    def expire_saga(self) -> None:
        if self.is_pivoted or self.is_closing or self._is_saga_pivoted() or self.defer_expiry():
            return
        error = TimeoutError(f"the deadline of {self._root.settings.deadline or 0:g} s passed")
        self.interrupt_saga(SagaResult(Status.EXPIRED, serialize_exception(error), error))

    def interrupt_saga(self, result: SagaResult) -> None:
        """Roll back for an external cause, which a lost workflow task may not have received."""
        if self.is_pivoted or self.is_closing:
            return
        if not (self.repetition and self.repetition.defer_interrupt(result)):
            self._start_rollback(result)

    def apply_deferred_interrupt(self, result: SagaResult) -> None:
        if self.is_pivoted and self.transaction:
            self._deferred_rollback = self._deferred_rollback or result
        self._start_rollback(result)

    def roll_back_after(self, error: BaseException) -> None:
        """Roll back with `error` as the cause, unless the saga is closing or after its pivot."""
        self._end_repetition(is_complete=False)
        cause = serialize_exception(error)
        self._start_rollback(SagaResult(Status.COMPENSATED, cause, unwrap_group(error)))

    def abandon_saga(self, status: Status, cause: Failure, *, is_immediate: bool) -> None:
        """Close with `status`: immediately, or after the compensations that can still run."""
        self.abandoned_result = self.abandoned_result or SagaResult(status, cause)
        if is_immediate:
            self._root.start_unwinding()
            self._close_with(self.abandoned_result)
        else:
            self.roll_back_after(cause.to_exception())

    @contextmanager
    def hold_pivot_barrier(self, scope: Scope) -> Iterator[None]:
        """Let steps start only within `scope`, until the pivot is passed or the block exits."""
        outer_barrier = self.pivot_barrier
        barrier = self.pivot_barrier = PivotBarrier(scope, self._loop.create_future())
        scope.is_pivot_argument = True
        try:
            yield
        finally:
            scope.is_pivot_argument = False
            self.pivot_barrier = None if self.is_pivoted else outer_barrier
            if not self._runtime.is_evicting():
                set_result_if_pending(barrier.released)

    def begin_pivot_step(self, task: asyncio.Task[Any]) -> None:
        """Defer any rollback until `end_pivot_step`."""
        self.pivot_task = task

    def end_pivot_step(self, *, has_succeeded: bool) -> None:
        self.pivot_task = None
        if has_succeeded:
            self.pass_pivot(is_implied=True)
        elif self._deferred_rollback:
            self._start_rollback(self._deferred_rollback)

    async def wait_for_pivot_step(self) -> None:
        if self.pivot_task:
            await wait_deferring_cancellation(self._runtime, self.pivot_task)

    def pass_pivot(self, *, is_implied: bool = False) -> None:
        if self.is_pivoted:
            return
        self.is_pivoted = True
        self._log.emit_event(PivotPassed(self._loop.time()), is_implied=is_implied)
        self._release_reservations()
        for deadline in self._nested_deadlines:
            if not deadline.expired():
                deadline.reschedule(None)
        if self.pivot_barrier:
            set_result_if_pending(self.pivot_barrier.released)
            self.pivot_barrier = None

    def reserve_transaction(self, scope: Scope) -> None:
        """Let steps start only within `scope`, until `release_transaction`."""
        scope.transaction = scope
        self.transaction = OpenTransaction(
            scope, self._loop.create_future(), self._loop.create_future()
        )

    def release_transaction(self) -> None:
        assert self.transaction
        released, self.transaction = self.transaction.released, None
        if not self._runtime.is_evicting():
            set_result_if_pending(released)

    def begin_transaction(self) -> None:
        """Give the reserved transaction a pivot state of its own."""
        assert self.transaction
        self.transaction.was_pivoted, self.is_pivoted = self.is_pivoted, False
        self.transaction.outer_deadlines = {item: item.when() for item in self._nested_deadlines}
        self._log.emit_event(TransactionOpened(self._loop.time()))

    def end_transaction(self, *, is_committed: bool) -> None:
        """Restore the saga's pivot state. The transaction has no call or compensation in flight."""
        transaction = self.transaction
        assert transaction
        has_applied_step = any(record.is_applied for record in transaction.scope.records)
        has_effect = is_committed and (self.is_pivoted or has_applied_step)
        self._log.emit_event(TransactionClosed(self._loop.time(), has_effect))
        self._release_reservations()
        self.is_pivoted = transaction.was_pivoted
        for deadline, expires_at in transaction.outer_deadlines.items():
            is_active = deadline in self._nested_deadlines and not deadline.expired()
            if is_active and deadline.when() != expires_at:
                deadline.reschedule(expires_at)
        self.release_transaction()
        if self._deferred_rollback:
            self._start_rollback(self._deferred_rollback)
            self._deferred_rollback = None

    @asynccontextmanager
    async def apply_nested_deadline(self, seconds: float | None) -> AsyncIterator[None]:
        """Raise `TimeoutError` in the block after `seconds`, unless the pivot is passed first."""
        async with asyncio.timeout(None if self.is_pivoted else seconds) as deadline:
            self._nested_deadlines.append(deadline)
            try:
                yield
            finally:
                self._nested_deadlines.remove(deadline)

    def _end_repetition(self, *, is_complete: bool) -> None:
        if self.repetition:
            self.repetition.end_repetition(is_complete=is_complete)

    def _is_saga_pivoted(self) -> bool:
        """Return whether an independent transaction is open after the saga's own pivot."""
        return self.transaction is not None and self.transaction.was_pivoted

    def _release_reservations(self) -> None:
        for record in (self.transaction.scope if self.transaction else self._root).records:
            if record.finish_order and not record.compensation_task:
                self._budget.release_reservation(record.call_number)

    async def _expire_at_deadline(self) -> None:
        await self._runtime.sleep(self._expires_at - self._loop.time(), DEADLINE_SUMMARY)
        self.expire_saga()

    def _start_rollback(self, result: SagaResult) -> None:
        if self.is_pivoted or self.is_closing:
            return
        if self.pivot_task:
            self._deferred_rollback = self._deferred_rollback or result
            return
        cause = result.cause
        assert cause
        if self._has_earlier_effects:
            self._has_earlier_effects = self._runtime.uses_rule("earlier-effects")
        if self._has_earlier_effects or (self.has_final_effects() and not result.is_cancelled):
            message = _COMMITTED_MESSAGE if self.has_final_effects() else _EARLIER_EFFECTS_MESSAGE
            cause = Failure("PartiallyApplied", f"{cause}; {message}", cause=cause)
            result = replace(result, cause=cause)
        self.is_rolling_back = True
        has_running_step = any(
            record.step_task and not record.finish_order for record in self._root.records
        )
        self._log.emit_event(RollbackStarted(self._loop.time(), cause, has_running_step))
        self._root.start_unwinding()
        self._close_with(result)

    def _close_with(self, result: SagaResult) -> None:
        """Start closing without waiting for the saga body, which may suppress its cancellation."""
        if self.is_closing:
            return
        if self._body_task and self._body_task is not asyncio.current_task():
            self.was_body_cancelled = self._body_task.cancel()
        self.is_closing = True
        if self.transaction:
            set_result_if_pending(self.transaction.released)
        self._start_closing(result)
