"""Tracks the tasks and step calls in flight. A saga neither closes nor pivots while it has any."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any

from sagas.definitions.errors import UsageError
from sagas.engine.cancellation import set_result_if_pending
from sagas.engine.runtime import Runtime
from sagas.engine.scope import Scope, StepRecord


class TaskTracker:
    """`on_task_done` is called with each finished task, so that engine errors are not lost."""

    def __init__(self, runtime: Runtime, on_task_done: Callable[[asyncio.Task[Any]], None]) -> None:
        self._runtime, self._on_task_done = runtime, on_task_done
        self._loop = asyncio.get_running_loop()
        self.abort_requested: asyncio.Future[None] = self._loop.create_future()
        """Done once the saga is abandoned, which also cancels compensations."""
        # Dicts serve as ordered sets here: iteration order must be the same in a replay.
        self._active_calls: dict[StepRecord, None] = {}
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._records_by_caller: dict[asyncio.Task[Any], list[StepRecord]] = {}
        self.step_errors: list[BaseException] = []
        self._queued_cancellations: list[StepRecord] = []

    @property
    def active_call_count(self) -> int:
        """The number of step calls whose `await` has not returned."""
        return len(self._active_calls)

    @property
    def task_count(self) -> int:
        """The number of the engine's tasks: one for each step or compensation, and any others."""
        return len(self._tasks)

    def has_single_call(self) -> bool:
        """Return whether exactly one step call, and nothing else, is in flight."""
        return len(self._active_calls) == 1 and len(self._tasks) == 1

    def create_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(coroutine)
        self._tasks[task] = None
        task.add_done_callback(self._remove_task)
        return task

    def begin_call(self, record: StepRecord) -> None:
        """Register `record` as a call that the current task awaits."""
        self._active_calls[record] = None
        if task := asyncio.current_task():
            self._records_by_caller.setdefault(task, []).append(record)

    def end_call(self, record: StepRecord, error: BaseException | None) -> None:
        del self._active_calls[record]
        if isinstance(error, Exception):
            self.step_errors.append(error)

    def cancel_call(self, record: StepRecord) -> None:
        """Request cancellation, in call order: a `TaskGroup` cancels in an arbitrary order."""
        if not self._queued_cancellations:
            self._loop.call_soon(self._send_cancellations)
        self._queued_cancellations.append(record)

    def request_abort(self) -> None:
        set_result_if_pending(self.abort_requested)

    async def wait_for_tasks(self) -> None:
        """Wait for all tasks, including those that start as a result of others finishing."""
        await self._runtime.wait_until_idle()
        while self._tasks:
            task = next(iter(self._tasks))
            await asyncio.shield(task)
            self._tasks.pop(task, None)
            if not self._tasks:
                await self._runtime.wait_until_idle()

    async def wait_and_raise_failures(self) -> None:
        """Wait for all tasks. Raise if a step fails meanwhile, or failed in an unawaited task."""
        await self._runtime.wait_until_idle()
        error_count = len(self.step_errors)
        if self._tasks:
            await self.wait_for_tasks()
        if len(self.step_errors) > error_count:
            raise self.step_errors[error_count]
        for task in self._records_by_caller:
            # asyncio sets this flag until the task's exception has been retrieved.
            if task.done() and getattr(task, "_log_traceback", False):
                task.result()

    def check_no_unfinished_callers(self, scope: Scope) -> None:
        """Raise `UsageError` if another task has applied a step in `scope` and may call more."""
        subject = "transaction ended" if scope.transaction else "saga returned"
        first_number = scope.records[0].call_number if scope.records else math.inf
        for task, records in self._records_by_caller.items():
            if task.done() or task is asyncio.current_task():
                continue
            applied_names = [
                record.name
                for record in records
                if record.is_applied and record.call_number >= first_number
            ]
            if applied_names:
                raise UsageError(
                    f"the {subject} while the task that ran step {applied_names[-1]} was still "
                    "pending; await that task or cancel it first, or use a TaskGroup"
                )

    def _remove_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.pop(task, None)
        self._on_task_done(task)

    def _send_cancellations(self) -> None:
        for record in sorted(self._queued_cancellations, key=lambda record: record.call_number):
            set_result_if_pending(record.cancel_requested)
        self._queued_cancellations.clear()
