"""The engine's implementation of what a saga body calls: steps, savepoints, sagas and the pivot."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NoReturn
from uuid import UUID

from sagas.definitions.context import running_body
from sagas.definitions.errors import UsageError
from sagas.definitions.saga import SagaDefinition, SagaStep
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.serialization import Json, Signature
from sagas.definitions.signal import Signal
from sagas.definitions.step import Step
from sagas.definitions.update import Update
from sagas.definitions.workflow_api import SagaBody
from sagas.engine.admission import Admission
from sagas.engine.cancellation import reschedule_cancellation, wait_deferring_cancellation
from sagas.engine.compensation import Compensator
from sagas.engine.event_log import EventLog
from sagas.engine.independent_transaction import IndependentTransactions
from sagas.engine.lifecycle import Lifecycle
from sagas.engine.locks import SagaLocks
from sagas.engine.publications import publish_event
from sagas.engine.runtime import Runtime
from sagas.engine.scope import Scope
from sagas.engine.signals import SignalQueues
from sagas.engine.step_executor import StepExecutor
from sagas.engine.task_tracker import TaskTracker
from sagas.engine.updates import UpdateHandler, UpdateManager

_NESTED_PIVOT_ERROR = (
    "pivot() is inside a savepoint or a nested saga, which must be able to roll back; "
    "move it out, or make the nested saga the pivot: await pivot(inner(...))"
)


class ContinueAsNew(BaseException):
    """Ends the saga body, to call it in a new run with the serialized arguments `data`."""

    def __init__(self, data: list[Json]) -> None:
        self.data = data


@dataclass(eq=False)
class SagaContext:
    """The `SagaBody` of one scope."""

    runtime: Runtime
    _scope: Scope
    _tasks: TaskTracker
    _lifecycle: Lifecycle
    _signals: SignalQueues
    _admission: Admission
    _compensator: Compensator
    _executor: StepExecutor
    _log: EventLog
    _updates: UpdateManager
    _locks: SagaLocks
    _transactions: IndependentTransactions
    should_continue_as_new: Callable[[], bool]
    signature: Signature | None = None
    """In the outermost scope of a `@saga`: the signature of its body."""

    @property
    def policy(self) -> str:
        return self._scope.settings.policy

    @property
    def is_committed(self) -> bool:
        """Whether the saga can no longer roll back: it has passed its pivot or completed."""
        lifecycle = self._lifecycle
        is_failing = lifecycle.is_rolling_back or lifecycle.abandoned_result is not None
        is_pivoted = lifecycle.is_pivoted
        if lifecycle.transaction and not self._scope.transaction:
            is_pivoted = lifecycle.transaction.was_pivoted
        return is_pivoted or (lifecycle.is_closing and not is_failing)

    @contextmanager
    def activate_scope(self) -> Iterator[None]:
        """Attribute the calls made in the block, and in the tasks that it starts, to this scope."""
        body: SagaBody = self
        token = running_body.set(body)
        try:
            yield
        finally:
            with suppress(ValueError):  # An evicted saga is finalized in a different context.
                running_body.reset(token)

    async def call_step(
        self, step: Step[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        await self._admission.admit_step(self._scope)
        return await self._executor.execute_step(self._scope, step, args, kwargs)

    async def call_saga(
        self, saga: SagaDefinition[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        fn = self.runtime.bind_to_sandbox(saga.fn)
        async with self.open_nested_saga(saga.explicit_options):
            return await fn(*args, **kwargs)

    async def call_child(
        self, step: SagaStep, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        if step.child_id == self.runtime.saga_id:
            raise UsageError(
                f"child saga {step.name} has the id of its parent, which would wait for itself; "
                "use another id"
            )
        task_queue = step.saga.get_child_task_queue(self._scope.scope_chain[-1].settings)
        step.settings = replace(step.settings, task_queue=task_queue)
        self.runtime.children.check_child(step.saga)
        self._locks.check_can_start_child()
        return await self.call_step(step, args, kwargs)

    async def continue_as_new(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> NoReturn:
        if self.signature is None:
            raise UsageError(
                "continue_as_new() works only in the body of the outermost @saga; "
                "move it out of the savepoint, the nested saga or the transaction() block"
            )
        await self._updates.wait_for_handlers()  # They may still mutate the arguments.
        with self._updates.pause_updates():
            data = self.signature.serialize_arguments(args, kwargs, self.runtime.uses_rule)
            await self._admission.confirm_success(self._scope)
            self._updates.stop_updates()
        raise ContinueAsNew(data)

    @asynccontextmanager
    async def open_nested_saga(self, options: Mapping[str, Any]) -> AsyncIterator[None]:
        """Open a savepoint that has `options`, and inherits the others from this scope."""
        settings = self._build_nested_settings(options)
        async with (
            self._open_scope(settings, forbids_pivot=not self._scope.is_pivot_argument),
            self._lifecycle.apply_nested_deadline(options.get("deadline")),
        ):
            yield

    @asynccontextmanager
    async def open_independent_transaction(self, options: Mapping[str, Any]) -> AsyncIterator[None]:
        """Open a block with its own stack and pivot, that has `options` and inherits the others."""
        child = self._create_child(self._build_nested_settings(options))
        async with self._transactions.open_transaction(child._scope), child._compensate_on_error():
            async with self._lifecycle.apply_nested_deadline(options.get("deadline")):
                with child.activate_scope():
                    yield
            await self._updates.wait_for_handlers(transaction=child._scope)
            await self._admission.confirm_success(child._scope)
            self._tasks.check_no_unfinished_callers(child._scope)
            await child.confirm_steps()

    async def confirm_steps(self) -> None:
        """Pass the pivot if a confirmation is pending. Call when this scope's body has ended."""
        if self._executor.confirmer.has_pending_confirmations():
            self._tasks.check_no_unfinished_callers(self._scope)
            await self.execute_pivot(None)
            await self._admission.confirm_success(self._scope)

    def open_savepoint(self, keep_compensating: bool | None) -> AbstractAsyncContextManager[None]:
        settings = self._scope.settings
        if keep_compensating is not None:
            settings = replace(settings, keep_compensating=keep_compensating)
        return self._open_scope(settings, forbids_pivot=True)

    async def execute_pivot(self, pivot_call: Coroutine[Any, Any, Any] | None) -> Any:
        scope, lifecycle = self._scope, self._lifecycle
        await self._admission.wait_for_transaction(scope)
        if not lifecycle.is_pivoted:
            for enclosing in scope.scope_chain:
                if enclosing.pivot_error and enclosing.transaction is scope.transaction:
                    raise UsageError(enclosing.pivot_error)
            # Ready tasks start their steps first, and failures propagate to the saga body first.
            await self.runtime.wait_until_idle()
            await self._admission.admit_step(scope)
            # An update handler that has called a step must remain able to roll back.
            while await self._updates.wait_for_handlers(
                only_with_steps=True, transaction=scope.transaction
            ):
                await self._admission.admit_step(scope)
        if lifecycle.is_pivoted:
            return await pivot_call if pivot_call else None

        child = self._create_child(scope.settings)
        with lifecycle.hold_pivot_barrier(child._scope):
            await self._admission.confirm_success(scope)
            result = None
            if pivot_call:
                with child.activate_scope():
                    result = await pivot_call
                # Only a nested saga without a pivot of its own has not passed the pivot by now.
                if not lifecycle.is_pivoted:
                    async with child._compensate_on_error():
                        await self._admission.confirm_success(scope)
            lifecycle.pass_pivot()
        was_cancelled = await self._executor.confirmer.confirm_records()
        if lifecycle.abandoned_result:
            raise asyncio.CancelledError
        if was_cancelled:
            reschedule_cancellation()
        return result

    async def receive_signal(self, signal: Signal[Any], timeout: float | None) -> Any:
        if self._scope.is_unwinding:
            raise asyncio.CancelledError
        value = await self._signals.receive_signal(signal, timeout)
        await self._admission.admit_body()
        return value

    def publish_event(self, name: str, data: Json) -> None:
        publish_event(self.runtime, self._log, name, data)

    def set_update_handler(
        self,
        update: Update[Any, Any],
        fn: Callable[[Any], Any],
        validator: Callable[[Any], object] | None,
    ) -> None:
        @asynccontextmanager
        async def open_savepoint() -> AsyncIterator[Scope]:
            # A handler joins the independent transaction that set it, for as long as that is open.
            parent, transaction = self._scope.scope_chain[-1], self._lifecycle.transaction
            if transaction and transaction.scope is self._scope.transaction:
                parent = transaction.scope
            async with replace(self, _scope=parent)._open_scope(
                self._scope.settings, forbids_pivot=True
            ):
                yield running_body.get()._scope

        self._updates.set_handler(UpdateHandler(update, fn, validator, self._scope, open_savepoint))

    async def acquire_lock(self, key: str, timeout: float | None) -> None:
        await self._admission.admit_step(self._scope)
        await self._locks.acquire_lock(self._scope, key, timeout)

    def get_current_time(self) -> datetime:
        return self.runtime.get_current_time()

    def generate_uuid(self) -> UUID:
        return self.runtime.generate_uuid()

    def is_patched(self, patch_id: str) -> bool:
        return self.runtime.is_patched(patch_id)

    def uses_rule(self, rule: str) -> bool:
        return self.runtime.uses_rule(rule)

    def _build_nested_settings(self, options: Mapping[str, Any]) -> SagaSettings:
        settings = replace(self._scope.settings, **options)
        if task_queue := options.get("task_queue"):
            # The outermost saga may run on another task queue than it declares. A nested saga that
            # declares the same one follows it.
            root = self._scope.scope_chain[-1].settings
            is_shared = task_queue in (root.task_queue, root.declared_task_queue)
            is_separate = not is_shared and self.runtime.uses_rule("nested-task-queue")
            settings = replace(settings, nested_task_queue=task_queue if is_separate else None)
        if dead_letter := options.get("dead_letter"):
            recipients = (*settings.nested_dead_letters, (dead_letter, settings.nested_task_queue))
            settings = replace(settings, nested_dead_letters=recipients)
        return settings

    def _create_child(self, settings: SagaSettings) -> SagaContext:
        return replace(self, _scope=Scope(settings, self._scope), signature=None)

    @asynccontextmanager
    async def _open_scope(
        self, settings: SagaSettings, *, forbids_pivot: bool
    ) -> AsyncIterator[None]:
        child = self._create_child(settings)
        child._scope.pivot_error = _NESTED_PIVOT_ERROR if forbids_pivot else None
        try:
            async with child._compensate_on_error():
                with child.activate_scope():
                    yield
        finally:
            child._scope.pivot_error = None

    @asynccontextmanager
    async def _compensate_on_error(self) -> AsyncIterator[None]:
        runtime, scope, parent = self.runtime, self._scope, self._scope.parent
        assert parent
        try:
            yield
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            if runtime.is_evicting() or runtime.should_fail_task(error):
                raise
            await self._lifecycle.wait_for_pivot_step()
            # If an enclosing scope is rolling back, it compensates these steps in stack order.
            if not (self._lifecycle.is_pivoted or parent.is_unwinding):
                scope.start_unwinding()
                self._locks.cancel_waits()
                rollback = self._tasks.create_task(self._compensator.compensate_scope(scope))
                if await wait_deferring_cancellation(runtime, rollback) or parent.is_unwinding:
                    raise asyncio.CancelledError from error
            raise
