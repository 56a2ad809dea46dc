"""The try/except saga on DBOS and PostgreSQL. The workflow runs in the calling process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID

from benchmarks.implementations import RunSaga
from benchmarks.workloads import Item, Job


class ItemRejected(Exception): ...


@DBOS.step()
async def process_item(item: Item) -> Item:
    if item.should_reject:
        raise ItemRejected
    return item


@DBOS.step()
async def compensate_item(result: Item, item: Item) -> None: ...


@DBOS.workflow()
async def run_job(job: Job) -> bool:
    if job.is_parallel:
        await asyncio.gather(*map(process_item, job.build_items()))
        return True
    compensation_stack = []
    try:
        for item in job.build_items():
            compensation_stack.append((await process_item(item), item))
    except ItemRejected:
        for result, item in reversed(compensation_stack):
            await compensate_item(result, item)
        return False
    return True


@asynccontextmanager
async def start_worker(address: str, variant: str) -> AsyncIterator[RunSaga]:
    """Launch DBOS on the PostgreSQL URL `address`. `variant` is unused."""
    DBOS(config={"name": "bench", "system_database_url": address, "log_level": "CRITICAL"})
    DBOS.launch()

    async def run_saga(saga_id: str, job: Job) -> bool:
        with SetWorkflowID(saga_id):
            return await run_job(job)

    try:
        yield run_saga
    finally:
        DBOS.destroy()
