"""A worker process whose update handler, if `SHOULD_HANG` is set, never finishes its step."""

import asyncio
import os
import sys
from pathlib import Path

import sagas
from sagas import Event, Signal, Update, current, saga, step
from sagas.runtimes.temporal.heartbeats import heartbeats_per_timeout

progress = Event[str]("progress")
add_item = Update[str, str]("add_item")
proceed = Signal[None]("proceed")
tenant = sagas.ContextVar[str]("tenant")


@step(settle=0, heartbeat_timeout=2, timeout=600)
async def reserve_item(directory: str, item: str) -> str:
    Path(directory, current().key).write_text(f"{tenant.get()} {item}")
    if "SHOULD_HANG" in os.environ:
        await asyncio.Event().wait()
    return item


@reserve_item.compensation
async def release_item(result: str | None, directory: str, item: str) -> None:
    Path(directory, current().key).unlink(missing_ok=True)


@saga
async def fill_cart(directory: str) -> list[str]:
    items = []

    async def handle_item(item: str) -> str:
        items.append(await reserve_item(directory, item))
        progress.publish(item)
        return f"{len(items)} in the cart"

    add_item.set_handler(handle_item)
    progress.publish("open")
    await proceed.wait()
    return items


async def main(address, task_queue):
    heartbeats_per_timeout.set(8)
    client = await sagas.connect(address)
    # Without a sticky queue, the next worker gets the workflow task at once.
    await sagas.Worker(client, fill_cart, task_queue=task_queue, max_cached_workflows=0).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
