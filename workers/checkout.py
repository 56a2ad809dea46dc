"""The checkout saga, and the messages that `workers.checkout_api` exchanges with it."""

from datetime import timedelta

from activities.checkout import (
    Address,
    Quote,
    create_label,
    quote_delivery,
    refund_payment,
    restock_goods,
)
from activities.payment import Authorization, authorize_payment, capture_payment
from activities.shipping import ship_order
from activities.stock import reserve_stock
from sagas import Event, Rejected, Signal, Update, pivot, saga
from workers.orders import Order, Receipt

authorized = Event[Authorization]("authorized")
progress = Event[str]("progress")
payment_confirmed = Signal[bool]("payment_confirmed")
change_address = Update[Address, Quote]("change_address")


class Cart(Order):
    address: Address


class PaymentFailed(Rejected):
    pass


class AddressFinal(Rejected):
    pass


@saga(task_queue="checkout", deadline=timedelta(minutes=30))
async def check_out(cart: Cart) -> Receipt:
    address, is_address_final = cart.address, False

    async def set_address(new_address: Address) -> Quote:
        nonlocal address
        quote = await quote_delivery(new_address)
        # Checked after the step, because the body continues while the handler waits for it.
        if is_address_final:
            raise AddressFinal("the order is paid, so its address cannot be changed")
        address = new_address
        return quote

    change_address.set_handler(set_address)
    await quote_delivery(address)
    goods = await reserve_stock(cart.sku, cart.quantity)
    held = await authorize_payment(cart.customer, goods.total_cents)
    authorized.publish(held)

    progress.publish("awaiting payment")
    if not await payment_confirmed.wait():
        raise PaymentFailed("the payment provider did not confirm the payment")
    is_address_final = True
    payment = await pivot(capture_payment(held))

    progress.publish("shipping")
    await create_label(address)
    shipment = await ship_order(cart.customer, goods)
    progress.publish("shipped")
    return Receipt(payment=payment, shipment=shipment)


@check_out.compensation
async def refund_order(receipt: Receipt, cart: Cart) -> None:
    await refund_payment(cart.customer, receipt.payment)
    await restock_goods(cart.sku, cart.quantity)
