"""Carries out the decision to close: the rollback, the locks and the dead letter."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.status import Status
from sagas.engine.compensation import Compensator
from sagas.engine.dead_letter import DeadLetterSender
from sagas.engine.event_log import EventLog
from sagas.engine.events import (
    SagaClosed,
)
from sagas.engine.incidents import IncidentManager
from sagas.engine.lifecycle import Lifecycle, SagaResult
from sagas.engine.locks import SagaLocks
from sagas.engine.reconciliation import Reconciler
from sagas.engine.runtime import DurableRuntime
from sagas.engine.scope import Scope
from sagas.engine.task_tracker import TaskTracker
from sagas.engine.updates import UpdateManager


@dataclass(eq=False)
class Closer:
    """Sets the result of `_closed` once the saga has closed."""

    _durable_runtime: DurableRuntime | None
    _root: Scope
    _log: EventLog
    _tasks: TaskTracker
    _lifecycle: Lifecycle
    _incidents: IncidentManager
    _reconciler: Reconciler
    _compensator: Compensator
    _updates: UpdateManager
    _locks: SagaLocks
    _dead_letters: DeadLetterSender
    _closed: asyncio.Future[SagaResult]
    _on_task_done: Callable[[asyncio.Task[Any]], None]
    save_state: Callable[[], Awaitable[bool]] | None = None
    """Called before the close as `COMPLETED`. It returns whether the saga continues as new."""
    _closing_task: asyncio.Task[None] | None = None
    _context: Context = field(default_factory=copy_context)
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def start_closing(self, result: SagaResult) -> None:
        self._updates.cancel_updates()
        self._locks.cancel_waits()
        is_completed = result.status is Status.COMPLETED
        close = self._close_saga if is_completed else self._compensate_and_close
        # The caller may be a cancellation or an operator's repair, which has another context.
        self._closing_task = self._loop.create_task(close(result), context=self._context)
        self._closing_task.add_done_callback(self._on_task_done)

    async def _compensate_and_close(self, result: SagaResult) -> None:
        if self._lifecycle.is_rolling_back:
            await self._verify_replay(is_rolling_back=True)
            is_external_cause = result.is_cancelled or result.status is Status.EXPIRED
            await self._reconciler.check_before_rollback(is_external_cause=is_external_cause)
            await self._compensator.compensate_scope(self._root)
            await self._reconciler.check_after_rollback()
        await self._tasks.wait_for_tasks()
        await self._close_saga(self._lifecycle.get_final_result(result))

    async def _close_saga(self, result: SagaResult) -> None:
        status = result.status
        await self._verify_replay(is_rolling_back=False)
        is_continued = bool(
            status is Status.COMPLETED and self.save_state and await self.save_state()
        )
        if not (is_continued or status.needs_person):
            await self._locks.release_locks()
        event = SagaClosed(self._loop.time(), status, result.cause, is_continued)
        self._log.emit_event(event, is_implied=status is Status.COMPLETED)
        # An operator who abandoned the saga does not need a dead letter about it.
        failed_settings = self._incidents.failed_settings
        needs_dead_letter = status.needs_person and (
            failed_settings is not None or not self._lifecycle.abandoned_result
        )
        if needs_dead_letter:
            self._dead_letters.send_dead_letter(failed_settings or self._root.settings)
        await self._dead_letters.finish_deliveries(should_cancel=not needs_dead_letter)
        self._closed.set_result(result)

    async def _verify_replay(self, *, is_rolling_back: bool) -> None:
        if self._durable_runtime:
            await self._durable_runtime.verify_replay(is_rolling_back=is_rolling_back)
