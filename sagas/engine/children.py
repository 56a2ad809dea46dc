"""Runs child sagas and child workflows as steps, and recoveries as their compensations.

A child saga returns its compensation stack with its result, so its parent needs the child's
history only if the child closed without a result.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sagas.definitions.errors import Conflict
from sagas.definitions.report import Phase
from sagas.definitions.saga import SagaStep
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.serialization import NULL
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.engine.cancellation import sleep_unless_cancelled, wait_for_first
from sagas.engine.child_incidents import ChildIncidents
from sagas.engine.divergence import find_changed_parameters
from sagas.engine.external_failures import build_external_outcome
from sagas.engine.failures import ChildFailed, Failure, serialize_exception
from sagas.engine.runtime import ChildHandle, ChildState, Outcome, Request, Runtime
from sagas.engine.stall_monitor import StallMonitor

_MIN_POLL_DELAY, _MAX_POLL_DELAY = 0.2, 3_600.0
_MAX_FULL_RATE_POLLERS = 10
_CANCELLED = serialize_exception(asyncio.CancelledError())
_ABANDONED = ChildState(Status.RUNNING)


class ChildExecutor:
    """`abort_requested` ends every wait: an abandoned saga leaves its children to themselves."""

    def __init__(
        self,
        runtime: Runtime,
        incidents: ChildIncidents,
        stalls: StallMonitor,
        abort_requested: asyncio.Future[None],
    ) -> None:
        self._runtime, self._incidents, self._abort_requested = runtime, incidents, abort_requested
        self._stalls, self._poller_count = stalls, 0

    async def execute_request(
        self, request: Request, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        if cancel_requested.done():
            return Outcome(failure=_CANCELLED, attempts=0, is_non_retryable=True)
        try:
            if request.event.phase is Phase.COMPENSATION or request.saved_stack:
                return await self._compensate_child(request)
            if isinstance(request.definition, SagaStep):  # A saga is listed by itself.
                return await self._run_child(request, cancel_requested)
            event, find_stall = request.event, partial(self._find_stall, request)
            async with self._stalls.monitor_wait(event.call_number, event.name, find_stall):
                return await self._run_child(request, cancel_requested)
        finally:
            if not self._runtime.is_evicting():
                self._incidents.end_call(request.event)

    async def _find_stall(self, request: Request) -> Failure | None:
        state = await self._runtime.children.inspect_child(request, should_cancel=False)
        return state.cause if state.status is Status.RUNNING else None

    async def _run_child(self, request: Request, cancel_requested: asyncio.Future[None]) -> Outcome:
        children, is_saga = self._runtime.children, isinstance(request.definition, SagaStep)
        child_id = request.event.child_id
        assert child_id
        self._incidents.begin_call(child_id, request.event)
        handle = await children.start_child(request, replaces_run=not is_saga)
        if handle is None and request.event.previous_attempts and not cancel_requested.done():
            # An operator's retry. The run that rolled back has left nothing that could be repeated.
            existing = await children.inspect_child(request, should_cancel=False)
            if existing.status in ROLLED_BACK and existing.parent_id == self._runtime.saga_id:
                handle = await children.start_child(request, replaces_run=True)
        if state := await self._wait_for_close(handle, cancel_requested):
            return _build_step_outcome(request, state)

        async def inspect_child() -> ChildState:
            is_cancelled = cancel_requested.done()
            state = await children.inspect_child(request, should_cancel=is_cancelled)
            conflict = _find_conflict(request, state)
            if conflict or (is_cancelled and _is_foreign(request, state)):
                cause = conflict or _CANCELLED
                return ChildState(Status.COMPENSATED, cause=cause)
            return replace(state, incident=None) if _is_foreign(request, state) else state

        state = await self._poll_until_closed(request, inspect_child, cancel_requested)
        if not is_saga and state.status is Status.INTERRUPTED and _was_terminated(state):
            # It stopped with the run that this one resumes, as an activity's attempt does.
            delay, summary = request.event.orphan_timeout, f"restart {request.event.name}"
            await sleep_unless_cancelled(self._runtime, delay, summary, cancel_requested)
            if not cancel_requested.done():
                outcome = await self._run_child(request, cancel_requested)
                return replace(outcome, attempts=outcome.attempts + 1, was_interrupted=True)
        if state.is_superseded and not cancel_requested.done():
            handle = await children.start_child(request, replaces_run=True)
            if closed := await self._wait_for_close(handle, cancel_requested):
                return _build_step_outcome(request, closed)
            state = await self._poll_until_closed(request, inspect_child, cancel_requested)
        outcome = _build_step_outcome(request, state)
        outcome.is_attached, outcome.is_foreign = True, _is_foreign(request, state)
        if outcome.is_foreign:
            outcome.saved_stack = None
            outcome.failure = outcome.failure and replace(outcome.failure, has_no_effect=True)
        return outcome

    async def _compensate_child(self, request: Request) -> Outcome:
        children, stack = self._runtime.children, request.saved_stack
        if stack is None:
            child_id = request.event.child_id
            assert child_id
            self._incidents.begin_call(child_id, request.event)

            async def cancel_child() -> ChildState:
                state = await children.inspect_child(request, should_cancel=True)
                return ChildState(Status.COMPENSATED) if _is_foreign(request, state) else state

            state = await self._poll_until_closed(request, cancel_child, self._abort_requested)
            if state.status in ROLLED_BACK:
                return Outcome(is_attached=True)
            if (stack := state.saved_stack) is None:
                return _build_unknown_outcome(f"child saga {child_id!r}", state)
            request.saved_stack = stack
        recovery_id = get_recovery_id(stack.saga_id, stack.run_id)
        self._incidents.begin_call(recovery_id, request.event)
        reported = await self._wait_for_close(await children.start_recovery(request, stack), None)
        state = reported or await self._poll_until_closed(
            request, partial(children.inspect_recovery, stack), self._abort_requested
        )
        if state.status is Status.COMPLETED:
            return Outcome(NULL, is_attached=reported is None)
        subject = "earlier steps" if stack.is_page else f"child saga {stack.saga_id!r}"
        action = "confirmation" if stack.should_confirm else "compensation"
        return _build_unknown_outcome(f"the {action} of {subject}", state)

    async def _wait_for_close(
        self, handle: ChildHandle | None, cancel_requested: asyncio.Future[None] | None
    ) -> ChildState | None:
        if handle is None:
            return None
        ends: list[asyncio.Future[Any]] = [handle.closed, self._abort_requested]
        if cancel_requested:
            await wait_for_first(*ends, cancel_requested)
            if cancel_requested.done() and not handle.closed.done():
                handle.cancel()
        await wait_for_first(*ends)
        return handle.closed.result() if handle.closed.done() else _ABANDONED

    async def _poll_until_closed(
        self,
        request: Request,
        inspect: Callable[[], Awaitable[ChildState]],
        cancel_requested: asyncio.Future[None],
    ) -> ChildState:
        """Temporal reports a close only to the parent run. Other runs have to poll for it."""
        get_time = asyncio.get_running_loop().time
        started_at, was_cancelled = get_time(), cancel_requested.done()
        self._poller_count += 1
        while (state := await inspect()).status and state.status.is_open:
            if self._abort_requested.done():
                break
            self._incidents.update_call_incident(request.event, state.incident)
            if cancel_requested.done() and not was_cancelled:
                started_at, was_cancelled = get_time(), True
            # A delay in proportion to the wait keeps the history logarithmic in its duration.
            delay = min(max((get_time() - started_at) / 10, _MIN_POLL_DELAY), _MAX_POLL_DELAY)
            delay *= max(self._poller_count / _MAX_FULL_RATE_POLLERS, 1)
            interruption = self._abort_requested if was_cancelled else cancel_requested
            await sleep_unless_cancelled(self._runtime, delay, "wait for a child", interruption)
        self._poller_count -= 1
        self._incidents.update_call_incident(request.event, None)
        return state


def _was_terminated(state: ChildState) -> bool:
    return state.cause is not None and "by parent close policy" in state.cause.message


def _is_foreign(request: Request, state: ChildState) -> bool:
    """Return whether another call started the child. A plain workflow's id is its call's key."""
    is_saga = request.event.child_id != request.policy.key
    is_known = state.status is not None and state is not _ABANDONED
    return is_saga and is_known and state.key != request.policy.key


def _find_conflict(request: Request, state: ChildState) -> Failure | None:
    step = request.definition
    if not (isinstance(step, SagaStep) and _is_foreign(request, state)) or state.is_superseded:
        return None
    args = request.args if state.args is None else [arg.encode() for arg in state.args]
    is_same_saga = state.saga_name in (None, step.name)
    if is_same_saga and not any(find_changed_parameters(step.signature, args, request.args)):
        return None
    message = f"the id {request.event.child_id!r} was used with another saga or input; use a new id"
    return serialize_exception(Conflict(message))


def _build_step_outcome(request: Request, state: ChildState) -> Outcome:
    cause = state.cause or _CANCELLED
    if state.status is Status.COMPLETED and state.cause:
        error = ChildFailed(
            f"child saga {request.event.child_id!r} was cancelled after an independent transaction "
            "had committed, so its body did not finish"
        )
        failure = serialize_exception(error)
        return Outcome(failure=failure, is_non_retryable=True, saved_stack=state.saved_stack)
    if state.status is Status.COMPLETED:
        assert state.result is not None
        return Outcome(state.result.encode(), saved_stack=state.saved_stack)
    if state.status in ROLLED_BACK:
        return Outcome(failure=replace(cause, has_no_effect=True), is_non_retryable=True)
    if isinstance(request.definition, SagaStep):
        return _build_unknown_outcome(f"child saga {request.event.child_id!r}", state)
    outcome = build_external_outcome(
        request,
        cause.type,
        cause.message,
        is_non_retryable=state.is_non_retryable,
        retry_delay=None,
    )
    outcome.was_interrupted = state.status is Status.INTERRUPTED
    return outcome


def _build_unknown_outcome(subject: str, state: ChildState) -> Outcome:
    if state.status is None:
        message = f"{subject} has no history, so its side effects are unknown"
    else:
        message = f"{subject} is {state.status}" + (f": {state.cause}" if state.cause else "")
        if state.status is Status.INTERRUPTED or state.status is Status.COMPENSATION_FAILED:
            message += "; resume or correct it, then retry or resolve this call"
    return Outcome(failure=serialize_exception(ChildFailed(message)), is_non_retryable=True)
