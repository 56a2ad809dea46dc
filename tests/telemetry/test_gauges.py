"""The gauges that are read from the visibility store: their values, their cost and their age."""

import asyncio
import uuid
from collections import Counter
from contextlib import AsyncExitStack
from datetime import timedelta

import pytest
from temporalio.client import Interceptor, OutboundInterceptor

import sagas
from sagas import Signal, Status, pivot, saga
from sagas.cli.causes import CauseReader
from sagas.client.dev_server import start_dev_server
from sagas.client.start import start_listed_workflow
from sagas.runtimes.temporal import open_saga_counter
from sagas.runtimes.temporal.history import pending_runs, saga_counts
from sagas.runtimes.temporal.history.saga_counts import SagaKey, count_task_queue_sagas
from tests.support.backends import wait_for_report, wait_until
from tests.support.ledger import Declined
from tests.telemetry.capture import sum_points

proceed = Signal[None]("proceed")


@pytest.fixture(autouse=True)
def short_cache_ttl(monkeypatch):
    monkeypatch.setattr(open_saga_counter, "TASK_QUEUE_TTL_SECONDS", 0.1)
    monkeypatch.setattr(open_saga_counter, "NAMESPACE_TTL_SECONDS", 0.1)
    monkeypatch.setattr(open_saga_counter, "_MAX_TTL_EXTENSION_SECONDS", 0.5)


class QueryRecorder(Interceptor):
    """Records the visibility queries of a client."""

    def __init__(self):
        self.queries = []

    def intercept_client(self, next):
        queries = self.queries

        class Outbound(OutboundInterceptor):
            def list_workflows(self, input):
                queries.append(input.query)
                return super().list_workflows(input)

            async def count_workflows(self, input):
                queries.append(input.query)
                return await super().count_workflows(input)

        return Outbound(next)


async def wait_for_gauge(telemetry, name, expected, **labels):
    async def has_expected_value():
        return sum_points(await telemetry.collect_points(), f"sagas.{name}", **labels) == expected

    await wait_until(has_expected_value)


async def start_unserved_saga(client, name, task_queue, **options):
    saga_id = f"saga-{uuid.uuid4()}"
    await start_listed_workflow(client, name, name, id=saga_id, task_queue=task_queue, **options)
    return saga_id


async def test_throttled_workers_count_20_saga_types_and_keep_values_without_server(
    telemetry, ledger
):
    step_a = ledger.define_step("A", before=Declined())

    def define_saga(index):
        @saga(name=f"type-{index}", task_queue="throttled")
        async def become_stuck() -> None:
            await pivot()
            await step_a()

        return become_stuck

    definitions, recorder = list(map(define_saga, range(20))), QueryRecorder()
    server = await start_dev_server(settings={"frontend.namespaceRPS.visibility": "10"})
    async with AsyncExitStack() as stack:
        stack.push_async_callback(server.shutdown)
        address = server.client.service_client.config.target_host
        client = await sagas.connect(address, interceptors=[recorder])
        async with sagas.Worker(client, *definitions):
            for definition in definitions:
                await definition.start(client, definition.name)
            await wait_for_gauge(telemetry, "currently_stuck", 20, task_queue="throttled")

        # Three processes would each make this query.
        recorder.queries.clear()
        queries = [count_task_queue_sagas(client, {"throttled"}) for _ in range(3)]
        expected = {
            SagaKey("throttled", definition.name): Counter(in_flight=1, currently_stuck=1)
            for definition in definitions
        }
        assert await asyncio.gather(*queries) == [expected] * 3
        assert len(recorder.queries) == 3

        async with open_saga_counter.report_open_sagas(client, "throttled", ["idle"]):

            async def get_points_with_all_gauges():
                points = await telemetry.collect_points()
                names = {point.name for point in points if point.labels.get("saga") == "idle"}
                return {"sagas.in_flight", "sagas.currently_unstarted"} <= names

            await wait_until(get_points_with_all_gauges)
            await stack.aclose()

            async def get_stale_points():
                points = await telemetry.collect_points()
                return sum_points(points, "sagas.staleness", task_queue="throttled") > 3 and points

            points = await wait_until(get_stale_points)
            assert sum_points(points, "sagas.currently_stuck", task_queue="throttled") == 20


async def test_counts_are_exact_when_open_sagas_span_many_pages(temporal, ledger, monkeypatch):
    monkeypatch.setattr(saga_counts, "PAGE_SIZE", 2)
    step_a, client, queue = (
        ledger.define_step("A", before=Declined()),
        temporal.client,
        temporal.queue,
    )

    @saga(name="common")
    async def become_stuck() -> None:
        await pivot()
        await step_a()

    await wait_for_report(await temporal.start_saga(become_stuck), Status.STUCK)
    await temporal.stop_worker()
    for name in ['"quoted"', "rare", "rare", *["common"] * 10]:
        await start_unserved_saga(client, name, queue, start_delay=timedelta(days=1))
    expected = {
        SagaKey(queue, "common"): Counter(in_flight=11, currently_stuck=1),
        SagaKey(queue, "rare"): Counter(in_flight=2),
        SagaKey(queue, '"quoted"'): Counter(in_flight=1),
    }

    async def has_expected_counts():
        return await count_task_queue_sagas(client, {queue}) == expected

    await wait_until(has_expected_counts)


async def test_unstarted_sagas_are_listed_and_counted_unless_delayed(
    telemetry, temporal, monkeypatch
):
    name, client, unpolled_queue = f"saga-{uuid.uuid4()}", temporal.client, f"{temporal.queue}-2"

    @saga(name=name)
    async def wait_for_signal() -> None:
        await proceed.wait()

    async def find_statuses(**filters):
        return {row.id: row.status async for row in sagas.find(client, saga=name, **filters)}

    running = await temporal.start_saga(wait_for_signal)
    unpolled_id = await start_unserved_saga(client, name, unpolled_queue)
    delayed_id = await start_unserved_saga(client, name, temporal.queue, start_delay=timedelta(1))
    expected = {running.id: "RUNNING", unpolled_id: "PENDING", delayed_id: "PENDING"}

    async def has_expected_statuses():
        return await find_statuses() == expected

    await wait_until(has_expected_statuses)
    monkeypatch.setattr(pending_runs, "START_THRESHOLD", timedelta(hours=1))
    assert await find_statuses(needs_person=True) == {}
    assert await find_statuses(status="running") == {running.id: "RUNNING"}

    monkeypatch.setattr(pending_runs, "START_THRESHOLD", timedelta(0))
    assert await find_statuses(needs_person=True) == {unpolled_id: "PENDING"}
    assert set(await find_statuses(needs_person=False)) == {running.id, delayed_id}
    await wait_for_gauge(telemetry, "currently_unstarted", 1, saga=name, task_queue=unpolled_queue)
    await wait_for_gauge(telemetry, "currently_unstarted", 1, saga=name)

    unknown_id = await start_unserved_saga(client, f"{name}-unknown", temporal.queue)
    await wait_for_gauge(telemetry, "currently_unstarted", 1, saga=f"{name}-unknown")
    await client.get_workflow_handle(unknown_id).terminate()
    async with sagas.Worker(client, wait_for_signal, task_queue=unpolled_queue):
        await wait_for_gauge(telemetry, "currently_unstarted", 0, saga=name)


async def test_interrupted_saga_is_counted_until_it_is_recovered(telemetry, temporal, ledger):
    name, step_a = f"saga-{uuid.uuid4()}", ledger.define_step("A")

    @saga(name=name)
    async def place_order() -> None:
        await step_a()
        await proceed.wait()

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.client.get_workflow_handle(handle.id).terminate()
    await wait_for_gauge(telemetry, "currently_interrupted", 1, saga=name)
    await handle.recover()
    await wait_for_gauge(telemetry, "currently_interrupted", 0, saga=name)


async def test_failing_compensation_is_counted_and_has_a_cause_while_it_retries(
    telemetry, temporal, ledger, monkeypatch
):
    monkeypatch.setattr("sagas.engine.dispatcher.OVERDUE_SECONDS", 0.5)
    name, step_a = f"saga-{uuid.uuid4()}", ledger.define_step("A", compensation=ConnectionError())

    @saga(name=name)
    async def place_order() -> None:
        await step_a()
        raise Declined

    handle = await temporal.start_saga(place_order)
    await wait_for_gauge(telemetry, "currently_overdue", 1, saga=name)
    rows = [row async for row in sagas.find(temporal.client, saga=name)]
    (cause,) = await CauseReader(temporal.client).read_causes(rows)
    assert (cause.step, cause.error) == ((await handle.report()).steps[0].undo, "ConnectionError")
    await temporal.client.get_workflow_handle(handle.id).terminate()
    await wait_for_gauge(telemetry, "currently_overdue", 0, saga=name)
