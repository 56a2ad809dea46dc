"""Types of the client API: starting sagas, handles, signals and `find`."""

from typing import assert_type

from temporalio.client import Client

import sagas
from sagas import Handle, Report, Signal, Status
from tests.typing.cases.shop import Hold, Order, place_order, reserve_stock

approval_signal = Signal[bool]("approval")
amendment_signal = Signal[Order]("amended")
reminder_signal = Signal[None]("nudge")


async def check_valid_calls(order: Order) -> None:
    client = assert_type(await sagas.connect(), Client)
    async with sagas.Worker(client, place_order, reserve_stock):
        assert_type(await place_order.run(client, "order-1", order), Hold)
    assert_type(await place_order.run(client, "order-1", order, id=7), Hold)
    assert_type(await place_order.options(deadline=5).run(client, "order-1", order), Hold)
    assert_type(await place_order.run_in_process(order), Hold)
    assert_type(place_order.handle(client, "order-1"), Handle[Hold])
    handle = assert_type(await place_order.start(client, "order-1", order), Handle[Hold])
    assert_type(await handle.result(timeout=5), Hold)
    assert_type(await handle.report(), Report)
    await handle.send(approval_signal, True)
    await handle.send(amendment_signal, order)
    await handle.send(reminder_signal)
    await handle.send("approval", True)
    async for summary in sagas.find(client, needs_person=True):
        assert_type(summary.status, Status)


async def check_invalid_calls(client: Client, handle: Handle[Hold], order: Order) -> None:
    await place_order.run(client, order)  # type: ignore[call-arg, arg-type]
    await place_order.run(client, "order-1", "kettle")  # type: ignore[arg-type]
    await place_order.start(client, 1, order)  # type: ignore[arg-type]
    await place_order.create_schedule(client, "daily", order, cron="0 2 * * *")
    await place_order.create_schedule(client, "daily", 5, every=60)  # type: ignore[call-overload]
    await place_order.create_schedule(client, "daily", every=60)  # type: ignore[call-overload]
    await place_order.run_in_process()  # type: ignore[call-arg]
    place_order.start(client, "order-1", order)  # type: ignore[unused-coroutine]
    handle.cancel()  # type: ignore[unused-coroutine]
    sagas.Worker(client, "workers.orders")  # type: ignore[arg-type]
    sagas.conect()  # type: ignore[attr-defined]


async def check_invalid_signal_values(handle: Handle[Hold], order: Order) -> None:
    await handle.send(approval_signal, "yes")  # type: ignore[misc]
    await handle.send(amendment_signal, Hold(id=1))  # type: ignore[misc]
    await handle.send(approval_signal, None)  # type: ignore[misc]
    await handle.send(approval_signal)  # type: ignore[arg-type]
