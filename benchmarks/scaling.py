"""Measure how time and memory scale with the number of steps and the number of sagas."""

import tracemalloc
import uuid
from functools import partial
from itertools import product

from temporalio.client import Client

import sagas
from benchmarks.implementations import hand_written_worker, library_worker
from benchmarks.implementations.library import run_job
from benchmarks.implementations.waiting_workflow import SingleStepWorkflow
from benchmarks.tables import print_table
from benchmarks.timing import measure_duration, measure_min_duration, run_concurrently
from benchmarks.worker_process import start_worker_process
from benchmarks.workloads import Job
from sagas import Rejected, saga
from sagas.client.dev_server import start_dev_server

STEP_COUNTS = (100, 1_000)
COMPLETED_SAGA_COUNT = 20_000
WAITING_SAGA_COUNT = 10_000
MEMORY_SAMPLE_COUNT = 5
MEMORY_TASK_QUEUE = "memory"


@saga
async def run_job_with_optional_rollback(job: Job, should_roll_back: bool) -> None:
    await run_job(job)
    if should_roll_back:
        raise Rejected("rollback requested")


async def benchmark_step_cost() -> None:
    """Print the time and memory per step, for sagas of each size in `STEP_COUNTS`."""
    rows = []
    async with await start_dev_server() as server:
        client = await sagas.connect(server.client.service_client.config.target_host)
        async with sagas.Worker(client, run_job_with_optional_rollback):
            await run_job_with_optional_rollback.run(client, "warm-up", Job(), False)
            for is_parallel, should_roll_back in product((False, True), repeat=2):
                jobs = [Job(step_count=count, is_parallel=is_parallel) for count in STEP_COUNTS]
                rows.append(
                    [
                        "Parallel" if is_parallel else "Sequential",
                        "Rolled back" if should_roll_back else "Completed",
                        *await _measure_step_costs(client, jobs, should_roll_back),
                    ]
                )
    metrics = [("Temporal", "ms"), ("In process", "ms"), ("Engine memory", "KB")]
    headers = [
        f"{name}, {count:,} steps ({unit})" for name, unit in metrics for count in STEP_COUNTS
    ]
    print_table("Cost per step, by step count", ["Execution", "Result", *headers], rows)


async def _measure_step_costs(client: Client, jobs: list[Job], should_roll_back: bool) -> list[str]:
    """Return per-step cells for `jobs`: Temporal times, in-process times, then peak memory."""
    definition, cells = run_job_with_optional_rollback, []
    for job in jobs:
        saga_id = str(uuid.uuid4())
        seconds = await measure_duration(definition.run(client, saga_id, job, should_roll_back))
        cells.append(f"{seconds / job.step_count * 1e3:.1f}")
    for job in jobs:
        seconds = await measure_min_duration(
            partial(definition.run_in_process, job, should_roll_back)
        )
        cells.append(f"{seconds / job.step_count * 1e3:.2f}")
    for job in jobs:
        tracemalloc.start()
        await measure_duration(definition.run_in_process(job, should_roll_back))
        _, peak_bytes = tracemalloc.get_traced_memory()
        cells.append(f"{peak_bytes / job.step_count / 1e3:.1f}")
        tracemalloc.stop()
    return cells


async def benchmark_worker_memory(
    completed_count: int = COMPLETED_SAGA_COUNT, waiting_count: int = WAITING_SAGA_COUNT
) -> None:
    """Print the RSS of a worker process as it runs many sagas, with the default workflow cache."""
    cases = [("completed", completed_count, False), ("waiting on a signal", waiting_count, True)]
    rows = [
        [
            f"{count:,} {description}",
            "Hand-written" if is_hand_written else "sagas",
            *await _sample_worker_memory(count, is_hand_written, should_wait),
        ]
        for (description, count, should_wait), is_hand_written in product(cases, (True, False))
    ]
    headers = [
        f"RSS at {index / MEMORY_SAMPLE_COUNT:.0%} (MB)" for index in range(MEMORY_SAMPLE_COUNT + 1)
    ]
    print_table("Worker memory", ["Sagas", "Implementation", *headers], rows)


async def _sample_worker_memory(
    saga_count: int, is_hand_written: bool, should_wait: bool
) -> list[str]:
    """Start `saga_count` sagas in batches. Return the RSS at the start and after each batch."""
    async with await start_dev_server() as server:
        address = server.client.service_client.config.target_host
        client = await sagas.connect(address)
        definition = library_worker.run_single_step.options(task_queue=MEMORY_TASK_QUEUE)

        async def run_first_task(saga_id: str) -> None:
            if is_hand_written:
                await client.start_workflow(
                    SingleStepWorkflow.run, should_wait, id=saga_id, task_queue=MEMORY_TASK_QUEUE
                )
            else:
                await definition.start(client, saga_id, should_wait)
            handle = client.get_workflow_handle(saga_id)
            async for event in handle.fetch_history_events(wait_new_event=True):
                if event.HasField("workflow_task_completed_event_attributes"):
                    return

        module = hand_written_worker if is_hand_written else library_worker
        with start_worker_process(module.__name__, address, MEMORY_TASK_QUEUE) as worker:
            samples = [worker.memory_info().rss]
            for _ in range(MEMORY_SAMPLE_COUNT):
                saga_ids = (str(uuid.uuid4()) for _ in range(saga_count // MEMORY_SAMPLE_COUNT))
                await run_concurrently(saga_ids, run_first_task)
                samples.append(worker.memory_info().rss)
    return [f"{rss_bytes / 1e6:.0f}" for rss_bytes in samples]
