"""Prints the module name that the sandbox gives to the classes of a worker's main script."""

import asyncio
import sys

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker


@workflow.defn
class ModuleNameWorkflow:
    @workflow.run
    async def run(self) -> list[str]:
        return [ModuleNameWorkflow.__module__, sys.modules["__temporal_main__"].__name__]


async def main(address, task_queue):
    client = await Client.connect(address)
    async with Worker(client, task_queue=task_queue, workflows=[ModuleNameWorkflow]):
        return await client.execute_workflow(
            ModuleNameWorkflow.run, id=task_queue, task_queue=task_queue
        )


if __name__ == "__main__":
    print(*asyncio.run(main(*sys.argv[1:])))
