"""Types of step calls, resources and `current()`."""

from collections.abc import AsyncIterator
from typing import assert_type

from sagas import current, resource, step
from tests.typing.cases.shop import Hold, Order, get_price, reserve_stock


@step(read_only=True)
async def find_orders(sku: str) -> list[Order]:
    return []


@step
def get_weight(sku: str) -> float:
    return 1.0


@resource
async def open_connections() -> AsyncIterator[list[int]]:
    yield []


async def check_valid_calls(order: Order) -> None:
    assert_type(await reserve_stock(order), Hold)
    assert_type(await reserve_stock(order=order, quantity=2), Hold)
    assert_type(await get_price(order, currency="EUR"), int)
    assert_type(await find_orders("kettle"), list[Order])
    assert_type(await get_weight("kettle"), float)
    assert_type(await reserve_stock.options(timeout=5)(order), Hold)
    assert_type(open_connections.get(), list[int])
    assert_type(current().key, str)
    assert_type(current().attempt, int)


async def check_invalid_calls(order: Order) -> None:
    await reserve_stock("kettle")  # type: ignore[arg-type]
    await reserve_stock()  # type: ignore[call-arg]
    await reserve_stock(order, 1, 2)  # type: ignore[call-arg]
    await reserve_stock(order, amount=2)  # type: ignore[call-arg]
    await get_price(order)  # type: ignore[call-arg]
    await reserve_stock.options(timeout=5)("kettle")  # type: ignore[arg-type]


async def check_missing_awaits(order: Order) -> Hold:
    reserve_stock(order)  # type: ignore[unused-coroutine]
    get_weight("kettle")  # type: ignore[unused-coroutine]
    reserve_stock.options(timeout=5)(order)  # type: ignore[unused-coroutine]
    print(reserve_stock(order).id)  # type: ignore[attr-defined]
    return reserve_stock(order)  # type: ignore[return-value]


@resource  # type: ignore[arg-type]
async def open_resource_without_yield() -> int:
    return 1
