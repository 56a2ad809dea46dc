"""Propagates trace context from the caller, through the workflow, to each activity.

Temporal's OpenTelemetry interceptors use `TEMPORAL_HEADER` in every SDK. It is read and written
here too, so that a caller or a step in another language joins the trace. Those interceptors may
overwrite it with a span that ends only with the workflow, so the saga span uses `SAGA_HEADER`.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from opentelemetry import context, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from temporalio import activity, client, worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import TypedSearchAttributes
from temporalio.exceptions import WorkflowAlreadyStartedError

from sagas.definitions.saga_ids import get_recovered_saga_id
from sagas.runtimes.temporal.attempt_state import current_attempt_state
from sagas.runtimes.temporal.history.names import RECOVERY_WORKFLOW
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE
from sagas.telemetry import spans
from sagas.telemetry.providers import get_tracer_provider

type Headers = Mapping[str, Payload]

# Both names are stored in workflow histories, so they are literals and must not change.
SAGA_HEADER = "sagas-trace"
TEMPORAL_HEADER = "_tracer-data"

_PROPAGATOR = CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])
_CARRIER_ADAPTER = TypeAdapter(dict[str, str])


def _inject_context(headers: Headers, trace_context: Context | None, *names: str) -> Headers:
    """Return `headers` with `trace_context` added under each of `names` that is not yet present.

    If `trace_context` is `None`, the current context is used.
    """
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace_context)
    if not carrier:
        return headers
    return {**dict.fromkeys(names, wrap_json(to_json(carrier)).payload), **headers}


def _extract_context(header: Payload | None) -> Context:
    """Return the trace context in `header`, or an empty one if it is missing or malformed."""
    try:
        carrier = _CARRIER_ADAPTER.validate_json(header.data if header else b"{}")
    except ValidationError:
        return Context()
    return _PROPAGATOR.extract(carrier, Context())


class ClientTracingInterceptor(client.Interceptor):
    """Creates the saga span around a start request, and adds it to the request's headers."""

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _ClientOutboundInterceptor(next)


class _ClientOutboundInterceptor(client.OutboundInterceptor):
    async def start_workflow(
        self, input: client.StartWorkflowInput
    ) -> client.WorkflowHandle[Any, Any]:
        provider = get_tracer_provider()
        if provider is None:
            return await self.next.start_workflow(input)
        attributes = input.search_attributes
        saga_name = (
            attributes.get(SAGA_ATTRIBUTE)
            if isinstance(attributes, TypedSearchAttributes)
            else None
        )
        if saga_name is None:
            # The workflow may contain a `transaction()`, whose saga span the worker creates.
            input.headers = _inject_context(input.headers, None, TEMPORAL_HEADER)
            return await self.next.start_workflow(input)
        is_recovery = input.workflow == RECOVERY_WORKFLOW
        saga_id = get_recovered_saga_id(input.id) if is_recovery else input.id
        with provider.get_tracer("sagas").start_as_current_span(
            spans.format_saga_span_name(saga_name, is_recovery=is_recovery),
            attributes=spans.build_saga_attributes(saga_name, saga_id),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            input.headers = _inject_context(input.headers, None, SAGA_HEADER, TEMPORAL_HEADER)
            try:
                return await self.next.start_workflow(input)
            except WorkflowAlreadyStartedError:
                span.update_name(f"attach {saga_name}")
                raise
            except Exception as error:
                span.update_name(f"start {saga_name}")
                span.set_status(trace.StatusCode.ERROR, type(error).__name__)
                raise


class WorkerTracingInterceptor(worker.Interceptor):
    """Reads trace context from workflow and activity headers, and adds it to workflow commands."""

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _ActivityInboundInterceptor(next) if get_tracer_provider() else next

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return _WorkflowInboundInterceptor


class _ActivityInboundInterceptor(worker.ActivityInboundInterceptor):
    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        if SAGA_HEADER not in input.headers:
            return await self.next.execute_activity(input)
        info, parent = activity.info(), _extract_context(input.headers[SAGA_HEADER])
        was_lost = current_attempt_state.get().history.was_previous_lost
        # Each activity runs in its own task, so neither context variable needs to be reset.
        spans.activity_trace.set(spans.ActivityTrace(parent, info.workflow_run_id or "", was_lost))
        if not trace.get_current_span().get_span_context().is_valid:
            context.attach(parent)
        return await self.next.execute_activity(input)


class _WorkflowInboundInterceptor(worker.WorkflowInboundInterceptor):
    """Sets `spans.workflow_trace` for the workflow's main task and for its handlers.

    The methods return the next interceptor's coroutine without awaiting it, to avoid a frame.
    """

    _trace: spans.SagaTrace | None = None

    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        headers = outbound.info().headers
        has_saga_span = SAGA_HEADER in headers
        # Propagate the header even without a provider, because the steps' workers may have one.
        if has_saga_span or get_tracer_provider():
            header = headers.get(SAGA_HEADER if has_saga_span else TEMPORAL_HEADER)
            caller_context = _extract_context(header)
            saga_context = caller_context if has_saga_span else None
            self._trace = spans.SagaTrace(caller_context, has_saga_span, saga_context)
            outbound = _WorkflowOutboundInterceptor(outbound, self._trace)
        self.next.init(outbound)

    def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        spans.workflow_trace.set(self._trace)
        return self.next.execute_workflow(input)

    def handle_signal(self, input: worker.HandleSignalInput) -> Any:
        spans.workflow_trace.set(self._trace)
        return self.next.handle_signal(input)

    def handle_update_handler(self, input: worker.HandleUpdateInput) -> Any:
        spans.workflow_trace.set(self._trace)
        return self.next.handle_update_handler(input)


class _WorkflowOutboundInterceptor(worker.WorkflowOutboundInterceptor):
    def __init__(self, next: worker.WorkflowOutboundInterceptor, trace: spans.SagaTrace) -> None:
        super().__init__(next)
        self._trace = trace

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        self._add_trace_headers(input, SAGA_HEADER, TEMPORAL_HEADER)
        return self.next.start_activity(input)

    def start_local_activity(
        self, input: worker.StartLocalActivityInput
    ) -> workflow.ActivityHandle[Any]:
        self._add_trace_headers(input, SAGA_HEADER, TEMPORAL_HEADER)
        return self.next.start_local_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        self._add_trace_headers(input, TEMPORAL_HEADER)
        return await self.next.start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        self._add_trace_headers(input, TEMPORAL_HEADER)
        if self._trace.is_continued:
            self._add_trace_headers(input, SAGA_HEADER)
        self.next.continue_as_new(input)

    def _add_trace_headers(self, input: Any, *names: str) -> None:
        if self._trace.saga_context is not None:
            input.headers = _inject_context(input.headers, self._trace.saga_context, *names)
