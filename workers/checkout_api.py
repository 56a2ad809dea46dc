"""The HTTP API of the checkout. It keeps no state, so any number of processes can serve it.

It authenticates nobody. A real service must authorize its callers and verify webhook signatures.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Path, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel
from temporalio.client import Client

import sagas
from activities.checkout import Address, Quote, storefront
from activities.payment import Authorization
from workers.checkout import (
    Cart,
    authorized,
    change_address,
    check_out,
    payment_confirmed,
    progress,
)
from workers.orders import Receipt

REQUEST_TIMEOUT = 30
"""Seconds until a request fails with status 504. The saga continues, and a retry is safe."""
WEBHOOK_START_TIMEOUT = 10
PROGRESS_POLL_INTERVAL = 0.25
NAME_PATTERN = r"^[A-Za-z0-9-]{1,64}$"
STATUS_CODES: dict[type[Exception], int] = {
    sagas.NotFound: 404,
    sagas.Conflict: 409,
    sagas.Refused: 409,
    sagas.Rejected: 409,
    sagas.RolledBack: 409,
    sagas.InvalidValue: 422,
    sagas.SagaError: 503,
    sagas.StepFailed: 503,
    sagas.Unreachable: 503,
    TimeoutError: 504,
}


class PaymentNotification(BaseModel):
    succeeded: bool


class OrderStatus(BaseModel):
    status: sagas.Status
    progress: str | None


@asynccontextmanager
async def connect_client(app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    """Connect to `TEMPORAL_ADDRESS`, unless the launcher has set `app.state.client`."""
    yield {"client": getattr(app.state, "client", None) or await sagas.connect()}


async def build_error_response(request: Request, error: Exception) -> JSONResponse:
    status_code = next(code for cls, code in STATUS_CODES.items() if isinstance(error, cls))
    # Only a rejection is written for customers. Other failures may quote SQL or name a host.
    if isinstance(error, sagas.RolledBack):
        is_rejection = isinstance(error.__cause__, sagas.Rejected)
        detail = str(error.__cause__) if is_rejection else "the order was rolled back"
    elif HTTPStatus(status_code).is_server_error:
        logging.getLogger(__name__).error("request %r failed", request.url.path, exc_info=error)
        detail = HTTPStatus(status_code).phrase
    else:
        detail = str(error)
    return JSONResponse({"detail": detail}, status_code)


app = FastAPI(
    title="Checkout",
    lifespan=connect_client,
    exception_handlers=dict.fromkeys(STATUS_CODES, build_error_response),
)


async def get_order_handle(
    request: Request, order_id: Annotated[str, Path(pattern=NAME_PATTERN)]
) -> sagas.Handle[Receipt]:
    # The prefix keeps a request from reaching any other saga of the namespace.
    return check_out.handle(request.state.client, f"checkout-{order_id}")


type OrderHandle = Annotated[sagas.Handle[Receipt], Depends(get_order_handle)]


@app.put("/orders/{order_id}", status_code=202)
async def create_order(
    request: Request,
    order: OrderHandle,
    cart: Cart,
    x_storefront: Annotated[str, Header(pattern=NAME_PATTERN)] = "web",
) -> Authorization:
    """Respond once the payment is authorized. A repeated request attaches to the same saga."""
    with storefront.set(x_storefront):
        handle = await check_out.start(request.state.client, order.id, cart)
    return await handle.wait_for_event(authorized, timeout=REQUEST_TIMEOUT)


@app.get("/orders/{order_id}")
async def get_order_status(order: OrderHandle) -> OrderStatus:
    """Read the status from the saga's history, which needs no worker."""
    report = await order.report()
    return OrderStatus(status=report.status, progress=report.events.get(progress.name))


@app.get("/orders/{order_id}/progress", response_class=EventSourceResponse)
async def stream_progress(
    order: OrderHandle,
    # As a dependency, the first read can still respond with status 404.
    current: Annotated[OrderStatus, Depends(get_order_status)],
) -> AsyncIterator[OrderStatus]:
    """Send a server-sent event for each change of the status, until the saga has closed."""
    yield current
    while current.status.is_open:
        await asyncio.sleep(PROGRESS_POLL_INTERVAL)
        previous, current = current, await get_order_status(order)
        if current != previous:
            yield current


@app.put("/orders/{order_id}/address")
async def update_address(
    order: OrderHandle, address: Address, idempotency_key: Annotated[str | None, Header()] = None
) -> Quote:
    """Change the address of an order that is not paid yet."""
    return await order.execute_update(
        change_address, address, idempotency_key, timeout=REQUEST_TIMEOUT
    )


@app.post("/webhooks/payments/{order_id}", status_code=204)
async def receive_payment_webhook(order: OrderHandle, notification: PaymentNotification) -> None:
    """Deliver the provider's notification, even if it arrives just before the order is created."""
    try:
        await order.send(
            payment_confirmed, notification.succeeded, wait_for_start=WEBHOOK_START_TIMEOUT
        )
    except sagas.Refused:
        # An error makes the provider retry, which is useful only if the saga may yet continue.
        status = (await order.report()).status
        if status.is_open or status.needs_person:
            raise


@app.post("/orders/{order_id}/refund")
async def refund_order(order: OrderHandle) -> OrderStatus:
    """Refund a completed order. It is refunded once, however often this is called."""
    async with asyncio.timeout(REQUEST_TIMEOUT):
        await order.compensate(reason="the customer requested a refund")
    return await get_order_status(order)
