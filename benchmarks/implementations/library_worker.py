"""The library's worker of the `workers` and `memory` benchmarks."""

import asyncio

import sagas
from benchmarks.implementations.library import process_item, run_job
from benchmarks.workloads import Item
from sagas import Signal, saga

resume_signal = Signal[None]("resume")
run_local_job = saga(run_job.fn, name="run_local_job", local=True)


@saga(local=True)
async def run_single_step(should_wait: bool) -> None:
    await process_item(Item(index=0))
    if should_wait:
        await resume_signal.wait()


async def serve_task_queue(address: str, task_queue: str) -> None:
    client = await sagas.connect(address)
    async with sagas.Worker(client, run_job, run_local_job, run_single_step, task_queue=task_queue):
        print("ready", flush=True)
        await asyncio.Event().wait()
