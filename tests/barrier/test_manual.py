"""Runs the Python code blocks of docs/how-to/barrier.md as one module."""

import json
import re
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import ModuleType

import httpx
import pytest
from sqlalchemy import func, select

from sagas import Retry, RolledBack, saga

DOC_PATH = Path(__file__).parents[2] / "docs" / "how-to" / "barrier.md"


class MockPaymentServer(HTTPServer):
    """A mock payment API that supports idempotency keys, but no lookup or cancellation."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), PaymentRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses_by_key, self.charges, self.refunds = {}, [], []
        self.fault, self.delayed_requests = None, []

    def apply_request(self, path, key, body):
        if key not in self.responses_by_key:
            if body.get("card") == "empty":
                self.responses_by_key[key] = 402, {}
            elif path == "/charges":
                self.charges.append(f"charge-{len(self.charges)}")
                self.responses_by_key[key] = 200, {"id": self.charges[-1]}
            else:
                self.refunds.append(body["payment"])
                self.responses_by_key[key] = 200, {"id": "refund"}
        return self.responses_by_key[key]


class PaymentRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        payment_server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = self.path, self.headers["Idempotency-Key"], body
        fault, payment_server.fault = payment_server.fault, None
        if fault == "late request":
            payment_server.delayed_requests.append(request)
            return
        status, response = payment_server.apply_request(*request)
        if fault != "lost response":
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())


@pytest.fixture
def payment_server():
    with MockPaymentServer() as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def example_module(monkeypatch, sqlite, payment_server):
    monkeypatch.setenv("DATABASE_URL", str(sqlite.async_engine.url))
    monkeypatch.setenv("PAYMENTS_URL", payment_server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    module = ModuleType("barrier_manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("\n".join(re.findall(r"```python\n(.*?)```", DOC_PATH.read_text(), re.S)), vars(module))
    module.metadata.create_all(sqlite.sync_engine)
    return module


def count_holds(example_module, sqlite):
    with sqlite.sync_engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(example_module.holds))


@pytest.mark.parametrize("card", ["good", "empty"])
@pytest.mark.parametrize("fault", [None, "lost response", "late request"])
async def test_payment_example_refunds_every_charge_on_rollback(
    example_module, payment_server, sqlite, fault, card
):
    hold_counts = []

    @saga(retry=Retry(attempts=1))
    async def place_order() -> None:
        await example_module.reserve("lamp")
        hold_counts.append(count_holds(example_module, sqlite))
        await example_module.charge(card, 500)
        raise LookupError("no courier")

    payment_server.fault = fault
    with pytest.raises(RolledBack) as caught:
        await place_order.run_in_process()
    for request in payment_server.delayed_requests:
        payment_server.apply_request(*request)
    assert isinstance(caught.value.__cause__.__cause__, httpx.TransportError) is bool(fault)
    assert (
        payment_server.charges == payment_server.refunds == (["charge-0"] if card == "good" else [])
    )
    assert (hold_counts, count_holds(example_module, sqlite)) == ([1], 0)


async def test_service_example_uses_idempotency_key_header(example_module, sqlite):
    headers = {"Idempotency-Key": "k"}
    for _ in range(2):
        assert await example_module.handle_reserve(sqlite.async_engine, headers, "lamp") == 201
    assert count_holds(example_module, sqlite) == 1
    assert await example_module.handle_release(sqlite.async_engine, headers) == 204
    assert await example_module.handle_reserve(sqlite.async_engine, headers, "lamp") == 409
    assert count_holds(example_module, sqlite) == 0
