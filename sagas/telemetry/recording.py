"""Converts saga events and step attempts to spans and metrics."""

import asyncio
import time
from collections import Counter
from contextvars import Token

from opentelemetry import context
from opentelemetry.context import Context
from opentelemetry.trace import Span, set_span_in_context

from sagas.definitions.context import StepContext
from sagas.definitions.report import LockState, Phase
from sagas.engine.events import CallEnded, CallStarted, Event, LockChanged, SagaClosed, SagaOpened
from sagas.engine.failures import CompensationRequested
from sagas.engine.runtime import Outcome
from sagas.engine.state import SagaState
from sagas.telemetry import spans
from sagas.telemetry.gauges import GaugeValues, gauge_sources
from sagas.telemetry.log_messages import Fields
from sagas.telemetry.metrics import get_metrics
from sagas.telemetry.providers import get_meter_provider, get_tracer_provider

# These track sagas on the in-process runtime only. Temporal's visibility store counts the others.
_open_recorders: dict[SagaRecorder, None] = {}
_recorders_by_saga_id: dict[str, SagaRecorder] = {}
_started_saga_names: set[str] = set()


class SagaRecorder:
    """Records the spans and metrics of one saga, starting with its `Opened` event.

    `seed` determines the ids of the saga's span. It is `None` on the in-process runtime, where
    `predecessor` is the recorder of the previous run, or else of the parent saga.
    """

    def __init__(
        self,
        saga_name: str,
        saga_id: str,
        seed: str | None,
        started_at: float,
        *,
        is_recovery: bool,
        is_page_recovery: bool = False,
        predecessor: SagaRecorder | None = None,
    ) -> None:
        self.saga_name, self._saga_id, self._seed = saga_name, saga_id, seed
        self._started_at, self._is_recovery = started_at, is_recovery
        self._attributes = spans.build_saga_attributes(saga_name, saga_id)
        self.trace: spans.SagaTrace | None = (
            spans.workflow_trace.get() if seed else spans.SagaTrace(context.get_current())
        )
        if predecessor and (trace := predecessor.trace) and trace.saga_context is not None:
            self.trace = spans.SagaTrace(trace.saga_context, trace.is_continued)
        self.progress = SagaState()
        self._calls_with_inline_compensation: set[int] = set()
        self._uninstrumented_calls: dict[tuple[int, Phase], CallStarted] = {}
        if seed is None and not is_page_recovery:
            self._register_in_process_saga()

    @property
    def trace_fields(self) -> Fields:
        """The `trace_id` and `span_id` log fields of the saga's span."""
        return spans.get_trace_fields(self.trace.saga_context) if self.trace else {}

    def record_event(self, event: Event, *, should_export: bool) -> None:
        """Apply the lifecycle event `event`, and export its span if `should_export`."""
        self.progress.apply_event(event)
        if self.trace and isinstance(event, SagaOpened):
            span_name = spans.format_saga_span_name(self.saga_name, is_recovery=self._is_recovery)
            spans.record_saga_span(
                self.trace, span_name, self._attributes, self._seed, should_export=should_export
            )
        elif self.trace and (parent := self.trace.saga_context) is not None:
            spans.record_event_span(
                parent,
                self.saga_name,
                self._attributes,
                event,
                self._started_at,
                should_export=should_export,
            )
        if isinstance(event, SagaClosed):
            _open_recorders.pop(self, None)
            if self.trace:
                self.trace.is_continued = event.is_continued

    def count_event(self, event: Event) -> None:
        """Update the metrics for the lifecycle event `event`."""
        if provider := get_meter_provider():
            cause = self.progress.cause
            get_metrics(provider).record_event(
                self.saga_name,
                event,
                self._started_at,
                is_recovery=self._is_recovery,
                has_completed=bool(cause and cause.type == CompensationRequested.__name__),
            )

    def count_lock_wait(self, ended: LockChanged, requested_at: float) -> None:
        if provider := get_meter_provider():
            is_acquired, seconds = ended.state is LockState.HELD, ended.timestamp - requested_at
            get_metrics(provider).record_lock_wait(self.saga_name, seconds, is_acquired=is_acquired)

    def track_uninstrumented_call(self, event: Event) -> CallStarted | None:
        """Track calls that no `AttemptRecorder` records: external steps and inline compensations.

        Return the matching `CallStarted` event if `event` ends such a call.
        """
        if isinstance(event, CallEnded):
            return self._uninstrumented_calls.pop((event.call_number, event.phase), None)
        if isinstance(event, CallStarted):
            if event.compensation and event.compensation.is_inline:
                self._calls_with_inline_compensation.add(event.call_number)
            if event.is_external or (
                event.phase is Phase.COMPENSATION
                and event.call_number in self._calls_with_inline_compensation
            ):
                self._uninstrumented_calls.setdefault((event.call_number, event.phase), event)
        return None

    def record_call(self, called: CallStarted, ended: CallEnded, *, should_export: bool) -> None:
        """Record one span for an uninstrumented call, from its events."""
        outcome, duration = _get_call_outcome(ended), ended.timestamp - called.timestamp
        if self.trace and (parent := self.trace.saga_context) is not None:
            span = spans.start_child_span(
                spans.format_call_span_name(called),
                parent,
                self._attributes | spans.build_call_attributes(called, ended.attempts),
                time.time() - duration,
                should_export=should_export,
            )
            if span:
                spans.end_attempt_span(span, outcome, None)

    def count_call(self, called: CallStarted, ended: CallEnded) -> None:
        """Update the metrics for each attempt of an uninstrumented call."""
        outcome, duration = _get_call_outcome(ended), ended.timestamp - called.timestamp
        if provider := get_meter_provider():
            metrics, saga_name = get_metrics(provider), self.saga_name
            for attempt in range(called.previous_attempts + 1, ended.attempts):
                metrics.record_attempt(
                    saga_name, called.name, called.phase, attempt, "failed", None
                )
            metrics.record_attempt(
                saga_name, called.name, called.phase, ended.attempts, outcome, duration
            )

    def _register_in_process_saga(self) -> None:
        def unregister_saga(_: object) -> None:
            _open_recorders.pop(self, None)
            if _recorders_by_saga_id.get(self._saga_id) is self:
                del _recorders_by_saga_id[self._saga_id]

        _open_recorders[self] = None
        _recorders_by_saga_id[self._saga_id] = self
        _started_saga_names.add(self.saga_name)
        # A saga that is discarded while stuck emits no `Closed` event, but its body task ends.
        if body_task := asyncio.current_task():
            body_task.add_done_callback(unregister_saga)


class AttemptRecorder:
    """Records the span and metrics of one attempt. The span is current until `end_attempt`."""

    def __init__(self, saga_name: str, called: CallStarted, step_context: StepContext) -> None:
        self._saga_name, self._called, self._attempt = saga_name, called, step_context.attempt
        self._started_at = time.perf_counter()
        self._span: Span | None = None
        self._context_token: Token[Context] | None = None
        provider = get_tracer_provider()
        if provider is None:
            return
        parent: Context | None = None
        activity_trace = spans.activity_trace.get()
        saga_recorder = _recorders_by_saga_id.get(step_context.saga_id)
        if saga_recorder and saga_recorder.trace:
            parent, activity_trace = saga_recorder.trace.saga_context, None
        elif activity_trace:
            parent = activity_trace.parent
        if not called.is_external:
            attributes = spans.build_saga_attributes(saga_name, step_context.saga_id)
            self._span = spans.start_attempt_span(
                provider, parent, attributes, called, self._attempt, activity_trace
            )
            parent = set_span_in_context(self._span, parent)
        self._context_token = context.attach(context.get_current() if parent is None else parent)

    @property
    def trace_fields(self) -> Fields:
        """The `trace_id` and `span_id` log fields of the current span."""
        return spans.get_trace_fields(None)

    def end_attempt(self, outcome: Outcome | None) -> None:
        """End the span and record the metrics. `outcome` is `None` for a cancelled attempt."""
        called, failure = self._called, outcome and outcome.failure
        if failure:
            outcome_label = "rejected" if failure.is_rejection else "failed"
        else:
            outcome_label = "succeeded" if outcome else "cancelled"
        if self._context_token:
            context.detach(self._context_token)
        if self._span:
            spans.end_attempt_span(self._span, outcome_label, failure.type if failure else None)
        if not called.is_external and (provider := get_meter_provider()):
            duration = time.perf_counter() - self._started_at
            # Attempt numbers restart at 1 after an operator's retry.
            attempt = max(self._attempt, called.previous_attempts + 1)
            get_metrics(provider).record_attempt(
                self._saga_name, called.name, called.phase, attempt, outcome_label, duration
            )


def _get_call_outcome(ended: CallEnded) -> str:
    return "succeeded" if ended.error is None else "rejected" if ended.is_definite else "failed"


def _count_in_process_sagas() -> list[GaugeValues]:
    # The registries are copied because this runs on the metric collection thread.
    recorders = list(_open_recorders)
    open_counts = Counter(recorder.saga_name for recorder in recorders)
    stuck_counts = Counter(
        recorder.saga_name for recorder in recorders if recorder.progress.open_incidents
    )
    return [
        GaugeValues(
            {"saga": name},
            {
                "in_flight": open_counts[name],
                "currently_stuck": stuck_counts[name],
                "currently_blocked": 0,
            },
        )
        for name in list(_started_saga_names)
    ]


gauge_sources.append(_count_in_process_sagas)
