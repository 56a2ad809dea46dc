"""Creates the spans of a saga.

A span is exported only when it ends, and a saga may stay open for weeks, across many workers. The
saga span therefore ends as soon as the saga has started. Its children are one span per attempt,
one per lifecycle event, and a final span that covers the full duration. The saga span's ids come
from the caller or are derived from the saga's seed, so a replay recomputes them without an export.
"""

import copy
import time
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    TracerProvider,
    get_current_span,
    set_span_in_context,
)

from sagas.definitions.report import Phase
from sagas.definitions.status import Status
from sagas.engine.events import (
    CallRetried,
    CallStarted,
    Event,
    EventPublished,
    IncidentOpened,
    IncidentRepaired,
    PivotPassed,
    RollbackStarted,
    SagaClosed,
    TransactionClosed,
    UpdateHandled,
)
from sagas.telemetry.log_messages import Fields
from sagas.telemetry.providers import get_tracer_provider, is_replay_safe
from sagas.telemetry.span_flusher import get_span_flusher
from sagas.telemetry.task_completion import call_on_task_completion


@dataclass(slots=True)
class SagaTrace:
    """The trace context of a saga."""

    caller_context: Context
    caller_created_span: bool = False
    """Whether the span in `caller_context` is the saga span."""
    saga_context: Context | None = None
    """The context that contains the saga span, or `None` before the saga has started."""
    is_continued: bool = False
    """Whether the run has closed for `sagas.continue_as_new`, so the next one keeps its span."""


@dataclass(frozen=True, slots=True)
class ActivityTrace:
    """The trace context of an attempt that runs as a Temporal activity."""

    parent: Context
    run_id: str
    """Distinguishes these span ids from those of a reset run, which reuses the idempotency keys."""
    previous_attempt_lost: bool
    """Whether the previous attempt stopped without ending its span."""


workflow_trace: ContextVar[SagaTrace | None] = ContextVar("sagas.workflow_trace", default=None)
activity_trace: ContextVar[ActivityTrace | None] = ContextVar("sagas.activity_trace", default=None)


def format_saga_span_name(saga_name: str, *, is_recovery: bool) -> str:
    return f"{'recover' if is_recovery else 'saga'} {saga_name}"


def format_call_span_name(called: CallStarted) -> str:
    return f"{called.phase} {called.name}"


def build_saga_attributes(saga_name: str, saga_id: str) -> Fields:
    return {"saga.name": saga_name, "saga.id": saga_id}


def build_call_attributes(called: CallStarted, attempt: int) -> Fields:
    return {
        "saga.step": called.name,
        "saga.call": called.call_number,
        "saga.phase": called.phase.value,
        "saga.attempt": attempt,
    }


def get_trace_fields(context: Context | None) -> Fields:
    """Return the `trace_id` and `span_id` log fields of `context`, or of the current context."""
    span_context = get_current_span(context).get_span_context()
    if not span_context.is_valid:
        return {}
    return {"trace_id": f"{span_context.trace_id:032x}", "span_id": f"{span_context.span_id:016x}"}


def record_saga_span(
    trace: SagaTrace, name: str, attributes: Fields, seed: str | None, *, should_export: bool
) -> None:
    """Create the saga span unless the caller did, and set `trace.saga_context`.

    If `seed` is `None`, the saga is never replayed, so the span can have random ids.
    """
    provider, caller_context = get_tracer_provider(), trace.caller_context
    trace.saga_context = caller_context
    if trace.caller_created_span or provider is None:
        return
    seeded_tracer = _create_seeded_tracer(provider, seed) if seed else None
    has_stable_ids = bool(seed is None or seeded_tracer or is_replay_safe(provider))
    if not (should_export or has_stable_ids):
        return
    tracer = seeded_tracer or _get_tracer(provider)
    span = tracer.start_span(name, caller_context, attributes=attributes)
    if has_stable_ids:
        parent_span = NonRecordingSpan(span.get_span_context())
        trace.saga_context = set_span_in_context(parent_span, caller_context)
    if should_export and span.is_recording():
        span.end()
        if seed:
            # No replay exports the span, so the workflow task must not complete before the export.
            # If the worker dies first, the retry of the task exports it.
            wait_for_flush = get_span_flusher(provider).request_flush()
            call_on_task_completion(lambda _: wait_for_flush())


def record_event_span(
    parent: Context,
    saga_name: str,
    saga_attributes: Fields,
    event: Event,
    saga_started_at: float,
    *,
    should_export: bool,
) -> None:
    """Start and end the span for the lifecycle event `event`, as a child of `parent`."""
    started_at, is_error = None, False
    event_attributes: Fields = {}
    match event:
        case PivotPassed():
            name = "pivot"
        case EventPublished():
            name = f"publish {event.name}"
        case UpdateHandled():
            name = f"update {event.name}"
            event_attributes = {"error.type": event.error_type} if event.error_type else {}
        case TransactionClosed(has_effect=True):
            name = "commit"
        case RollbackStarted():
            name, event_attributes = "rollback", {"error.type": event.cause.type}
        case IncidentOpened():
            name, is_error = "stuck", True
            event_attributes = {"saga.step": event.name, "saga.phase": event.phase.value}
            event_attributes |= {"error.type": event.cause.type} if event.cause else {}
        case IncidentRepaired():
            name, event_attributes = "repair", {"saga.action": event.action.value}
        case CallRetried():
            name, event_attributes = "repair", {"saga.action": "retry"}
        case SagaClosed(is_continued=True):
            name = "continue"
        case SagaClosed():
            name = f"end {saga_name}"
            started_at = time.time() - max(event.timestamp - saga_started_at, 0)
            is_error = event.status.needs_person or event.status is Status.EXPIRED
            event_attributes = {"saga.outcome": event.status.lower()}
            event_attributes |= {"error.type": event.cause.type} if event.cause else {}
        case _:
            return
    attributes = saga_attributes | event_attributes
    if span := start_child_span(name, parent, attributes, started_at, should_export=should_export):
        if started_at is None:
            span.add_event(name, event_attributes)
        if is_error:
            span.set_status(StatusCode.ERROR)
        span.end()


def start_child_span(
    name: str, parent: Context, attributes: Fields, started_at: float | None, *, should_export: bool
) -> Span | None:
    """Start a span from saga code. Return it, for the caller to end, only if `should_export`."""
    provider = get_tracer_provider()
    # Temporal's provider generates ids from one deterministic sequence, so a replay must start the
    # same spans as the original execution.
    if provider is None or not (should_export or is_replay_safe(provider)):
        return None
    start_time = int(started_at * 1e9) if started_at else None
    span = _get_tracer(provider).start_span(
        name, parent, attributes=attributes, start_time=start_time
    )
    return span if should_export else None


def start_attempt_span(
    provider: TracerProvider,
    parent: Context | None,
    saga_attributes: Fields,
    called: CallStarted,
    attempt: int,
    trace: ActivityTrace | None,
) -> Span:
    """Start the span for attempt number `attempt` of `called`. `trace` is `None` in process."""

    def start_span(tracer: Tracer, attempt_number: int, start_time: int | None = None) -> Span:
        name = format_call_span_name(called)
        attributes = saga_attributes | build_call_attributes(called, attempt_number)
        return tracer.start_span(name, parent, SpanKind.INTERNAL, attributes, start_time=start_time)

    if trace is None:
        return start_span(_get_tracer(provider), attempt)
    # `called.at` changes when a local step is re-executed, so it is used only for auxiliary calls:
    # the steps of a retried inline compensation reuse their idempotency keys.
    discriminator = (
        called.timestamp if called.phase is Phase.AUXILIARY else called.previous_attempts
    )
    seed = f"{trace.run_id} {called.key} {discriminator}"
    # A worker that died may have exported children of its attempt's span, so export their parent.
    if trace.previous_attempt_lost and (
        lost_tracer := _create_seeded_tracer(provider, f"{seed} {attempt - 1}")
    ):
        end_attempt_span(
            start_span(lost_tracer, attempt - 1, int(called.timestamp * 1e9)), "lost", None
        )
    tracer = _create_seeded_tracer(provider, f"{seed} {attempt}") or _get_tracer(provider)
    return start_span(tracer, attempt)


def end_attempt_span(span: Span, outcome: str, error_type: str | None) -> None:
    """End `span` with `outcome`. The exception message is omitted: it may contain an argument."""
    span.set_attribute("saga.outcome", outcome)
    if error_type:
        span.set_attribute("error.type", error_type)
    if outcome in ("failed", "lost"):
        span.set_status(StatusCode.ERROR, error_type)
    span.end()


@cache
def _get_tracer(provider: TracerProvider) -> Tracer:
    return provider.get_tracer("sagas")


class _SeededIdGenerator:
    """An OpenTelemetry `IdGenerator` that derives one trace id and one span id from `seed`."""

    def __init__(self, seed: str) -> None:
        self._digest = sha256(seed.encode()).digest()

    def generate_trace_id(self) -> int:
        return int.from_bytes(self._digest[:16])

    def generate_span_id(self) -> int:
        return int.from_bytes(self._digest[16:24])

    def is_trace_id_random(self) -> bool:
        return True


def _create_seeded_tracer(provider: TracerProvider, seed: str) -> Tracer | None:
    """Return a tracer for one span with ids derived from `seed`, if `provider` supports that."""
    # OpenTelemetry has no API to choose a span's ids, so this copies the SDK's tracer and replaces
    # its undocumented `id_generator` attribute.
    tracer: Any = _get_tracer(provider)
    if "id_generator" not in vars(tracer):
        return None
    seeded_tracer: Any = copy.copy(tracer)
    seeded_tracer.id_generator = _SeededIdGenerator(seed)
    return seeded_tracer  # type: ignore[no-any-return]
