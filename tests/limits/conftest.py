"""Servers with production limits, which the development server raises by default."""

import json
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

import sagas
from sagas.client.dev_server import find_free_port, start_dev_server
from sagas.runtimes.temporal.history.search_attributes import ensure_search_attributes
from tests.support.backends import TemporalBackend, wait_until

# The server cannot limit Actions, so Cloud's 500 Actions a second are applied to all requests.
CLOUD_LIMITS = {
    "frontend.namespaceRPS": 500,
    "frontend.namespaceRPS.visibility": 30,
    "limit.blobSize.error": 2 * 1024**2,
    "limit.historyCount.error": 51_200,
    "limit.historySize.error": 50 * 1024**2,
    "history.maxInFlightUpdates": 10,
}
LOW_LIMITS = {"frontend.namespaceRPS": 30, "frontend.namespaceRPS.visibility": 1}
# A report's two requests have priority over workers' polls, so polling for it at the limit would
# starve the worker. This interval uses 4 of the 30 requests a second.
THROTTLED_POLL_INTERVAL = 0.5


@dataclass
class LimitedServer:
    address: str
    metrics_port: int

    async def create_namespace(self, name):
        """Return a client for a new namespace, which has its own quota and counters."""
        client = await sagas.connect(self.address, namespace=name, lazy=True)
        request = RegisterNamespaceRequest(namespace=name)
        request.workflow_execution_retention_period.FromTimedelta(timedelta(days=1))
        await client.workflow_service.register_namespace(request, retry=True)
        await wait_until(lambda: _is_namespace_ready(client))
        return await sagas.connect(self.address, namespace=name)


async def _is_namespace_ready(client: Client):
    try:
        await client.count_workflows()
    except RPCError:
        return False
    return True


async def _run_server(limits):
    metrics_port = find_free_port()
    settings = {key: json.dumps(value) for key, value in limits.items()}
    async with await start_dev_server(settings=settings, metrics_port=metrics_port) as server:
        assert await ensure_search_attributes(server.client)
        yield LimitedServer(server.client.service_client.config.target_host, metrics_port)


@pytest.fixture(scope="package")
async def cloud_server():
    async for server in _run_server(CLOUD_LIMITS):
        yield server


@pytest.fixture
async def throttled_server():
    """A server for one test, so that no other test has used its quota or its counters."""
    async for server in _run_server(LOW_LIMITS):
        yield server


@pytest.fixture
async def cloud(cloud_server, queue):
    """A backend on the server with Cloud's limits."""
    async with TemporalBackend(await sagas.connect(cloud_server.address), queue) as backend:
        yield backend
