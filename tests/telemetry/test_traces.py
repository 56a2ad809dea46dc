import asyncio
import uuid
from datetime import timedelta

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowUpdateStage
from temporalio.contrib.opentelemetry import (
    OpenTelemetryPlugin,
    TracingInterceptor,
    create_tracer_provider,
)
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import sagas
from sagas import RolledBack, Stuck, pivot, saga, step, transaction
from tests.support.backends import TemporalBackend, wait_for_error, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever
from tests.telemetry.capture import format_span_tree


def start_span(name):
    return trace.get_tracer("shop").start_as_current_span(name)


def emit_query_span():
    with start_span("query"):
        pass


async def test_trace_links_caller_saga_attempts_and_application_spans(telemetry, backend, ledger):
    step_a = ledger.define_step("A", before=[ConnectionError(), emit_query_span])
    step_b, step_c = (
        ledger.define_step("B", compensation=False),
        ledger.define_step("C", compensation=False),
    )

    @saga
    async def place_order() -> None:
        await step_a()
        await pivot(step_b())
        await step_c()

    with start_span("checkout"):
        handle = await backend.start_saga(place_order)
    await handle.result()

    assert format_span_tree(telemetry.spans) == [
        "checkout",
        "  saga place_order",
        "    step A 1 failed",
        "    step A 2 succeeded",
        "      query",
        "    step B 1 succeeded",
        "    pivot",
        "    step C 1 succeeded",
        "    end place_order completed",
    ]
    assert telemetry.find_spans("pivot")[0].event_names == ["pivot"]
    assert [span.label for span in telemetry.spans if span.is_error] == ["step A 1 failed"]
    assert telemetry.find_spans("step A")[0].attributes == {
        "saga.name": "place_order",
        "saga.id": handle.id,
        "saga.step": "A",
        "saga.call": 1,
        "saga.phase": "step",
        "saga.attempt": 1,
        "saga.outcome": "failed",
        "error.type": "ConnectionError",
    }


async def test_stuck_saga_has_complete_trace_while_open(telemetry, backend, ledger):
    step_a = ledger.define_step(
        "A", compensation=[OSError()], compensation_options={"retry": ONE_ATTEMPT}
    )
    step_b = ledger.define_step("B", before=Declined())

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()

    handle = await backend.start_saga(place_order)
    await wait_for_error(Stuck, handle)
    stuck_tree = [
        "saga place_order",
        "  step A 1 succeeded",
        "  step B 1 rejected",
        "  rollback",
        "  undo compensate A 1 failed",
        "  stuck",
    ]
    assert format_span_tree(telemetry.spans) == stuck_tree
    assert telemetry.find_spans("stuck")[0].event_names == ["stuck"]

    await handle.retry()
    await wait_for_error(RolledBack, handle, wait_for_repair=True)
    spans_after_repair = [
        "  repair",
        "  undo compensate A 1 succeeded",
        "  end place_order compensated",
    ]
    assert format_span_tree(telemetry.spans) == stuck_tree + spans_after_repair


async def test_cancelled_attempt_ends_its_span(telemetry, backend, ledger):
    step_a = ledger.define_step("A", after=block_forever)

    @saga
    async def place_order() -> None:
        await step_a()

    handle = await backend.start_saga(place_order)
    await ledger.wait_for_entry("A")
    await handle.cancel()
    await wait_for_error(RolledBack, handle)

    assert "  step A 1 cancelled" in format_span_tree(telemetry.spans)


async def test_baggage_propagates_to_synchronous_step(telemetry, backend):
    @step(read_only=True)
    def get_tenant() -> str:
        emit_query_span()
        return baggage.get_baggage("tenant")

    @saga
    async def place_order() -> str:
        return await get_tenant()

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    handle = await backend.start_saga(place_order)
    context.detach(token)

    assert await handle.result() == "acme"
    assert format_span_tree(telemetry.spans)[1:3] == ["  step get_tenant 1 succeeded", "    query"]


async def test_external_step_and_inline_compensation_get_one_span_each(telemetry, backend, ledger):
    @activity.defn
    async def book_room() -> None:
        emit_query_span()

    booking_step, step_b = step(book_room), ledger.define_step("B", before=Declined())

    @booking_step.undo_with
    async def cancel_booking(_: None) -> None: ...

    @saga
    async def place_order() -> None:
        await booking_step()
        await step_b()

    await backend.run_expecting_error(RolledBack, place_order)

    assert sorted(format_span_tree(telemetry.spans)) == [
        "  end place_order compensated",
        "  query",
        "  rollback",
        "  step B 1 rejected",
        "  step book_room 1 succeeded",
        "  undo cancel_booking 1 succeeded",
        "saga place_order",
    ]
    totals = await telemetry.collect_totals()
    assert (totals["sagas.steps.executed"], totals["sagas.compensations.run"]) == (2, 1)


@pytest.fixture
async def untraced_client(address):
    """A client that sends no trace header, like `temporal workflow start`."""
    return await Client.connect(address)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("provider_factory", [TracerProvider, create_tracer_provider])
async def test_saga_with_untraced_caller_keeps_one_trace_across_replays(
    telemetry_factory, temporal, untraced_client, ledger, provider_factory, local
):
    telemetry = telemetry_factory(provider_factory(shutdown_on_exit=False))
    step_a, step_b = ledger.define_steps("AB", local=local)

    @saga(task_queue=temporal.queue)
    async def place_order() -> None:
        await step_a()
        await asyncio.sleep(0.001)
        await pivot()
        await step_b()

    await temporal.start_worker(place_order, max_cached_workflows=0)
    await place_order.run(untraced_client, str(uuid.uuid4()))

    assert format_span_tree(telemetry.spans) == [
        "saga place_order",
        "  step A 1 succeeded",
        "  pivot",
        "  step B 1 succeeded",
        "  end place_order completed",
    ]


async def test_sampling_decision_applies_to_all_spans_of_a_saga(
    telemetry_factory, temporal, untraced_client, ledger
):
    telemetry = telemetry_factory(
        TracerProvider(ParentBasedTraceIdRatio(0.5), shutdown_on_exit=False)
    )
    step_a = ledger.define_step("A")

    @saga(task_queue=temporal.queue)
    async def place_order() -> None:
        await step_a()

    await temporal.start_worker(place_order, max_cached_workflows=0)
    await asyncio.gather(*(place_order.run(untraced_client, str(uuid.uuid4())) for _ in range(8)))

    complete_tree = ["saga place_order", "  step A 1 succeeded", "  end place_order completed"]
    assert format_span_tree(telemetry.spans) == complete_tree * len(
        telemetry.find_spans("saga place_order")
    )


class FailingSpanProcessor(SpanProcessor):
    def __init__(self, path):
        self.path = path

    def on_end(self, span):
        with open(self.path, "a") as file:  # noqa: PTH123
            print(span.name, file=file)
        raise RuntimeError("a bug in the processor")


async def test_span_processor_can_open_files_and_raise_without_failing_saga(
    telemetry_factory, temporal, untraced_client, ledger, tmp_path
):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(FailingSpanProcessor(tmp_path / "spans"))
    telemetry_factory(provider)
    step_a = ledger.define_step("A")

    @saga(task_queue=temporal.queue)
    async def place_order() -> None:
        await step_a()
        await pivot()

    await temporal.start_worker(place_order)
    await place_order.run(untraced_client, str(uuid.uuid4()))

    assert ledger.log == [">A", "A"]
    assert (tmp_path / "spans").read_text() == "saga place_order\nstep A\npivot\nend place_order\n"


async def test_duplicate_start_creates_attach_span_instead_of_second_saga_span(telemetry, temporal):
    @saga
    async def place_order() -> None: ...

    first_handle = await temporal.start_saga(place_order)
    await first_handle.result()
    await (await temporal.start_saga(place_order, id=first_handle.id)).result()

    assert format_span_tree(telemetry.spans) == [
        "saga place_order",
        "  end place_order completed",
        "attach place_order",
    ]


async def test_providers_set_after_worker_start_are_used(telemetry_factory, temporal, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def place_order() -> None:
        await step_a()

    await temporal.run_saga(place_order)
    telemetry = telemetry_factory()
    await temporal.run_saga(place_order)

    assert format_span_tree(telemetry.spans) == [
        "saga place_order",
        "  step A 1 succeeded",
        "  end place_order completed",
    ]
    assert (await telemetry.collect_totals())["sagas.completed"] == 1


async def test_history_has_no_trace_header_without_provider(temporal, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def place_order() -> None:
        await step_a()

    handle = await temporal.start_saga(place_order)
    await handle.result()

    assert "trace" not in (await temporal.fetch_history(handle.id)).to_json()


@pytest.mark.parametrize("integration", ["interceptor", "plugin"])
async def test_spans_share_one_trace_with_temporal_opentelemetry_integration(
    telemetry_factory, address, queue, ledger, integration
):
    if integration == "plugin":
        telemetry = telemetry_factory(create_tracer_provider(shutdown_on_exit=False))
        options = {"plugins": [OpenTelemetryPlugin(add_temporal_spans=True)]}
    else:
        telemetry = telemetry_factory()
        options = {"interceptors": [TracingInterceptor()]}
    step_a, step_b = ledger.define_step("A", before=emit_query_span), ledger.define_step("B")

    @saga
    async def place_order() -> None:
        await step_a()
        await pivot()
        await step_b()

    async with TemporalBackend(await sagas.connect(address, **options), queue) as backend:
        await backend.start_worker(place_order, max_cached_workflows=0)
        with start_span("checkout"):
            await backend.run_saga(place_order)

    lines = [line.strip() for line in format_span_tree(telemetry.spans)]
    assert len({span.trace_id for span in telemetry.spans}) == 1
    for label in ("saga place_order", "step A 1 succeeded", "pivot", "end place_order completed"):
        assert lines.count(label) == 1
    assert lines.count("RunActivity:A") == 1
    assert (
        telemetry.find_spans("step A")[0].parent_id
        == telemetry.find_spans("saga place_order")[0].span_id
    )
    assert telemetry.find_spans("query")[0].parent_id == telemetry.find_spans("step A")[0].span_id


@step(read_only=True)
async def read_balance() -> None: ...


@workflow.defn
class Account:
    @workflow.run
    async def run(self) -> None:
        async with transaction():
            await read_balance()
        await workflow.wait_condition(lambda: False)

    @workflow.update
    async def open_transaction(self) -> None:
        async with transaction():
            await read_balance()
            await workflow.wait_condition(lambda: False)


async def test_each_transaction_has_saga_span_under_workflow_caller(telemetry, client, queue):
    async with Worker(
        client,
        task_queue=queue,
        workflows=[Account],
        plugins=[sagas.Plugin(read_balance)],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,
        graceful_shutdown_timeout=timedelta(0),
    ):
        with start_span("signup"):
            handle = await client.start_workflow(Account.run, id=queue, task_queue=queue)
        await wait_until(lambda: telemetry.find_spans("end Account"))
        await handle.start_update(
            Account.open_transaction, wait_for_stage=WorkflowUpdateStage.ACCEPTED
        )
        await wait_until(lambda: len(telemetry.find_spans("step read_balance")) == 2)

        async def has_one_open_saga():
            return await telemetry.collect_gauges("Account") == (1, 0, 0)

        await wait_until(has_one_open_saga)
        await handle.terminate()

    assert format_span_tree(telemetry.spans) == [
        "signup",
        "  saga Account",
        "    step read_balance 1 succeeded",
        "    end Account completed",
        "  saga Account",
        "    step read_balance 1 succeeded",
    ]
