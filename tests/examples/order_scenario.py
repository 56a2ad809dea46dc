"""The `explore` scenario for the order saga, shared by the tests and the benchmarks."""

from activities.database import database
from activities.payment import accounts, payments
from activities.shipping import shipments
from activities.stock import stock
from sagas import Status
from sagas.testing import explore
from tests.examples.databases import open_in_memory_database
from workers.orders import Order, place_order

TABLES = (stock, accounts, payments, shipments)
ORDER = Order(customer="alice", sku="kettle", quantity=2)


def build_expected_rows(saga_id):
    """Return the rows of `TABLES` after the saga `saga_id` has completed `ORDER`."""
    return {
        "stock": [("kettle", 40_00, 98, 0), ("teapot", 25_00, 100, 0)],
        "accounts": [("alice", 4_920_00, 0), ("bob", 10_00, 0)],
        "payments": [(1, saga_id, "alice", 80_00)],
        "shipments": [(1, saga_id, "alice", "kettle", 2)],
    }


async def explore_order(**options):
    """Run `ORDER` under every injected fault. `options` are passed to `explore`."""
    async with open_in_memory_database(*TABLES) as test_database:

        async def start_scenario(harness):
            test_database.restore_snapshot()
            harness.override(database, test_database.engine)
            return await harness.start(place_order, ORDER)

        def check_tables(report):
            if report.status is Status.COMPLETED:
                assert test_database.read_tables() == build_expected_rows(report.id)
            else:
                assert test_database.read_tables() == test_database.initial_rows

        return await explore(start_scenario, check=check_tables, **options)
