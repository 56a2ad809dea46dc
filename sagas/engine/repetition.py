"""Defers a cancellation or a deadline until the local steps of a lost workflow task are repeated.

A lost task ran a prefix of the local sequence that its retry runs. Once the retry has reached the
end of that sequence, the compensation stack has every side effect, and the saga can roll back. If
it cannot reach the end, the rollback waits for an operator.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.report import Phase
from sagas.engine.active_calls import ActiveCalls
from sagas.engine.cancellation import set_result_if_pending
from sagas.engine.event_log import EventLog
from sagas.engine.lifecycle import Lifecycle, SagaResult
from sagas.engine.reconciliation import Reconciler
from sagas.engine.runtime import DurableRuntime, Findings, Runtime
from sagas.engine.scope import Scope

MAX_REPETITION_SECONDS = 60.0


@dataclass(slots=True)
class _DeferredInterrupt:
    result: SagaResult
    first_index: int
    """The index of the first record of the local sequence."""
    findings: asyncio.Future[Findings]
    has_lost_steps: asyncio.Future[bool]
    """Done at the end of the repetition. If True, the rollback needs an operator."""
    is_applied: bool = False
    is_sequence_complete: bool = False
    has_diverged: bool = False
    """Whether this run may have left the code path of the lost task."""
    waiter_count: int = 0
    idle_task_id: int = 0
    """The workflow task since which no step of the sequence has been in flight, or 0."""
    timers: list[asyncio.Task[None]] = field(default_factory=list)


@dataclass(eq=False)
class Repetition:
    """Its tasks are not tracked, because a step is local only if no other tracked task exists."""

    _runtime: Runtime
    _durable_runtime: DurableRuntime
    _root: Scope
    _log: EventLog
    _lifecycle: Lifecycle
    _reconciler: Reconciler
    _active_calls: ActiveCalls
    _on_task_done: Callable[[asyncio.Task[Any]], None]
    _checkpoint_index: int = 0
    _has_seen_interrupt: bool = False
    _deferred: _DeferredInterrupt | None = None

    def defer_interrupt(self, result: SagaResult) -> bool:
        """Return whether the rollback for `result` must wait. If so, this object starts it."""
        if not self._has_seen_interrupt:
            self._has_seen_interrupt = True
            is_required = self._reconciler.is_rollback_requested
            if self._durable_runtime.begin_repetition(is_required=is_required):
                loop = asyncio.get_running_loop()
                self._deferred = deferred = _DeferredInterrupt(
                    result, self._checkpoint_index, loop.create_future(), loop.create_future()
                )
                self._reconciler.has_lost_steps = deferred.has_lost_steps
                self._start_task(self._fetch_findings(deferred))
        return self._deferred is not None and not self._deferred.is_applied

    def is_blocking_steps(self) -> bool:
        """Return whether a step must call `wait_for_findings` before it starts."""
        deferred = self._deferred
        if deferred is None or deferred.is_applied:
            return False
        is_idle = deferred.idle_task_id not in (0, self._durable_runtime.get_task_id())
        return is_idle or not (deferred.findings.done() and self._has_more_steps(deferred))

    async def wait_for_findings(self) -> None:
        """Return once the interrupt has been applied, or the next step belongs to the sequence."""
        deferred = self._deferred
        assert deferred
        if deferred.findings.done():
            self.end_repetition(is_complete=True)
            return
        deferred.waiter_count += 1
        try:
            await asyncio.shield(deferred.findings)
        except asyncio.CancelledError:
            deferred.has_diverged = True
            raise
        finally:
            deferred.waiter_count -= 1

    def record_checkpoint(self, is_regular_step: bool) -> None:
        """Call where every attempt of a workflow task ends its local sequence."""
        self._checkpoint_index = len(self._root.records)
        deferred = self._deferred
        if deferred is None or deferred.is_applied:
            return
        self._record_end(deferred, is_complete=True)
        if not deferred.findings.done() or self._has_more_steps(deferred):
            return
        # A rollback would wait for the pivot step, which has not been scheduled yet.
        for record in self._root.records if is_regular_step else ():
            if record.step_task and record.step_task is self._lifecycle.pivot_task:
                set_result_if_pending(record.cancel_requested)
        self._apply_interrupt(deferred)

    def record_repair(self) -> None:
        """Call when an operator has dealt with the side effects of any lost task."""
        if deferred := self._deferred:
            deferred.is_sequence_complete, deferred.has_diverged = True, False

    def end_repetition(self, *, is_complete: bool) -> None:
        """Apply the deferred interrupt. `is_complete` is whether the lost task also ended here."""
        if (deferred := self._deferred) and not deferred.is_applied:
            self._record_end(deferred, is_complete=is_complete and not self._has_running_step())
            self._apply_interrupt(deferred)

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(coroutine)
        task.add_done_callback(self._on_task_done)
        return task

    def _record_end(self, deferred: _DeferredInterrupt, *, is_complete: bool) -> None:
        if not deferred.is_sequence_complete:
            # The lost task did not wait for the findings, and may not have received a message.
            has_diverged = deferred.waiter_count or self._durable_runtime.needs_reconciliation()
            deferred.has_diverged |= bool(has_diverged)
            deferred.is_sequence_complete = is_complete

    def _has_more_steps(self, deferred: _DeferredInterrupt) -> bool:
        findings, reconciler = deferred.findings.result(), self._reconciler
        if reconciler.is_rollback_requested and reconciler.has_calls_to_repeat():
            return True
        has_ended = deferred.is_sequence_complete or deferred.has_diverged
        return findings.has_lost_task and findings.is_task_repeatable and not has_ended

    def _has_running_step(self) -> bool:
        records = self._root.records[self._checkpoint_index :]
        return any(record.step_task and not record.step_task.done() for record in records)

    def _has_running_local_activity(self) -> bool:
        return self._reconciler.is_fetching or any(
            call.request.prefers_local and not call.failure
            for call in self._active_calls.calls
            if call.request.event.phase is Phase.STEP and self._has_running_step()
        )

    async def _fetch_findings(self, deferred: _DeferredInterrupt) -> None:
        # Concurrent local activities may replay out of order.
        await self._durable_runtime.wait_until(lambda: not self._has_running_local_activity())
        await self._reconciler.reconcile_history()
        await self._durable_runtime.wait_until(lambda: not self._reconciler.is_fetching)
        deferred.findings.set_result(await self._durable_runtime.fetch_lost_task())
        if deferred.is_applied:
            self._report_lost_steps(deferred)
        elif self._has_more_steps(deferred):
            waits = self._end_when_idle(deferred), self._end_at_timeout()
            deferred.timers = [self._start_task(wait) for wait in waits]
        else:
            self._apply_interrupt(deferred)

    async def _end_when_idle(self, deferred: _DeferredInterrupt) -> None:
        """The saga is idle only if a whole workflow task ends without a step of the sequence."""
        runtime, state = self._durable_runtime, self._log.state

        def is_busy() -> bool:
            return self._has_running_step() or self._reconciler.is_fetching

        with suppress(TimeoutError):
            while not (state.open_incidents and is_busy()):
                if self._lifecycle.is_pivoted and not self._lifecycle.transaction:
                    break
                if not is_busy():
                    deferred.idle_task_id = runtime.get_task_id()
                    await runtime.wait_until(is_busy, timeout=0.001)
                    deferred.idle_task_id = 0
                await runtime.wait_until(lambda: bool(state.open_incidents) or not is_busy())
        self.end_repetition(is_complete=True)

    async def _end_at_timeout(self) -> None:
        await self._runtime.sleep(MAX_REPETITION_SECONDS, "repeat the steps of a lost task")
        self.end_repetition(is_complete=False)

    def _apply_interrupt(self, deferred: _DeferredInterrupt) -> None:
        deferred.is_applied = True
        for timer in deferred.timers:
            if timer is not asyncio.current_task():
                timer.cancel()
        if deferred.findings.done():
            self._report_lost_steps(deferred)
        self._lifecycle.apply_deferred_interrupt(deferred.result)

    def _report_lost_steps(self, deferred: _DeferredInterrupt) -> None:
        findings = deferred.findings.result()
        is_repeated = deferred.is_sequence_complete and not deferred.has_diverged
        has_lost_steps = findings.has_lost_task and not (
            is_repeated and findings.is_task_repeatable
        )
        deferred.has_lost_steps.set_result(has_lost_steps)
        if not (has_lost_steps or self._lifecycle.is_pivoted):
            self._durable_runtime.mark_reconciled()
        if findings.was_task_interrupted:
            for record in self._root.records[deferred.first_index :]:
                record.was_interrupted = True  # The lost task's attempt may still be in flight.
