"""The batch on this library."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import sagas
from benchmarks.composition.batch import CONCURRENCY, Batch, effects
from sagas import Rejected, RolledBack, saga, step


@step
async def apply_effect(index: int) -> int:
    effects.applied.add(index)
    return index


@apply_effect.compensation
async def compensate_effect(result: int | None, index: int) -> None:
    effects.compensated.add(index)


@step(read_only=True)
async def check_batch(should_reject: bool) -> None:
    effects.record_final_step()
    if should_reject:
        raise Rejected("batch rejected")


@saga
async def process_item(index: int) -> int:
    return await apply_effect(index)


@saga(local=True)
async def process_item_locally(index: int) -> int:
    return await apply_effect(index)


@saga
async def process_batch(batch_id: str, batch: Batch, first_index: int) -> None:
    indexes, semaphore = batch.get_run_indexes(first_index), asyncio.Semaphore(CONCURRENCY)
    child = process_item_locally if batch.is_local else process_item

    async def process_index(index: int) -> None:
        async with semaphore:
            if batch.uses_children:
                await child.run_child(f"{batch_id}-{index}", index)
            else:
                await apply_effect(index)

    await asyncio.gather(*map(process_index, indexes))
    if indexes.stop < batch.size:
        await sagas.continue_as_new(batch_id, batch, indexes.stop)
    await check_batch(batch.should_reject)


@asynccontextmanager
async def start_worker(address: str) -> AsyncIterator[Callable[[Batch], Awaitable[None]]]:
    """Run a worker on the server at `address`. Yield a function that runs a batch to its close."""
    client = await sagas.connect(address)

    async def run_batch(batch: Batch) -> None:
        batch_id = str(uuid.uuid4())
        with suppress(RolledBack):
            await process_batch.run(client, batch_id, batch_id, batch, 0)

    async with sagas.Worker(client, process_batch):
        yield run_batch
