"""Propagates the values of `sagas.ContextVar`, and the application's own headers.

The values reach a workflow in a header, because anyone who can list workflows reads the memo.
Headers bypass a payload codec, so with one they are in the memo, encoded. A managed step has them
in its record. An external activity, whose arguments are the application's, needs a header.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn, Protocol

from pydantic_core import from_json, to_json
from temporalio import activity, client, worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import HeaderCodecBehavior, RawValue

from sagas.definitions.context_var import ContextValues, context_values
from sagas.definitions.external_values import active_converter
from sagas.definitions.serialization import NULL
from sagas.engine.runtime import Request
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.payloads import ContextualConverter, decode_payloads, wrap_json
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.tracing import SAGA_HEADER, TEMPORAL_HEADER
from sagas.runtimes.temporal.worker_context import WorkerContext, get_worker_context

external_request: ContextVar[Request | None] = ContextVar("sagas.external_request", default=None)
"""Set while an external step is being scheduled."""

_TRACE_HEADERS = (SAGA_HEADER, TEMPORAL_HEADER)


class _StartRequest(Protocol):
    memo: Any
    headers: Any


def add_context(request: _StartRequest, *, has_codec: bool) -> None:
    """Add the current values of the context variables, if any is set, to `request`."""
    if not (values := context_values.get()):
        return
    value = wrap_json(to_json(values))
    headers = dict(request.headers or {})
    headers.pop(names.CONTEXT_HEADER, None)
    if has_codec:
        request.memo = {**(request.memo or {}), names.CONTEXT_MEMO_KEY: value}
    else:
        headers[names.CONTEXT_HEADER] = value.payload
    request.headers = headers


def get_context_client(base: client.Client) -> client.Client:
    """Return `base`, or a copy if it would not start a workflow in the current context."""
    if not context_values.get():
        return base
    config = base.config(active_config=True)
    has_codec = base.data_converter.payload_codec is not None
    if any(
        isinstance(interceptor, ClientContextInterceptor) and interceptor.has_codec() == has_codec
        for interceptor in config["interceptors"]
    ):
        return base
    config["plugins"] = []  # The active configuration already has their changes.
    return client.Client(**add_context_interceptor(config))


def add_context_interceptor(config: client.ClientConfig) -> client.ClientConfig:
    """Give `config` its own `ClientContextInterceptor`, and return `config`."""
    config["interceptors"] = [
        *(i for i in config.get("interceptors", ()) if not isinstance(i, ClientContextInterceptor)),
        # A later plugin may add the codec.
        ClientContextInterceptor(lambda: config["data_converter"].payload_codec is not None),
    ]
    return config


async def create_client_with_saga_context(base: client.Client, run: RunHistory) -> client.Client:
    """Return a copy of `base` that starts workflows in the context that `run` was started in.

    The headers and the context variables of the caller are dropped, except for its trace context.
    """
    config = base.config(active_config=True)
    # The client applies to each header what is removed from it here.
    converter = base.data_converter
    if config["header_codec_behavior"] is not HeaderCodecBehavior.CODEC:
        converter = replace(converter, payload_codec=None)
    headers = {
        name: (await decode_payloads(converter, [payload]))[0]
        for name, payload in run.headers.items()
        if name not in _TRACE_HEADERS
    }
    context = None
    if run.context and names.CONTEXT_HEADER not in headers:
        context = wrap_json((await run.context.decode_json())[0])
    # The last interceptor is the innermost. The plugins have already configured `config`.
    config["interceptors"] = [*config["interceptors"], _ContextReplacer(headers, context)]
    config["plugins"] = []
    return client.Client(**config)


class _ContextReplacer(client.Interceptor):
    def __init__(self, headers: Mapping[str, Payload], context: RawValue | None) -> None:
        self._headers, self._context = headers, context

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        headers, context = self._headers, self._context

        class Outbound(client.OutboundInterceptor):
            async def start_workflow(self, input: client.StartWorkflowInput) -> Any:
                kept = {name: input.headers[name] for name in input.headers.keys() & _TRACE_HEADERS}
                input.headers = {**headers, **kept}
                memo = {**(input.memo or {}), names.CONTEXT_MEMO_KEY: context}
                if context is None:
                    del memo[names.CONTEXT_MEMO_KEY]
                input.memo = memo or None
                return await self.next.start_workflow(input)

        return Outbound(next)


class ClientContextInterceptor(client.Interceptor):
    """Adds the context to any workflow that the client starts: it may have a `transaction()`."""

    def __init__(self, has_codec: Callable[[], bool]) -> None:
        self.has_codec = has_codec

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _ClientOutboundInterceptor(next, self.has_codec)


class _ClientOutboundInterceptor(client.OutboundInterceptor):
    def __init__(self, next: client.OutboundInterceptor, has_codec: Callable[[], bool]) -> None:
        super().__init__(next)
        self._has_codec = has_codec

    def start_workflow(self, input: client.StartWorkflowInput) -> Any:
        add_context(input, has_codec=self._has_codec())
        return self.next.start_workflow(input)

    def start_update_with_start_workflow(
        self, input: client.StartWorkflowUpdateWithStartInput
    ) -> Any:
        add_context(input.start_workflow_input, has_codec=self._has_codec())
        return self.next.start_update_with_start_workflow(input)


class WorkerContextInterceptor(worker.Interceptor):
    """Sets `context_values` and `active_converter` for workflow code and for activities.

    Args:
        context: The worker's context.
        worker_client: `None` for a replayer. `activity.client()` fails in a synchronous activity.
    """

    def __init__(self, context: WorkerContext, worker_client: client.Client | None) -> None:
        self._client = worker_client
        self._converter = ContextualConverter(context.has_custom_converter)

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        assert self._client
        return _ActivityInboundInterceptor(next, self._converter, self._client)

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return _WorkflowInboundInterceptor


class _ActivityInboundInterceptor(worker.ActivityInboundInterceptor):
    def __init__(
        self,
        next: worker.ActivityInboundInterceptor,
        converter: ContextualConverter,
        worker_client: client.Client,
    ) -> None:
        super().__init__(next)
        self._converter, self._client = converter, worker_client

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        values = None
        if names.CONTEXT_HEADER in input.headers:
            values = from_json(input.headers[names.CONTEXT_HEADER].data)
        elif names.RECORDED_CONTEXT_HEADER in input.headers:
            values = await _fetch_recorded_values(self._client)
        # Each activity runs in its own task, so neither context variable needs to be reset.
        context_values.set(values)
        active_converter.set(self._converter)
        return await self.next.execute_activity(input)


async def _fetch_recorded_values(worker_client: client.Client) -> ContextValues | None:
    """Read the values of the current external step from its saga's history."""
    info = activity.info()
    assert info.workflow_id
    assert info.workflow_run_id
    history = await fetch_run_history(worker_client, info.workflow_id, info.workflow_run_id)
    call, _ = history.pending_activities[info.activity_id]
    return call.context


class _WorkflowInboundInterceptor(worker.WorkflowInboundInterceptor):
    """The methods return the next interceptor's coroutine without awaiting it, to avoid a frame."""

    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        info = outbound.info()
        payload = info.headers.get(names.CONTEXT_HEADER, info.raw_memo.get(names.CONTEXT_MEMO_KEY))
        self._values: ContextValues | None = from_json(payload.data) if payload else None
        self._converter: ContextualConverter | None = None
        self.next.init(_WorkflowOutboundInterceptor(outbound))

    def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        self._set_variables()
        return self.next.execute_workflow(input)

    def handle_signal(self, input: worker.HandleSignalInput) -> Any:
        self._set_variables()
        return self.next.handle_signal(input)

    def handle_query(self, input: worker.HandleQueryInput) -> Any:
        self._set_variables()
        return self.next.handle_query(input)

    def handle_update_validator(self, input: worker.HandleUpdateInput) -> None:
        self._set_variables()
        self.next.handle_update_validator(input)

    def handle_update_handler(self, input: worker.HandleUpdateInput) -> Any:
        self._set_variables()
        return self.next.handle_update_handler(input)

    def _set_variables(self) -> None:
        if self._converter is None:
            self._converter = ContextualConverter(get_worker_context().has_custom_converter)
        context_values.set(self._values)
        active_converter.set(self._converter)


class _WorkflowOutboundInterceptor(worker.WorkflowOutboundInterceptor):
    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        if request := external_request.get():
            progress, values = request.policy.progress, request.event.context
            has_details = bool(progress and progress.heartbeat_details)
            headers = {names.HEARTBEAT_HEADER: wrap_json(to_json(has_details)).payload}
            if values and get_worker_context().has_codec:
                headers[names.RECORDED_CONTEXT_HEADER] = wrap_json(NULL).payload
            elif values:
                headers[names.CONTEXT_HEADER] = wrap_json(to_json(values)).payload
            input.headers = {**input.headers, **headers}
        return self.next.start_activity(input)

    def start_child_workflow(self, input: worker.StartChildWorkflowInput) -> Any:
        add_context(input, has_codec=get_worker_context().has_codec)
        return self.next.start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        has_codec = get_worker_context().has_codec
        # The new run inherits the current memo only if the request has none.
        if has_codec and context_values.get() and not input.memo:
            input.memo = {
                key: RawValue(payload)
                for key, payload in workflow.info().raw_memo.items()
                if key != names.RECORD_MEMO_KEY
            }
        add_context(input, has_codec=has_codec)
        self.next.continue_as_new(input)
