"""The hand-written worker of the `workers` and `memory` benchmarks."""

import asyncio

from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Worker

from benchmarks.implementations.hand_written import compensate_item, process_item
from benchmarks.implementations.hand_written_workflow import HandWrittenSaga
from benchmarks.implementations.waiting_workflow import SingleStepWorkflow


async def serve_task_queue(address: str, task_queue: str) -> None:
    async with Worker(
        await Client.connect(address, data_converter=pydantic_data_converter),
        task_queue=task_queue,
        workflows=[HandWrittenSaga, SingleStepWorkflow],
        activities=[process_item, compensate_item],
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()
