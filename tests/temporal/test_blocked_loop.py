"""Async steps that block the event loop of a worker process."""

import os
import re
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import TimeoutType

from sagas import RolledBack
from sagas.runtimes.temporal.history.payloads import wrap_json
from tests.support.backends import wait_for_error, wait_until
from tests.temporal import blocking_worker
from tests.temporal.blocking_worker import Work, write_row_locally, write_rows

HEARTBEAT_TIMEOUT = 1.5


class WorkerController:
    """Controller of a `blocking_worker` process that polls `queue`."""

    def __init__(self, client, address, queue, directory):
        self.client, self.address, self.queue = client, address, queue
        self.execution_log, self.error_log = directory / "executions", directory / "stderr"
        self.execution_log.touch()

    def start_process(self, variant):
        arguments = [self.address, self.queue, variant, str(HEARTBEAT_TIMEOUT)]
        with self.error_log.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, blocking_worker.__file__, *arguments],
                env=os.environ | {"EXECUTION_LOG": str(self.execution_log)},
                stderr=stderr,
            )

    async def start_saga(self, variant, works):
        self.start_process(variant)
        return await write_rows.options(task_queue=self.queue).start(self.client, self.queue, works)

    def get_executions(self, event):
        """Return the index and the attempt number of each execution that logged `event`."""
        rows = [line.split() for line in self.execution_log.read_text().splitlines()]
        return sorted((int(index), int(attempt)) for name, index, attempt in rows if name == event)

    def get_logged_steps(self):
        pattern = r"(\w+) is blocking the event loop at \S+blocking_worker.py:\d+"
        return re.findall(pattern, self.error_log.read_text())

    async def has_heartbeat_timeout(self):
        description = await self.client.get_workflow_handle(self.queue).describe()
        return any(
            pending.last_failure.timeout_failure_info.timeout_type
            == TimeoutType.TIMEOUT_TYPE_HEARTBEAT
            for pending in description.raw_description.pending_activities
        )


@pytest.fixture
def worker(client, address, queue, tmp_path):
    worker = WorkerController(client, address, queue, tmp_path)
    yield worker
    worker.process.kill()
    worker.process.wait()


async def test_parallel_steps_that_block_before_first_await_execute_once(worker):
    handle = await worker.start_saga("asyncio", [Work(block=0.15)] * 20)
    await handle.result(timeout=60)
    assert [index for index, _ in worker.get_executions("started")] == list(range(20))
    assert worker.get_logged_steps() == ["write_row"]


async def test_timeout_excludes_time_for_which_other_steps_block(worker):
    works = [Work(await_before=0.5, block=0.25, await_after=0.01, timeout=2)] * 12
    handle = await worker.start_saga("uvloop", works)
    await handle.result(timeout=60)
    assert [index for index, _ in worker.get_executions("started")] == list(range(12))
    assert worker.get_logged_steps() == ["write_row"]


async def test_task_that_timed_out_behind_blocking_compensation_is_not_executed(worker):
    handle = await worker.start_saga("plugin", [Work(block=2.2, is_in_compensation=True)] * 2)
    await wait_for_error(RolledBack, handle)
    assert [index for index, _ in worker.get_executions("started")] == [0, 1]
    assert [index for index, _ in worker.get_executions("finished")] == [0, 1]
    assert worker.get_logged_steps() == ["delete_row"]


async def test_workflow_tasks_do_not_time_out_behind_blocking_local_steps(worker, client, queue):
    saga_ids = [f"{queue}-{index}" for index in range(25)]
    for index, saga_id in enumerate(saga_ids):
        await client.start_workflow(
            write_row_locally.name,
            wrap_json(b"%d" % index),
            id=saga_id,
            task_queue=queue,
            task_timeout=timedelta(seconds=4),
        )
    worker.start_process("asyncio")
    for saga_id in saga_ids:
        await write_row_locally.handle(client, saga_id).result(timeout=60)
    assert [index for index, _ in worker.get_executions("started")] == list(range(25))


async def test_loop_that_stays_blocked_stops_heartbeating_at_attempt_timeout(worker):
    await worker.start_saga("asyncio", [Work(block=3600, timeout=0.5)])
    await wait_until(lambda: worker.get_executions("started"))
    await wait_until(worker.has_heartbeat_timeout, timeout=10)


async def test_suspended_process_stops_heartbeating(worker):
    await worker.start_saga("asyncio", [Work(block=3600, timeout=3600)])
    await wait_until(lambda: worker.get_executions("started"))
    worker.process.send_signal(signal.SIGSTOP)
    await wait_until(worker.has_heartbeat_timeout, timeout=10)
