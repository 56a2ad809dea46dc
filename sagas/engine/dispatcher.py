"""The engine's side of a call: builds its request, and retries it when the runtime does not."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from sagas.definitions.context_var import context_values
from sagas.definitions.errors import StepFailed
from sagas.definitions.report import Phase
from sagas.definitions.retry import Predicate, Retry
from sagas.definitions.saga import SagaStep
from sagas.definitions.serialization import Json
from sagas.definitions.step import ActivityDefinition, Step
from sagas.engine.active_calls import ActiveCall, ActiveCalls
from sagas.engine.attempt import get_declared_predicate, matches_unless_predicate
from sagas.engine.call_policy import CallPolicy, Progress, resolve_call_policy
from sagas.engine.cancellation import sleep_unless_cancelled
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallOverdue, CallStarted
from sagas.engine.failures import Failure
from sagas.engine.keys import derive_compensation_key
from sagas.engine.runtime import Outcome, Request, Runtime
from sagas.engine.settling import DEFAULT_HEARTBEAT_TIMEOUT, get_orphan_timeout

OVERDUE_SECONDS = 180.0
"""How long a compensation or a roll-forward step may fail before its saga is listed."""


def build_request(
    event: CallStarted,
    definition: ActivityDefinition | None,
    args: list[Json],
    *,
    timeout: float | None,
    retries: Iterable[Retry | None],
    has_default_attempt_limit: bool,
    task_queue: str | None,
    keys: tuple[str, str] | None = None,
) -> Request:
    """Build the request for a step, a compensation or a dead letter.

    Args:
        event: The event to emit when the request is scheduled.
        definition: The step or compensation, if this process has its code.
        args: The serialized arguments.
        timeout: The attempt timeout, or `None` for the default.
        retries: The inherited retry policies, highest priority first.
        has_default_attempt_limit: Whether attempts are limited if no policy sets `attempts`.
        task_queue: The task queue, or `None` for the saga's.
        keys: `current().key` and `current().undo_key`. By default they derive from `event.key`.
    """
    step = definition if isinstance(definition, Step) else None
    policy, predicate = resolve_call_policy(
        *(keys or (event.key, derive_compensation_key(event.key))),
        timeout,
        [*step.call_retries, *retries] if step else retries,
        has_default_attempt_limit=has_default_attempt_limit,
    )
    event.context = context_values.get()
    # Only the calls that must succeed have no attempt limit. A dead letter has no call number.
    if event.call_number and not has_default_attempt_limit:
        policy.overdue_after = OVERDUE_SECONDS
    is_external = bool(step and step.is_external)
    if predicate and not is_external and predicate is get_declared_predicate(definition):
        policy.uses_declared_predicate, predicate = True, None
    # An external activity's error has no attempt number, so its first attempt is sent alone.
    policy.is_single_attempt = is_external or predicate is not None
    if step and event.phase is Phase.STEP:
        event.is_external = is_external
    event.orphan_timeout = get_orphan_timeout(definition, policy.timeout)
    is_read_only = bool(step and step.settings.read_only)
    request = Request(
        event, definition, args, policy, predicate, task_queue, is_external, is_read_only
    )
    if step and step.is_workflow:
        request.is_workflow = True
        event.orphan_timeout = DEFAULT_HEARTBEAT_TIMEOUT if is_external else 0
        event.child_id = step.child_id if isinstance(step, SagaStep) else event.key
        # A workflow retries its own activities, so it is repeated only if it must succeed.
        if has_default_attempt_limit and not (step.settings.retry or step.call_retries):
            policy.max_attempts = 1
    return request


class Dispatcher:
    def __init__(self, runtime: Runtime, log: EventLog) -> None:
        self._runtime, self._log = runtime, log
        self._loop = asyncio.get_running_loop()
        self._get_time = self._loop.time
        self.active_calls = ActiveCalls()
        self._failed_progress: dict[str, Progress] = {}
        """The progress of failed calls by idempotency key, for an operator's retry."""

    async def dispatch_request(
        self, request: Request, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        """Execute `request` until it succeeds, is cancelled or repaired, or exhausts its retries.

        The runtime performs the retries where it can, because those add no history events.
        """
        if failure := self.active_calls.get_repaired_failure(request.event.call_number):
            return Outcome(failure=failure)  # An `undo_with` function caught the repaired failure.
        key, call = request.event.key, ActiveCall(request)
        request.policy.progress = self._failed_progress.pop(key, None)
        self.active_calls.calls[call] = None
        outcome = await self._execute_with_retries(call, cancel_requested)
        del self.active_calls.calls[call]
        if call.overdue_timer:
            call.overdue_timer.cancel()
        if outcome.failure and outcome.progress:
            self._failed_progress[key] = replace(outcome.progress, deferred_attempts=0)
        return outcome

    async def _execute_with_retries(
        self, call: ActiveCall, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        request = call.request
        policy, predicate = request.policy, request.retry_predicate
        started_at, initial_attempts = self._get_time(), request.event.previous_attempts
        was_interrupted = False

        def is_repaired() -> bool:
            return stop_requested.done() and self.active_calls.claim_outcome(
                request.event, outcome, is_cancelled=cancel_requested.done()
            )

        while True:
            request.stop_requested = stop_requested = self._loop.create_future()
            self._log.emit_event(request.event, is_implied=True)
            outcome = await self._runtime.execute_request(request, cancel_requested)
            elapsed = self._get_time() - started_at
            is_requeued = self._apply_queue_timeout(
                request, outcome, elapsed < policy.remaining_seconds
            )
            if outcome.failure and outcome.attempts + request.policy.previous_attempts:
                was_interrupted |= outcome.failure.is_interruption
            outcome.attempts += request.policy.previous_attempts
            outcome.progress = outcome.progress or request.policy.progress
            outcome.was_interrupted = was_interrupted = was_interrupted or outcome.was_interrupted
            is_stopped = stop_requested.done() and not cancel_requested.done()
            if is_stopped and outcome.failure:
                # A cancelled activity reports neither its attempts nor its last failure.
                outcome.attempts = max(outcome.attempts, call.attempts - initial_attempts)
                if outcome.failure.type == "CancelledError" and call.failure:
                    outcome.failure = call.failure
            if is_repaired() or not outcome.failure or cancel_requested.done():
                return outcome
            is_repeated = is_requeued or outcome.should_repeat
            if is_repeated or (is_stopped and not outcome.failure.is_rejection):
                delay: float | None = 0
            else:
                has_external_delay = request.is_external and outcome.failure.retry_delay
                if has_external_delay and not self._runtime.uses_rule("next-retry-delay"):
                    outcome.failure.retry_delay = None
                delay = _get_retry_delay(policy, predicate, outcome, elapsed)
            if delay is None:
                return outcome
            call.failure, call.attempts = outcome.failure, initial_attempts + outcome.attempts
            self._start_overdue_timer(call, elapsed)
            summary = f"retry {request.event.name}"
            await sleep_unless_cancelled(
                self._runtime, delay, summary, cancel_requested, stop_requested
            )
            remaining_seconds = policy.remaining_seconds - (self._get_time() - started_at)
            if is_repaired() or cancel_requested.done() or remaining_seconds <= 0:
                return outcome
            event = replace(
                request.event,
                timestamp=self._get_time(),
                previous_attempts=initial_attempts + outcome.attempts,
            )
            retry_policy = replace(
                policy,
                remaining_seconds=remaining_seconds,
                previous_attempts=outcome.attempts,
                is_single_attempt=predicate is not None
                or (policy.is_single_attempt and not outcome.attempts),
                progress=outcome.progress,
                # The timer is running, so the request need not return to the engine again.
                overdue_after=policy.overdue_after and remaining_seconds,
            )
            request = replace(request, event=event, policy=retry_policy, prefers_local=False)
            call.request = request

    def _apply_queue_timeout(self, request: Request, outcome: Outcome, has_time: bool) -> bool:
        """Return whether `outcome` only reports that `request` became overdue in its task queue."""
        attempts, policy = outcome.attempts_before_queue_timeout, request.policy
        if attempts is None or not has_time or policy.max_queue_seconds >= policy.remaining_seconds:
            return False
        if not self._runtime.uses_rule("overdue"):
            return False
        outcome.attempts = attempts
        return True

    def _start_overdue_timer(self, call: ActiveCall, elapsed: float) -> None:
        """This follows a failure, so a call that succeeds at once has no timer."""
        overdue_after = call.request.policy.overdue_after
        if overdue_after and not call.overdue_timer and self._runtime.uses_rule("overdue"):
            delay = overdue_after - elapsed
            call.overdue_timer = self._loop.create_task(self._mark_overdue(call, delay))

    async def _mark_overdue(self, call: ActiveCall, delay: float) -> None:
        event = call.request.event
        await self._runtime.sleep(max(delay, 0), f"list {event.name} as overdue")
        assert call.failure
        self._log.emit_event(
            CallOverdue(self._get_time(), event.call_number, event.name, event.phase, call.failure)
        )


def _get_retry_delay(
    policy: CallPolicy, predicate: Predicate | None, outcome: Outcome, elapsed: float
) -> float | None:
    """Return the backoff after the failed `outcome`, or `None` if it is not retried."""
    failure = outcome.failure
    assert failure
    if outcome.is_non_retryable:
        return None
    delay = policy.get_retry_delay(outcome.attempts, elapsed, failure, outcome.progress)
    if delay is None or not predicate or failure.is_deferral:
        return delay
    return None if matches_unless_predicate(predicate, failure.to_exception()) else delay


def build_step_error(step_name: str, failure: Failure) -> BaseException:
    """Return the exception that awaiting the step raises for `failure`."""
    error = failure.to_exception()
    if failure.is_rejection:
        return error
    step_failed = StepFailed(f"step {step_name} failed: {failure}")
    step_failed.__cause__ = error
    return step_failed
