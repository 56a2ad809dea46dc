"""Run and measure one implementation, with its worker and client, in a dedicated process."""

import asyncio
import importlib
import logging
import multiprocessing
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil
import uvloop

from benchmarks.implementations import RunSaga
from benchmarks.workloads import Job


@dataclass
class Measurement:
    """The result of running a batch of sagas."""

    latencies: list[float]
    """Duration of each saga, in seconds."""
    elapsed_seconds: float
    cpu_seconds: float
    rss_bytes: int
    last_saga_id: str


@dataclass(frozen=True)
class ImplementationConfig:
    """A module of `benchmarks.implementations`, its variant and its event loop."""

    module_name: str
    variant: str = ""
    uses_uvloop: bool = False


class ImplementationProcess:
    """The parent's proxy for the process that runs an implementation."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def measure_sagas(self, job: Job, saga_count: int, concurrency: int = 1) -> Measurement:
        """Call `measure_sagas` in the child process, and block until it returns."""
        self._pipe.send((job, saga_count, concurrency))
        measurement: Measurement = self._pipe.recv()
        return measurement


@contextmanager
def start_implementation(
    config: ImplementationConfig, address: str
) -> Iterator[ImplementationProcess]:
    """Spawn a process that runs `config` against the server at `address`. Kill it on exit."""
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_run_child_process, args=(config, address, child_pipe))
    process.start()
    child_pipe.close()
    try:
        yield ImplementationProcess(parent_pipe)
    finally:
        process.kill()
        process.join()


async def measure_sagas(
    run_saga: RunSaga, job: Job, saga_count: int, concurrency: int
) -> Measurement:
    """Run `job` `saga_count` times, `concurrency` at a time, and check each saga's result."""
    saga_ids = [str(uuid.uuid4()) for _ in range(saga_count)]
    should_complete = job.reject_index is None
    remaining_ids, latencies = iter(saga_ids), []

    async def run_remaining_sagas() -> None:
        for saga_id in remaining_ids:
            saga_start_time = time.perf_counter()
            completed = await run_saga(saga_id, job)
            if completed is not should_complete:
                raise RuntimeError(
                    f"saga {saga_id} returned completed={completed}; expected {should_complete}"
                )
            latencies.append(time.perf_counter() - saga_start_time)

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    await asyncio.gather(*(run_remaining_sagas() for _ in range(concurrency)))
    return Measurement(
        latencies,
        elapsed_seconds=time.perf_counter() - start_time,
        cpu_seconds=time.process_time() - start_cpu_time,
        rss_bytes=psutil.Process().memory_info().rss,
        last_saga_id=saga_ids[-1],
    )


def _run_child_process(config: ImplementationConfig, address: str, pipe: Connection) -> None:
    async def serve_requests() -> None:
        module = importlib.import_module(f"benchmarks.implementations.{config.module_name}")
        async with module.start_worker(address, config.variant) as run_saga:
            while True:
                pipe.send(await measure_sagas(run_saga, *await asyncio.to_thread(pipe.recv)))

    logging.disable(logging.WARNING)
    asyncio.run(
        serve_requests(), loop_factory=uvloop.new_event_loop if config.uses_uvloop else None
    )
