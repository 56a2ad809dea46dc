"""Undocumented behaviour of Temporal, OpenTelemetry and CPython that telemetry depends on.

Each test fails if an upgrade changes one dependency. Its docstring names the dependent code.
"""

import copy
import logging
import subprocess
import sys
from datetime import timedelta

import pytest
from opentelemetry import baggage, context, metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.opentelemetry import (
    OpenTelemetryPlugin,
    TracingInterceptor,
    create_tracer_provider,
)
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from sagas.runtimes.temporal.tracing import TEMPORAL_HEADER
from sagas.telemetry.log_messages import redact_exception
from sagas.telemetry.providers import get_meter_provider, get_tracer_provider, is_replay_safe


@pytest.mark.parametrize("integration", ["interceptor", "plugin"])
async def test_sdk_writes_w3c_trace_context_to_tracer_data_header(
    telemetry_factory, address, queue, integration
):
    """`tracing.TEMPORAL_HEADER` must have the name and the format that the SDK uses."""
    if integration == "plugin":
        telemetry_factory(create_tracer_provider(shutdown_on_exit=False))
        client = await Client.connect(address, plugins=[OpenTelemetryPlugin()])
    else:
        telemetry_factory()
        client = await Client.connect(address, interceptors=[TracingInterceptor()])

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    try:
        with trace.get_tracer("shop").start_as_current_span("checkout") as span:
            handle = await client.start_workflow("Unregistered", id=queue, task_queue=queue)
    finally:
        context.detach(token)
    await handle.terminate()

    history = await handle.fetch_history()
    headers = history.events[0].workflow_execution_started_event_attributes.header.fields
    assert list(headers) == [TEMPORAL_HEADER] == ["_tracer-data"]
    assert headers[TEMPORAL_HEADER].metadata["encoding"] == b"json/plain"
    carrier = PayloadConverter.default.from_payload(headers[TEMPORAL_HEADER])
    assert carrier["traceparent"].startswith(f"00-{span.get_span_context().trace_id:032x}-")
    assert carrier["baggage"] == "tenant=acme"


@activity.defn
async def raise_application_error() -> None:
    activity.logger.warning("application message")
    raise ApplicationError("injected failure", non_retryable=True)


@workflow.defn
class FailingActivityWorkflow:
    @workflow.run
    async def run(self) -> None:
        timeout = timedelta(seconds=60)
        await workflow.execute_activity(raise_application_error, start_to_close_timeout=timeout)


async def test_sdk_marks_activity_failure_record_with_error_identifier(address, queue, caplog):
    """`log_messages.should_log_record` identifies the SDK's record by this attribute."""
    caplog.set_level(logging.WARNING, "temporalio.activity")
    client = await Client.connect(address)

    async with Worker(
        client,
        task_queue=queue,
        workflows=[FailingActivityWorkflow],
        activities=[raise_application_error],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        with pytest.raises(WorkflowFailureError):
            await client.execute_workflow(FailingActivityWorkflow.run, id=queue, task_queue=queue)

    identifiers = [
        vars(record).get("__temporal_error_identifier")
        for record in caplog.records
        if record.name == "temporalio.activity"
    ]
    assert identifiers == [None, "ActivityFailure"]


def test_workflow_api_outside_workflow_raises_not_in_workflow_event_loop_error():
    """`sagas.testing` recognizes this exception by its class name."""
    with pytest.raises(Exception) as caught:
        workflow.info()

    assert caught.type.__name__ == "_NotInWorkflowEventLoopError"


class FixedIdGenerator:
    """Implements only the methods that `spans._SeededIdGenerator` does."""

    def generate_trace_id(self):
        return 1

    def generate_span_id(self):
        return 2

    def is_trace_id_random(self):
        return True


def test_copied_sdk_tracer_takes_span_ids_from_its_id_generator_attribute():
    """`spans._create_seeded_tracer` replaces this attribute on a copy of the tracer."""
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("sagas")
    assert "id_generator" in vars(tracer)

    tracer_copy = copy.copy(tracer)
    tracer_copy.id_generator = FixedIdGenerator()

    span_context = tracer_copy.start_span("copy", context.Context()).get_span_context()
    assert (span_context.trace_id, span_context.span_id) == (1, 2)
    assert tracer.start_span("original").get_span_context().span_id != 2


def test_replay_safe_tracer_has_no_id_generator_attribute():
    """`spans.record_saga_span` must leave id generation to Temporal's provider."""
    provider = create_tracer_provider(shutdown_on_exit=False)

    assert "id_generator" not in vars(provider.get_tracer("sagas"))
    assert is_replay_safe(provider)
    assert not is_replay_safe(TracerProvider(shutdown_on_exit=False))


def test_default_and_noop_providers_are_defined_in_api_modules():
    """`providers._exclude_noop_provider` identifies them by module. Globals need a new process."""
    program = """
from opentelemetry import metrics, trace
from sagas.telemetry.providers import get_meter_provider, get_tracer_provider
assert (get_tracer_provider(), get_meter_provider()) == (None, None)
trace.set_tracer_provider(trace.NoOpTracerProvider())
metrics.set_meter_provider(metrics.NoOpMeterProvider())
assert (get_tracer_provider(), get_meter_provider()) == (None, None)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_private_provider_globals_back_public_getters(telemetry):
    """The `telemetry_factory` fixture patches `_TRACER_PROVIDER` and `_METER_PROVIDER`."""
    assert isinstance(trace.get_tracer_provider(), TracerProvider)
    assert isinstance(metrics.get_meter_provider(), MeterProvider)
    assert get_tracer_provider() is trace.get_tracer_provider()
    assert get_meter_provider() is metrics.get_meter_provider()


def test_literal_exception_message_is_identical_to_code_constant():
    """`log_messages._redact_message` finds a literal message in `co_consts` by identity."""
    with pytest.raises(ValueError) as literal_error:
        raise ValueError("invalid card")
    with pytest.raises(ValueError) as computed_error:
        raise ValueError(" ".join(["invalid", "card"]))

    assert str(redact_exception(literal_error.value)) == "invalid card"
    assert "redacted" in str(redact_exception(computed_error.value))
