"""Measure one batch, on a new server and in a new worker process."""

import asyncio
import importlib
import logging
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import psutil

from benchmarks.composition.batch import CONCURRENCY, Batch, effects
from sagas.client.dev_server import start_dev_server

_RSS_SAMPLE_INTERVAL = 0.1


@dataclass
class Measurement:
    """The cost of a batch. Times are in milliseconds per item."""

    forward_ms: float
    rollback_ms: float
    worker_cpu_ms: float
    server_cpu_ms: float
    peak_rss_bytes: int
    compensated_count: int

    @property
    def total_ms(self) -> float:
        return self.forward_ms + self.rollback_ms


async def measure_batch(module_name: str, batch: Batch) -> Measurement:
    """Run `batch` with the implementation in `module_name`, and check its side effects."""
    async with await start_dev_server() as server:
        address = server.client.service_client.config.target_host
        (server_pid,) = [
            child.pid for child in psutil.Process().children() if child.name() == "temporal"
        ]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            future = executor.submit(_run_worker_process, module_name, address, server_pid, batch)
            return await asyncio.wrap_future(future)


def _run_worker_process(
    module_name: str, address: str, server_pid: int, batch: Batch
) -> Measurement:
    logging.disable(logging.WARNING)
    return asyncio.run(_run_batch(module_name, address, psutil.Process(server_pid), batch))


async def _run_batch(
    module_name: str, address: str, server: psutil.Process, batch: Batch
) -> Measurement:
    module = importlib.import_module(f"{__package__}.{module_name}")
    async with module.start_worker(address) as run_batch:
        await run_batch(batch.model_copy(update={"size": min(batch.size, CONCURRENCY)}))  # Warm-up.
        effects.clear_indexes()
        start_server_cpu, start_worker_cpu = sum(server.cpu_times()[:2]), time.process_time()
        start_time, peak_rss_bytes = time.perf_counter(), 0
        task = asyncio.create_task(run_batch(batch))
        while not task.done():
            await asyncio.wait([task], timeout=_RSS_SAMPLE_INTERVAL)
            peak_rss_bytes = max(peak_rss_bytes, psutil.Process().memory_info().rss)
        task.result()
        effects.check_batch(batch)
        scale = 1e3 / batch.size
        return Measurement(
            forward_ms=(effects.final_step_time - start_time) * scale,
            rollback_ms=(time.perf_counter() - effects.final_step_time) * scale,
            worker_cpu_ms=(time.process_time() - start_worker_cpu) * scale,
            server_cpu_ms=(sum(server.cpu_times()[:2]) - start_server_cpu) * scale,
            peak_rss_bytes=peak_rss_bytes,
            compensated_count=len(effects.compensated),
        )
