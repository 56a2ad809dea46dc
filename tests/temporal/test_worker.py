"""`connect`, the `Worker` lifecycle, resources, task queues and `find`."""

import asyncio
import socket
import uuid
from datetime import timedelta

import pytest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.service import RPCError

import sagas
from sagas import (
    DefinitionError,
    RolledBack,
    Status,
    Stuck,
    Unreachable,
    Worker,
    resource,
    saga,
    step,
)
from sagas.runtimes.temporal.history import search_attributes
from tests.support.backends import TemporalBackend, wait_for_error, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever, define_sequence


async def test_connect_error_names_unreachable_address_or_missing_namespace(address):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        unreachable_address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        with pytest.raises(Unreachable, match=f"{unreachable_address}.*sagas dev"):
            await sagas.connect(unreachable_address)
    with pytest.raises(Unreachable, match="no namespace 'typo'"):
        await sagas.connect(address, namespace="typo")


async def test_connect_reads_temporal_address_environment_variable(address, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", address)
    assert (await sagas.connect()).service_client.config.target_host == address


async def test_worker_reports_all_definition_errors_together(client, ledger):
    with pytest.raises(DefinitionError) as exc_info:
        Worker(
            client,
            ledger.define_step("A"),
            ledger.define_step("A"),
            print,
            max_concurent_activities=1,
        )
    message = str(exc_info.value)
    assert "did you mean max_concurrent_activities?" in message
    assert "the step name 'A' is used by both" in message
    assert "is not a saga, a step" in message


async def test_resource_is_opened_once_and_closed_at_shutdown(temporal):
    log = []

    @resource
    async def load_settings():
        yield "dsn"

    @resource
    async def open_pool():
        log.append(f"open {load_settings.get()}")
        yield "pool"
        log.append("close")

    def get_pool():
        return open_pool.get()

    @step(read_only=True)
    def read_pool() -> str:
        return get_pool()

    order_saga = define_sequence(read_pool, read_pool)
    assert [await temporal.run_saga(order_saga) for _ in range(2)] == [["pool", "pool"]] * 2
    await temporal.stop_worker()
    assert log == ["open dsn", "close"]
    await temporal.start_worker(order_saga, resources={open_pool: "fake"})
    assert await temporal.run_saga(order_saga) == ["fake", "fake"]


async def test_worker_does_not_start_when_resource_fails_to_open(client, ledger, queue):
    @resource
    async def open_pool():
        raise OSError("no database")
        yield

    with pytest.raises(OSError, match="no database"):
        async with Worker(client, ledger.define_step("A"), open_pool, task_queue=queue):
            pytest.fail("the worker started although open_pool raised")


async def test_graceful_shutdown_waits_for_running_step(temporal, ledger):
    release_event = asyncio.Event()
    order_saga = define_sequence(ledger.define_step("A", before=release_event.wait))
    await temporal.start_worker(order_saga, graceful_shutdown_timeout=timedelta(minutes=1))
    handle = await temporal.start_saga(order_saga)
    await ledger.wait_for_entry(">A")
    worker, shutdown_task = temporal.worker, asyncio.create_task(temporal.stop_worker())
    await wait_until(lambda: not worker.running.is_set())
    release_event.set()
    await shutdown_task
    await temporal.start_worker(order_saga)
    await handle.result()
    assert ledger.log == [">A", "A"]


async def test_attempt_interrupted_by_shutdown_is_retried_beyond_attempt_limit(temporal, ledger):
    order_saga = define_sequence(ledger.define_step("A", before=[block_forever], retry=ONE_ATTEMPT))
    handle = await temporal.start_saga(order_saga)
    await ledger.wait_for_entry(">A")
    await temporal.start_worker(order_saga)
    assert await handle.result() == ["A result"]
    assert ledger.log == [">A", ">A", "A"]


async def test_saga_worker_does_not_poll_task_queue_set_on_step(client, ledger, queue):
    step_a, step_b = ledger.define_step("A"), ledger.define_step("B", task_queue=f"{queue}-b")
    order_saga = define_sequence(
        step_a, step_b, ledger.define_step("C", before=Declined()), task_queue=queue
    )
    async with Worker(client, order_saga) as saga_worker, Worker(client, step_b) as step_worker:
        assert (saga_worker.task_queues, step_worker.task_queues) == ([queue], [f"{queue}-b"])
        await wait_for_error(RolledBack, await order_saga.start(client, queue))
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


async def test_unregistered_step_fails_after_exhausting_attempts(temporal, ledger, queue):
    step_b = ledger.define_step("B", task_queue=f"{queue}-b", read_only=True)
    async with Worker(temporal.client, ledger.define_step("other"), task_queue=f"{queue}-b"):
        error = await temporal.run_expecting_error(
            RolledBack, define_sequence(ledger.define_step("A"), step_b)
        )
    assert "not registered on this worker" in error.report.cause
    assert (error.report.steps[1].attempts, ledger.remaining_effects) == (3, [])


async def test_find_filters_by_status_name_and_age(temporal, ledger):
    step_a = ledger.define_step("A", compensation=Declined())
    saga_name = f"it's {uuid.uuid4()}"

    @saga(name=saga_name)
    async def place_order(scenario: str) -> None:
        if scenario == "stuck":
            await step_a()
        if scenario != "completed":
            raise Declined

    await temporal.run_saga(place_order, "completed")
    await temporal.run_expecting_error(RolledBack, place_order, "compensated")
    await temporal.run_expecting_error(Stuck, place_order, "stuck")
    await temporal.stop_worker()
    await temporal.start_saga(place_order, "pending", serve=False)

    async def wait_for_statuses(expected, **filters):
        async def has_expected_statuses():
            summaries = sagas.find(temporal.client, saga=place_order, page_size=2, **filters)
            return sorted([summary.status async for summary in summaries]) == expected

        await wait_until(has_expected_statuses)

    await wait_for_statuses(["COMPENSATED", "COMPLETED", "PENDING", "STUCK"])
    await wait_for_statuses(["STUCK"], needs_person=True)
    await wait_for_statuses(["COMPLETED", "PENDING"], status=["pending", Status.COMPLETED])
    await wait_for_statuses([], older_than=timedelta(hours=1))


async def test_saga_runs_in_namespace_without_search_attributes(
    client, address, ledger, queue, monkeypatch, caplog
):
    async def deny_attribute_registration(*_):
        return False

    request = RegisterNamespaceRequest(namespace=queue)
    request.workflow_execution_retention_period.FromTimedelta(timedelta(days=1))
    await client.workflow_service.register_namespace(request)
    monkeypatch.setattr(search_attributes, "_add_attribute", deny_attribute_registration)
    async with TemporalBackend(await sagas.connect(address, namespace=queue), queue) as backend:
        await wait_until(lambda: _is_namespace_ready(backend.client))
        order_saga = define_sequence(
            ledger.define_step("A", compensation=[Declined()]),
            ledger.define_step("B", before=Declined()),
        )
        handle = await backend.start_saga(order_saga)
        await wait_for_error(Stuck, handle)
        assert "temporal operator search-attribute create" in caplog.text
        with pytest.raises(Unreachable, match="search-attribute create"):
            await anext(sagas.find(backend.client))
        # Once the search attributes exist, `find` lists the saga after its next status change.
        monkeypatch.undo()
        await backend.start_worker(order_saga)
        await handle.retry()
        await wait_for_error(RolledBack, handle)
        await wait_until(lambda: anext(sagas.find(backend.client, status="compensated"), None))


async def _is_namespace_ready(client):
    try:
        await client.count_workflows()
    except RPCError:
        return False
    return True
