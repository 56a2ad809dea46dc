"""The sagas that wrote the JSON histories in this directory.

The histories store this module's path, its class names, each `name=` and the `fault` values, so
those must not change, and neither may the order of the step calls.
"""

import asyncio

from temporalio import activity, workflow

from sagas import Rejected, Retry, Signal, pivot, saga, step, transaction

TASK_QUEUE = "histories"

approval = Signal[bool]("approval")


class Declined(Rejected): ...


@step(name="reserve")
async def reserve_stock(fault: str) -> str:
    return "hold-1"


@reserve_stock.compensation(name="release", retry=Retry(attempts=1))
async def release_stock(hold: str | None, fault: str) -> None:
    if fault == "release fails":
        raise ConnectionError("the stock service is down")
    if fault == "release hangs":
        await asyncio.Event().wait()


@step(name="authorize")
async def authorize_payment(fault: str) -> str:
    return "authorization-1"


@authorize_payment.compensation(name="void")
async def void_authorization(authorization: str | None, fault: str) -> None: ...


@step(name="capture")
async def capture_payment(fault: str) -> str:
    if fault in ("declined", "release fails", "release hangs"):
        raise Declined("no funds")
    return "payment-1"


@step(name="ship")
async def ship_order(fault: str) -> str:
    if fault == "no courier":
        raise Declined("no courier")
    return "label-1"


@saga(name="order", task_queue=TASK_QUEUE)
async def place_order(fault: str) -> str:
    await reserve_stock(fault)
    await authorize_payment(fault)
    if fault == "waits":
        await approval.wait()
    await pivot(capture_payment(fault))
    return await ship_order(fault)


@saga(name="parallel_order", task_queue=TASK_QUEUE, deadline=3600)
async def place_parallel_order(fault: str) -> str:
    await asyncio.gather(reserve_stock(fault), authorize_payment(fault))
    return await pivot(capture_payment(fault))


@saga(name="local_order", task_queue=TASK_QUEUE, local=True)
async def place_local_order(fault: str) -> str:
    await reserve_stock(fault)
    await authorize_payment(fault)
    return await pivot(capture_payment(fault))


@activity.defn
async def book_seat(seat: str) -> str:
    return f"ticket for {seat}"


book_seat_step = step(book_seat)


@book_seat_step.compensation
async def free_seat(ticket: str | None, seat: str) -> None: ...


@workflow.defn
class Booking:
    @workflow.run
    async def run(self, seat: str) -> str:
        try:
            async with transaction():
                await book_seat_step(seat)
                return await pivot(capture_payment("declined"))
        except Declined:
            return "not booked"
