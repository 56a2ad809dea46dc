import asyncio
import inspect
import sys
from pathlib import Path

import pytest
from opentelemetry import trace

from sagas import (
    Conflict,
    Handle,
    NotFound,
    Signal,
    Status,
    Stuck,
    SyncClient,
    Unreachable,
    UsageError,
    pivot,
    saga,
)
from sagas.client.dev_server import find_free_port
from sagas.client.sync_client import SyncHandle
from tests.support.backends import wait_until
from tests.support.ledger import Declined
from tests.sync_client.web_app import double_amount
from tests.telemetry.conftest import telemetry, telemetry_factory  # noqa: F401
from tests.telemetry.worker_process import fetch_path, run_worker_process

approved = Signal[int]("approved")


async def test_blocking_handle_waits_repairs_and_signals(temporal, address, ledger, queue):
    step_a = ledger.define_step("A", before=[Declined()])

    @saga(task_queue=queue)
    async def place_order(amount: int) -> int:
        await pivot()
        await step_a()
        return amount + await approved.wait()

    def call_saga():
        with SyncClient(address) as client:
            handle = client.start(place_order, queue, 1)
            with pytest.raises(Stuck):
                handle.result()
            handle.retry(reason="fixed")
            with pytest.raises(TimeoutError, match="still open"):
                handle.result(timeout=0.01, wait_for_repair=True)
            handle.send(approved, 2)
            assert handle.result() == client.run(place_order, queue, amount=1) == 3
            assert client.get_handle(queue).report().status is Status.COMPLETED
            with pytest.raises(Conflict):
                client.start(place_order, queue, 2)
            with pytest.raises(NotFound):
                client.get_handle(f"{queue}-missing").report()
        with pytest.raises(UsageError, match="closed"):
            handle.report()

    await temporal.start_worker(place_order)
    await asyncio.to_thread(call_saga)
    assert ledger.remaining_effects == ["A"]


def test_blocking_handle_has_every_async_method_of_handle(address, monkeypatch):
    async def get_prefixed_id(self, prefix):
        return prefix + self.id

    monkeypatch.setattr(Handle, "get_prefixed_id", get_prefixed_id, raising=False)
    handle = SyncClient(address).get_handle("order-1")

    assert handle.get_prefixed_id("id=") == "id=order-1"
    assert not hasattr(handle, "reslt")
    result_parameters = inspect.signature(SyncHandle.result).parameters
    assert result_parameters == inspect.signature(Handle.result).parameters


def test_callers_trace_context_reaches_request(address, queue, telemetry):  # noqa: F811
    with trace.get_tracer("web").start_as_current_span("checkout"):
        SyncClient(address).start(double_amount.options(task_queue=queue), queue, 1)

    (saga_span,), (parent,) = map(telemetry.find_spans, ["saga double_amount", "checkout"])
    assert saga_span.parent_id == parent.span_id


def test_failed_connection_is_retried_by_next_request(address, queue):
    client = SyncClient(address, namespace=f"missing-{queue}")
    with pytest.raises(Unreachable, match="no namespace"):
        client.get_handle(queue).report()
    client._options["namespace"] = "default"
    with pytest.raises(NotFound):
        client.get_handle(queue).report()


def test_argument_that_is_not_a_saga_raises_usage_error():
    with pytest.raises(UsageError, match="declared with @saga, not a str"):
        SyncClient().run("place_order", "order-1")


async def test_client_that_connected_before_fork_serves_threads_of_each_worker(
    temporal, address, queue, tmp_path
):
    await temporal.start_worker(double_amount)
    port = find_free_port()
    options = f"--preload --workers 2 --threads 4 --no-control-socket --bind 127.0.0.1:{port}"
    command = [Path(sys.executable).name, "-m", "gunicorn", *options.split()]
    async with run_worker_process(
        [*command, "tests.sync_client.web_app:create_app()"],
        {"TEMPORAL_ADDRESS": address, "TEST_QUEUE": queue},
        tmp_path / "log",
    ) as server:
        try:
            await wait_until(lambda: server.log.count("Booting worker") == 2)
            responses = await asyncio.gather(*(fetch_path(port, f"/{n}") for n in range(8)))
        finally:
            exit_code = await server.terminate_process()

    totals, process_ids = zip(*(map(int, r.text.split()) for r in responses), strict=True)
    assert totals == tuple(1000 + 2 * amount for amount in range(8))
    assert server.process.pid not in process_ids
    assert exit_code == 0
    assert "Traceback" not in server.log
