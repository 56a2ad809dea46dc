"""The `Runtime` of one saga in this process."""

import asyncio
import contextvars
import os
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from sagas.definitions.context import StepContext
from sagas.definitions.context_var import ContextValues, context_values
from sagas.definitions.errors import UsageError
from sagas.definitions.external_values import active_converter
from sagas.definitions.resource import ResourceValues, active_resources
from sagas.definitions.saga import SagaDefinition, SagaStep
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.serialization import Json
from sagas.definitions.signal import Signal
from sagas.definitions.status import Status
from sagas.definitions.step import Step, require_implementation
from sagas.engine.attempt import run_attempt
from sagas.engine.events import (
    Event,
    EventPublished,
    SagaClosed,
    SagaOpened,
    SavedStack,
    StackEntry,
    to_datetime,
)
from sagas.engine.execution import SagaExecution, WorkflowState
from sagas.engine.external_failures import build_external_outcome
from sagas.engine.failures import Blocked, serialize_exception
from sagas.engine.keys import KeyGenerator
from sagas.engine.runtime import ChildState, Outcome, Request
from sagas.engine.saga_run import ParentCall, SagaRun
from sagas.engine.settling import get_cancel_grace
from sagas.engine.signals import QueuesByName
from sagas.engine.update_messages import UpdateReply
from sagas.runtimes.process.activity_context import run_in_activity_context, uses_activity_api
from sagas.runtimes.process.children import ProcessChildren, Workflow
from sagas.runtimes.process.external_activities import CopyingConverter, wrap_in_activity_context
from sagas.runtimes.process.locks import ProcessLocks
from sagas.runtimes.process.loop import SagaLoop
from sagas.runtimes.process.value_recorder import ValueRecorder
from sagas.telemetry.observer import AttemptObserver, SagaObserver
from sagas.telemetry.providers import copy_trace_context

type AttemptRunner = Callable[[ProcessRuntime, Request], Awaitable[Outcome]]
type EventListener = Callable[[ProcessRuntime, Event], None]


class ProcessRuntime:
    """Starts `saga` on `loop` when it is constructed.

    Args:
        loop: The event loop of the saga body.
        saga: The saga to run.
        saga_id: The saga id, or `None` to generate one.
        args: The serialized arguments.
        resources: The open resources.
        attempt_runner: For the test kit: runs each attempt in place of `run_attempt`.
        event_listener: For the test kit: receives the events in place of telemetry.
        parent: The saga or recovery whose step or compensation this is.
        request: For a child saga, the request of `parent`.
        recovered_stack: If set, this is the recovery of that stack of `saga`, and runs no body.
    """

    def __init__(
        self,
        loop: SagaLoop,
        saga: SagaDefinition[..., Any],
        saga_id: str | None,
        args: Sequence[Json],
        resources: ResourceValues,
        attempt_runner: AttemptRunner | None = None,
        event_listener: EventListener | None = None,
        *,
        parent: Workflow | None = None,
        request: Request | None = None,
        recovered_stack: SavedStack | None = None,
    ) -> None:
        self.loop, self.definition, self.args = loop, saga, args
        self.parent, self.request = parent, request
        self.saga_name, self.seed = saga.name, os.urandom(16).hex()
        self.saga_id = saga_id or f"{saga.name}-{self.seed}"
        self.workflow_id = self.saga_id
        if recovered_stack:
            self.workflow_id = get_recovery_id(self.saga_id, recovered_stack.run_id)
        loop.workflows[self.workflow_id] = self
        self.execution: SagaExecution | None = None
        self.children, self.locks = ProcessChildren(self), ProcessLocks(self)
        self.steps: dict[str, Step[..., Any]] = {}
        """The steps called so far, whose compensations a later run or a recovery may need."""
        self.final_entries: list[StackEntry] | None = None
        """What compensates the saga once it has completed, unless no caller can have its id."""
        self.open_children: dict[ProcessRuntime, None] = {}
        """The child sagas and recoveries that it started and that have not closed."""
        owner = parent if isinstance(parent, ProcessRuntime) else None
        # `run_in_process` returns no handle, so no descendant can be read or compensated either.
        self._is_anonymous: bool = saga_id is None or bool(owner and owner._is_anonymous)
        self._resources = resources
        self.awaited_signals: dict[str, Signal[Any]] = {}
        self.values = ValueRecorder(args)
        self._attempt_runner = attempt_runner or ProcessRuntime.run_attempt
        self._event_listener = event_listener
        self._observer: SagaObserver = SagaObserver(
            saga.name, self.saga_id, self.seed, loop.time(), is_recovery=recovered_stack is not None
        )
        self.opened = asyncio.Event()
        """Set when the first run has opened, after any start delay."""
        self.publication_callbacks: list[Callable[[], object]] = []
        """Called on the host after an `Event` was published, before any further step runs."""
        self.update_tasks: dict[str, asyncio.Task[UpdateReply]] = {}
        """The updates in flight, by idempotency key."""
        self._observer.parent = owner._observer if owner else None
        self.is_page_recovery = bool(recovered_stack and recovered_stack.is_page)
        self._observer.is_page_recovery = self.is_page_recovery
        self._is_cancel_requested = False
        self._start_delay_ended = asyncio.Event()
        self._buffered_signals: defaultdict[str, list[Json]] = defaultdict(list)
        self._signal_subscribers: dict[str, Callable[[Json], None]] = {}
        self._context = contextvars.Context()
        self._context.run(_initialize_context, resources, context_values.get())
        copy_trace_context(self._context)
        main = self._recover_stack(recovered_stack) if recovered_stack else self._run_saga()
        self.task: asyncio.Task[ChildState] = loop.create_task(main, context=self._context.copy())
        if owner:
            owner.open_children[self] = None
            self.task.add_done_callback(lambda _: owner._release_child(self))

    def _release_child(self, child: ProcessRuntime) -> None:
        del self.open_children[child]
        if (
            child._is_anonymous
            and child.execution
            and not child.execution.state.status.needs_person
        ):
            child.execution = None  # Its parent needs only the result of its task.
            child.values.release_values()

    def create_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `coroutine` on the saga's loop and in its context, not in the caller's."""
        return self.loop.create_task(coroutine, context=self._context.copy())

    def start_child(self, request: Request) -> ProcessRuntime:
        assert isinstance(request.definition, SagaStep)
        saga, saga_id = request.definition.saga, request.event.child_id
        saga = self.loop.resolve_saga(saga) if self.loop.resolve_saga else saga
        return self._start_related_saga(saga, saga_id, request.args, parent=self, request=request)

    def start_recovery(self, stack: SavedStack, parent: Workflow | None) -> ProcessRuntime:
        """Start the recovery of `stack`, which this saga saved."""
        recovery = self._start_related_saga(
            self.definition, self.saga_id, [], parent=parent, recovered_stack=stack
        )
        recovery.steps = self.steps
        return recovery

    def _start_related_saga(
        self,
        saga: SagaDefinition[..., Any],
        saga_id: str | None,
        args: Sequence[Json],
        **options: Any,
    ) -> ProcessRuntime:
        shared = (self._resources, self._attempt_runner, self._event_listener)
        return ProcessRuntime(self.loop, saga, saga_id, args, *shared, **options)

    async def run_attempt(self, request: Request, fn: Callable[..., Any] | None = None) -> Outcome:
        """Run one attempt on the host loop. `fn` replaces the definition's function."""
        definition, policy = request.definition, request.policy
        assert definition
        if request.is_external and fn is None:
            assert isinstance(definition, Step)
            try:
                require_implementation(definition)
            except UsageError as usage_error:
                return Outcome(failure=serialize_exception(usage_error), is_non_retryable=True)
            fn = wrap_in_activity_context(definition)
        context = StepContext(
            policy.key,
            policy.compensation_key,
            self.saga_id,
            policy.previous_attempts + 1,
            definition.name,
            undoing=not isinstance(definition, Step),
        )
        invoke = partial(run_attempt, definition, request.args, policy, context, 0, fn)
        if uses_activity_api(definition):
            invoke = partial(run_in_activity_context, invoke, context, policy.progress)
        if self._event_listener:
            outcome, error = await invoke()
        else:
            with AttemptObserver(self.saga_name, request.event, context) as observer:
                outcome, error = await invoke()
                observer.record_outcome(outcome, error)
        # A mock may raise `Rejected` directly. Other errors are classified as on Temporal.
        if request.is_external and outcome.failure and not outcome.failure.is_rejection:
            classified = build_external_outcome(
                request,
                str(getattr(error, "type", None) or outcome.failure.type),
                str(getattr(error, "message", outcome.failure.message)),
                is_non_retryable=getattr(error, "non_retryable", False) or error is None,
                retry_delay=None if outcome.failure.is_deferral else outcome.failure.retry_delay,
            )
            return replace(classified, progress=outcome.progress)
        return outcome

    def cancel_saga(self) -> None:
        self._is_cancel_requested = True
        if self.execution:
            self.loop.call_soon(self.execution.cancel_saga)
        else:
            self.loop.call_soon(self._start_delay_ended.set)

    def is_waiting(self) -> bool:
        """Return whether the saga is open and has no step call in flight."""
        execution = self.execution
        return bool(execution and not execution.has_active_calls() and not self.task.done())

    def send_signal(self, name: str, data: Json) -> None:
        self._signal_subscribers.get(name, self._buffered_signals[name].append)(data)

    async def _run_saga(self) -> ChildState:
        if delay := self.definition.request_options.get("start_delay"):
            timer = self.loop.call_later(delay, self._start_delay_ended.set)
            await self._start_delay_ended.wait()
            timer.cancel()
        args, state, parent_call = self.args, None, None
        if request := self.request:
            has_compensation = request.event.compensation is not None
            parent_call = ParentCall(has_compensation, request.policy.max_result_bytes)
        signal_queues: QueuesByName = {}
        while True:
            workflow_state = WorkflowState(KeyGenerator(self.seed), signal_queues)
            self.execution = SagaExecution(self, self.definition.settings, None, workflow_state)
            run = SagaRun(
                self, self.execution, self.definition, args, self.loop.time(), state, parent_call
            )
            run.keeps_final_entries = not self._is_anonymous
            result = await run.execute(partial(self._call_continued_body, run) if state else None)
            self.execution.cancel_deadline()  # This loop outlives the saga.
            if run.next_run is None:
                self.final_entries = run.final_entries
                return ChildState(result.status, run.result.decode(), result.cause, run.saved_stack)
            (args, state), self.seed = run.next_run, os.urandom(16).hex()
            self.values.begin_run({entry.call_number for entry in state.stack.entries or ()})
            self._observer.begin_continued_run(state.requested_at, is_pivoted=state.is_pivoted)

    async def _call_continued_body(self, run: SagaRun) -> None:
        await self.loop.yield_to_host()  # Runs that never wait would otherwise starve the host.
        await run.call_body()

    async def _recover_stack(self, stack: SavedStack) -> ChildState:
        self.execution = SagaExecution(self, replace(self.definition.settings, deadline=None))
        parent_id = self.parent.saga_id if self.parent else None
        result = await self.execution.restorer.recover_saved_stack(stack, parent_id)
        is_compensated = result.status is Status.COMPENSATED
        return ChildState(Status.COMPLETED if is_compensated else result.status, cause=result.cause)

    async def execute_request(
        self, request: Request, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        loop, step = self.loop, request.definition
        if isinstance(step, Step) and not isinstance(step, SagaStep):
            self.steps[step.name] = step
        # Any other workflow needs a server, so it runs as an attempt, which a test can mock.
        if request.is_workflow and not request.is_external:
            assert self.execution
            return await self.execution.execute_workflow_request(request, cancel_requested)
        outcome_future: asyncio.Future[Outcome] = loop.create_future()
        host_tasks: list[asyncio.Task[None]] = []

        async def run_on_host() -> None:
            attempts = 0
            try:
                if cancel_requested.done() or loop.is_evicting:
                    raise asyncio.CancelledError
                attempts = 1
                outcome = await self._attempt_runner(self, request)
            except asyncio.CancelledError:
                failure = serialize_exception(asyncio.CancelledError())
                outcome = Outcome(None, failure, attempts, is_non_retryable=True)
            except BaseException as error:
                outcome = Outcome(failure=serialize_exception(error), is_non_retryable=True)
                raise
            finally:
                loop.end_attempt()
                if not outcome_future.done():
                    outcome_future.set_result(outcome)

        def start_host_task() -> None:
            context = self._context.copy()
            context.run(context_values.set, request.event.context)
            task = asyncio.Task(run_on_host(), loop=loop.host, context=context, eager_start=True)
            host_tasks.append(task)

        def cancel_host_task() -> None:
            if host_tasks[0].cancel():
                # An attempt in `sleep_virtual` must resume before any more time is skipped.
                loop.begin_attempt()
                loop.host.call_soon(loop.end_attempt)

        def start_grace_period(_: object) -> None:
            grace = get_cancel_grace(request.event) if host_tasks else 0
            if grace and not loop.is_evicting:
                timer = loop.call_later(grace, loop.call_on_host, cancel_host_task)
                outcome_future.add_done_callback(lambda _: timer.cancel())
            else:
                loop.call_on_host(cancel_host_task)

        loop.begin_attempt()
        loop.call_on_host(start_host_task)
        cancel_requested.add_done_callback(start_grace_period)
        try:
            self.values.record_request(request)
            outcome = await outcome_future
            self.values.record_outcome(request, outcome)
            return outcome
        except asyncio.CancelledError:
            loop.call_on_host(cancel_host_task)
            raise
        finally:
            cancel_requested.remove_done_callback(start_grace_period)

    def record_event(self, event: Event, is_implied: bool) -> None:
        if self.loop.is_evicting:
            return
        self.values.record_event(event)
        if self._event_listener:
            self._event_listener(self, event)
        else:
            self._observer.record_event(event, is_replaying=False)
        if type(event) is SagaOpened:
            self.opened.set()
        elif type(event) is EventPublished:
            for callback in self.publication_callbacks:
                self.loop.call_on_host(callback)
        if self.execution and isinstance(event, SagaClosed):
            self.execution.release_values()

    def get_stored_size(self, values: Sequence[Json]) -> int:
        return sum(map(len, values))

    def get_max_json_size(self, stored_size: int) -> int:
        return stored_size

    def log_warning(self, message: str) -> None:
        self._observer.log_warning(message)

    def bind_to_sandbox[F: Callable[..., Any]](self, fn: F) -> F:
        return fn

    async def sleep(self, seconds: float, summary: str) -> None:
        await asyncio.sleep(seconds)

    async def wait_until_idle(self) -> None:
        await self.loop.create_idle_future()

    def subscribe_to_signal(self, signal: Signal[Any], deliver: Callable[[Json], None]) -> None:
        self.awaited_signals[signal.name], self._signal_subscribers[signal.name] = signal, deliver
        for data in self._buffered_signals.pop(signal.name, ()):
            deliver(data)

    def get_current_time(self) -> datetime:
        return to_datetime(self.loop.time())

    def generate_uuid(self) -> uuid.UUID:
        return uuid.uuid4()

    def is_patched(self, patch_id: str) -> bool:
        return True

    def uses_rule(self, rule: str) -> bool:
        return True

    def is_cancel_requested(self) -> bool:
        return self._is_cancel_requested

    def is_evicting(self) -> bool:
        return self.loop.is_evicting

    def should_fail_task(self, error: BaseException) -> bool:
        return isinstance(error, Blocked)


def _initialize_context(resources: ResourceValues, values: ContextValues | None) -> None:
    """As on Temporal, the saga inherits only these and the trace context from its caller."""
    context_values.set(values)
    active_converter.set(CopyingConverter())
    active_resources.set(resources)
