"""The worker process: `python -m tests.model.worker ADDRESS READY_FILE [DISABLED ...]`."""

import asyncio
import sys
from datetime import timedelta
from pathlib import Path

import sagas
from benchmarks.chaos.processes import COLD_WORKER_OPTIONS
from benchmarks.chaos.rpc import connect_with_plugin
from sagas.runtimes.temporal.heartbeats import heartbeats_per_timeout
from tests.model.interpreter import COLD_TASK_QUEUE, TASK_QUEUE, execute_plan
from tests.model.mechanisms import disable_mechanisms
from tests.model.steps import STEPS_BY_VALUE_TYPE, apply_legacy, apply_raw


async def run_workers(address: str, ready_file: Path) -> None:
    """Poll both task queues until the process is killed. Create `ready_file` once polling."""
    heartbeats_per_timeout.set(8)
    client = await connect_with_plugin(address)
    served = [execute_plan, apply_legacy, *dict.fromkeys(STEPS_BY_VALUE_TYPE.values())]
    options = {
        "activities": [apply_raw],
        "sticky_queue_schedule_to_start_timeout": timedelta(seconds=2),
    }
    async with (
        sagas.Worker(client, *served, task_queue=TASK_QUEUE, **options),
        sagas.Worker(client, *served, task_queue=COLD_TASK_QUEUE, **COLD_WORKER_OPTIONS, **options),
    ):
        ready_file.touch()
        await asyncio.Event().wait()


if __name__ == "__main__":
    with disable_mechanisms(sys.argv[3:]):
        asyncio.run(run_workers(sys.argv[1], Path(sys.argv[2])))
