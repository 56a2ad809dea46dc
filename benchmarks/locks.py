"""Contend for one lock, with `acquire_lock` and with a hand-written mutex workflow."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from itertools import pairwise
from statistics import median, quantiles

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import sagas
from benchmarks.tables import format_number, print_table
from sagas.client.dev_server import start_dev_server

SAGA_COUNT = 200
MUTEX_ID = TASK_QUEUE = "mutex"
TIMEOUT = timedelta(minutes=1)

intervals: list[tuple[float, float]] = []
"""When each critical section began and ended."""


async def record_interval() -> None:
    started_at = time.perf_counter()
    await asyncio.sleep(0.005)
    intervals.append((started_at, time.perf_counter()))


@sagas.step(read_only=True)
async def use_account() -> None:
    await record_interval()


@sagas.saga
async def lock_account() -> None:
    await sagas.acquire_lock("account")
    await use_account()


@activity.defn
async def use_account_activity() -> None:
    await record_interval()


@activity.defn
async def request_mutex(workflow_id: str) -> None:
    await activity.client().start_workflow(
        MutexWorkflow.run,
        id=MUTEX_ID,
        task_queue=TASK_QUEUE,
        start_signal="request",
        start_signal_args=[workflow_id],
    )


@workflow.defn
class MutexWorkflow:
    """Follows Temporal's mutex sample. It handles no failure, and its history is unbounded."""

    def __init__(self) -> None:
        self._queue: list[str] = []
        self._is_held = False

    @workflow.signal
    def request(self, workflow_id: str) -> None:
        self._queue.append(workflow_id)

    @workflow.signal
    def release(self) -> None:
        self._is_held = False

    @workflow.run
    async def run(self) -> None:
        while self._queue:
            self._is_held = True
            await workflow.get_external_workflow_handle(self._queue.pop(0)).signal("grant")
            await workflow.wait_condition(lambda: not self._is_held)


@workflow.defn
class ContenderWorkflow:
    def __init__(self) -> None:
        self._is_granted = False

    @workflow.signal
    def grant(self) -> None:
        self._is_granted = True

    @workflow.run
    async def run(self) -> None:
        await workflow.execute_local_activity(
            request_mutex, workflow.info().workflow_id, start_to_close_timeout=TIMEOUT
        )
        await workflow.wait_condition(lambda: self._is_granted)
        await workflow.execute_activity(use_account_activity, start_to_close_timeout=TIMEOUT)
        await workflow.get_external_workflow_handle(MUTEX_ID).signal("release")


async def measure_contention(run: Callable[[int], Awaitable[object]], count: int) -> list[str]:
    """Return the overlaps, the median and 99th percentile hand-over, and the total duration."""
    intervals.clear()
    started_at = time.perf_counter()
    await asyncio.gather(*map(run, range(count)))
    duration = time.perf_counter() - started_at
    gaps_ms = [(later[0] - earlier[1]) * 1e3 for earlier, later in pairwise(sorted(intervals))]
    overlap_count = sum(gap < 0 for gap in gaps_ms)
    assert len(intervals) == count and overlap_count == 0, "the lock did not exclude"
    figures = median(gaps_ms), quantiles(gaps_ms, n=100, method="inclusive")[-1], duration
    return [str(overlap_count), *map(format_number, figures)]


async def benchmark_locks(saga_count: int = SAGA_COUNT) -> None:
    """Print the time from one holder's last step to the next holder's first."""
    async with await start_dev_server() as server:
        address = server.client.service_client.config.target_host
        client, plain_client = await sagas.connect(address), await Client.connect(address)
        async with Worker(
            plain_client,
            task_queue=TASK_QUEUE,
            workflows=[MutexWorkflow, ContenderWorkflow],
            activities=[request_mutex, use_account_activity],
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            baseline = await measure_contention(
                lambda index: plain_client.execute_workflow(
                    ContenderWorkflow.run, id=f"contender-{index}", task_queue=TASK_QUEUE
                ),
                saga_count,
            )
        async with sagas.Worker(client, lock_account):
            library = await measure_contention(
                lambda index: lock_account.run(client, f"saga-{index}"), saga_count
            )
    print_table(
        f"{saga_count} sagas contending for one lock",
        ["Implementation", "Overlaps", "Median hand-over (ms)", "p99 hand-over (ms)", "Total (s)"],
        [["Hand-written mutex workflow, no sandbox", *baseline], ["`acquire_lock`", *library]],
    )
