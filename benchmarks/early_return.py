"""Compare the time from a start to the first event with a hand-written update-with-start."""

import time
import uuid
from statistics import median

from temporalio.client import Client, WithStartWorkflowOperation
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Worker

import sagas
from benchmarks.implementations import hand_written, library
from benchmarks.implementations.early_return_workflow import EarlyReturn
from benchmarks.tables import format_median_and_range, print_table
from benchmarks.workloads import Item, Job
from sagas.client.dev_server import start_dev_server

BASELINE = "Hand-written, update-with-start"
BASELINE_TASK_QUEUE = "early-return"

first_result = sagas.Event[Item]("first_result")


@sagas.saga
async def return_early(job: Job) -> int:
    for index, item in enumerate(job.build_items()):
        result = await library.process_item(item)
        if index == 0:
            first_result.publish(result)
    return job.step_count


async def measure_hand_written(client: Client) -> float:
    start_time = time.perf_counter()
    operation = WithStartWorkflowOperation(
        EarlyReturn.run,
        Job(),
        id=str(uuid.uuid4()),
        task_queue=BASELINE_TASK_QUEUE,
        id_conflict_policy=WorkflowIDConflictPolicy.FAIL,
    )
    await client.execute_update_with_start_workflow(
        EarlyReturn.wait_for_first_result, start_workflow_operation=operation
    )
    latency = time.perf_counter() - start_time
    await (await operation.workflow_handle()).result()
    return latency


async def measure_library(client: Client) -> float:
    start_time = time.perf_counter()
    handle = await return_early.start(client, str(uuid.uuid4()), Job())
    await handle.wait_for_event(first_result)
    latency = time.perf_counter() - start_time
    await handle.result()
    return latency


async def benchmark_early_return(round_count: int = 7, sagas_per_round: int = 30) -> None:
    """Print the latency to the result of the first of five steps, one saga at a time."""
    async with await start_dev_server() as server:
        address = server.client.service_client.config.target_host
        baseline_client = await Client.connect(address, data_converter=pydantic_data_converter)
        client = await sagas.connect(address)
        measurements = {
            BASELINE: lambda: measure_hand_written(baseline_client),
            "`start` and `wait_for_event`": lambda: measure_library(client),
        }
        latencies_ms: dict[str, list[float]] = {label: [] for label in measurements}
        async with (
            Worker(
                baseline_client,
                task_queue=BASELINE_TASK_QUEUE,
                workflows=[EarlyReturn],
                activities=[hand_written.process_item],
            ),
            sagas.Worker(client, return_early, library.process_item),
        ):
            for _ in range(round_count):
                for label, measure in measurements.items():
                    samples = [await measure() for _ in range(sagas_per_round)]
                    latencies_ms[label].append(median(samples) * 1e3)
    baseline_ms = median(latencies_ms[BASELINE])
    rows = [
        [label, format_median_and_range(samples), f"{median(samples) / baseline_ms:.2f}x"]
        for label, samples in latencies_ms.items()
    ]
    print_table("Start to first event", ["Implementation", "Latency (ms)", "Latency ratio"], rows)
