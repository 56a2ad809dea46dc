"""Executes step calls. A call returns, leaves no side effect, or waits for an operator."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from sagas.definitions.errors import InvalidValue, Rejected, StepFailed, UsageError
from sagas.definitions.report import Phase, RepairAction
from sagas.definitions.retry import remove_limits
from sagas.definitions.step import Step
from sagas.definitions.step_policy import get_confirmation_error, get_missing_compensation_error
from sagas.engine import limits
from sagas.engine.cancellation import reschedule_cancellation, wait_deferring_cancellation
from sagas.engine.compensation import Compensator
from sagas.engine.confirmation import Confirmer, resolve_confirmation
from sagas.engine.dispatcher import Dispatcher, build_request, build_step_error
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallEnded, CallStarted
from sagas.engine.failures import Blocked, Failure, serialize_exception
from sagas.engine.incidents import IncidentManager
from sagas.engine.keys import KeyGenerator, PivotPosition, derive_confirmation_key
from sagas.engine.lifecycle import Lifecycle
from sagas.engine.reconciliation import LOST_TASK_SUFFIX, Reconciler
from sagas.engine.recorded_options import serialize_options
from sagas.engine.runtime import Outcome, Request, Runtime
from sagas.engine.saved_stack import PAGE_CONFIRMATION
from sagas.engine.scope import Scope, StepRecord
from sagas.engine.step_call import StepCall, build_compensation_spec, is_local_step
from sagas.engine.task_tracker import TaskTracker

_MIN_RESULT_BYTES = 1_000


@dataclass(eq=False)
class StepExecutor:
    _runtime: Runtime
    _root: Scope
    _log: EventLog
    _keys: KeyGenerator
    _tasks: TaskTracker
    _budget: limits.HistoryBudget
    _lifecycle: Lifecycle
    _dispatcher: Dispatcher
    _incidents: IncidentManager
    _reconciler: Reconciler
    _compensator: Compensator
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _next_order: Callable[[], int] = field(default_factory=lambda: count(1).__next__)

    def __post_init__(self) -> None:
        self.confirmer = Confirmer(
            self._runtime, self._tasks, self._lifecycle, self._execute_confirmation
        )

    async def execute_step(
        self,
        scope: Scope,
        step: Step[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Any:
        """Run `step` in a task of its own, and return its result or raise its error."""
        call = self._create_call(scope, step, args, kwargs)
        record, is_uncancellable = call.record, call.is_uncancellable
        scope.add_record(record)
        self._tasks.begin_call(record)
        self._reserve_history(call, 2 if record.has_follow_up else 1)
        record.step_task = self._tasks.create_task(self._run_step(call))
        if call.position is PivotPosition.PIVOT_STEP:
            self._lifecycle.begin_pivot_step(record.step_task)
        on_cancel = None if is_uncancellable else partial(self._tasks.cancel_call, record)
        was_cancelled = await wait_deferring_cancellation(
            self._runtime, record.step_task, on_cancel
        )
        if was_cancelled and not (call.error or scope.is_unwinding):
            self._reconciler.record_divergence()  # A lost task may have continued with the result.
        # During a rollback the call is compensated in stack order. Otherwise it is compensated
        # here, so that the caller handles the exception with no side effect remaining.
        has_no_result = call.error or (was_cancelled and not is_uncancellable)
        if has_no_result and self._is_compensation_pending(record) and not scope.is_unwinding:
            compensation_task = self._compensator.start_compensation(record)
            was_cancelled |= await wait_deferring_cancellation(self._runtime, compensation_task)
        self._tasks.end_call(record, None if was_cancelled else call.error)
        if scope.is_unwinding or (was_cancelled and (call.error or not is_uncancellable)):
            raise asyncio.CancelledError
        if call.error:
            raise call.error
        if was_cancelled:
            reschedule_cancellation()
        return call.value

    def _create_call(
        self,
        scope: Scope,
        step: Step[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> StepCall:
        """Validate a call before it has any side effect, and assign its number and key."""
        if self._lifecycle.is_pivoted:
            position = PivotPosition.AFTER
        else:
            position = PivotPosition.PIVOT_STEP if scope.is_pivot_argument else PivotPosition.BEFORE
        is_before_pivot = position is PivotPosition.BEFORE
        if is_before_pivot:
            self._check_compensation(scope, step)
        try:
            data = step.signature.serialize_arguments(args, kwargs, self._runtime.uses_rule)
        except InvalidValue as error:
            raise StepFailed(f"step {step.name} was not started: {error}") from error
        if message := limits.get_limit_error(
            args_size := self._runtime.get_stored_size(data),
            self._tasks.active_call_count,
            len(self._root.records) if is_before_pivot else 0,
            self._budget.get_remaining_bytes(),
        ):
            raise StepFailed(f"step {step.name} was not started: {message}")
        # As with the position, a replay detects a call that moves into or out of a transaction.
        key_name = f"{step.name} independent" if scope.transaction else step.name
        call_number, key = self._keys.allocate_call(key_name, position)
        options = serialize_options(scope.settings, self._root.settings)
        record = StepRecord(
            scope.settings,
            call_number,
            step.name,
            key,
            data,
            build_compensation_spec(step, scope.settings, options) if is_before_pivot else None,
            step.compensation_definition,
            self._loop.create_future(),
            self._next_order(),
            args_size=args_size,
        )
        if step.confirmation_definition:
            record.confirmation = resolve_confirmation(step, scope.settings)
        return StepCall(step, record, position, self._runtime.get_stored_size)

    def _check_compensation(self, scope: Scope, step: Step[..., Any]) -> None:
        if step.confirmation_definition:
            if message := get_confirmation_error(step):
                raise UsageError(message)
            if message := self._root.pivot_error:
                raise UsageError(f"confirming step {step.name} requires a pivot, and {message}")
        elif message := get_missing_compensation_error(step):
            if scope.settings.policy == "enforce":
                raise UsageError(message)
            if scope.settings.policy == "warn":
                self._runtime.log_warning(message)

    async def _execute_confirmation(self, confirmed: StepRecord) -> None:
        """Run the confirmation of `confirmed` as a step after the pivot."""
        step = PAGE_CONFIRMATION if confirmed.saved_stack else confirmed.confirmation
        if step is None:
            assert confirmed.compensation_spec
            raise Blocked(
                f"call {confirmed.call_number}, {confirmed.name}, has confirmation "
                f"{confirmed.compensation_spec.confirmation} in an earlier run, but not in this "
                "code; deploy the previous code"
            )
        await self._reconciler.reconcile_history()
        record = StepRecord(
            confirmed.settings,
            self._keys.allocate_call(step.name, PivotPosition.AFTER)[0],
            step.name,
            derive_confirmation_key(confirmed.key),
            [] if confirmed.saved_stack else confirmed.compensation_args,
            None,
            None,
            self._loop.create_future(),
            self._next_order(),
            args_size=confirmed.payload_size,
        )
        call = StepCall(step, record, PivotPosition.AFTER, self._runtime.get_stored_size)
        call.confirmed = confirmed
        self._root.add_record(record)
        self._tasks.begin_call(record)
        await self._run_step(call)
        self._tasks.end_call(record, None)

    async def _run_step(self, call: StepCall) -> None:
        record = call.record
        if call.step is not PAGE_CONFIRMATION:  # Its workflow has a fixed id, and runs once.
            await self._reconciler.check_before_step(
                record, call.step, is_committed=call.is_committed
            )
        if record.cancel_requested.done():
            call.error = asyncio.CancelledError()
        else:
            while await self._dispatch_step(call):
                call.error = None
        record.finish_order, record.finished_at = self._next_order(), self._loop.time()
        self._reserve_history(call, 1 if self._is_compensation_pending(record) else 0)
        if call.position is PivotPosition.PIVOT_STEP:
            self._lifecycle.end_pivot_step(has_succeeded=call.error is None)
        if call.error is None:
            if record.confirmation:
                self.confirmer.add_record(record)
            if call.is_committed:
                await self.confirmer.confirm_records()
        await self._reconciler.restore_clock()

    async def _dispatch_step(self, call: StepCall) -> bool:
        """Run the step under its retry policy. Return whether an operator requested a retry."""
        record = call.record
        request = self._build_request(call)
        outcome = await self._dispatcher.dispatch_request(request, record.cancel_requested)
        record.attempts += outcome.attempts
        record.was_interrupted |= outcome.was_interrupted
        record.saved_stack = outcome.saved_stack
        if outcome.result is not None:
            try:
                call.set_result(outcome.result)
            except InvalidValue as error:
                outcome.failure = serialize_exception(error)
            else:
                self._emit_call_ended(record, None, outcome)
                return False
        assert outcome.failure
        call.error = build_step_error(record.name, outcome.failure)
        has_lost_task = not self._root.is_unwinding and await self._reconciler.has_lost_task(
            follows_regular_failure=outcome.attempts > 1 or not request.prefers_local
        )
        record.is_outcome_unknown |= has_lost_task or not outcome.is_definite_failure
        reason = str(outcome.failure)
        self._emit_call_ended(record, reason, outcome)
        if has_lost_task:
            reason += LOST_TASK_SUFFIX
        elif outcome.may_be_running:
            reason += "; its last attempt did not stop, and may still be running"
        if has_lost_task or outcome.is_repaired or call.needs_operator(outcome):
            return await self._wait_for_repair(call, reason, outcome.failure)
        return False

    async def _wait_for_repair(self, call: StepCall, reason: str, failure: Failure) -> bool:
        """Open an incident and apply its repair. Return whether the repair is a retry."""
        record = call.record
        while True:
            actions = [
                action
                for action in RepairAction
                if record.is_outcome_unknown or action is not RepairAction.REJECT
            ]
            repair = await self._incidents.open_incident(
                record,
                Phase.STEP,
                reason,
                failure,
                actions,
                is_committed=call.is_committed,
                validate_result=call.deserialize_result,
                result_type=call.step.signature.result_type,
            )
            if repair.action is RepairAction.RETRY:
                if not (record.is_outcome_unknown or repair.is_resumption):
                    record.renew_keys()
                record.cancel_requested = self._loop.create_future()
                return True
            if repair.action is RepairAction.RESOLVE:
                call.set_result(repair.result.encode())
            if repair.action is not RepairAction.REJECT:
                return False
            record.is_outcome_unknown = False
            self._reconciler.mark_reconciled()
            if not isinstance(call.error, Rejected):
                call.error = Rejected(
                    f"an operator confirmed that step {record.name} had no effect"
                )
            if call.position is not PivotPosition.AFTER or call.is_declared_rejection():
                return False
            reason = (
                "an operator confirmed that it had no effect, but it must succeed after the pivot"
            )

    def _build_request(self, call: StepCall) -> Request:
        record, step = call.record, call.step
        settings, saga_settings = step.settings, record.settings
        retries = [settings.retry, saga_settings.retry]
        if call.is_committed:
            retries = [saga_settings.roll_forward, *map(remove_limits, retries)]
        event = CallStarted(
            self._loop.time(),
            record.call_number,
            record.name,
            record.key,
            previous_attempts=record.attempts,
            compensation=record.compensation_spec,
            is_pivot_step=call.position is PivotPosition.PIVOT_STEP,
            confirmation=record.confirmation.name if record.confirmation else None,
            confirms=call.confirmed.call_number if call.confirmed else None,
        )
        request = build_request(
            event,
            step,
            record.args,
            timeout=settings.timeout or saga_settings.timeout,
            retries=retries,
            has_default_attempt_limit=not call.is_committed,
            task_queue=settings.task_queue or saga_settings.nested_task_queue,
            keys=(record.key, record.compensation_key),
        )
        if call.confirmed and (page := call.confirmed.saved_stack):
            request.definition, request.is_workflow = None, True
            request.saved_stack = replace(page, should_confirm=True)
        # The calls in flight share the remaining history, which may store each result twice.
        history_share = self._budget.get_remaining_bytes() // (2 * self._tasks.active_call_count)
        max_stored_size = min(
            limits.MAX_PAYLOAD_BYTES - (record.payload_size if record.has_follow_up else 0),
            max(history_share, _MIN_RESULT_BYTES),
        )
        request.policy.max_result_bytes = self._runtime.get_max_json_size(max_stored_size)
        request.prefers_local = is_local_step(step, saga_settings) and not (
            request.task_queue or record.attempts
        )
        request.is_only_call = self._tasks.has_single_call()
        return request

    def _emit_call_ended(self, record: StepRecord, error: str | None, outcome: Outcome) -> None:
        event = CallEnded(
            self._loop.time(),
            record.call_number,
            record.name,
            attempts=record.attempts,
            error=error,
            is_definite=outcome.is_foreign or (error is not None and not record.is_outcome_unknown),
        )
        self._log.emit_event(event, is_implied=error is None and not outcome.is_attached)

    def _reserve_history(self, call: StepCall, request_count: int) -> None:
        cost = request_count * (limits.CHILD_WORKFLOW_COST if call.step.is_workflow else 1)
        self._budget.set_reservation(call.record.call_number, cost, call.record.payload_size)

    def _is_compensation_pending(self, record: StepRecord) -> bool:
        return self._log.state.stack.is_pending(record.call_number)
