"""The checkout over HTTP, with uvicorn, a Temporal server and a database."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager, nullcontext
from pathlib import Path

import httpx
import pytest
import uvicorn

import sagas
from activities.checkout import labels, refunds
from activities.database import database
from activities.shipping import carriers
from sagas import Status
from sagas.testing import explore
from tests.examples import checkout_worker, order_scenario
from tests.examples.databases import execute_statement, open_in_memory_database, read_tables
from workers import checkout_api
from workers.checkout import Cart, check_out, payment_confirmed

REPOSITORY_ROOT = Path(__file__).parents[2]
TABLES = (*order_scenario.TABLES, labels, refunds)
LISBON = {"street": "1 Rua Augusta", "country": "PT"}
OSLO = {"street": "2 Storgata", "country": "NO"}
CART = {"customer": "alice", "sku": "kettle", "quantity": 2, "address": LISBON}
AUTHORIZATION = {"customer": "alice", "cents": 80_00}
SHIPPED = {"status": "COMPLETED", "progress": "shipped"}


def build_expected_rows(saga_id, storefront="web", address=LISBON):
    """Return the rows of `TABLES` after the saga `saga_id` has shipped `CART`."""
    label = (saga_id, storefront, *address.values())
    return order_scenario.build_expected_rows(saga_id) | {"labels": [label], "refunds": []}


class OrderClient:
    """The HTTP requests of one order."""

    def __init__(self, http):
        self.http, self.id = http, str(uuid.uuid4())
        self.url, self.saga_id = f"/orders/{self.id}", f"checkout-{self.id}"

    async def create_order(self, headers=None, **changes):
        return await self.http.put(self.url, json=CART | changes, headers=headers)

    async def update_address(self, address, headers=None):
        return await self.http.put(f"{self.url}/address", json=address, headers=headers)

    async def send_webhook(self, succeeded=True):
        return await self.http.post(f"/webhooks/payments/{self.id}", json={"succeeded": succeeded})

    async def request_refund(self):
        return await self.http.post(f"{self.url}/refund")

    async def stream_progress(self):
        async with self.http.stream("GET", f"{self.url}/progress") as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            async for line in response.aiter_lines():
                if line.startswith("data:"):
                    yield json.loads(line.removeprefix("data:"))

    async def wait_for_close(self):
        return [status async for status in self.stream_progress()][-1]


async def read_until_progress(statuses, expected):
    """Read the stream `statuses` until the saga is running with the progress `expected`."""
    while await anext(statuses) != {"status": "RUNNING", "progress": expected}:
        pass


def create_http_client(url):
    return httpx.AsyncClient(base_url=url, timeout=120, trust_env=False)


@pytest.fixture
async def order(address, monkeypatch):
    """An `OrderClient` of an API server that runs in this process."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", address)
    monkeypatch.setattr(checkout_api, "REQUEST_TIMEOUT", 120)
    monkeypatch.setattr(checkout_api, "WEBHOOK_START_TIMEOUT", 120)
    config = uvicorn.Config(
        checkout_api.app, log_config=None, timeout_keep_alive=120, timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with create_http_client(f"http://127.0.0.1:{listener.getsockname()[1]}") as http:
            serve_task = asyncio.create_task(server.serve([listener]))
            yield OrderClient(http)
        server.should_exit = True
        await serve_task


@pytest.fixture
async def worker(client, engine):
    async with sagas.Worker(client, check_out):
        yield


@contextmanager
def run_worker_process(address):
    """Run a worker process, and kill it with SIGKILL when the context exits."""
    command = [sys.executable, "-m", checkout_worker.__name__, address]
    with subprocess.Popen(command, cwd=REPOSITORY_ROOT) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
async def test_order_is_shipped_and_refunded_once_although_worker_is_killed(order, engine, address):
    initial_rows = await read_tables(engine, *TABLES)
    await execute_statement(engine, carriers.update().values(online=False))
    statuses = order.stream_progress()

    with run_worker_process(address):
        response = await order.create_order({"X-Storefront": "outlet"})
        assert (response.status_code, response.json()) == (202, AUTHORIZATION)
        await read_until_progress(statuses, "awaiting payment")
        assert (await order.update_address(OSLO)).json() == {"delivery_days": 5}
        assert (await order.send_webhook()).status_code == 204
        await read_until_progress(statuses, "shipping")

    # The order is paid but not shipped. Reads and a repeated request need no worker.
    assert (await order.http.get(order.url)).json()["progress"] == "shipping"
    assert (await order.create_order()).json() == AUTHORIZATION
    await execute_statement(engine, carriers.update().values(online=True))

    with run_worker_process(address):
        assert [status async for status in statuses][-1] == SHIPPED
        shipped_rows = build_expected_rows(order.saga_id, "outlet", OSLO)
        assert await read_tables(engine, *TABLES) == shipped_rows
        responses = await asyncio.gather(order.request_refund(), order.request_refund())

    assert [response.json()["status"] for response in responses] == ["COMPENSATED"] * 2
    assert await read_tables(engine, *TABLES) == shipped_rows | {
        "stock": initial_rows["stock"],
        "accounts": initial_rows["accounts"],
        "refunds": [(1, "outlet", 80_00)],
    }


async def test_webhook_may_precede_order_and_be_repeated(order, engine, worker, monkeypatch):
    send_signal, webhook_received = sagas.Handle.send, asyncio.Event()

    async def record_webhook(*args, **kwargs):
        webhook_received.set()
        await send_signal(*args, **kwargs)

    monkeypatch.setattr(sagas.Handle, "send", record_webhook)
    webhook = asyncio.create_task(order.send_webhook())
    await webhook_received.wait()
    assert (await order.http.get(order.url)).status_code == 404

    assert (await order.create_order()).json() == AUTHORIZATION

    assert (await webhook).status_code == 204
    assert await order.wait_for_close() == SHIPPED
    assert (await order.send_webhook()).status_code == 204
    assert await read_tables(engine, *TABLES) == build_expected_rows(order.saga_id)


async def test_failed_payment_rolls_order_back(order, engine, worker):
    initial_rows = await read_tables(engine, *TABLES)
    await order.create_order()

    await order.send_webhook(succeeded=False)

    assert (await order.wait_for_close())["status"] == "COMPENSATED"
    assert (await order.update_address(OSLO)).status_code == 409
    assert (await order.request_refund()).json()["status"] == "COMPENSATED"
    assert await read_tables(engine, *TABLES) == initial_rows


async def test_declined_card_is_reported_after_rollback(order, engine, worker):
    initial_rows = await read_tables(engine, *TABLES)

    response = await order.create_order(customer="bob")

    assert response.status_code == 409
    assert response.json() == {"detail": "the card does not cover 80.00"}
    assert await read_tables(engine, *TABLES) == initial_rows


async def test_refused_requests_leave_order_unchanged(order, engine, worker):
    await execute_statement(engine, carriers.update().values(online=False))
    await order.create_order()
    key = {"Idempotency-Key": "request-1"}
    assert (await order.update_address(OSLO, key)).status_code == 200

    responses = {
        "argument cart": await order.create_order(quantity=3),
        "different value": await order.update_address(LISBON, key),
        "no delivery": await order.update_address(LISBON | {"country": "AQ"}),
        "requires status COMPLETED": await order.request_refund(),
    }
    await order.send_webhook()
    statuses = order.stream_progress()
    await read_until_progress(statuses, "shipping")
    responses["cannot be changed"] = await order.update_address(LISBON)

    for expected_text, response in responses.items():
        assert response.status_code == 409 and expected_text in response.json()["detail"]
    await execute_statement(engine, carriers.update().values(online=True))
    assert [status async for status in statuses][-1] == SHIPPED
    assert await read_tables(engine, *TABLES) == build_expected_rows(order.saga_id, address=OSLO)


async def test_webhook_for_interrupted_order_is_refused_until_resume(order, engine, worker, client):
    await order.create_order()
    await client.get_workflow_handle(order.saga_id).terminate()

    assert (await order.send_webhook()).status_code == 409
    assert (await order.create_order()).json() == {"detail": "Service Unavailable"}

    await check_out.handle(client, order.saga_id).resume()
    assert (await order.send_webhook()).status_code == 204
    assert await order.wait_for_close() == SHIPPED
    assert await read_tables(engine, *TABLES) == build_expected_rows(order.saga_id)


async def test_invalid_requests_start_no_saga(order, monkeypatch):
    monkeypatch.setattr(checkout_api, "WEBHOOK_START_TIMEOUT", 0.1)
    invalid_responses = [
        await order.create_order(quantity=0),
        await order.create_order(address=LISBON | {"street": "\0"}),
        await order.create_order({"X-Storefront": "two words"}),
        await order.http.put(f"/orders/{'x' * 65}", json=CART),
    ]
    missing_responses = [
        await order.http.get(f"{order.url}/progress"),
        await order.update_address(OSLO),
        await order.send_webhook(),
        await order.request_refund(),
    ]

    assert [response.status_code for response in invalid_responses] == [422] * 4
    assert [response.status_code for response in missing_responses] == [404] * 4


async def test_one_command_serves_checkout_until_sigterm():
    command = [sys.executable, "-m", "workers.checkout_demo", "--port", "0"]
    process = await asyncio.create_subprocess_exec(
        *command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE
    )
    try:
        banner = [(await process.stdout.readline()).decode() for _ in range(2)]
        api_url, ui_url = (re.search(r"http://localhost:\d+", line)[0] for line in banner)
        async with create_http_client(api_url) as http:
            http.headers["Connection"] = "close"
            order = OrderClient(http)
            assert (await order.create_order()).json() == AUTHORIZATION
            await order.send_webhook()
            assert await order.wait_for_close() == SHIPPED
            assert "/orders/{order_id}/refund" in (await http.get("/openapi.json")).json()["paths"]
    finally:
        process.send_signal(signal.SIGTERM)
        await process.communicate()

    assert process.returncode == 0
    with pytest.raises(httpx.ConnectError):
        httpx.get(ui_url, trust_env=False)


async def test_checkout_completes_or_rolls_back_under_every_injected_fault():
    async with open_in_memory_database(*TABLES) as test_database:

        async def start_scenario(harness):
            test_database.restore_snapshot()
            harness.override(database, test_database.engine)
            handle = await harness.start(check_out, Cart(**CART))
            await handle.send(payment_confirmed, True)
            return handle

        def check_tables(report):
            if report.status is Status.COMPLETED:
                assert test_database.read_tables() == build_expected_rows(report.id)
            else:
                assert test_database.read_tables() == test_database.initial_rows

        exploration = await explore(start_scenario, check=check_tables)

    # Only `compensate()` runs it, which the test over HTTP calls.
    assert exploration.never_ran == ["refund_order"]
