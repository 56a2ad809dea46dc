"""Sagas with children. A `# ! CODE SEVERITY` comment gives the finding expected on its line."""

import asyncio
import time

from temporalio import workflow

import sagas
from sagas import pivot, saga, savepoint, step
from tests.analysis.shop import Declined, capture_payment, reserve_stock, send_email


@workflow.defn
class Invoice:
    @workflow.run
    async def run(self) -> None: ...


create_invoice = step(Invoice.run)


@saga(task_queue="shipping")
async def ship_order() -> None: ...


@saga
async def charge_card(is_final: bool = True) -> None:
    await reserve_stock()
    if is_final:
        await pivot(capture_payment())


@saga
async def pay_order() -> None:
    await pivot(capture_payment())


@pay_order.compensation
async def refund_order(_: None) -> None:
    await send_email(time.time())  # ! not-deterministic error


@saga
async def run_valid_children(ids: list[str]) -> None:
    await asyncio.gather(*(pay_order.run_child(id) for id in ids))
    await ship_order.run_child("stub")
    await charge_card.run_child("never pivots", False)
    if ids:
        await run_valid_children.options(deadline=1).run_child("recursive", ids[1:])
        return
    await reserve_stock()


@saga
async def run_children_from_pivot() -> None:
    await pivot(charge_card.run_child("pivot"))
    await charge_card.run_child("after")
    await create_invoice()


@saga
async def continue_after_pivot(is_first: bool) -> None:
    if is_first:
        await pivot()
        await sagas.continue_as_new(False)
    await send_email()


@saga
async def run_invalid_children(is_final: bool) -> None:
    await charge_card.run_child("always")  # ! missing-compensation error
    await charge_card.run_child("sometimes", is_final)  # ! missing-compensation warning
    await create_invoice()  # ! missing-compensation error
    ship_order.run_child("lost")  # ! never-awaited error
    await pivot()
    try:
        await ship_order.run_child("after")
    except Declined:  # ! dead-except error
        await send_email()


@saga
async def continue_incorrectly(count: int) -> None:
    if sagas.should_continue_as_new():
        await sagas.continue_as_new(count)
    await send_email()  # ! missing-compensation error
    sagas.continue_as_new(count)  # ! never-awaited error
    async with savepoint():
        await sagas.continue_as_new(count)  # ! misplaced-continue error


@saga
async def bill_monthly(month: int) -> None:
    await ship_order.run_child("ship")
    await pay_order.run_child("pay")
    if month < 12:
        await sagas.continue_as_new(month + 1)
    await pivot(charge_card.run_child("charge"))
    await create_invoice()


@bill_monthly.compensation
async def cancel_subscription(_: None, month: int) -> None:
    await send_email()
