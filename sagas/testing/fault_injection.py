"""One run of a scenario under one schedule of injected faults."""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sagas.client.handle import Handle
from sagas.client.process_handle import ProcessHandle
from sagas.client.saga import Saga
from sagas.definitions.context import StepContext, current, running_step
from sagas.definitions.errors import Rejected
from sagas.definitions.report import Incident, Phase, Report
from sagas.definitions.resource import active_resources
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.serialization import Json
from sagas.definitions.status import ROLLED_BACK
from sagas.definitions.step import ActivityDefinition, Step
from sagas.engine.child_incidents import get_original_incident_id
from sagas.engine.events import (
    CallEnded,
    CallStarted,
    Event,
    PivotPassed,
    RollbackStarted,
    SagaClosed,
    SagaOpened,
)
from sagas.engine.runtime import Outcome, Request
from sagas.runtimes.process.runtime import ProcessRuntime
from sagas.testing.calls import Call
from sagas.testing.descendants import find_last_attempt, format_prefix, get_root, walk_ancestors
from sagas.testing.faults import Fault, FaultKind, LostReply, OutOfRetries, get_attempt_fault_kinds
from sagas.testing.harness import Harness
from sagas.testing.mocks import AsyncCallback
from sagas.testing.rejections import RejectionFinder
from sagas.testing.saga_doubles import SagaBodyStep

# Faults are injected only at the first attempts of a call and the first waits of a run. Later
# retries and later iterations of a polling loop repeat the same code paths.
_MAX_FAULTED_ATTEMPTS = 2
_MAX_FAULTED_WAITS = 20
# Seconds of real time for a background task of the scenario to send a signal that a saga awaits.
_SIGNAL_WAIT_TIMEOUT = 2.0


@dataclass(frozen=True, slots=True)
class InjectionPoint:
    """A fault that a run reached but did not inject, and that another schedule can include."""

    fault_label: str
    branch_key: object
    """A value that distinguishes occurrences of the same label on different code paths."""
    is_retry: bool = False


@dataclass(slots=True)
class _DelayedRequest:
    """The request of a `late action` fault, which is still in flight after its timeout."""

    call: Call
    call_number: int
    context: StepContext
    run_action: AsyncCallback
    has_settle_delay: bool


class FaultInjectionRun(Harness):
    """The harness that `explore` passes to a scenario. It injects the faults of one schedule."""

    def __init__(self, schedule: Collection[str], rejection_finder: RejectionFinder) -> None:
        super().__init__()
        self.pending_faults = list(schedule)
        """The labels in the schedule that have not been injected yet."""
        self.candidate_points: list[InjectionPoint] = []
        """The points reached after the last fault of the schedule, which can extend it."""
        self.skipped_points: list[InjectionPoint] = []
        """The points reached while `pending_faults` was not empty."""
        self.timeline: list[Call | str] = []
        self.handles: list[ProcessHandle[Any]] = []
        self.runtimes: dict[ProcessRuntime, None] = {}
        """Every saga, child saga and recovery, in order of start time."""
        self.started_compensations: set[str] = set()
        self.prefixes_by_call_id: dict[int, str] = {}
        self._faulted_runtimes: set[ProcessRuntime] = set()
        """The sagas that had a fault injected, and their ancestors."""
        self.faults_by_call_id: dict[int, Fault] = {}
        """The injected faults by `id(call)`, because calls with the same name compare equal."""
        self._rejection_finder = rejection_finder
        self._call_ordinals: dict[str, dict[str, int]] = {}
        """For each step or compensation name, the 1-based ordinal of each idempotency key."""
        self._attempt_counts: Counter[tuple[str, str]] = Counter()
        self._wait_count = 0
        self._last_step_call: Call | None = None
        self._fault_kinds_by_key: dict[str, FaultKind] = {}
        self._delayed_requests: dict[str, _DelayedRequest] = {}
        self._loop.before_skip = self._inject_wait_fault

    async def finish_saga(self, handle: ProcessHandle[Any]) -> Report:
        """Run the saga of `handle` until it cannot progress, and return its report.

        An incident that an injected fault caused is retried, as an operator would retry it.
        """
        while True:
            await self._loop.run_until(lambda: handle.is_halted() or self._loop.is_idle, math.inf)
            if not handle.is_halted():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SIGNAL_WAIT_TIMEOUT):
                        await self._loop.run_until(
                            lambda: not self._loop.is_idle or handle.is_halted()
                        )
                    continue
            await self._loop.run_until(lambda: not self._loop.running_attempt_count)
            report = await handle.report()
            if not await self._retry_injected_incident(handle, report):
                return report

    def bind_resources(self) -> AbstractContextManager[object]:
        """Return a context manager in which `Resource.get()` returns this run's values."""
        return active_resources.set(self._resources.values)

    async def deliver_all_requests(self) -> None:
        """Deliver every delayed request that is still in flight."""
        for key in list(self._delayed_requests):
            await self._deliver_request(key)

    def list_declared_actions(self, handle: ProcessHandle[Any]) -> list[ActivityDefinition]:
        """Return the steps and compensations that the saga of `handle` could run."""
        return self._mock_registry.list_reachable_actions(handle.runtime.definition)

    async def _retry_injected_incident(self, handle: ProcessHandle[Any], report: Report) -> bool:
        """Retry the first incident that an injected fault caused. Return whether one exists."""
        for incident in report.incidents:
            if self._is_injected(handle, incident):
                self.timeline.append(f"the saga is STUCK; an operator retries {incident.name}")
                await handle.retry(incident=incident.id, reason="the injected fault was transient")
                return True
        return False

    def _is_injected(self, handle: ProcessHandle[Any], incident: Incident) -> bool:
        workflows, saga = self._loop.workflows, handle.runtime
        owner = workflows.get(incident.child or get_recovery_id(saga.saga_id, saga.seed), saga)
        opened = owner.execution.state.open_incidents.get(get_original_incident_id(incident.id))
        if opened is None:
            return False
        if call := find_last_attempt(self.calls, owner, opened.call_number, opened.phase):
            return call.injected and id(call) in self.faults_by_call_id
        # A child saga that must succeed, because it is or follows the pivot, has rolled back.
        steps = owner.execution.build_report().steps
        child = workflows.get(next((s.child for s in steps if s.call == opened.call_number), ""))
        is_faulted = opened.phase is Phase.STEP and child in self._faulted_runtimes
        return bool(is_faulted and child and child.execution.state.status in ROLLED_BACK)

    def _create_saga[R](
        self, saga: Saga[..., R], saga_id: str, serialized_args: Sequence[Json]
    ) -> Handle[R]:
        runtime = ProcessRuntime(
            self._loop,
            saga,
            saga_id,
            serialized_args,
            self._resources.values,
            self._run_attempt_with_faults,
            event_listener=self._handle_event,
        )
        self.handles.append(handle := ProcessHandle(saga, runtime))
        return handle

    def _handle_event(self, runtime: ProcessRuntime, event: Event) -> None:
        """Update the timeline, and deliver a delayed request once its compensation succeeds."""
        match event:
            case SagaOpened():
                self.runtimes[runtime] = None
            case CallStarted(phase=Phase.COMPENSATION):
                self.started_compensations.add(event.name)
            case PivotPassed():
                self.timeline.append(f"{format_prefix(runtime)}the pivot is passed")
            case RollbackStarted() if not runtime.is_page_recovery:
                self.timeline.append(f"{format_prefix(runtime)}the rollback begins: {event.cause}")
            case SagaClosed(is_continued=True):
                self.timeline.append(f"{format_prefix(runtime)}the saga continues as new")
            case SagaClosed() if runtime.parent and not runtime.is_page_recovery:
                self.timeline.append(f"{format_prefix(runtime)}the child saga is {event.status}")
            case CallEnded(phase=Phase.COMPENSATION, error=None) if (
                self._delayed_requests and runtime.execution
            ):
                key = runtime.execution.get_call_key(event.call_number)
                if key in self._delayed_requests:
                    self._loop.call_on_host(partial(self._schedule_delivery, key))

    async def _run_attempt_with_faults(self, runtime: ProcessRuntime, request: Request) -> Outcome:
        middleware = partial(self._inject_attempt_fault, runtime, request)
        return await self._run_attempt(runtime, request, middleware)

    async def _inject_attempt_fault(
        self, runtime: ProcessRuntime, request: Request, call: Call, run_action: AsyncCallback
    ) -> Any:
        """Run the attempt `call` with the fault that the schedule has for it, if any."""
        # `settle=` is the maximum time that a request stays in flight. The compensation starts
        # after that delay, so the delayed request of its step must be delivered first.
        due_keys = [
            key
            for key, delayed in self._delayed_requests.items()
            if delayed.has_settle_delay
            and (delayed.call.saga_id, delayed.call_number)
            == (call.saga_id, request.event.call_number)
        ]
        for key in due_keys:
            await self._deliver_request(key)
        self.timeline.append(call)
        self.prefixes_by_call_id[id(call)] = format_prefix(runtime)
        fault = self._select_attempt_fault(runtime, request, call)
        if fault is None:
            return await run_action()
        self.faults_by_call_id[id(call)] = fault
        self._faulted_runtimes.update(walk_ancestors(runtime))
        if fault.kind in (FaultKind.CANCEL, FaultKind.DEADLINE):
            try:
                return await run_action()
            finally:
                self._interrupt_saga(runtime, fault.kind)
        if fault.kind is FaultKind.DUPLICATE:
            return await self._run_action_twice(call, run_action)
        if fault.kind in (FaultKind.LOST_REPLY, FaultKind.TIMEOUT):
            with suppress(Rejected):
                await run_action()
        if fault.kind is FaultKind.LATE_ACTION:
            assert request.event.compensation
            has_settle_delay = bool(request.event.compensation.settle_seconds)
            self._delayed_requests[call.key] = _DelayedRequest(
                call, request.event.call_number, current(), run_action, has_settle_delay
            )
        if fault.kind in (FaultKind.TIMEOUT, FaultKind.LATE_ACTION):
            await self._loop.sleep_virtual(request.policy.timeout)
        call.injected = True
        if fault.rejection is not None:
            raise fault.rejection.with_traceback(None)
        raise (LostReply if fault.kind is FaultKind.LOST_REPLY else OutOfRetries)(str(fault))

    async def _run_action_twice(self, call: Call, run_action: AsyncCallback) -> Any:
        await run_action()
        try:
            with running_step.set(replace(current(), attempt=call.attempt + 1)):
                return await run_action()
        except Rejected as rejection:
            # The first delivery took effect, so this rejection is not a definite failure.
            raise OutOfRetries(f"the duplicate delivery was rejected: {rejection!r}") from rejection

    def _schedule_delivery(self, key: str) -> None:
        # The delivery counts as a running attempt, so that the virtual clock does not skip past it.
        self._loop.begin_attempt()
        delivery_task = self._loop.host.create_task(self._deliver_request(key))
        delivery_task.add_done_callback(lambda _: self._loop.end_attempt())

    async def _deliver_request(self, key: str) -> None:
        """Run the delayed request with idempotency key `key`, unless it was already delivered."""
        if delayed := self._delayed_requests.pop(key, None):
            message = f"the delayed request of {delayed.call.name} is delivered"
            with running_step.set(delayed.context), self.bind_resources():
                try:
                    await delayed.run_action()
                except Exception as error:
                    self.timeline.append(f"{message}, and raises {error!r}")
                else:
                    self.timeline.append(message)

    def _interrupt_saga(self, runtime: ProcessRuntime, fault_kind: FaultKind) -> None:
        """Cancel the outermost saga, or expire the nearest deadline, according to `fault_kind`."""
        self._faulted_runtimes.update(walk_ancestors(runtime))
        if fault_kind is FaultKind.CANCEL:
            get_root(runtime).cancel_saga()
        elif (owner := _find_deadline_owner(runtime)) and owner.execution:
            self._loop.call_soon(owner.execution.expire_saga)

    def _select_attempt_fault(
        self, runtime: ProcessRuntime, request: Request, call: Call
    ) -> Fault | None:
        """Count the attempt `call`, and return the fault that the schedule has for it, if any."""
        ordinals = self._call_ordinals.setdefault(call.name, {})
        ordinal = ordinals.setdefault(call.key, len(ordinals) + 1)
        self._attempt_counts[call.name, call.key] += 1
        attempt = self._attempt_counts[call.name, call.key]
        branch_key: object
        if call.is_undo:
            # The code path of a compensation depends on whether its step took effect, and on
            # whether it receives a result.
            branch_key = (self._fault_kinds_by_key.get(call.key), call.args[0] is None)
        else:
            branch_key = self._step_branch_key
            self._last_step_call = call
        if attempt > _MAX_FAULTED_ATTEMPTS:
            return None
        location = call.name
        if ordinal > 1:
            location += f" #{ordinal}"
        if attempt > 1:
            location += f" (attempt {attempt})"
        fault_kinds = (*get_attempt_fault_kinds(request), *_get_interrupt_fault_kinds(runtime))
        faults = [Fault(fault_kind, location) for fault_kind in fault_kinds]
        if isinstance(request.definition, Step) and request.event.phase is Phase.STEP:
            is_double = isinstance(request.definition, SagaBodyStep)
            caller = runtime.parent if is_double and runtime.parent else runtime
            errors = self._rejection_finder.find_rejections(request.definition, caller.definition)
            faults[:0] = [Fault(FaultKind.REJECTION, location, error) for error in errors]
        fault = self._select_fault(faults, branch_key, is_retry=attempt > 1)
        if (
            fault
            and fault.kind in (FaultKind.FAILURE, FaultKind.TIMEOUT, FaultKind.LATE_ACTION)
            and not call.is_undo
        ):
            self._fault_kinds_by_key[call.key] = fault.kind
        return fault

    def _inject_wait_fault(self) -> None:
        """Before the virtual clock skips, interrupt a waiting saga if the schedule requires it."""
        waiting_runtimes = [runtime for runtime in self.runtimes if runtime.is_waiting()]
        if waiting_runtimes and self._wait_count < _MAX_FAULTED_WAITS:
            self._wait_count += 1
            runtime = waiting_runtimes[-1]
            faults = [
                Fault(fault_kind, f"wait #{self._wait_count}")
                for fault_kind in _get_interrupt_fault_kinds(runtime)
            ]
            if fault := self._select_fault(faults, self._step_branch_key):
                self.timeline.append(fault.annotation)
                self._interrupt_saga(runtime, fault.kind)

    @property
    def _step_branch_key(self) -> object:
        """The name and the error type of the previous step attempt, which identify a code path."""
        call = self._last_step_call
        return call and (call.name, type(call.error))

    def _select_fault(
        self, faults: list[Fault], branch_key: object, is_retry: bool = False
    ) -> Fault | None:
        """Consume and return the first of `faults` that is pending in the schedule.

        If none is pending, record all of `faults` as injection points and return `None`.
        """
        for fault in faults if self.pending_faults else ():
            if str(fault) in self.pending_faults:
                self.pending_faults.remove(str(fault))
                self.candidate_points.clear()
                return fault
        points = self.skipped_points if self.pending_faults else self.candidate_points
        points += [InjectionPoint(str(fault), branch_key, is_retry) for fault in faults]
        return None


def _get_interrupt_fault_kinds(runtime: ProcessRuntime) -> list[FaultKind]:
    """Return which of `CANCEL` and `DEADLINE` apply. Neither affects a rollback in progress."""
    execution = runtime.execution
    if execution is None or execution.is_unwinding:
        return []
    if _find_deadline_owner(runtime):
        return [FaultKind.CANCEL, FaultKind.DEADLINE]
    return [FaultKind.CANCEL]


def _find_deadline_owner(runtime: ProcessRuntime) -> ProcessRuntime | None:
    owners = (owner for owner in walk_ancestors(runtime) if owner.definition.settings.deadline)
    return next(owners, None)
