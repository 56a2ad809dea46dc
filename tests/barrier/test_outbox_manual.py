"""Runs the code of docs/how-to/outbox.md against PostgreSQL and Temporal."""

import asyncio
import shutil
import sys
from types import ModuleType

import pytest
from sqlalchemy.exc import IntegrityError
from temporalio.client import Client, Interceptor, OutboundInterceptor

import sagas
from tests.barrier import outbox_orders
from tests.barrier.outbox_orders import Order, place_order
from tests.cli.terminal import Terminal
from tests.docs.pages import extract_python_source
from tests.support.backends import wait_until

SOURCE = extract_python_source("docs/how-to/outbox.md", "outbox.py")


@pytest.fixture(scope="module")
def outbox_module():
    module = ModuleType("outbox")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "orders", outbox_orders)
        exec(SOURCE, vars(module))
    yield module
    module.metadata.remove(module.outbox)


class Application:
    def __init__(self, module, database, client):
        self.module, self.database, self.client = module, database, client

    async def create_order(self, order_id):
        await self.module.create_order(self.database.async_engine, Order(id=order_id, sku="lamp"))

    async def relay_next_row(self, on_started=None):
        """Run the relay once. It awaits `on_started()` after Temporal accepts a start request."""

        class StartInterceptor(OutboundInterceptor):
            async def start_workflow(self, input):
                handle = await super().start_workflow(input)
                await on_started()
                return handle

        class ClientInterceptor(Interceptor):
            def intercept_client(self, next):
                return StartInterceptor(next) if on_started else next

        client = Client(
            self.client.service_client,
            namespace=self.client.namespace,
            interceptors=[ClientInterceptor()],
        )
        return await self.module.relay_next_row(self.database.async_engine, client)

    def list_pending_ids(self):
        return self.database.fetch_column("SELECT saga_id FROM outbox ORDER BY 1")

    async def get_run_id(self, saga_id):
        return (await self.client.get_workflow_handle(saga_id).describe()).run_id


@pytest.fixture
async def app(outbox_module, postgres, address, namespace):
    outbox_module.metadata.create_all(postgres.sync_engine)
    return Application(outbox_module, postgres, await sagas.connect(address, namespace=namespace))


async def test_rolled_back_transaction_starts_nothing(app):
    app.database.fetch_column("INSERT INTO orders VALUES ('seed', 'lamp') RETURNING id")
    with app.database.sync_engine.begin() as tx:
        # A deferred constraint fails the commit, after both inserts have succeeded.
        tx.exec_driver_sql("ALTER TABLE orders ADD UNIQUE (sku) DEFERRABLE INITIALLY DEFERRED")
    with pytest.raises(IntegrityError):
        await app.create_order("1")
    assert not await app.relay_next_row()
    with pytest.raises(sagas.NotFound):
        await place_order.handle(app.client, "order-1").report()


async def test_relay_process_starts_saga_that_was_committed_without_a_start(app, address, tmp_path):
    await app.create_order("1")
    (tmp_path / "outbox.py").write_text(SOURCE)
    shutil.copy(outbox_orders.__file__, tmp_path / "orders.py")
    variables = {
        "DATABASE_URL": app.database.async_engine.url.render_as_string(hide_password=False),
        "TEMPORAL_ADDRESS": address,
        "TEMPORAL_NAMESPACE": app.client.namespace,
    }
    async with Terminal(tmp_path, **variables) as terminal:
        relay = terminal.start_process("outbox.py", program=sys.executable)
        await wait_until(lambda: relay.poll() is not None or not app.list_pending_ids())
        assert relay.poll() is None, relay.output
    async with sagas.Worker(app.client, place_order):
        assert await place_order.handle(app.client, "order-1").result(timeout=90) == "lamp"


async def test_crash_after_start_does_not_start_completed_saga_again(app):
    async def crash_relay():
        raise asyncio.CancelledError

    await app.create_order("1")
    with pytest.raises(asyncio.CancelledError):
        await app.relay_next_row(crash_relay)
    run_id = await app.get_run_id("order-1")
    async with sagas.Worker(app.client, place_order):
        await place_order.handle(app.client, "order-1").result(timeout=90)
    assert app.list_pending_ids() == ["order-1"]
    assert await app.relay_next_row()
    assert (app.list_pending_ids(), await app.get_run_id("order-1")) == ([], run_id)


async def test_second_relay_skips_locked_row(app):
    observations = []

    async def run_second_relay():
        observations.extend([await app.relay_next_row(), await app.relay_next_row()])
        observations.append(app.list_pending_ids())

    for order_id in "12":
        await app.create_order(order_id)
    assert await app.relay_next_row(run_second_relay)
    assert observations == [True, False, ["order-1"]]
    assert app.list_pending_ids() == []
    assert await app.get_run_id("order-1") != await app.get_run_id("order-2")


async def test_poison_rows_block_nothing_and_start_when_corrected(app):
    fetch_column = app.database.fetch_column
    await place_order.start(app.client, "order-2", Order(id="2", sku="desk"))
    for order_id in "123":
        await app.create_order(order_id)
    fetch_column("UPDATE outbox SET input = '{' WHERE saga_id = 'order-1' RETURNING 1")
    for _ in range(3):
        assert await app.relay_next_row()
    assert await app.get_run_id("order-3")
    errors = fetch_column("SELECT last_error FROM outbox WHERE failure_count = 1 ORDER BY saga_id")
    assert errors == ["ValidationError", "Conflict"]

    fetch_column("""UPDATE outbox SET input = '{"id": "1", "sku": "lamp"}', due_at = '2000-01-01'
        WHERE saga_id = 'order-1' RETURNING 1""")
    assert await app.relay_next_row()
    assert app.list_pending_ids() == ["order-2"]
    assert await app.get_run_id("order-1")
