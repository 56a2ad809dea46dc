"""One worker process: `python -m benchmarks.chaos.worker ADDRESS cold|cached [MODE...]`."""

import asyncio
import signal
import sys

from benchmarks.chaos.implementations import create_implementation
from benchmarks.chaos.plan import Mode
from benchmarks.chaos.processes import COLD_WORKER_OPTIONS


async def run_worker(address: str, cache_mode: str, *modes: str) -> None:
    """Run a worker on the Temporal server at `address` until SIGTERM."""
    stop_requested, implementation = asyncio.Event(), create_implementation(set(map(Mode, modes)))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop_requested.set)
    await implementation.connect_client(address)
    options = COLD_WORKER_OPTIONS if cache_mode == "cold" else {}
    await implementation.run_worker(stop_requested, **options)


if __name__ == "__main__":
    asyncio.run(run_worker(*sys.argv[1:]))
