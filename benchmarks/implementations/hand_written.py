"""The try/except saga of Temporal's samples, on a default worker with the pydantic converter."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio import activity
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from benchmarks.implementations import RunSaga
from benchmarks.implementations.hand_written_workflow import HandWrittenSaga
from benchmarks.workloads import Item, Job


@activity.defn
async def process_item(item: Item) -> Item:
    if item.seconds:
        await asyncio.sleep(item.seconds)
    if item.should_reject:
        raise ApplicationError("item rejected", non_retryable=True)
    return item


@activity.defn
async def compensate_item(result: Item, item: Item) -> None: ...


@asynccontextmanager
async def start_worker(address: str, variant: str) -> AsyncIterator[RunSaga]:
    """Run a worker on the Temporal server at `address`. `variant` is "regular" or "local"."""
    client = await Client.connect(address, data_converter=pydantic_data_converter)
    task_queue, is_local = f"hand-written-{variant}", variant == "local"

    async def run_saga(saga_id: str, job: Job) -> bool:
        try:
            await client.execute_workflow(
                HandWrittenSaga.run,
                args=[job, is_local],
                id=saga_id,
                task_queue=task_queue,
                request_eager_start=is_local,
            )
        except WorkflowFailureError:
            return False
        return True

    async with Worker(
        client,
        task_queue=task_queue,
        workflows=[HandWrittenSaga],
        activities=[process_item, compensate_item],
    ):
        yield run_saga
