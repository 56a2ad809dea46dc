"""The `Runtime` of one workflow."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from pydantic_core import to_json
from temporalio import workflow
from temporalio.exceptions import ActivityError

from sagas.definitions.context import running_body
from sagas.definitions.report import Phase
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.serialization import NULL, Json
from sagas.definitions.signal import Signal
from sagas.engine.events import (
    Event,
    EventPublished,
    IncidentOpened,
    LockChanged,
    SagaClosed,
    SagaOpened,
    SignalWait,
)
from sagas.engine.execution import SagaExecution, WorkflowState
from sagas.engine.failures import Blocked, serialize_exception
from sagas.engine.keys import KeyGenerator
from sagas.engine.limits import HISTORY_LIMIT_MESSAGE
from sagas.engine.runtime import Outcome, Request
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.payloads import (
    declare_raw_parameters,
    extract_json,
)
from sagas.runtimes.temporal.ui import summaries
from sagas.runtimes.temporal.worker_context import get_worker_context, record_flag
from sagas.runtimes.temporal.workflow import scheduling
from sagas.runtimes.temporal.workflow.children import TemporalChildren
from sagas.runtimes.temporal.workflow.durable_runtime import TemporalDurableRuntime
from sagas.runtimes.temporal.workflow.event_writer import EventWriter
from sagas.runtimes.temporal.workflow.finished_calls import copy_outcome
from sagas.runtimes.temporal.workflow.local_activity_tracker import (
    LocalActivityTracker,
    get_workflow_task_id,
)
from sagas.runtimes.temporal.workflow.local_groups import LocalGroups
from sagas.runtimes.temporal.workflow.locks import TemporalLocks
from sagas.runtimes.temporal.workflow.repeatable_values import RepeatableValues
from sagas.runtimes.temporal.workflow.replay_verifier import ReplayVerifier
from sagas.runtimes.temporal.workflow.run_chain import get_run_chain
from sagas.runtimes.temporal.workflow.sandbox.run_sandbox import RunSandbox
from sagas.runtimes.temporal.workflow.task_budget import TaskBudget
from sagas.telemetry.observer import SagaObserver

_OVERHEAD_BYTES_PER_COMMAND = 900
_INCIDENT_TIMER_DURATION = timedelta(days=365)
_CANCELLED = serialize_exception(asyncio.CancelledError())
_RUNTIME_ATTRIBUTE = "__sagas_runtime__"


def get_current_runtime() -> TemporalRuntime | None:
    """Return the runtime of the current workflow, if it has begun a saga or a transaction."""
    return getattr(workflow.instance(), _RUNTIME_ATTRIBUTE, None)


def get_current_execution() -> SagaExecution | None:
    """Return the current workflow's latest saga or transaction, which may have closed."""
    runtime = get_current_runtime()
    return runtime.execution if runtime else None


class TemporalRuntime:
    """Executes the sagas or transactions of the current workflow.

    Args:
        saga_name: The saga's name, or the workflow type for `transaction()` blocks.
        recovered_saga_id: In a recovery, the id of the interrupted saga.
        may_use_local_steps: Whether steps may run as local activities.
        records_lifecycle_events: Whether to store `SagaOpened` and `SagaClosed`, because the
            workflow's own start and close do not imply them.
    """

    def __init__(
        self,
        saga_name: str,
        recovered_saga_id: str | None = None,
        *,
        may_use_local_steps: bool = False,
        records_lifecycle_events: bool = False,
    ) -> None:
        self._info = info = workflow.info()
        self.saga_name, self.saga_id = saga_name, recovered_saga_id or info.workflow_id
        self.seed = info.original_execution_run_id
        self.worker = get_worker_context()
        self.execution: SagaExecution | None = None
        self.is_format_1 = False
        """Whether a step result so far shows that this run began in format 1."""
        self.verifier = ReplayVerifier()
        self.transaction_lock = asyncio.Lock()
        self.awaited_signals: dict[str, Signal[Any]] = {}
        self.event_writer = EventWriter(
            saga_name, self.worker, publishes_every_status=records_lifecycle_events
        )
        self._records_lifecycle_events = records_lifecycle_events
        self._recovered_saga = (saga_name, recovered_saga_id) if recovered_saga_id else None
        requested_at = info.workflow_start_time.timestamp()
        self.observer = self._observer = SagaObserver(
            saga_name,
            self.saga_id,
            self.seed,
            requested_at,
            is_recovery=bool(recovered_saga_id),
            is_transaction=records_lifecycle_events,
        )
        self._workflow_state = WorkflowState(KeyGenerator(self.seed))
        self._values = RepeatableValues(self.seed)
        self._may_use_local_steps = may_use_local_steps
        self._local_tracker = LocalActivityTracker(is_enabled=may_use_local_steps)
        self.task_budget = TaskBudget(
            self.worker.payload_sizes, self.uses_rule, lambda: self.is_format_1
        )
        self._local_groups = LocalGroups(self._local_tracker, self.task_budget, self.uses_rule)
        self.children = TemporalChildren(
            saga_name, self.saga_id, self.worker, self.task_budget, self._execute_internal_activity
        )
        self.locks = TemporalLocks(self.children.parent_call, self._execute_internal_activity)
        self._sandbox = RunSandbox(lambda: self.is_format_1)
        self._is_cancel_handled = False
        self._copy_lock = asyncio.Lock()
        self._durable = TemporalDurableRuntime(
            self._local_tracker,
            self.verifier,
            self._values,
            self.children,
            self.awaited_signals,
            self._execute_internal_activity,
            self.uses_rule,
            may_use_local_steps=may_use_local_steps,
        )
        self.record_message = self._durable.record_message
        setattr(workflow.instance(), _RUNTIME_ATTRIBUTE, self)

    def create_execution(self, settings: SagaSettings) -> SagaExecution:
        # A workflow that has caught its cancellation may use a transaction to clean up.
        is_cancelled = workflow.cancellation_reason() is not None
        self._is_cancel_handled = self._records_lifecycle_events and is_cancelled
        execution = SagaExecution(self, settings, self._durable, self._workflow_state)
        self.execution = execution
        self._durable.attach_execution(execution)
        execution.closed.get_loop().create_task(self._flush_after_each_task(execution))
        return execution

    async def execute_request(
        self, request: Request, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        running_body.set(None)  # This task is the engine's, so its activity is not a raw command.
        is_compensating = request.event.phase is not Phase.STEP and request.event.call_number > 0
        await self.verifier.verify_replay(is_rolling_back=is_compensating)
        request.event.clock_readings = self._values.take_clock_readings()
        self.verifier.record_request(request)
        outcome = await self._schedule_request(request, cancel_requested)
        self.verifier.record_outcome(request, outcome)
        self.event_writer.short_rollback.record_outcome(outcome)
        if outcome.result is not None and not (
            request.is_external or request.is_workflow or outcome.digest
        ):
            self.is_format_1 = True
        return outcome

    def record_event(self, event: Event, is_implied: bool) -> None:
        execution = self.execution
        assert execution
        is_replaying = workflow.unsafe.is_replaying()
        self._observer.record_event(event, is_replaying=is_replaying)
        self.verifier.record_event(
            event, is_after_pivot=execution.is_pivoted, is_replaying=is_replaying
        )
        if type(event) is IncidentOpened and not event.child_id:
            execution.closed.get_loop().create_task(_run_incident_timer(execution, event))
        if not is_implied or (
            self._records_lifecycle_events and isinstance(event, SagaOpened | SagaClosed)
        ):
            self.event_writer.buffer_event(event)
        if not (type(event) is SagaClosed and event.is_continued):
            self.event_writer.set_status(execution.state.status)
        self.event_writer.set_overdue(bool(execution.state.overdue_calls))
        if self.event_writer.can_defer_status and not (
            execution.state.stack.has_pending_entries or execution.has_active_calls()
        ):
            self.event_writer.short_rollback.defer_status()
        if type(event) in (SignalWait, LockChanged):
            self._end_local_sequence()
        elif type(event) is EventPublished:
            # Further local steps would delay the end of this task, which records the value.
            self._local_tracker.disable_for_task()
        elif type(event) is SagaClosed:
            self.event_writer.flush_events()
            execution.release_values()

    def log_warning(self, message: str) -> None:
        if not workflow.unsafe.is_replaying():
            self._observer.log_warning(message)

    def bind_to_sandbox[F: Callable[..., Any]](self, fn: F) -> F:
        bound: F = self._sandbox.bind_function(fn)
        return bound

    async def sleep(self, seconds: float, summary: str) -> None:
        await workflow.sleep(max(seconds, 0.001), summary=summary)

    async def wait_until_idle(self) -> None:
        await workflow.wait_condition(lambda: True)

    def subscribe_to_signal(self, signal: Signal[Any], deliver: Callable[[Json], None]) -> None:
        def handle_signal(*values: object) -> None:
            deliver(extract_json(values[0]) if values else NULL)

        for data in get_run_chain().signals.pop(signal.name, ()):
            deliver(data)
        declare_raw_parameters(handle_signal, 1)
        self.awaited_signals[signal.name] = signal
        workflow.set_signal_handler(signal.name, handle_signal)

    def get_current_time(self) -> datetime:
        self._end_local_sequence()
        return self._values.get_current_time()

    def generate_uuid(self) -> UUID:
        if self.uses_rule("repeatable-uuid"):
            return self._values.generate_uuid()
        # A reset changes the random seed, so this task cannot repeat the calls of a lost one.
        if self._may_use_local_steps and self._durable.may_be_resumed():
            self._local_tracker.record_message()
        return workflow.uuid4()

    def is_patched(self, patch_id: str) -> bool:
        self._local_tracker.disable_for_task()
        return workflow.patched(patch_id)

    def uses_rule(self, rule: str) -> bool:
        return not self.is_format_1 and record_flag(True, names.RULE_PATCH.format(rule))

    def is_cancel_requested(self) -> bool:
        return workflow.cancellation_reason() is not None and not self._is_cancel_handled

    def is_evicting(self) -> bool:
        try:
            workflow.random()  # This has no side effect, and raises during an eviction.
        except BaseException:
            return True
        return False

    def should_fail_task(self, error: BaseException) -> bool:
        defects = (Blocked, workflow.NondeterminismError, workflow.ReadOnlyContextError)
        if isinstance(error, BaseExceptionGroup):
            return error.subgroup(defects) is not None
        return isinstance(error, defects)

    def get_stored_size(self, values: Sequence[Json]) -> int:
        return self.task_budget.get_stored_size(values)

    def get_max_json_size(self, stored_size: int) -> int:
        return self.task_budget.get_max_json_size(stored_size)

    async def _flush_after_each_task(self, execution: SagaExecution) -> None:
        """The SDK checks conditions once every task is blocked, at the end of an activation."""
        writer, is_history_full = self.event_writer, False

        def has_just_filled_history() -> bool:
            return not is_history_full and execution.get_remaining_history_bytes() < 0

        while not execution.closed.done():
            await workflow.wait_condition(lambda: writer.needs_flush or has_just_filled_history())
            if has_just_filled_history():
                is_history_full = True
                execution.roll_back_after(OverflowError(HISTORY_LIMIT_MESSAGE))
            writer.flush_events()

    async def _schedule_request(
        self, request: Request, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        assert self.execution
        request.policy.recovered_saga = self._recovered_saga
        if self.execution.locks.has_locks and request.event.call_number:
            request.policy.lock_id = await self.execution.locks.wait_for_last_lock()
            request.policy.run_id = self._info.run_id
        writer = self.event_writer
        writer.short_rollback.record_request(request, is_rolling_back=writer.can_defer_status)
        if self.is_format_1:
            request.policy.overdue_after = None
        display_options = summaries.get_activity_display_options(self.execution, request)
        context = [to_json(request.event.context)] if request.event.context else []
        size = self.get_stored_size([*request.args, *context]) + _OVERHEAD_BYTES_PER_COMMAND
        if run_id := self._durable.findings.finished_calls.pop(request.event.key, None):
            return await self._copy_outcome(request, run_id, size)
        if request.prefers_local and await self._local_groups.admit_request(
            self.execution, request, size
        ):
            if cancel_requested.done() and not request.is_only_call:
                return _build_unscheduled_outcome()
            return await self._execute_local_step(request, display_options)
        is_rolling_back = self.execution.is_rolling_back
        await self.task_budget.reserve_bytes(size)
        if is_new_step := request.event.phase is Phase.STEP and not request.event.previous_attempts:
            self._local_tracker.set_checkpoint()
        if request.is_workflow:
            self.event_writer.flush_events()  # They precede the call, which the child's memo has.
            return await self.execution.execute_workflow_request(request, cancel_requested)
        scheduled_at = workflow.time()
        outcome = await self._execute_activity(request, display_options, cancel_requested)
        self._local_groups.is_rollback_recorded |= is_rolling_back and outcome.attempts > 0
        # The checkpoint assumed that this step would end the task's local steps.
        was_dropped = is_new_step and not (outcome.attempts or self.execution.is_unwinding)
        if was_dropped and self._local_tracker.is_enabled and self.uses_rule("dropped-step"):
            self._local_tracker.disable_for_task()
        # An external activity does not report its earlier attempts, but a timeout takes this long.
        if request.is_external and not request.policy.is_single_attempt:
            outcome.was_interrupted |= workflow.time() - scheduled_at >= request.policy.timeout
        return outcome

    async def _copy_outcome(self, request: Request, run_id: str, size: int) -> Outcome:
        async with self._copy_lock:  # Concurrent local activities may replay out of order.
            await self.task_budget.reserve_bytes(size)
            self.event_writer.flush_events()
            outcome = await copy_outcome(request, run_id)
        self.task_budget.add_sent_bytes(len(outcome.result or NULL))
        return outcome

    async def _execute_local_step(
        self, request: Request, display_options: summaries.DisplayOptions
    ) -> Outcome:
        events = self.event_writer.take_events()
        request.policy.reports_delay = False  # A signal would discard this workflow task.
        with self._local_groups.track_call():
            outcome = await scheduling.execute_local_step(
                request, events, display_options, self._local_groups.record_batch
            )
        self.task_budget.add_sent_bytes(self.get_stored_size([outcome.result or NULL]))
        if outcome.may_be_running and self.uses_rule("record-failed-local-step"):
            # The marker of a failed local activity has neither its record nor its arguments.
            call = replace(request.event, args=[arg.decode() for arg in request.args])
            for event in (*events, call):
                self.event_writer.buffer_event(event)
            self.event_writer.flush_events()
        if outcome.failure:
            self._local_tracker.disable_for_task()
        elif request.is_read_only:
            self._end_local_sequence()
        return outcome

    async def _execute_activity(
        self,
        request: Request,
        display_options: summaries.DisplayOptions,
        cancel_requested: asyncio.Future[None],
    ) -> Outcome:
        if cancel_requested.done():
            return _build_unscheduled_outcome()
        events: list[Event] = []
        if request.is_external:
            self.event_writer.buffer_event(request.event)
            self.event_writer.flush_events()
            handle = scheduling.start_external_activity(request, display_options)
        else:
            events = self.event_writer.take_events()
            handle = scheduling.start_managed_activity(request, events, display_options)
        scheduled_task_id, was_dropped = get_workflow_task_id(), False

        def cancel_activity(_: object) -> None:
            nonlocal was_dropped
            if self.is_evicting():
                return
            remove_callbacks()
            # An activity that is cancelled in the workflow task that scheduled it is dropped from
            # the history, so the cancellation is delayed if its input stores other events.
            is_same_task = get_workflow_task_id() == scheduled_task_id
            if is_same_task and events:
                handle.get_loop().call_later(0.001, handle.cancel)
            else:
                was_dropped = is_same_task
                handle.cancel()

        def remove_callbacks() -> None:
            while callbacks:  # Emptying it breaks the reference cycle of these two closures.
                future, callback = callbacks.popitem()
                future.remove_done_callback(callback)

        cancellations = [cancel_requested, *filter(None, [request.stop_requested])]
        callbacks = dict.fromkeys(cancellations, cancel_activity)
        for future in cancellations:
            future.add_done_callback(cancel_activity)
        try:
            return scheduling.convert_activity_result(request, await handle)
        except (ActivityError, asyncio.CancelledError) as error:
            if self.is_evicting():
                raise
            if was_dropped:
                return _build_unscheduled_outcome()
            if isinstance(error, ActivityError):
                error.__traceback__ = None  # Its frames refer to `handle`, which holds the error.
                return scheduling.convert_activity_error(request, error)
            return Outcome(failure=_CANCELLED, is_non_retryable=True)
        finally:
            remove_callbacks()

    async def _execute_internal_activity(self, name: str, *args: object) -> Json:
        # Concurrent local activities may replay out of order, so the verification finishes first.
        await self.verifier.verify_replay()
        return await scheduling.execute_internal_activity(name, *args)

    def _end_local_sequence(self) -> None:
        if self.execution and not self.execution.is_unwinding:
            self._local_tracker.set_checkpoint_and_disable()


def _build_unscheduled_outcome() -> Outcome:
    return Outcome(failure=_CANCELLED, attempts=0, is_non_retryable=True)


async def _run_incident_timer(execution: SagaExecution, incident: IncidentOpened) -> None:
    """Keep a timer pending while `incident` is open, so that the UI's timeline displays it."""
    with suppress(TimeoutError):
        await workflow.wait_condition(
            lambda: incident.incident_id not in execution.state.open_incidents,
            timeout=_INCIDENT_TIMER_DURATION,
            timeout_summary=summaries.format_incident_summary(incident),
        )
