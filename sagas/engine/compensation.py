"""Runs compensations, in reverse order of their steps, until each succeeds or is repaired."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from sagas.definitions.report import Phase, RepairAction
from sagas.engine.call_policy import DEFAULT_TIMEOUT, CallPolicy
from sagas.engine.cancellation import set_result_if_pending, sleep_unless_cancelled
from sagas.engine.dispatcher import Dispatcher, build_request
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallEnded, CallStarted
from sagas.engine.incidents import IncidentManager
from sagas.engine.inline_compensation import InlineCompensation
from sagas.engine.keys import derive_retry_key
from sagas.engine.lifecycle import Lifecycle
from sagas.engine.limits import MAX_IN_FLIGHT, HistoryBudget
from sagas.engine.reconciliation import Reconciler
from sagas.engine.runtime import Outcome, Request, Runtime
from sagas.engine.scope import Scope, StepRecord
from sagas.engine.settling import get_settle_delay
from sagas.engine.signals import SignalQueues
from sagas.engine.step_call import is_local_step
from sagas.engine.task_tracker import TaskTracker


@dataclass(eq=False)
class Compensator:
    _runtime: Runtime
    _log: EventLog
    _tasks: TaskTracker
    _budget: HistoryBudget
    _lifecycle: Lifecycle
    _dispatcher: Dispatcher
    _signals: SignalQueues
    _incidents: IncidentManager
    _reconciler: Reconciler
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    async def compensate_scope(self, scope: Scope) -> None:
        """Wait for the steps of `scope`, which must be unwinding, then compensate them."""
        for record in scope.records:
            if record.step_task:
                await record.step_task
        if self._lifecycle.is_pivoted:
            return
        # Compensations that have already started still constrain the order of the others.
        is_pending = self._log.state.stack.is_pending
        records = [
            record
            for record in scope.records
            if is_pending(record.call_number) or record.compensation_task
        ]
        await self._start_in_order(records)
        for record in records:
            await self.start_compensation(record)

    def start_compensation(self, record: StepRecord) -> asyncio.Task[None]:
        """Return the task that compensates `record`, creating it on the first call."""
        if record.compensation_task is None:
            record.dependents_unblocked = unblocked = self._loop.create_future()
            record.compensation_task = record.context.run(
                self._tasks.create_task, self._run_compensation(record)
            )
            record.compensation_task.add_done_callback(lambda _: set_result_if_pending(unblocked))
        return record.compensation_task

    async def _start_in_order(self, records: list[StepRecord]) -> None:
        """Compensate X after every Y that started after X finished. Others run concurrently."""
        blocking = sorted(records, key=lambda record: record.start_order)
        unstarted = sorted(records, key=lambda record: record.finish_order)
        unblocked_queue: asyncio.Queue[StepRecord] = asyncio.Queue()
        unblocked: set[StepRecord] = set()

        def enqueue_record(record: StepRecord, _: object) -> None:
            unblocked_queue.put_nowait(record)

        while blocking:
            while unstarted and unstarted[-1].finish_order > blocking[-1].start_order:
                if len(records) - len(unstarted) - len(unblocked) >= MAX_IN_FLIGHT:
                    break
                record = unstarted.pop()
                self.start_compensation(record)
                assert record.dependents_unblocked
                record.dependents_unblocked.add_done_callback(partial(enqueue_record, record))
            unblocked.add(await unblocked_queue.get())
            while blocking and blocking[-1] in unblocked:
                blocking.pop()

    async def _run_compensation(self, record: StepRecord) -> None:
        spec, number, get_time = record.compensation_spec, record.call_number, self._loop.time
        assert spec
        assert record.dependents_unblocked
        abort_requested = self._tasks.abort_requested
        await self._reconciler.check_before_compensation()
        if delay := get_settle_delay(self._runtime, record, get_time()):
            summary = f"settle delay of {record.name}"
            await sleep_unless_cancelled(self._runtime, delay, summary, abort_requested)
        attempts, may_have_applied = 0, False
        while not abort_requested.done():
            started = CallStarted(
                get_time(), number, spec.name, record.compensation_key, Phase.COMPENSATION, attempts
            )
            execute = self._execute_inline if spec.is_inline else self._execute_activity
            if record.is_workflow_compensation:
                execute = self._execute_recovery
            outcome = await execute(record, started)
            attempts += outcome.attempts
            may_have_applied = may_have_applied or not outcome.is_definite_failure
            if outcome.is_local and not may_have_applied:
                may_have_applied = await self._reconciler.has_lost_task()
            error = str(outcome.failure) if outcome.failure else None
            ended = CallEnded(get_time(), number, spec.name, Phase.COMPENSATION, attempts, error)
            self._log.emit_event(
                ended, is_implied=not (error or spec.is_inline or outcome.is_attached)
            )
            if error is None:
                break
            if record.settings.keep_compensating:
                set_result_if_pending(record.dependents_unblocked)
            actions = [RepairAction.RETRY, RepairAction.RESOLVE, RepairAction.ABANDON]
            repair = await self._incidents.open_incident(
                record, Phase.COMPENSATION, error, outcome.failure, actions
            )
            if repair.action is not RepairAction.RETRY:
                break
            if not (may_have_applied or spec.is_inline or repair.is_resumption):
                record.compensation_key = derive_retry_key(record.compensation_key)
        self._budget.release_reservation(number)

    async def _execute_inline(self, record: StepRecord, event: CallStarted) -> Outcome:
        self._log.emit_event(event)
        inline = InlineCompensation(
            self._runtime, self._tasks, self._dispatcher, self._signals, record
        )
        outcome = await inline.run_function(event.name)
        # The function may have caught the failure of a step that an operator's repair stopped.
        repaired_failure = self._dispatcher.active_calls.get_repaired_failure(record.call_number)
        outcome.failure = outcome.failure or repaired_failure
        return outcome

    async def _execute_recovery(self, record: StepRecord, event: CallStarted) -> Outcome:
        assert record.compensation_spec
        event.child_id = record.compensation_spec.child_id
        request = Request(event, None, [], CallPolicy(record.key, record.compensation_key))
        request.task_queue, request.saved_stack = (
            record.compensation_spec.task_queue,
            record.saved_stack,
        )
        request.is_workflow = True
        return await self._dispatcher.dispatch_request(request, self._tasks.abort_requested)

    async def _execute_activity(self, record: StepRecord, event: CallStarted) -> Outcome:
        assert record.compensation_spec
        compensation = record.compensation
        settings = compensation.settings if compensation else None
        # The minimum keeps a step's short timeout from making its compensation impossible.
        step_timeout = compensation.step.settings.timeout if compensation else None
        inherited_timeout = max(step_timeout or record.settings.timeout or 0, DEFAULT_TIMEOUT)
        request = build_request(
            event,
            compensation,
            record.compensation_args,
            timeout=(settings.timeout if settings else None) or inherited_timeout,
            retries=[settings.retry if settings else None, record.settings.compensation_retry],
            has_default_attempt_limit=False,
            task_queue=record.compensation_spec.task_queue,
            keys=(record.key, record.compensation_key),
        )
        # A compensation that declares a heartbeat or a long timeout is not short.
        request.prefers_local = (
            compensation is not None
            and self._lifecycle.is_rolling_back
            and is_local_step(compensation.step, record.settings)
            and not (request.task_queue or event.previous_attempts)
            and not compensation.settings.heartbeat_timeout
            and request.policy.timeout <= DEFAULT_TIMEOUT
        )
        return await self._dispatcher.dispatch_request(request, self._tasks.abort_requested)
