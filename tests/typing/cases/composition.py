"""Types of child sagas, workflow steps and the compensation of a saga."""

from typing import assert_type

from temporalio import workflow

import sagas
from sagas import Handle, Report, SyncClient, saga, step
from tests.typing.cases.shop import Hold, Order, place_order


@workflow.defn
class ShipOrder:
    @workflow.run
    async def run(self, order: Order) -> str:
        return order.sku


ship_order = step(ShipOrder.run)


@place_order.compensation
async def cancel_order(hold: Hold, order: Order, id: int = 0) -> None: ...


@place_order.compensation  # type: ignore[arg-type]
async def cancel_with_wrong_result(hold: str, order: Order, id: int = 0) -> None: ...


@saga
async def run_parent(order: Order) -> None:
    assert_type(await place_order.run_child("child", order, id=1), Hold)
    await place_order.run_child("child", 5)  # type: ignore[arg-type]
    await place_order.run_child(5, order)  # type: ignore[arg-type]
    assert_type(await ship_order(order), str)
    await ship_order(5)  # type: ignore[arg-type]
    assert_type(sagas.should_continue_as_new(), bool)


async def check_compensate(handle: Handle[Hold], client: SyncClient) -> None:
    assert_type(await handle.compensate(reason="refund"), Report)
    assert_type(client.get_handle("order-1").compensate(reason="refund"), Report)
    client.get_handle("order-1").compensate(reasn="refund")  # type: ignore[call-arg]
