"""Sagas that are correct, or that static analysis cannot prove incorrect. None has a finding."""

import asyncio
import os
import random
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

import httpx
from temporalio import workflow

import sagas
from sagas import Rejected, pivot, saga, savepoint, step, transaction
from tests.analysis.shop import (
    Declined,
    NoCapacity,
    book_courier,
    capture_payment,
    get_quote,
    reserve_stock,
    send_email,
)

SHOULD_SEND_EARLY = False
STEPS_BY_NAME = {"hold": reserve_stock, "mail": send_email}


async def commit_payment():
    await pivot(capture_payment())


@saga
async def call_pivot_in_function():
    await get_quote()
    await send_email.options(read_only=True)()
    await commit_payment()
    await send_email()


@saga
async def call_pivot_under_same_condition(is_paid: bool):
    if is_paid:
        await pivot()
    if is_paid:
        await send_email()


@saga
async def call_pivot_in_earlier_iteration():
    for iteration in range(2):
        if iteration:
            await send_email()
        await pivot()


@saga
async def call_pivot_in_opaque_code(order):
    await order.commit()
    await send_email()


@saga
async def call_pivot_in_signal_handler():
    workflow.set_signal_handler("commit", commit_payment)
    await workflow.wait_condition(lambda: True)
    await send_email()


@asynccontextmanager
async def enter_after_pivot():
    await pivot()
    yield


@saga
async def call_pivot_in_context_manager():
    async with enter_after_pivot():
        await send_email()


@saga
async def start_tasks_that_wait_for_pivot():
    pivot_passed = asyncio.Event()

    async def send_after_event():
        await pivot_passed.wait()
        await send_email()

    async def send_after_delay():
        await asyncio.sleep(60)
        await send_email()

    tasks = [asyncio.create_task(send_after_delay()), asyncio.create_task(send_after_event())]
    await pivot()
    pivot_passed.set()
    await asyncio.gather(*tasks)


@saga
async def await_earlier_call_after_pivot():
    email_call = send_email()
    await pivot()
    await email_call


@saga
async def skip_unreachable_steps():
    if SHOULD_SEND_EARLY:
        await send_email()
    return
    await send_email()


@saga
async def select_step_at_run_time(step_name: str, is_read_only: bool):
    await STEPS_BY_NAME[step_name]()
    await send_email.options(read_only=is_read_only)()


@saga
async def rebind_step_names():
    send_email = reserve_stock
    await send_email()
    action = capture_payment

    def rebind_action():
        nonlocal action
        action = book_courier

    rebind_action()
    await action()


@saga
async def shadow_step_with_parameter(send_email, time):
    time.time()
    await send_email()


@saga
async def pass_pivot_for_caller():
    await reserve_stock()
    await pivot(capture_payment())
    await send_email()


@saga
async def use_nested_saga_as_pivot_step():
    await pivot(pass_pivot_for_caller())
    await send_email()
    async with savepoint():
        await pivot()


@saga(policy="off")
async def send_email_with_policy_off():
    await send_email()


@saga
async def call_saga_with_policy_off():
    await send_email_with_policy_off()


@saga
async def retry_pivot_step(cards: list[str]):
    for card in cards:
        with suppress(Declined):
            await pivot(capture_payment(card))
            break
    else:
        raise Declined
    await send_email()


def validate_order(order):
    if not order:
        raise Declined


async def reserve_with_fallback():
    try:
        await reserve_stock()
    except Declined:
        await book_courier()


@saga
async def catch_reachable_errors(order):
    await reserve_with_fallback()
    try:
        await pivot(capture_payment())
    except Declined:
        return
    await reserve_with_fallback()
    with suppress(Rejected):
        await send_email.options(raises=NoCapacity)()
    with suppress(Declined):
        validate_order(order)
        await send_email()
    with suppress(Declined):
        order.validate()
        await send_email()
    with suppress(KeyError):
        await send_email(order["address"])
    try:
        await send_email(order["address"])
    except Exception:
        return


@saga
async def await_calls_indirectly(items: list[int], runner):
    first_call, second_call = reserve_stock(), book_courier()
    await first_call
    await second_call
    selected_call = reserve_stock() if items else book_courier()
    await selected_call
    for call in [reserve_stock(item) for item in items]:
        await call
    calls_by_item = {item: book_courier(item) for item in items}
    await asyncio.gather(*calls_by_item.values())
    await asyncio.gather(*[reserve_stock(item) for item in items] + [book_courier()])
    await asyncio.wait([asyncio.ensure_future(book_courier())])
    for completed_call in asyncio.as_completed([book_courier(), book_courier()]):
        await completed_call
    await runner.run(reserve_stock())
    runner.deferred_call = book_courier()
    call_queue = [reserve_stock()]
    await call_queue.pop()
    book_courier().close()
    previous_call = None
    for item in items:
        if previous_call:
            await previous_call
        previous_call = book_courier(item)
    await previous_call


@saga
async def enter_savepoint_indirectly(use_savepoint: bool):
    async with savepoint() if use_savepoint else asyncio.timeout(None):
        await reserve_stock()
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(savepoint())
        await reserve_stock()


@saga
async def await_call_in_closure():
    async def await_call():
        await call

    call = reserve_stock()
    await await_call()


@saga
async def call_deterministic_functions(text: str):
    sagas.now() + timedelta(days=1)
    workflow.now()
    sagas.uuid4()
    uuid.uuid5(uuid.UUID(text), text)
    workflow.random().random()
    random.Random(7).choice("ab")
    datetime.fromisoformat(text)
    os.fspath(Path(text).with_suffix(".txt"))
    httpx.Headers({}).get("accept")
    with workflow.unsafe.sandbox_unrestricted():
        time.time()


async def reserve_recursively(depth):
    await reserve_stock()
    if depth:
        await reserve_recursively(depth - 1)


@saga
async def call_recursive_function():
    await reserve_recursively(3)


@step
async def ship_order() -> None: ...


@ship_order.compensation
async def recall_shipment(result: None) -> None: ...


@saga
async def ship_after_pivot():
    await pivot()
    await ship_order()


@saga
async def ship_before_pivot():
    await ship_order()


@workflow.defn
class PolicyOffWorkflow:
    @workflow.run
    async def run(self) -> None:
        async with transaction(policy="off"):
            await send_email()
