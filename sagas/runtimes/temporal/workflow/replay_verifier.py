"""Blocks a saga whose replay differs from its history, before it schedules anything.

A worker returns a digest of each call with its outcome, which confirms most replayed calls at no
cost. If anything replayed is still unconfirmed when the replay ends (a different digest, an
external step, a call in flight, a signal wait), a local activity reads the history for comparison.
"""

import asyncio
from weakref import WeakSet

from temporalio import activity, workflow

from sagas.definitions.report import Phase
from sagas.definitions.step import Step
from sagas.engine.divergence import (
    ExecutionTrace,
    compute_call_digest,
    find_divergence,
    find_renamed_signals,
)
from sagas.engine.events import CallStarted, Event, PivotPassed, SignalWait
from sagas.engine.failures import Blocked
from sagas.engine.runtime import Outcome, Request
from sagas.runtimes.temporal.history.names import READ_TRACE_ACTIVITY, VERIFY_PATCH
from sagas.runtimes.temporal.history.reader import fetch_run_history
from sagas.runtimes.temporal.history.traces import read_trace
from sagas.runtimes.temporal.throttling import get_retrying_client
from sagas.runtimes.temporal.worker_context import record_flag
from sagas.runtimes.temporal.workflow.closing import fail_workflow_task
from sagas.runtimes.temporal.workflow.local_activity_tracker import get_workflow_task_id
from sagas.runtimes.temporal.workflow.scheduling import execute_internal_activity

# The local activity hands the trace over in memory. As its result, the trace would be stored in
# the history again, and could exceed the payload limit. It only ever fails a workflow task, so
# determinism is not affected.
_waiting_verifiers: WeakSet[ReplayVerifier] = WeakSet()


@activity.defn(name=READ_TRACE_ACTIVITY)
async def load_recorded_trace() -> None:
    info = activity.info()
    assert info.workflow_id
    assert info.workflow_run_id
    history = await fetch_run_history(
        get_retrying_client(activity.client()), info.workflow_id, info.workflow_run_id
    )
    for verifier in list(_waiting_verifiers):
        if verifier.run_id == info.workflow_run_id:
            verifier.recorded = await read_trace(history, set(verifier.unconfirmed_calls))


class ReplayVerifier:
    """Traces the replayed part of one workflow run, and compares it with the history once."""

    def __init__(self) -> None:
        self.run_id = workflow.info().run_id
        self.trace = ExecutionTrace()
        self.unconfirmed_calls: set[int] = set()
        self.recorded: ExecutionTrace | None = None
        """The history's trace, between the local activity and the comparison."""
        self._live_events: list[tuple[int, Event, bool]] = []
        """The waits and pivots between the replay and its comparison, with their task ids."""
        self._pending_wait_count = 0
        self._has_unconfirmed_wait = False
        self._task_id = 0
        self._verification: asyncio.Task[None] | None = None
        self._format_1_divergence: str | None = None
        self._renamed_signals: dict[str, str] = {}

    def record_event(self, event: Event, *, is_after_pivot: bool, is_replaying: bool) -> None:
        if type(event) is SignalWait:
            self._pending_wait_count += -1 if event.is_finished else 1
            self._has_unconfirmed_wait |= is_replaying
        if not is_replaying:
            is_unverified = self.unconfirmed_calls or self._has_unconfirmed_wait
            if is_unverified and type(event) in (SignalWait, PivotPassed):
                self._live_events.append((get_workflow_task_id(), event, is_after_pivot))
            return
        self.trace.add_event(event, is_after_pivot=is_after_pivot)
        if (
            type(event) is CallStarted
            and event.phase is Phase.STEP
            and not self._pending_wait_count
        ):
            # The key of this call fixes the position of the pivot, so earlier waits do not matter.
            self._has_unconfirmed_wait = False

    def record_request(self, request: Request) -> None:
        """Note the arguments of `request`, if it is the first request of a replayed step call."""
        call = self.trace.calls.get(request.event.call_number)
        if call and call.event is request.event and isinstance(request.definition, Step):
            call.args, call.signature = request.args, request.definition.signature
            self.unconfirmed_calls.add(request.event.call_number)

    def record_outcome(self, request: Request, outcome: Outcome) -> None:
        number = request.event.call_number
        if number not in self.unconfirmed_calls or request.event.phase is not Phase.STEP:
            return
        # A call with no attempts was never scheduled, so the history has nothing to differ from.
        if not outcome.attempts or outcome.digest == compute_call_digest(
            request.event, request.args
        ):
            self.unconfirmed_calls.remove(number)
            self.trace.calls[number].args = None

    async def verify_replay(self, *, is_rolling_back: bool = False) -> None:
        """Return if the replay matches the history. Otherwise fail the workflow task."""
        if (task_id := get_workflow_task_id()) != self._task_id and self._verification is None:
            self._task_id = task_id
            is_needed = bool(self.unconfirmed_calls) or self._has_unconfirmed_wait
            if record_flag(is_needed, VERIFY_PATCH.format(task_id)):
                self._verification = asyncio.create_task(self._compare_with_history())
        if self._verification:
            await asyncio.shield(self._verification)
        # A diverged saga of format 1 may run steps, but a rollback would report a false status.
        if self._format_1_divergence and is_rolling_back:
            await _block_saga(self._format_1_divergence)

    async def verify_signal_name(self, name: str) -> None:
        """Fail the workflow task if the saga waited for signal `name`, which this code renamed."""
        await self.verify_replay()
        if name in self._renamed_signals:
            await _block_saga(self._renamed_signals[name])

    async def _compare_with_history(self) -> None:
        _waiting_verifiers.add(self)
        await execute_internal_activity(READ_TRACE_ACTIVITY)
        _waiting_verifiers.discard(self)
        # A comparison in the history was made for the code of that time, and confirms nothing.
        if not workflow.unsafe.is_replaying():
            assert self.recorded
            trace, self.recorded = self.recorded, None
            for task_id, event, is_after_pivot in self._live_events:
                if task_id != get_workflow_task_id():  # An earlier task has recorded `event`.
                    self.trace.add_event(event, is_after_pivot=is_after_pivot)
            self._live_events.clear()
            # Deserializing the recorded arguments may call the `default_factory` of a new field.
            with workflow.unsafe.sandbox_unrestricted():
                divergence = find_divergence(trace, self.trace)
            if divergence and not trace.is_format_1:
                await _block_saga(divergence)
            self._format_1_divergence = divergence
            self._renamed_signals = find_renamed_signals(trace, self.trace)
            self.unconfirmed_calls.clear()
            self._has_unconfirmed_wait = False
            self.trace = ExecutionTrace()
        self._verification = None


async def _block_saga(divergence: str) -> None:
    error = Blocked(f"{divergence}; deploy the previous code, or put the change behind patched()")
    # An exception in a condition fails the workflow task, and no `except` in the saga can catch it.
    await workflow.wait_condition(lambda: fail_workflow_task(error))
