"""The benchmark saga on this library, with default settings."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import sagas
from benchmarks.implementations import RunSaga
from benchmarks.workloads import Item, Job
from sagas import Rejected, RolledBack, pivot, saga, step


@step
async def process_item(item: Item) -> Item:
    if item.seconds:
        await asyncio.sleep(item.seconds)
    if item.should_reject:
        raise Rejected("item rejected")
    return item


@process_item.compensation
async def compensate_item(result: Item | None, item: Item) -> None: ...


@saga
async def run_job(job: Job) -> int:
    if job.is_parallel:
        await asyncio.gather(*map(process_item, job.build_items()))
        return job.step_count
    for item in job.build_items():
        await (pivot(process_item(item)) if item.index == job.pivot_index else process_item(item))
    return job.step_count


@asynccontextmanager
async def start_worker(address: str, variant: str) -> AsyncIterator[RunSaga]:
    """Run a worker on the server at `address`. `variant` is "regular", "local" or "process"."""
    definition = saga(run_job.fn, task_queue=f"sagas-{os.getpid()}", local=variant == "local")
    client = await sagas.connect(address)

    async def run_saga(saga_id: str, job: Job) -> bool:
        try:
            if variant == "process":
                await definition.run_in_process(job)
            else:
                await definition.run(client, saga_id, job)
        except RolledBack:
            return False
        return True

    async with sagas.Worker(client, definition):
        yield run_saga
