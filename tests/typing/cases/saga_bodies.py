"""Types of the functions that a saga body calls."""

import asyncio
from datetime import datetime, timedelta
from typing import assert_type
from uuid import UUID

from sagas import Signal, acquire_lock, now, patched, pivot, saga, savepoint, uuid4
from tests.typing.cases.shop import Hold, Order, get_price, place_order, reserve_stock

approval_signal = Signal[bool]("approval")


@saga(deadline=60)
async def check_valid_calls(order: Order) -> None:
    results = await asyncio.gather(reserve_stock(order), get_price(order, currency="EUR"))
    assert_type(results, tuple[Hold, int])
    async with asyncio.TaskGroup() as group, savepoint():
        assert_type(group.create_task(reserve_stock(order)), asyncio.Task[Hold])
    assert_type(await place_order(order), Hold)
    assert_type(await approval_signal.wait(timeout=timedelta(days=3)), bool)
    assert_type((now(), uuid4(), patched("change")), tuple[datetime, UUID, bool])
    assert_type(await pivot(reserve_stock(order)), Hold)
    assert_type(await pivot(place_order(order)), Hold)
    assert_type(await pivot(), None)
    assert_type(await acquire_lock("account", timeout=timedelta(minutes=1)), None)


@saga
async def check_invalid_calls(order: Order) -> None:
    pivot()  # type: ignore[unused-coroutine]
    pivot(reserve_stock(order))  # type: ignore[unused-coroutine]
    place_order(order)  # type: ignore[unused-coroutine]
    approval_signal.wait()  # type: ignore[unused-coroutine]
    await pivot(reserve_stock)  # type: ignore[call-overload]
    await pivot(await reserve_stock(order))  # type: ignore[call-overload]
    await place_order("kettle")  # type: ignore[arg-type]
    await approval_signal.wait(timeout="3d")  # type: ignore[arg-type]
    acquire_lock("account")  # type: ignore[unused-coroutine]
    await acquire_lock(7)  # type: ignore[arg-type]
    await acquire_lock("account", timeout="1m")  # type: ignore[arg-type]
    with savepoint():  # type: ignore[attr-defined]
        pass


@saga  # type: ignore[arg-type]
def run_synchronous_body(order: Order) -> None: ...
