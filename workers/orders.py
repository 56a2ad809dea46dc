"""The order saga: reserve stock, authorize and capture the payment, then ship."""

from datetime import timedelta

from pydantic import BaseModel, Field

from activities.payment import Payment, authorize_payment, capture_payment
from activities.shipping import Shipment, ship_order
from activities.stock import reserve_stock
from sagas import pivot, saga


class Order(BaseModel):
    customer: str
    sku: str
    quantity: int = Field(default=1, gt=0, le=1_000)


class Receipt(BaseModel):
    payment: Payment
    shipment: Shipment


@saga(deadline=timedelta(minutes=5))
async def place_order(order: Order) -> Receipt:
    goods = await reserve_stock(order.sku, order.quantity)
    held = await authorize_payment(order.customer, goods.total_cents)
    # A failure before the pivot rolls the order back. After the pivot, the saga rolls forward.
    payment = await pivot(capture_payment(held))
    shipment = await ship_order(order.customer, goods)
    return Receipt(payment=payment, shipment=shipment)
