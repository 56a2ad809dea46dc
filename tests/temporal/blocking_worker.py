"""A worker process whose async steps block the event loop.

Usage: blocking_worker.py ADDRESS TASK_QUEUE VARIANT HEARTBEAT_TIMEOUT. The variant is "asyncio",
"uvloop" or "plugin". Each execution appends a line to the file that `EXECUTION_LOG` names.
"""

import asyncio
import logging
import os
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import uvloop
from temporalio.worker import Worker as TemporalWorker

import sagas
from sagas import Rejected, Retry, current, saga, step
from sagas.engine import settling
from sagas.runtimes.temporal.heartbeats import heartbeats_per_timeout


@dataclass
class Work:
    """The seconds that a call spends in each phase, in this order."""

    await_before: float = 0
    block: float = 0
    await_after: float = 0
    timeout: float = 30
    is_in_compensation: bool = False


def log_execution(event, index):
    with Path(os.environ["EXECUTION_LOG"]).open("a") as log:
        log.write(f"{event} {index} {current().attempt}\n")


async def perform_work(index, work):
    log_execution("started", index)
    if work.await_before:
        await asyncio.sleep(work.await_before)
    time.sleep(work.block)
    if work.await_after:
        await asyncio.sleep(work.await_after)
    log_execution("finished", index)


@step(retry=Retry(attempts=1, base=0.05), settle=0)
async def write_row(index: int, work: Work) -> None:
    if not work.is_in_compensation:
        await perform_work(index, work)


@write_row.compensation
async def delete_row(result: None, index: int, work: Work) -> None:
    if work.is_in_compensation:
        await perform_work(index, work)
    else:
        log_execution("compensated", index)


@saga
async def write_rows(works: list[Work]) -> None:
    await asyncio.gather(
        *(write_row.options(timeout=work.timeout)(index, work) for index, work in enumerate(works))
    )
    if any(work.is_in_compensation for work in works):
        raise Rejected("the rows must be deleted")


@saga(local=True)
async def write_row_locally(index: int) -> None:
    await write_row(index, Work(block=0.2))


async def main(address, task_queue, variant):
    client = await sagas.connect(address)
    options = {
        "task_queue": task_queue,
        "max_heartbeat_throttle_interval": timedelta(seconds=0.1),
    }
    if variant == "plugin":
        await TemporalWorker(client, plugins=[sagas.Plugin(write_rows)], **options).run()
    else:
        await sagas.Worker(client, write_rows, write_row_locally, **options).run()


if __name__ == "__main__":
    address, task_queue, variant, heartbeat_timeout = sys.argv[1:]
    logging.basicConfig()
    settling.DEFAULT_HEARTBEAT_TIMEOUT = float(heartbeat_timeout)
    heartbeats_per_timeout.set(8)
    run = uvloop.run if variant == "uvloop" else asyncio.run
    run(main(address, task_queue, variant))
