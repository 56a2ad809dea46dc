"""One saga from start to close. Runtimes reach the engine through this object."""

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.context import running_body
from sagas.definitions.errors import UsageError
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.serialization import NULL
from sagas.definitions.status import Status
from sagas.engine.admission import Admission
from sagas.engine.cancellation import wait_deferring_cancellation
from sagas.engine.child_incidents import ChildIncidents
from sagas.engine.children import ChildExecutor
from sagas.engine.closer import Closer
from sagas.engine.compensation import Compensator
from sagas.engine.dead_letter import DeadLetterSender
from sagas.engine.dispatcher import Dispatcher
from sagas.engine.event_log import EventLog
from sagas.engine.incidents import IncidentManager
from sagas.engine.independent_transaction import IndependentTransactions
from sagas.engine.keys import KeyGenerator
from sagas.engine.lifecycle import Lifecycle, SagaResult
from sagas.engine.limits import SUGGESTED_STEPS_PER_RUN, HistoryBudget
from sagas.engine.locks import SagaLocks
from sagas.engine.reconciliation import Reconciler
from sagas.engine.reference_cycles import clear_tracebacks
from sagas.engine.repetition import Repetition
from sagas.engine.resumption import Resumption
from sagas.engine.runtime import DurableRuntime, Outcome, Request, Runtime
from sagas.engine.saga_context import SagaContext
from sagas.engine.scope import Scope, StepRecord
from sagas.engine.signals import QueuesByName, SignalQueues
from sagas.engine.stack_restorer import StackRestorer
from sagas.engine.stall_monitor import StallMonitor
from sagas.engine.step_executor import StepExecutor
from sagas.engine.task_tracker import TaskTracker
from sagas.engine.updates import UpdateManager


@dataclass(slots=True)
class WorkflowState:
    """The state that the `transaction()` blocks of one workflow share."""

    keys: KeyGenerator
    signal_queues: QueuesByName = field(default_factory=dict)
    execution_count: int = 0


class SagaExecution:
    """Constructs the engine's objects for one saga, and runs its body.

    Attributes:
        closed: Done when the saga has closed. An exception of the engine's own tasks is set on it.
        events: The events so far.
        state: The status and the compensation stack.
        root_context: The `SagaBody` for the saga body and for its signal and update handlers.
    """

    def __init__(
        self,
        runtime: Runtime,
        settings: SagaSettings,
        durable_runtime: DurableRuntime | None = None,
        workflow_state: WorkflowState | None = None,
    ) -> None:
        self._runtime, self._loop = runtime, asyncio.get_running_loop()
        self._durable_runtime = durable_runtime
        self._body_error: BaseException | None = None
        self.closed: asyncio.Future[SagaResult] = self._loop.create_future()

        workflow_state = workflow_state or WorkflowState(KeyGenerator(runtime.seed))
        self.keys = keys = workflow_state.keys
        self._root = root = Scope(settings)
        self._log = log = EventLog(runtime)
        self._tasks = tasks = TaskTracker(runtime, self._propagate_task_error)
        self._budget = budget = HistoryBudget(
            durable_runtime.get_history_size if durable_runtime else lambda: (0, 0)
        )
        self._lifecycle = lifecycle = Lifecycle(
            runtime, log, root, budget, lambda result: self.closer.start_closing(result)
        )
        dispatcher = Dispatcher(runtime, log)
        self._active_calls = dispatcher.active_calls
        signals = SignalQueues(runtime, log, workflow_state.signal_queues)
        self._dead_letters = DeadLetterSender(runtime, log, keys, dispatcher, settings.dead_letter)
        self._incidents = incidents = IncidentManager(
            runtime, settings, log, tasks, lifecycle, self._dead_letters, dispatcher.active_calls
        )
        workflow_state.execution_count += 1
        token = f"{runtime.seed}.{workflow_state.execution_count}"
        self.locks = locks = SagaLocks(runtime, log, tasks, token)
        self._reconciler = reconciler = Reconciler(
            runtime, durable_runtime, root, tasks, lifecycle, incidents, locks.reacquire_locks
        )
        locks.report_deadlock = reconciler.wait_for_operator
        self.repetition: Repetition | None = None
        if durable_runtime:
            self.repetition = lifecycle.repetition = Repetition(
                runtime,
                durable_runtime,
                root,
                log,
                lifecycle,
                reconciler,
                dispatcher.active_calls,
                self._propagate_task_error,
            )
            reconciler.on_repair = self.repetition.record_repair
            self.resumption = Resumption(runtime, log, lifecycle, incidents, reconciler)
            incidents.should_retry = self.resumption.should_retry
            lifecycle.defer_expiry = self.resumption.defer_expiry
        self._admission = Admission(
            runtime, durable_runtime, tasks, lifecycle, reconciler, self.repetition
        )
        # Inline compensations still receive signals after the body's waits are suspended.
        inline_signals = SignalQueues(runtime, log, workflow_state.signal_queues)
        self._compensator = compensator = Compensator(
            runtime,
            log,
            tasks,
            budget,
            lifecycle,
            dispatcher,
            inline_signals,
            incidents,
            reconciler,
        )
        executor = StepExecutor(
            runtime,
            root,
            log,
            keys,
            tasks,
            budget,
            lifecycle,
            dispatcher,
            incidents,
            reconciler,
            compensator,
        )
        self.updates = UpdateManager(runtime, log, lifecycle)
        self._confirmer = executor.confirmer
        stalls = StallMonitor(runtime, log, is_enabled=durable_runtime is not None)
        self.root_context = SagaContext(
            runtime,
            root,
            tasks,
            lifecycle,
            signals,
            self._admission,
            compensator,
            executor,
            log,
            self.updates,
            locks,
            IndependentTransactions(
                runtime, log, tasks, lifecycle, self._admission, compensator, locks, stalls
            ),
            self._is_new_run_due,
        )
        child_incidents = ChildIncidents(log)
        self.update_child_incident = child_incidents.update_incident
        self._child_executor = ChildExecutor(
            runtime, child_incidents, stalls, tasks.abort_requested
        )
        self.restorer = StackRestorer(
            runtime,
            root,
            log,
            keys,
            tasks,
            budget,
            lifecycle,
            incidents,
            reconciler,
            self._confirmer,
            locks,
            self.finish_body,
        )
        self.closer: Closer = Closer(
            durable_runtime,
            root,
            log,
            tasks,
            lifecycle,
            incidents,
            reconciler,
            compensator,
            self.updates,
            locks,
            self._dead_letters,
            self.closed,
            self._propagate_task_error,
        )
        self.is_continuing = False
        """Set if the pending confirmations carry over to the next run."""

        self.events, self.state, self.build_report = log.events, log.state, log.build_report
        self.open_saga, self.fail_saga = lifecycle.open_saga, lifecycle.fail_saga
        self.cancel_saga, self.expire_saga = lifecycle.cancel_saga, lifecycle.expire_saga
        self.roll_back_after = lifecycle.roll_back_after
        self.inherit_effects = lifecycle.inherit_effects
        self.has_applied_effects = lifecycle.has_applied_effects
        self.suspend_signal_waits = signals.suspend_waits
        self.take_queued_signals = signals.take_queued_values
        self.cancel_deadline = lifecycle.cancel_deadline
        self.validate_repair, self.apply_repair = incidents.validate_repair, incidents.apply_repair
        self.validate_call_repair = incidents.validate_call_repair
        self.apply_call_repair = incidents.apply_call_repair
        self.list_retrying_calls = dispatcher.active_calls.list_retrying_calls
        self.get_remaining_history_bytes = budget.get_remaining_bytes

    @property
    def is_pivoted(self) -> bool:
        return self._lifecycle.is_pivoted

    @property
    def is_rolling_back(self) -> bool:
        return self._lifecycle.is_rolling_back

    @property
    def is_unwinding(self) -> bool:
        return self._root.is_unwinding

    def is_pivot_step_in_flight(self) -> bool:
        return self._lifecycle.pivot_task is not None

    def has_active_calls(self) -> bool:
        return self._tasks.active_call_count > 0

    def count_tasks(self) -> int:
        return self._tasks.task_count

    def is_waiting_for_operator(self) -> bool:
        """Return whether the saga is `STUCK`, is not abandoned, and has sent its dead letters."""
        return self.state.status is Status.STUCK and not (
            self._lifecycle.abandoned_result or self._dead_letters.has_pending_delivery()
        )

    def get_call_key(self, call_number: int) -> str:
        return next(rec.key for rec in self._root.records if rec.call_number == call_number)

    def get_pending_records(self) -> list[StepRecord]:
        is_pending = self.state.stack.is_pending
        return [record for record in self._root.records if is_pending(record.call_number)]

    async def execute_workflow_request(
        self, request: Request, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        await self.locks.wait_for_release()
        request.policy.lock_owners = self.locks.register_child()
        outcome = await self._child_executor.execute_request(request, cancel_requested)
        stack = outcome.saved_stack or request.saved_stack
        if stack and stack.locks:
            self.locks.retain_locks(stack.locks)
        return outcome

    def reconcile_locks(self) -> None:
        """Call after a reset. A call in flight must not wait for the next step to get its locks."""
        self.locks.wake_waits()
        if self.locks.has_locks and self._active_calls.calls:
            self.locks.reconcile_task = self._tasks.create_task(
                self._reconciler.reconcile_history()
            )

    def forbid_pivot(self, message: str) -> None:
        self._root.pivot_error = message

    def check_can_continue_as_new(self) -> None:
        """Raise `UsageError` if a new run would lose a compensation that has not started."""
        self.locks.check_no_locks()
        is_pending = self.state.stack.is_pending
        if not self.is_pivoted and any(
            record.compensation_spec
            and not record.compensation_task
            # An unfinished call is not on the stack until its task has scheduled it.
            and (is_pending(record.call_number) or not record.finish_order)
            for record in self._root.records
        ):
            raise UsageError(
                "workflow.continue_as_new would drop the pending compensations; "
                "call it after pivot(), or use `await sagas.continue_as_new(...)` in a @saga"
            )

    def release_values(self) -> None:
        """Free the arguments and results of a closed saga.

        Reference cycles keep them alive until a garbage collection, which size does not trigger.
        """
        for record in self._root.records:
            record.args, record.result = [], record.result and NULL

    def break_reference_cycles(self) -> None:
        """Make the engine's objects unusable, so that reference counting frees them.

        Call it after an eviction, when every task of the saga has finished.
        """
        clear_tracebacks([self._body_error, *self._tasks.step_errors])
        self.release_values()
        for record in self._root.records:
            del record.context, record.step_task, record.compensation_task
        for component in (
            *(self._root, self._log, self._tasks, self._lifecycle, self._incidents, self.locks),
            *(self._reconciler, self._confirmer, self.updates, self.root_context),
            *(self.restorer, self.closer, self),
        ):
            vars(component).clear()

    async def execute_body(
        self,
        body: Callable[[], Awaitable[None]],
        requested_at: float,
        on_open: Callable[[], None] | None = None,
    ) -> SagaResult:
        """Run `body` in a new task until the saga closes. Cancelling the caller cancels the saga.

        `on_open` is called before a cancellation or a deadline can apply.
        """

        async def run_body() -> None:
            running_body.set(self.root_context)
            error: BaseException | None = None
            try:
                self._lifecycle.open_saga(requested_at)
                if on_open:
                    on_open()
                await self._admission.check_interrupts(self._root)
                await self._reconciler.restore_clock()
                await body()
            except GeneratorExit:
                raise
            except BaseException as raised:
                error = raised
            await self.finish_body(error)

        self._loop.create_task(run_body()).add_done_callback(self._propagate_task_error)
        # `call_soon` lets the saga open before a cancellation that preceded its first task applies.
        await wait_deferring_cancellation(
            self._runtime, self.closed, lambda: self._loop.call_soon(self.cancel_saga)
        )
        return self.closed.result()

    async def finish_body(self, error: BaseException | None) -> SagaResult:
        """Close the saga after its body returned or raised `error`, and return the result."""
        lifecycle, self._body_error = self._lifecycle, error
        if error is not None and self._runtime.is_evicting():
            raise error
        if error is None and not lifecycle.is_closing:
            try:
                await self.updates.finish_updates()
                await self._admission.confirm_success(self._root)
                self._admission.check_no_open_transaction()
                if not self.is_continuing:
                    await self.root_context.confirm_steps()
                await self._reconciler.check_before_close()
                lifecycle.check_interrupts(self._root)
                self._tasks.check_no_unfinished_callers(self._root)
            except (Exception, asyncio.CancelledError) as raised:
                if self._runtime.is_evicting():
                    raise
                error = raised
            except BaseException as raised:
                # A task that was never awaited called `continue_as_new`.
                is_discarded = isinstance(raised, GeneratorExit) or self._runtime.is_evicting()
                if is_discarded or not self._runtime.uses_rule("unawaited-continue"):
                    raise
                error = UsageError(f"a task that was never awaited raised {raised!r}; await it")
        body_task = lifecycle.detach_body_task()
        if error is None:
            lifecycle.complete_saga()
        else:
            await lifecycle.fail_saga(error)
        await wait_deferring_cancellation(self._runtime, self.closed)
        if lifecycle.was_body_cancelled and body_task:
            body_task.uncancel()
        return self.closed.result()

    async def complete_from_handler(self) -> SagaResult:
        """Close the saga for a handler's `continue_as_new`, once no step is in flight."""
        try:
            await self.updates.finish_updates()
            self.check_can_continue_as_new()
            self.suspend_signal_waits()
            await self._tasks.wait_for_tasks()
            await self._reconciler.check_before_close()
            await self._admission.confirm_success(self._root)
            self.check_can_continue_as_new()
            self._admission.check_no_open_transaction()
            self._lifecycle.complete_saga()
        except (Exception, asyncio.CancelledError) as error:
            if self._runtime.is_evicting():
                raise
            await self.fail_saga(error)
        await wait_deferring_cancellation(self._runtime, self.closed)
        return self.closed.result()

    def _is_new_run_due(self) -> bool:
        if self.updates.has_running_handler:
            return False  # The arguments for the next run would lack the handler's changes.
        # Restored entries have a negative order.
        call_count = len(self._root.records) - bisect_right(
            self._root.records, 0, key=lambda record: record.start_order
        )
        durable_runtime = self._durable_runtime
        is_suggested = bool(durable_runtime and durable_runtime.is_new_run_suggested())
        return is_suggested or self.updates.is_near_limit or call_count >= SUGGESTED_STEPS_PER_RUN

    def _propagate_task_error(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.closed.done():
            self.closed.set_exception(error)
            self.closed.exception()  # Marks it retrieved: an evicted saga has no awaiting task.
