"""The order saga that the screenshots in `docs/images` show.

It rolls back if `Order.declined` is set, gets stuck if `Order.carrier_down` is set, and otherwise
completes.
"""

import asyncio

from pydantic import BaseModel

from sagas import Rejected, Retry, pivot, saga, step


class Order(BaseModel):
    customer: str = "alice"
    sku: str = "teapot"
    declined: str | None = None
    carrier_down: bool = False


class CardDeclined(Rejected): ...


async def simulate_latency() -> None:
    """Sleep long enough for the activity to be visible on the Temporal UI timeline."""
    await asyncio.sleep(0.1)


@step
async def reserve_stock(order: Order) -> str:
    await simulate_latency()
    return "hold-7"


@reserve_stock.compensation
async def release_stock(hold_id: str | None, order: Order) -> None:
    await simulate_latency()


@step
async def authorize_payment(order: Order) -> str:
    await simulate_latency()
    return "auth-31"


@authorize_payment.compensation
async def void_authorization(authorization_id: str | None, order: Order) -> None:
    await simulate_latency()


@step
async def capture_payment(order: Order) -> str:
    await simulate_latency()
    if order.declined:
        raise CardDeclined(order.declined)
    return "payment-12"


@step
async def ship_order(order: Order) -> str:
    await simulate_latency()
    if order.carrier_down:
        raise ConnectionError("the carrier does not answer")
    return "parcel-5"


@saga(roll_forward=Retry(attempts=2, base=0.05))
async def place_order(order: Order) -> str:
    """Reserve the goods, take the payment and ship."""
    await reserve_stock(order)
    await authorize_payment(order)
    await pivot(capture_payment(order))
    return await ship_order(order)
