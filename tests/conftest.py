import uuid
from contextvars import ContextVar

import pytest

import sagas
from sagas.client.dev_server import start_dev_server
from tests.support.backends import ProcessBackend, TemporalBackend
from tests.support.ledger import Ledger


@pytest.fixture(scope="session")
async def address():
    """The address of a Temporal dev server that the tests of one pytest process share."""
    server = await start_dev_server()
    yield server.client.service_client.config.target_host
    await server.shutdown()


@pytest.fixture(scope="session")
async def client(address):
    return await sagas.connect(address)


@pytest.fixture(autouse=True)
def frequent_heartbeats(monkeypatch):
    """Deliver a cancellation within 1 s, and recover a terminated attempt after 8 s."""
    frequency = ContextVar("heartbeats_per_timeout", default=8)
    monkeypatch.setattr("sagas.runtimes.temporal.heartbeats.heartbeats_per_timeout", frequency)
    monkeypatch.setattr("sagas.engine.settling.DEFAULT_HEARTBEAT_TIMEOUT", 8.0)


@pytest.fixture
def queue():
    """A task queue name that is unique to the test."""
    return f"queue-{uuid.uuid4()}"


@pytest.fixture
def child_id():
    """A saga id that is unique to the test."""
    return f"child-{uuid.uuid4()}"


@pytest.fixture
def ledger(monkeypatch):
    # Many tests cancel a step that blocks forever, and need not wait for it to finish.
    monkeypatch.setattr("sagas.engine.settling.CANCEL_GRACE_SECONDS", 0.05)
    return Ledger()


@pytest.fixture
async def temporal(client, queue):
    """A backend for tests that apply only to the Temporal runtime."""
    async with TemporalBackend(client, queue) as backend:
        yield backend


@pytest.fixture(params=["process", "temporal"])
async def backend(request, client, queue):
    """A parametrized backend, which runs the test once on each runtime."""
    backend = ProcessBackend() if request.param == "process" else TemporalBackend(client, queue)
    async with backend:
        yield backend
