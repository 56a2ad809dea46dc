"""Input for the `sagas graph` tests. docs/how-to/checking.md shows the graph of `place_order`."""

import asyncio

from sagas import pivot, saga, savepoint
from tests.analysis.shop import (
    NoCapacity,
    approval,
    book_courier,
    capture_payment,
    get_quote,
    reserve_stock,
    send_email,
)


@saga
async def place_order(large: bool) -> str:
    await asyncio.gather(reserve_stock(), get_quote())
    if large:
        await approval.wait()
    try:
        async with savepoint():
            await book_courier()
    except NoCapacity:
        large = False
    payment = await pivot(capture_payment(large))
    await send_email()
    return payment


@saga
async def run_task_group(items: list[int]) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(get_quote())
        for item in items:
            group.create_task(book_courier(item))
        await reserve_stock()
    await pivot()


@saga(name="[red]:x:[/red]")
async def compare_escape_sequence(text: str) -> None:
    if text == "\x1b[2J":
        await pivot()
