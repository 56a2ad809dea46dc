"""Sagas with defects. A `# ! CODE` comment gives the finding code expected on its line."""

import asyncio
import datetime as dt
import functools
import os
import random
import sqlite3
import time
import uuid
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from time import monotonic as clock

import httpx
from pydantic import BaseModel
from temporalio import workflow

import sagas
from sagas import Rejected, StepError, StepFailed, pivot, saga, savepoint, step, transaction
from tests.analysis import shop
from tests.analysis.shop import (
    Declined,
    NoCapacity,
    approval,
    book_courier,
    capture_payment,
    open_pool,
    reserve_stock,
    send_email,
)

email_alias = send_email
email_with_timeout = send_email.options(timeout=1)
http_client = httpx.Client()


@saga
async def send_email_before_pivot():
    await reserve_stock()
    await send_email()  # ! missing-compensation
    await pivot()
    await send_email()


@saga
async def call_step_through_aliases(seconds: int):
    await email_alias()  # ! missing-compensation
    await email_with_timeout()  # ! missing-compensation
    await shop.send_email()  # ! missing-compensation
    await send_email.options(timeout=seconds)()  # ! missing-compensation
    local_alias = send_email
    await local_alias()  # ! missing-compensation
    await functools.partial(send_email, 1)()  # ! missing-compensation
    await (send_email if seconds else reserve_stock)()  # ! missing-compensation
    for action in (reserve_stock, send_email):
        await action()  # ! missing-compensation


async def notify_customer():
    await send_email()  # ! missing-compensation


async def call_action(action):
    return await action()  # ! missing-compensation


def create_email_call():
    return send_email()  # ! missing-compensation


class Mailer:
    async def send_message(self):
        await self.deliver_message()

    async def deliver_message(self):
        await send_email()  # ! missing-compensation


@saga
async def call_step_through_functions():
    async def send_from_closure():
        await send_email()  # ! missing-compensation

    await notify_customer()
    await call_action(send_email)
    await create_email_call()
    await send_from_closure()
    await Mailer().send_message()
    await (lambda: send_email())()  # ! missing-compensation


@saga(policy="off")
async def call_enforcing_saga():
    await send_email_with_enforce_policy()


@saga(policy="enforce")
async def send_email_with_enforce_policy():
    await send_email()  # ! missing-compensation


@saga
async def call_steps_concurrently(items: list[int]):
    await asyncio.gather(reserve_stock(), send_email())  # ! missing-compensation
    await asyncio.gather(*(send_email(item) for item in items))  # ! missing-compensation
    [await send_email(item) for item in items if item]  # ! missing-compensation
    {item: await send_email(item) for item in items}  # ! missing-compensation
    async with asyncio.TaskGroup() as group:
        group.create_task(send_email())  # ! missing-compensation
    calls = []
    for item in items:
        calls.append(send_email(item))  # ! missing-compensation
    await asyncio.gather(*calls)
    await asyncio.wait_for(send_email(), 3)  # ! missing-compensation
    task = asyncio.create_task(send_email())  # ! missing-compensation
    await pivot()
    await task


@saga
async def call_step_in_control_flow(plan: str):
    if plan == "free":
        await pivot()
        return
    await approval.wait()
    await asyncio.sleep(1)
    await workflow.wait_condition(lambda: True)
    while plan.startswith("x"):
        await send_email()  # ! missing-compensation
    match plan:
        case "a":
            await send_email()  # ! missing-compensation
    async with savepoint(), asyncio.timeout(3):
        await send_email()  # ! missing-compensation
    try:
        await pivot(capture_payment())
    except Declined:
        await send_email()  # ! missing-compensation


def wrap_function(function):
    @functools.wraps(function)
    async def call_wrapped(*args, **kwargs):
        return await function(*args, **kwargs)

    return call_wrapped


@saga
@wrap_function
async def call_step_under_decorator():
    await send_email()  # ! missing-compensation


class Receipt(BaseModel):
    hold: str


async def reserve_in_function():
    await reserve_stock()


@saga
async def omit_awaits(items: list[int]):
    reserve_stock()  # ! never-awaited
    hold = reserve_stock()  # ! never-awaited
    await book_courier(hold)
    Receipt(hold=reserve_stock())  # ! never-awaited
    [book_courier(item) for item in items]  # ! never-awaited
    reserve_in_function()  # ! never-awaited
    send_email_with_enforce_policy()  # ! never-awaited
    approval.wait()  # ! never-awaited
    asyncio.sleep(1)  # ! never-awaited
    savepoint()  # ! never-awaited
    sagas.pivot()  # ! never-awaited
    return reserve_stock()  # ! never-awaited


@saga
async def omit_pivot_await():
    pivot(reserve_stock())  # ! never-awaited


@saga
async def catch_step_errors_after_pivot(order: dict):
    await pivot(capture_payment())
    try:
        await send_email(order)
    except Declined:  # ! dead-except
        await send_email()
    try:
        await send_email(order)
    except StepFailed, Rejected:  # ! dead-except
        return
    try:
        await send_email(order)
    except Exception:  # ! dead-except
        return
    try:
        await send_email.options(raises=(NoCapacity,))(str(order))
    except NoCapacity:
        pass
    except Declined:  # ! dead-except
        pass
    with suppress(StepError):  # ! dead-except
        await send_email()


@saga
async def call_pivot_in_savepoint():
    async with savepoint():
        await pivot()  # ! misplaced-pivot


def get_timestamp():
    return datetime.now()  # ! not-deterministic


@saga
async def call_nondeterministic_functions():
    import secrets

    get_timestamp()
    dt.datetime.now(dt.UTC)  # ! not-deterministic
    date.today()  # ! not-deterministic
    await reserve_stock(time.time())  # ! not-deterministic
    clock()  # ! not-deterministic
    time.sleep(1)  # ! not-deterministic
    str(uuid.uuid4())  # ! not-deterministic
    random.random()  # ! not-deterministic
    random.choice("ab")  # ! not-deterministic
    secrets.token_hex()  # ! not-deterministic
    os.environ["REGION"]  # ! not-deterministic
    os.environ.get("REGION")  # ! not-deterministic
    os.getenv("REGION")  # ! not-deterministic
    Path("prices").read_text()  # ! not-deterministic
    with open("prices") as file:  # noqa: PTH123  # ! not-deterministic
        file.read()
    sqlite3.connect("shop.db")  # ! not-deterministic
    httpx.get("/prices")  # ! not-deterministic
    http_client.post("/prices")  # ! not-deterministic
    open_pool.get()  # ! not-deterministic
    async with httpx.AsyncClient() as client:
        await client.get("/prices")  # ! not-deterministic
    await reserve_stock.fn()  # ! not-deterministic


@step
async def ship_order() -> None: ...


@ship_order.compensation  # ! dead-compensation
async def recall_shipment(result: None) -> None: ...


@step
async def charge_card() -> None: ...


@charge_card.compensation  # ! dead-compensation
async def refund_card(result: None) -> None: ...


@step(read_only=True)
async def read_balance() -> None: ...


@read_balance.compensation  # ! dead-compensation
async def compensate_balance_read(result: None) -> None: ...


@saga
async def call_steps_with_dead_compensations():
    await read_balance()
    await pivot(charge_card())
    await ship_order()


@step
async def grant_loan() -> None: ...


@grant_loan.undo_with
async def revoke_loan(result: None) -> None:
    await send_email()
    send_email()  # ! never-awaited


@saga
async def call_step_with_inline_compensation():
    await grant_loan()


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self) -> None:
        async with transaction():
            await pivot()
            await send_email()
        async with transaction():
            await self.notify_customer()

    async def notify_customer(self) -> None:
        await send_email()  # ! missing-compensation
