"""The sagas that wrote the histories in `composition`. Run this module to record them again."""

import asyncio
import shutil
from contextlib import suppress

from temporalio.client import Client

import sagas
from sagas import RolledBack, saga
from sagas.client.dev_server import start_dev_server
from tests.histories import files
from tests.histories.recorded import Declined, reserve_stock

DIRECTORY = files.DIRECTORY / "composition"


@saga
async def reserve_child(note: str) -> None:
    await reserve_stock(note)


@saga
async def reserve_batches(batch: int) -> None:
    # The stack of the second child is large enough for a page.
    await reserve_child.run_child(f"child-{batch}", "x" * (5_000 if batch else 1))
    if not batch:
        await sagas.continue_as_new(1)
    raise Declined


@saga(local=True)
async def reserve_locally() -> None:
    await reserve_stock("first")
    await asyncio.gather(reserve_stock("left"), reserve_stock("right"))
    await reserve_stock("last")
    raise Declined


async def record_histories() -> None:
    from tests.histories import composed  # Histories store class paths, so not `__main__`.

    async with await start_dev_server() as server:
        address = server.client.service_client.config.target_host
        client = await sagas.connect(address, identity="worker@example.com")
        async with sagas.Worker(client, composed):
            with suppress(RolledBack):
                await composed.reserve_batches.run(client, "batches", 0)
            with suppress(RolledBack):
                await composed.reserve_locally.run(client, "local")
            await save_histories(client)


async def save_histories(client: Client) -> None:
    # Two runs, two children, one page, a recovery for each child and page, and the local saga.
    while len(runs := [run async for run in client.list_workflows()]) < 9:
        await asyncio.sleep(0.1)
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    DIRECTORY.mkdir()
    for index, run in enumerate(sorted(runs, key=lambda run: run.start_time)):
        history = await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        (DIRECTORY / f"{index}-{run.workflow_type}.json").write_text(files.format_history(history))


if __name__ == "__main__":
    asyncio.run(record_histories())
