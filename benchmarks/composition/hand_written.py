"""The batch on a default Temporal worker with the pydantic converter."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from temporalio import activity
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from benchmarks.composition.batch import Batch, effects
from benchmarks.composition.hand_written_workflows import CompensateItem, ProcessBatch, ProcessItem

TASK_QUEUE = "hand-written"


@activity.defn
async def apply_effect(index: int) -> int:
    effects.applied.add(index)
    return index


@activity.defn
async def compensate_effect(index: int) -> None:
    effects.compensated.add(index)


@activity.defn
async def check_batch(should_reject: bool) -> None:
    effects.record_final_step()
    if should_reject:
        raise ApplicationError("batch rejected", non_retryable=True)


@asynccontextmanager
async def start_worker(address: str) -> AsyncIterator[Callable[[Batch], Awaitable[None]]]:
    """Run a worker on the server at `address`. Yield a function that runs a batch to its close."""
    client = await Client.connect(address, data_converter=pydantic_data_converter)

    async def run_batch(batch: Batch) -> None:
        with suppress(WorkflowFailureError):
            await client.execute_workflow(
                ProcessBatch.run,
                args=[batch, [], False],
                id=str(uuid.uuid4()),
                task_queue=TASK_QUEUE,
            )

    async with Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[ProcessBatch, ProcessItem, CompensateItem],
        activities=[apply_effect, compensate_effect, check_batch],
    ):
        yield run_batch
