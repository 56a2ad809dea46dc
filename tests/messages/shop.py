"""Sagas and a workflow class that use events and updates, for the tools that read source code."""

import asyncio

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from sagas import Event, Rejected, Signal, Update, pivot, saga, step, transaction

progress = Event[str]("progress")
add_item = Update[str, str]("add_item")
proceed = Signal[None]("proceed")


@step(settle=0)
async def reserve_item(item: str) -> str:
    return item


@reserve_item.compensation
async def release_item(result: str | None, item: str) -> None: ...


def validate_item(item: str) -> None:
    if item.startswith("invalid"):
        raise Rejected(item)


async def handle_item(item: str) -> str:
    reserved = await reserve_item(item)
    if item.startswith("sold"):
        raise Rejected(item)
    progress.publish(reserved)
    return reserved


@saga
async def fill_cart() -> None:
    add_item.set_handler(handle_item, validator=validate_item)
    progress.publish("open")
    await proceed.wait(timeout=3600)
    await pivot()


@saga
async def open_cart_slowly(delay: float, label: str) -> None:
    async def add_slowly(item: str) -> str:
        await asyncio.sleep(delay)
        return item

    await asyncio.sleep(delay)
    await reserve_item(label)
    await asyncio.sleep(delay)
    add_item.set_handler(add_slowly)
    progress.publish(label)
    await proceed.wait(timeout=3600)


@saga
async def misuse_handler() -> None:
    async def commit(item: str) -> str:
        await pivot()
        return item

    add_item.set_handler(commit)
    await asyncio.sleep(3600)


@workflow.defn
class Cart:
    @workflow.run
    async def run(self) -> None:
        await workflow.sleep(0.2)
        async with transaction():
            add_item.set_handler(handle_item)
            await proceed.wait()
