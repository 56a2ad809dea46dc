"""Wraps a managed step or a compensation in a Temporal activity."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sagas.definitions.context import StepContext
from sagas.definitions.context_var import context_values
from sagas.definitions.report import Phase
from sagas.definitions.serialization import NULL, Json
from sagas.definitions.step import ActivityDefinition, Step
from sagas.definitions.type_description import describe_type
from sagas.engine.attempt import run_attempt, run_with_cancel_grace
from sagas.engine.divergence import compute_call_digest
from sagas.engine.events import CallStarted
from sagas.engine.failures import serialize_exception
from sagas.engine.settling import get_cancel_grace, get_retry_grace
from sagas.runtimes.temporal.attempt_history import (
    AttemptHistory,
)
from sagas.runtimes.temporal.attempt_state import current_attempt_state
from sagas.runtimes.temporal.delay_signal import report_slow_attempt
from sagas.runtimes.temporal.heartbeats import send_heartbeats
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.names import NOT_REGISTERED_ERROR_TYPE
from sagas.runtimes.temporal.history.payloads import declare_raw_parameters, extract_json, wrap_json
from sagas.runtimes.temporal.history.schema import (
    ATTEMPT_FAILURE,
    AttemptFailure,
    read_record,
    write_local_result,
)
from sagas.runtimes.temporal.lock_gate import build_deferral
from sagas.runtimes.temporal.worker_context import WorkerContext
from sagas.telemetry.observer import AttemptObserver


def create_activity(definition: ActivityDefinition, worker: WorkerContext) -> Callable[..., Any]:
    async def run_activity(*values: object) -> RawValue:
        return await _run_activity(definition, list(map(extract_json, values)), worker)

    step = definition if isinstance(definition, Step) else definition.step
    # The record follows the step's arguments. A compensation also takes the step's result first.
    extra_count = 1 if definition is step else 2
    declare_raw_parameters(run_activity, len(step.signature.parameters) + extra_count)
    # Error trackers group an activity's failures by the module and the name of its function.
    for attribute in ("__module__", "__name__", "__qualname__"):
        setattr(run_activity, attribute, getattr(definition.fn, attribute))
    return activity.defn(name=definition.name)(run_activity)


async def _run_activity(
    definition: ActivityDefinition, data: Sequence[Json], worker: WorkerContext
) -> RawValue:
    record = read_record(data[-1]) if data else None
    if record is None or record.policy is None:
        message = f"{definition.name} is a saga step; call it in a saga or a transaction()"
        raise ApplicationError(message, type="UsageError", non_retryable=True)
    state, policy, args = current_attempt_state.get(), record.policy, data[:-1]
    policy.progress = state.restore_progress(policy.progress)
    info, earlier, state.response = state.info, state.history, None
    call = record.get_events()[-1]
    assert isinstance(call, CallStarted)
    context_values.set(call.context)
    saga_name, saga_id = policy.recovered_saga or (info.workflow_type or "", info.workflow_id or "")
    context = StepContext(
        policy.key,
        policy.compensation_key,
        saga_id,
        policy.previous_attempts + info.attempt,
        definition.name,
        undoing=not isinstance(definition, Step),
        checkpoint_store=state.checkpoint,
    )
    # Both times come from the server, so clock skew on this worker has no effect.
    queued = 0 if info.is_local else (info.started_time - info.scheduled_time).total_seconds()
    is_inherited = policy.lock_id and policy.run_id != info.workflow_run_id
    deferral = await build_deferral(policy, info.workflow_run_id, queued) if is_inherited else None
    loop = asyncio.get_running_loop()
    started_at = loop.time()
    # Attempts that are lost with their workers never reach the check for `is_overdue` below.
    if earlier.was_previous_lost and queued >= (policy.overdue_after or math.inf):
        lost = serialize_exception(TimeoutError("its last attempt was lost with its worker"))
        if policy.get_retry_delay(context.attempt - 1, queued, lost, policy.progress) is not None:
            lost_attempt = AttemptFailure(earlier.attempt_count - 1, lost, was_interrupted=True)
            lost_attempt.progress = state.export_progress(policy.progress)
            raise _build_application_error(lost_attempt, None, worker)
    try:
        remaining_seconds = policy.remaining_seconds - queued
        with (
            send_heartbeats(definition, info, policy.timeout, remaining_seconds) as attempt,
            report_slow_attempt(info)
            if policy.reports_delay and info.attempt <= 2
            else nullcontext(),
            AttemptObserver(saga_name, call, context) as observer,
        ):
            await state.attach_heartbeats(attempt)
            waited = queued + await attempt.wait_until_admitted()
            coroutine = run_attempt(
                definition,
                args,
                policy,
                context,
                waited,
                deferral,
                create_timer=attempt.create_timer,
            )
            grace = get_cancel_grace(call) or get_retry_grace(definition, policy, context.attempt)
            if grace and not info.is_local:
                coroutine = run_with_cancel_grace(coroutine, lambda: grace if _is_rollback() else 0)
            outcome, error = await coroutine
            observer.record_outcome(outcome, error)
    except asyncio.CancelledError:
        if not _is_rollback():
            state.save_failure(None, 0, is_interruption=True)
        if (details := activity.cancellation_details()) and details.worker_shutdown:
            # The activity's retry policy has no attempt limit, so the server always retries this.
            raise ApplicationError("the worker shut down", type="WorkerShutdown") from None
        raise
    finally:
        state.stop_heartbeats()
    # The absence of a digest tells the workflow that the call was scheduled in format 1.
    digest = compute_call_digest(call, args) if record.version > 1 else None
    failure = outcome.failure
    progress = state.export_progress(outcome.progress) if failure else None
    if info.is_local:
        failed = None
        if failure:
            failed = AttemptFailure(1, failure, outcome.is_non_retryable, progress=progress)
        # Only a call without a compensation can exceed the limit.
        size = sum(map(len, args)) + len(outcome.result or b"")
        fits = call.compensation or size <= policy.max_result_bytes
        stored_args = args if fits and call.phase is Phase.STEP else ()
        result = write_local_result(data[-1], outcome.result, stored_args, failed, digest)
        if failed:
            state.response = result
            raise _get_visible_error(error)
        return result
    if failure is None:
        return _build_result(outcome.result or NULL, earlier, digest, worker)
    delay, elapsed = None, queued + loop.time() - started_at
    if not outcome.is_non_retryable:
        delay = policy.get_retry_delay(context.attempt, elapsed, failure, progress)
    if delay is not None and isinstance(definition, Step):
        failure.result_type = describe_type(definition.signature.result_type.annotation)
    failed = AttemptFailure(
        earlier.attempt_count, failure, delay is None, earlier.was_interrupted, digest, progress
    )
    is_overdue = elapsed + (delay or 0) >= (policy.overdue_after or math.inf)
    if (policy.is_single_attempt and not failure.is_deferral) or is_overdue:
        delay = None  # The engine schedules the retry.
    if delay is not None:
        state.save_failure(progress, elapsed + delay, is_interruption=failure.is_interruption)
    state.response = _build_application_error(failed, delay, worker).with_traceback(
        error.__traceback__ if error and not worker.has_codec else None
    )
    raise _get_visible_error(error)


def _get_visible_error(error: BaseException | None) -> Exception:
    """Return the exception for interceptors. `StepInterceptor` replaces it with the response."""
    if isinstance(error, Exception):
        return error
    return RuntimeError(f"the step raised {type(error).__name__}")


def _is_rollback() -> bool:
    """Return whether the workflow requested the cancellation, and so waits for this attempt."""
    details = activity.cancellation_details()
    return bool(details and details.cancel_requested and not details.worker_shutdown)


def _build_result(
    data: Json, earlier: AttemptHistory, digest: str | None, worker: WorkerContext
) -> RawValue:
    """The payload's data is the plain result. Its metadata has what else the workflow needs."""
    result = wrap_json(data)
    metadata = result.payload.metadata
    if earlier.attempt_count > 1:
        metadata[names.ATTEMPT_METADATA_KEY] = b"%d" % earlier.attempt_count
    if earlier.was_interrupted:
        metadata[names.INTERRUPTED_METADATA_KEY] = b"1"
    if digest:
        metadata[names.DIGEST_METADATA_KEY] = digest.encode() if worker.protects_metadata else b"-"
    return result


def _build_application_error(
    failed: AttemptFailure, retry_delay: float | None, worker: WorkerContext
) -> ApplicationError:
    """The worker marks the last attempt non-retryable, so a crashed attempt is never the last."""
    failure = failed.failure
    return ApplicationError(
        failure.type if worker.has_codec else failure.message or str(failure),
        ATTEMPT_FAILURE.to_payload(failed),
        type=failure.classes[0] if failure.type == NOT_REGISTERED_ERROR_TYPE else failure.type,
        non_retryable=retry_delay is None,
        next_retry_delay=timedelta(seconds=retry_delay) if retry_delay else None,
        category=(
            ApplicationErrorCategory.BENIGN
            if failure.is_rejection or failure.is_deferral
            else ApplicationErrorCategory.UNSPECIFIED
        ),
    )
