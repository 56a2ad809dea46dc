"""Delays a compensation until the attempts of its step have ended.

Cancelling an attempt makes its outcome unknown, so an attempt that has side effects first gets a
grace period to finish. After an attempt that timed out, was cancelled or was lost, a request of it
may still be in flight, so the compensation waits for `settle`.
"""

import inspect

from sagas.definitions.report import Phase
from sagas.definitions.step import ActivityDefinition, Step
from sagas.engine.call_policy import CallPolicy
from sagas.engine.events import CallStarted
from sagas.engine.runtime import Runtime
from sagas.engine.scope import StepRecord

CANCEL_GRACE_SECONDS = 5.0
MAX_DEFAULT_SETTLE_SECONDS = 60.0
MIN_ORPHAN_TIMEOUT = 8.0
"""The heartbeat timeout of format 1, which did not record it."""
DEFAULT_HEARTBEAT_TIMEOUT = 16.0


def get_cancel_grace(call: CallStarted) -> float:
    """Return how long a running attempt of `call` may continue after it is asked to cancel."""
    return CANCEL_GRACE_SECONDS if call.phase is Phase.STEP and call.compensation else 0


def get_retry_grace(definition: ActivityDefinition, policy: CallPolicy, attempt: int) -> float:
    """Return the whole timeout for a retry that only an operator's repair can cancel, or 0."""
    is_read_only = isinstance(definition, Step) and definition.settings.read_only
    return policy.timeout if attempt > 1 and policy.overdue_after and not is_read_only else 0


def get_default_settle(step: Step[..., object], timeout: float) -> float:
    """Return the delay after an interrupted attempt, or 0 if `step` sets `settle` itself."""
    return min(timeout, MAX_DEFAULT_SETTLE_SECONDS) if step.settings.settle is None else 0


def get_heartbeat_timeout(definition: ActivityDefinition | None) -> float:
    """Return the heartbeat timeout of a managed step. A compensation inherits its step's."""
    if definition is None:
        return DEFAULT_HEARTBEAT_TIMEOUT
    step = definition if isinstance(definition, Step) else definition.step
    timeout = definition.settings.heartbeat_timeout or step.settings.heartbeat_timeout
    return timeout or DEFAULT_HEARTBEAT_TIMEOUT


def get_orphan_timeout(definition: ActivityDefinition | None, timeout: float) -> float:
    """Return how long an attempt may outlive its workflow.

    It learns that the workflow has closed from its next heartbeat, which stops only async code.
    """
    if isinstance(definition, Step) and definition.is_external:
        return timeout
    is_async = definition is not None and inspect.iscoroutinefunction(definition.fn)
    return max(get_heartbeat_timeout(definition), 0 if is_async else timeout)


def get_settle_delay(runtime: Runtime, record: StepRecord, now: float) -> float:
    """Return the seconds that the compensation of `record` must still wait, or 0."""
    spec, elapsed = record.compensation_spec, now - record.finished_at
    assert spec
    has_failed_attempt = record.is_outcome_unknown or record.was_interrupted or record.attempts > 1
    if spec.settle_seconds and has_failed_attempt:
        return max(spec.settle_seconds - elapsed, 0)
    if spec.default_settle_seconds and record.was_interrupted and runtime.uses_rule("settle"):
        # Always a timer, so that a deploy that changes the timeout does not change the commands.
        return max(spec.default_settle_seconds - elapsed, 0.001)
    return 0
