"""Measure throughput with one and with two worker processes. This process is the client."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from statistics import median

import psutil
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

import sagas
from benchmarks.driver import measure_sagas
from benchmarks.implementations import RunSaga, hand_written_worker, library, library_worker
from benchmarks.implementations.hand_written_workflow import HandWrittenSaga
from benchmarks.tables import format_median_and_range, print_table
from benchmarks.worker_process import start_worker_process
from benchmarks.workloads import Job
from sagas.client.dev_server import start_dev_server

WORKER_COUNTS = (1, 2)
CONCURRENCY = 32
HEADERS = [
    "Implementation",
    "Worker processes",
    "Throughput (sagas/s)",
    "Throughput ratio",
    "Worker CPU (ms)",
    "Client CPU (ms)",
    "Server CPU (ms)",
]

type Sample = tuple[float, float, float, float]
"""The throughput, and the CPU milliseconds per saga of the workers, the client and the server."""


async def benchmark_workers(saga_count: int = 128, round_count: int = 3) -> None:
    """Run `saga_count` five-step sagas in each of `round_count` rounds, for each configuration."""
    async with await start_dev_server() as server:
        address = server.client.service_client.config.target_host
        client = await sagas.connect(address)
        plain_client = await Client.connect(address, data_converter=pydantic_data_converter)
        servers = [child for child in psutil.Process().children() if child.name() == "temporal"]
        implementations = [
            ("Hand-written", hand_written_worker, partial(_bind_workflow, plain_client)),
            ("sagas", library_worker, partial(_bind_saga, client)),
        ]
        with ExitStack() as stack:
            configurations: dict[tuple[str, int], tuple[RunSaga, list[psutil.Process]]] = {}
            for worker_count in WORKER_COUNTS:
                for name, module, bind_runner in implementations:
                    task_queue = f"{name}-{worker_count}"
                    start_worker = partial(start_worker_process, module.__name__, address)
                    workers = [
                        stack.enter_context(start_worker(task_queue)) for _ in range(worker_count)
                    ]
                    for label, is_local in ((name, False), (f"{name}, local", True)):
                        run_saga = bind_runner(task_queue, is_local)
                        configurations[label, worker_count] = run_saga, workers
                        await measure_sagas(run_saga, Job(), 16, concurrency=8)  # Warm-up.
            samples: dict[tuple[str, int], list[Sample]] = {key: [] for key in configurations}
            for round_index in range(round_count):
                for key in reversed(samples) if round_index % 2 else samples:
                    sample = await _measure_round(*configurations[key], servers, saga_count)
                    samples[key].append(sample)
    baseline = median(sample[0] for sample in samples["Hand-written", 1])
    rows = []
    for (label, worker_count), rounds in sorted(samples.items()):
        throughputs, *cpu_times = zip(*rounds, strict=True)
        throughput = format_median_and_range(throughputs), f"{median(throughputs) / baseline:.2f}x"
        cpu_cells = [f"{median(times):.1f}" for times in cpu_times]
        rows.append([label, str(worker_count), *throughput, *cpu_cells])
    print_table("Five steps, with workers in their own processes", HEADERS, rows)


def _bind_workflow(client: Client, task_queue: str, is_local: bool) -> RunSaga:
    async def run_workflow(saga_id: str, job: Job) -> bool:
        result: int = await client.execute_workflow(
            HandWrittenSaga.run, args=[job, is_local], id=saga_id, task_queue=task_queue
        )
        return result == job.step_count

    return run_workflow


def _bind_saga(client: Client, task_queue: str, is_local: bool) -> RunSaga:
    saga = library_worker.run_local_job if is_local else library.run_job
    saga = saga.options(task_queue=task_queue)

    async def run_saga(saga_id: str, job: Job) -> bool:
        return await saga.run(client, saga_id, job) == job.step_count

    return run_saga


async def _measure_round(
    run_saga: RunSaga, workers: list[psutil.Process], servers: list[psutil.Process], saga_count: int
) -> Sample:
    worker_seconds, server_seconds = _get_cpu_seconds(workers), _get_cpu_seconds(servers)
    measurement = await measure_sagas(run_saga, Job(), saga_count, CONCURRENCY)
    return (
        saga_count / measurement.elapsed_seconds,
        (_get_cpu_seconds(workers) - worker_seconds) / saga_count * 1e3,
        measurement.cpu_seconds / saga_count * 1e3,
        (_get_cpu_seconds(servers) - server_seconds) / saga_count * 1e3,
    )


def _get_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
