"""A worker process whose step saves its progress and, if `SHOULD_HANG` is set, never returns."""

import asyncio
import os
import sys
from typing import Any

from temporalio import activity

import sagas
from sagas import current, saga, step
from sagas.runtimes.temporal.heartbeats import heartbeats_per_timeout
from tests.temporal.test_codec import XorCodec


@step(read_only=True, heartbeat_timeout=4, timeout=600)
async def read_rows() -> list[Any]:
    if "SHOULD_HANG" in os.environ:
        activity.heartbeat(500)
        current().save_checkpoint("cursor")
        await asyncio.Event().wait()
    return [current().checkpoint, *activity.info().heartbeat_details]


@saga
async def import_file() -> list[Any]:
    return await read_rows()


async def main(address, task_queue):
    heartbeats_per_timeout.set(8)
    client = await sagas.connect(address, codec=XorCodec())
    # Without a sticky queue, the next worker gets the workflow task at once.
    await sagas.Worker(client, import_file, task_queue=task_queue, max_cached_workflows=0).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
