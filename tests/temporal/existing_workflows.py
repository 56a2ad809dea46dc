"""Workflows and activities written with the Temporal SDK. Some workflows use `transaction()`."""

import asyncio
from contextlib import suppress

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from sagas import Failed, Rejected, Retry, current, method_step, pivot, step, transaction


class SeatUnavailable(Rejected): ...


@activity.defn
def book_seat(seat: str, price: int = 5) -> str:
    log.append(f"book {seat} {price}")
    if seat == "taken":
        raise ApplicationError(f"seat {seat!r} is taken", type="SeatTaken")
    return activity.info().activity_id


class Mailer:
    @activity.defn
    async def send_email(self, text: str) -> None:
        log.append(f"send {text}")


log = []
book_seat_step = step(book_seat, rejects={"SeatTaken": SeatUnavailable})
send_email_step = method_step(Mailer.send_email)


@book_seat_step.compensation(retry=Retry(attempts=1))
async def release_seat(idempotency_key: str | None, seat: str, price: int = 5) -> None:
    assert idempotency_key in (None, current().key)
    if seat == "unreleasable" and "repaired" not in log:
        raise OSError(f"cannot release seat {seat!r}")
    log.append(f"release {seat}")


@workflow.defn
class BookingWorkflow:
    def __init__(self) -> None:
        self.finish_mode = None

    @workflow.run
    async def run(self, seats: list[str], should_pivot: bool) -> str:
        async with transaction():
            await book_seat_step("first")
        async with transaction(deadline=600):
            for seat in seats:
                await book_seat_step(seat)
            if should_pivot:
                await pivot()
            await workflow.wait_condition(lambda: self.finish_mode)
            if self.finish_mode == "body fails":
                raise KeyError("body fails")
            await asyncio.sleep(0.01)
            if should_pivot:
                await send_email_step("tickets")
        return "booked"

    @workflow.signal
    async def finish_booking(self, mode: str) -> None:
        if mode == "handler fails":
            await book_seat_step("taken")
        self.finish_mode = mode

    @workflow.update
    async def add_seat(self, seat: str) -> None:
        await book_seat_step(seat)


@workflow.defn
class ContinueAfterFailureWorkflow:
    @workflow.run
    async def run(self) -> None:
        with suppress(Failed):
            async with transaction(when_stuck="fail"):
                await book_seat_step("unreleasable")
                await book_seat_step("taken")
        async with transaction():
            await book_seat_step("next")


@workflow.defn
class GreetingWorkflow:
    @workflow.run
    async def run(self, name: str) -> str:
        return f"hello {name}"

    @workflow.update
    async def book_without_transaction(self) -> None:
        await book_seat_step("outside")


@workflow.defn
class BlockingWorkflow(GreetingWorkflow):
    @workflow.run
    async def run(self, name: str) -> str:
        await asyncio.Event().wait()
