import asyncio

import pytest

from activities.payment import CardDeclined, accounts
from activities.shipping import carriers
from activities.stock import OutOfStock
from sagas import RolledBack, StepState
from tests.examples.databases import execute_statement, parametrize_database, read_tables
from tests.examples.order_scenario import ORDER, TABLES, build_expected_rows, explore_order
from tests.support.backends import wait_for_report
from workers.orders import Order, place_order


@parametrize_database
async def test_order_is_paid_and_shipped(engine, temporal):
    handle = await temporal.start_saga(place_order, ORDER)

    receipt = await handle.result()

    assert (receipt.payment.cents, receipt.shipment.tracking) == (80_00, "post-000001")
    assert await read_tables(engine, *TABLES) == build_expected_rows(handle.id)


@pytest.mark.parametrize(
    ("order", "expected_cause"),
    [
        (Order(customer="bob", sku="kettle"), CardDeclined),
        (Order(customer="nobody", sku="kettle"), CardDeclined),
        (Order(customer="alice", sku="kettle", quantity=101), OutOfStock),
        (Order(customer="alice", sku="'; DROP TABLE stock; --"), OutOfStock),
    ],
)
async def test_rejected_order_leaves_database_unchanged(engine, temporal, order, expected_cause):
    initial_rows = await read_tables(engine, *TABLES)

    error = await temporal.run_expecting_error(RolledBack, place_order, order)

    assert isinstance(error.__cause__, expected_cause)
    assert await read_tables(engine, *TABLES) == initial_rows


@parametrize_database
async def test_paid_order_retries_through_carrier_outage_and_refuses_cancel(engine, temporal):
    await execute_statement(engine, carriers.update().values(online=False))
    handle = await temporal.start_saga(place_order, ORDER)
    await wait_for_report(handle, lambda report: report.pivoted and report.steps[-1].attempts > 1)

    assert not await handle.cancel()
    await execute_statement(engine, carriers.update().values(online=True))
    await handle.result()

    assert {step.state for step in (await handle.report()).steps} == {StepState.DONE}
    assert await read_tables(engine, *TABLES) == build_expected_rows(handle.id)


@parametrize_database
async def test_concurrent_orders_do_not_overdraw_account(engine, temporal):
    await execute_statement(engine, accounts.update().values(available_cents=250_00))
    handles = [await temporal.start_saga(place_order, ORDER) for _ in range(8)]

    results = await asyncio.gather(*(handle.result() for handle in handles), return_exceptions=True)

    causes = [result.__cause__ for result in results if isinstance(result, Exception)]
    assert [type(error) for error in causes] == [CardDeclined] * 5
    rows = await read_tables(engine, *TABLES)
    assert ("alice", 10_00, 0) in rows["accounts"]
    assert ("kettle", 40_00, 94, 0) in rows["stock"]
    assert len(rows["payments"]) == len(rows["shipments"]) == 3


async def test_order_completes_or_rolls_back_under_every_injected_fault():
    exploration = await explore_order()

    assert not exploration.never_ran
