import json
import shutil
import uuid
from pathlib import Path

import pytest

from sagas import attach, connect, find
from sagas.client.dev_server import start_dev_server
from sagas.client.start import start_listed_workflow
from tests.cli.terminal import Terminal, find_free_port_range
from tests.support.backends import wait_for_report, wait_until


class Shop(Terminal):
    """A terminal whose working directory contains `shop.py`, with a unique task queue."""

    def __init__(self, directory, client):
        self.client, self.task_queue = client, f"queue-{uuid.uuid4()}"
        address = client.service_client.config.target_host
        super().__init__(directory, TEMPORAL_ADDRESS=address, SHOP_QUEUE=self.task_queue)
        shutil.copy(Path(__file__).with_name("shop.py"), directory)

    def create_order(self, **faults):
        """Return an order with `faults` injected, without starting its saga."""
        order = Order(self, f"order-{uuid.uuid4()}")
        order.set_faults(**faults)
        return order

    async def start_order(
        self, wait_for=None, saga="place_order", saga_id=None, listed_as=None, **faults
    ):
        """Start `saga` for a new order, and wait for the status or report predicate `wait_for`.

        `listed_as` overrides the saga name in the visibility store, to isolate a test's filters.
        """
        order = self.create_order(**faults)
        order.id = saga_id or order.id
        request = {"arg": {"name": order.name}, "id": order.id, "task_queue": self.task_queue}
        await start_listed_workflow(self.client, listed_as or saga, saga, **request)
        if wait_for:
            await order.wait_for_report(wait_for)
        return order

    async def wait_until_listed(self, expected_count, **filters):
        """Wait until the visibility store lists `expected_count` sagas for `filters`."""

        async def has_expected_count():
            return len([saga async for saga in find(self.client, **filters)]) == expected_count

        await wait_until(has_expected_count)


class Order:
    """Injects faults into one order's steps and reads their side effects, through files."""

    def __init__(self, shop, name):
        self.shop, self.name, self.id = shop, name, name

    @property
    def run_arguments(self):
        return "--id", self.id, "--input", json.dumps({"name": self.name})

    @property
    def effects(self):
        path = self._get_path("effects")
        return path.read_text().split() if path.exists() else []

    def set_faults(self, **faults):
        """Set the fault of each effect, as defined in `shop.py`. An empty string clears it."""
        for effect, fault in faults.items():
            # Replace the file atomically, because a step may be reading it.
            self._get_path("tmp").write_text(fault)
            self._get_path("tmp").replace(self._get_path(effect))

    async def wait_until_started(self, effect):
        await wait_until(self._get_path(f"{effect}.started").exists)

    async def wait_for_report(self, expected):
        return await wait_for_report(attach(self.shop.client, self.id), expected)

    async def terminate_workflow(self):
        await self.shop.client.get_workflow_handle(self.id).terminate()

    def _get_path(self, suffix):
        return self.shop.directory / f"{self.name}.{suffix}"


@pytest.fixture
async def idle_shop(client, tmp_path):
    """The application, with no worker."""
    async with Shop(tmp_path, client) as shop:
        yield shop


@pytest.fixture(scope="package")
async def shop(client, tmp_path_factory):
    """The application, with a running worker."""
    async with Shop(tmp_path_factory.mktemp("shop"), client) as shop:
        await shop.start_worker("shop", "--task-queue", shop.task_queue)
        yield shop


@pytest.fixture
async def isolated_shop(tmp_path):
    """The application, with no worker, on a dedicated server that `restart_server()` restarts."""
    options = {"port": find_free_port_range(), "database": tmp_path / "temporal.db"}
    server = await start_dev_server(**options)

    async def restart_server():
        nonlocal server
        await server.shutdown()
        server = await start_dev_server(**options)

    try:
        async with Shop(tmp_path, await connect(f"127.0.0.1:{options['port']}")) as shop:
            shop.restart_server = restart_server
            yield shop
    finally:
        await server.shutdown()


@pytest.fixture
def operator(shop, tmp_path):
    """An operator's terminal, which has the server's address but not the application's code."""
    return Terminal(tmp_path, TEMPORAL_ADDRESS=shop.env["TEMPORAL_ADDRESS"])
