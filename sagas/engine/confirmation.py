"""Confirmations: the steps that follow the pivot for each applied step that declares one.

A saga or an independent transaction that ends with a pending confirmation passes its pivot first.
The decision is therefore recorded before any confirmation runs, and no rollback can follow it.
"""

import asyncio
import copy
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.step import Step, get_own_task_queue
from sagas.engine.call_policy import DEFAULT_TIMEOUT
from sagas.engine.cancellation import wait_deferring_cancellation
from sagas.engine.lifecycle import Lifecycle
from sagas.engine.runtime import Runtime
from sagas.engine.scope import StepRecord
from sagas.engine.task_tracker import TaskTracker


def resolve_confirmation(
    step: Step[..., Any], saga_settings: SagaSettings, task_queue: str | None = None
) -> Step[..., None]:
    """Return the confirmation of `step`, with what it inherits. `task_queue` is a recorded one."""
    assert step.confirmation_definition
    confirmation = copy.copy(step.confirmation_definition)
    # The minimum keeps a step's short timeout from making its confirmation impossible.
    inherited_timeout = max(step.settings.timeout or saga_settings.timeout or 0, DEFAULT_TIMEOUT)
    timeout = confirmation.settings.timeout or inherited_timeout
    task_queue = task_queue or get_own_task_queue(step)
    confirmation.settings = replace(confirmation.settings, timeout=timeout, task_queue=task_queue)
    return confirmation


@dataclass(eq=False)
class Confirmer:
    """`_execute_confirmation` returns once the confirmation has succeeded or is abandoned."""

    _runtime: Runtime
    _tasks: TaskTracker
    _lifecycle: Lifecycle
    _execute_confirmation: Callable[[StepRecord], Coroutine[Any, Any, None]]
    _records: list[StepRecord] = field(default_factory=list)

    def add_record(self, record: StepRecord) -> None:
        """Register a call that has succeeded and has a confirmation."""
        self._records.append(record)

    def has_pending_confirmations(self) -> bool:
        return any(not record.compensation_task for record in self._records)

    async def confirm_records(self) -> bool:
        """Confirm the calls that are not compensated. Return whether the caller was cancelled."""
        records = [record for record in self._records if not record.compensation_task]
        self._records.clear()
        if not records:
            return False
        assert self._lifecycle.is_pivoted
        task = self._tasks.create_task(self._confirm_in_order(records))
        return await wait_deferring_cancellation(self._runtime, task)

    async def _confirm_in_order(self, records: list[StepRecord]) -> None:
        """Confirm Y after every X that finished before Y started. Others run concurrently."""
        tasks: dict[StepRecord, asyncio.Task[None]] = {}
        unconfirmed = sorted(records, key=lambda record: record.finish_order, reverse=True)
        for record in sorted(records, key=lambda record: record.start_order):
            while unconfirmed[-1].finish_order <= record.start_order:
                await tasks.pop(unconfirmed.pop())
            if self._lifecycle.abandoned_result:
                break
            confirmation = self._execute_confirmation(record)
            tasks[record] = record.context.run(self._tasks.create_task, confirmation)
        for task in tasks.values():
            await task
