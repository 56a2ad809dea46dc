"""Telemetry of a `sagas worker` subprocess that is configured only by environment variables."""

import socket
import uuid
from functools import partial

import pytest
from opentelemetry import trace

from sagas import Failed, RolledBack, Stuck
from sagas.client.dev_server import find_free_port
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.telemetry import worker_sagas
from tests.telemetry.capture import format_span_tree, sum_points
from tests.telemetry.collector import parse_attributes, run_grpc_collector, run_http_collector
from tests.telemetry.worker_process import run_worker_process, scrape_metrics

CARD = "4111-1111"


@pytest.fixture
def worker_factory(address, queue, tmp_path):
    def run_worker(**variables):
        environment = {"TEMPORAL_ADDRESS": address, "TEST_QUEUE": queue} | variables
        return run_worker_process(
            ["sagas", "worker", worker_sagas.__name__], environment, tmp_path / "log"
        )

    return run_worker


@pytest.fixture
def order_starter(client, queue):
    def start_order(scenario, **options):
        place_order = worker_sagas.place_order.options(task_queue=queue, **options)
        return place_order.start(client, f"order-{uuid.uuid4()}", CARD, scenario)

    return start_order


def find_trace_spans(handle, spans):
    (trace_id,) = {span.trace_id for span in spans if span.attributes.get("saga.id") == handle.id}
    return [span for span in spans if span.trace_id == trace_id]


async def test_worker_flushes_spans_metrics_and_logs_before_exit(
    worker_factory, order_starter, client, queue, telemetry_factory
):
    with run_http_collector() as collector:
        async with worker_factory(
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
            OTEL_BSP_SCHEDULE_DELAY="600000",
            OTEL_METRIC_EXPORT_INTERVAL="600000",
            OTEL_SERVICE_NAME="shop",
        ) as process:
            await process.wait_until_ready()
            declined, stuck, abandoned, terminated = [
                await order_starter(scenario) for scenario in ("declined", "stuck", "stuck", "wait")
            ]
            await wait_for_error(RolledBack, await order_starter("wait", deadline=0.001))
            await wait_for_error(RolledBack, declined)
            await wait_for_error(Stuck, stuck)
            await wait_for_error(Stuck, abandoned)
            await abandoned.abandon()
            await wait_for_error(Failed, abandoned, wait_for_repair=True)
            await wait_for_report(terminated, lambda report: report.waiting_for)
            await client.get_workflow_handle(terminated.id).terminate()
            await terminated.recover()
            caller_telemetry = telemetry_factory()
            with trace.get_tracer("web").start_as_current_span("checkout"):
                flaky = await order_starter("flaky")
            await flaky.result()

            async def has_one_open_workflow():
                query = f"TaskQueue = '{queue}' AND ExecutionStatus = 'Running'"
                return (await client.count_workflows(query)).count == 1

            await wait_until(has_one_open_workflow)
            assert await process.terminate_process() == 0

    spans = collector.spans + caller_telemetry.spans
    assert format_span_tree(find_trace_spans(flaky, spans)) == [
        "checkout",
        "  saga place_order",
        "    step reserve_funds 1 failed",
        "      query",
        "    step reserve_funds 2 succeeded",
        "      query",
        "    step capture_payment 1 succeeded",
        "    pivot",
        "    end place_order completed",
    ]
    assert format_span_tree(find_trace_spans(stuck, spans)) == [
        "saga place_order",
        "  step reserve_funds 1 succeeded",
        "    query",
        "  step capture_payment 1 rejected",
        "  rollback",
        "  undo release_funds 1 failed",
        "  stuck",
    ]
    assert (
        "  end place_order compensated"
        in format_span_tree(spans)[format_span_tree(spans).index("recover place_order") :]
    )
    assert collector.service_names == {"shop"}

    points = collector.points
    # These depend on the time, and on the sagas that other tests leave in the namespace.
    variable_names = {"sagas.staleness", "sagas.currently_unstarted", "sagas.currently_interrupted"}
    names = {point.name for point in points} - variable_names
    assert {name: sum_points(points, name) for name in names} == {
        "sagas.started": 6,
        "sagas.completed": 1,
        "sagas.compensated": 1,
        "sagas.expired": 1,
        "sagas.failed": 1,
        "sagas.stuck": 2,
        "sagas.recovered": 1,
        "sagas.in_flight": 1,
        "sagas.currently_stuck": 1,
        "sagas.currently_blocked": 0,
        "sagas.currently_overdue": 0,
        "sagas.reverted": 0,
        "sagas.steps.executed": 10,
        "sagas.steps.failed": 4,
        "sagas.steps.retried": 1,
        "sagas.compensations.run": 4,
        "sagas.compensations.failed": 2,
        "sagas.duration": 4,
        "sagas.step.duration": 14,
    }
    labels = {name for point in points for name in point.labels}
    assert labels == {"saga", "step", "phase", "outcome", "namespace", "task_queue"}

    logged_messages = {
        (log_record.body.string_value, parse_attributes(log_record.attributes).get("step"))
        for log_record in collector.logs
        if int.from_bytes(log_record.trace_id) == find_trace_spans(flaky, spans)[0].trace_id
        and parse_attributes(log_record.attributes)["saga_id"] == flaky.id
    }
    assert {("reserving", "reserve_funds"), ("saga closed as COMPLETED", None)} <= logged_messages
    assert CARD not in f"{collector.requests_by_signal} {process.log}"


async def test_killed_worker_leaves_no_orphan_span_and_next_worker_reports_correct_gauges(
    worker_factory, order_starter
):
    port = find_free_port()
    with run_grpc_collector() as collector:
        worker_factory = partial(
            worker_factory,
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            OTEL_BSP_SCHEDULE_DELAY="20",
            SAGAS_MAX_CACHED_SAGAS="0",
        )
        async with worker_factory() as first_worker:
            await first_worker.wait_until_ready()
            await wait_for_error(Stuck, await order_starter("stuck"))
            handle = await order_starter("hang")
            await wait_until(lambda: sum(span.name == "query" for span in collector.spans) == 2)
        async with worker_factory(SAGAS_HTTP=str(port)) as second_worker:
            await second_worker.wait_until_ready()
            await handle.result()

            async def scrape_if_one_saga_is_open():
                samples = await scrape_metrics(port)
                return samples if samples.get("sagas_in_flight") == 1 else None

            samples = await wait_until(scrape_if_one_saga_is_open)
            assert await second_worker.terminate_process() == 0

    assert (samples["sagas_currently_stuck"], samples["sagas_started_total"]) == (1, 0)
    assert format_span_tree(find_trace_spans(handle, collector.spans)) == [
        "saga place_order",
        "  step reserve_funds 1 lost",
        "    query",
        "  step reserve_funds 2 succeeded",
        "    query",
        "  step capture_payment 1 succeeded",
        "  pivot",
        "  end place_order completed",
    ]
    assert collector.service_names == {"sagas-worker"}
    assert sum_points(collector.points, "sagas.completed") == 1
    assert collector.logs


async def test_unresponsive_collector_blocks_neither_sagas_nor_worker_exit(
    worker_factory, order_starter
):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_collector:
        async with worker_factory(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{unresponsive_collector.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
            OTEL_EXPORTER_OTLP_TIMEOUT="3600",
        ) as process:
            await process.wait_until_ready()
            for _ in range(2):
                assert await (await order_starter("flaky")).result(timeout=60) == CARD
            assert await process.terminate_process() == 0

    assert "flushing telemetry to the collector timed out" in process.log
