"""Workflows of an application, which the sandbox imports again for each run."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ApplicationError

import sagas


@dataclass
class Shipment:
    address: str


@workflow.defn
class ShipOrder:
    """The activity `get_behavior` decides what each run does."""

    @workflow.run
    async def run(self, address: str) -> Shipment:
        behavior = await workflow.execute_activity(
            "get_behavior", start_to_close_timeout=timedelta(seconds=60)
        )
        if behavior == "wait":
            await workflow.wait_condition(lambda: False)
        if behavior != "ship":
            raise ApplicationError("not shipped", type=behavior)
        return Shipment(address)


@workflow.defn
class RaiseDefect:
    @workflow.run
    async def run(self) -> None:
        raise KeyError("defect")


@sagas.step(read_only=True)
async def get_price(item: str) -> int:
    return len(item)


@sagas.step(settle=0)
async def reserve_item(item: str) -> None:
    reserved_items.add(item)


@reserve_item.compensation
async def release_item(result: None, item: str) -> None:
    reserved_items.discard(item)


reserved_items: set[str] = set()


@sagas.saga
async def order_item(item: str) -> int:
    await reserve_item(item)
    return await get_price(item)


@workflow.defn
class OrderItems:
    @workflow.run
    async def run(self, items: list[str]) -> None:
        async with sagas.transaction():
            for item in items:
                await order_item.run_child(item, item)
            await sagas.Signal[None]("proceed").wait()
