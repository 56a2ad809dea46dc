"""Generates versions of a small application, for tests that replace one version with another."""

from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.contrib.pydantic import pydantic_data_converter

import sagas
from sagas.worker.replay import SagaReplayer
from tests.support.backends import wait_for_report, wait_until

_MODULE_TEMPLATE = """
import asyncio
from sagas import Signal, patched, pivot, saga, step
from tests.support.ledger import ONE_ATTEMPT, Ledger

ledger = Ledger()
step_a, step_b, step_c, step_d = ledger.define_steps("ABCD")
approval = Signal[bool]("approval")
{definitions}

@saga(name={name!r}, task_queue={queue!r}, {options})
async def place_order(item: int) -> str:
    {body}
    if not await approval.wait():
        raise ValueError("not approved")
    {after_signal}
    return "done"
"""


class Deployment:
    """Writes, runs and replays versions of one saga on the task queue `queue`."""

    def __init__(self, client, queue, write_module):
        self.client, self.queue, self._write_module = client, queue, write_module
        self.name = f"order on {queue}"
        self._started_count = 0

    def write_version(self, body, **overrides):
        """Return a module whose saga runs `body`, waits for `approval`, then runs `after_signal`.

        `overrides` replace the default values of the fields in `_MODULE_TEMPLATE`.
        """
        defaults = {
            "name": self.name,
            "queue": self.queue,
            "after_signal": "await step_d()",
            "definitions": "",
            "options": "",
        }
        return self._write_module(_MODULE_TEMPLATE.format(body=body, **defaults | overrides))

    @asynccontextmanager
    async def run_worker(self, module, **options):
        # Without a workflow cache, the next worker does not wait for a sticky task queue timeout.
        defaults = {"graceful_shutdown_timeout": timedelta(0), "max_cached_workflows": 0}
        async with sagas.Worker(self.client, module, **defaults | options):
            yield

    async def start_waiting_saga(self, module):
        """Start the saga of `module`, and return its handle once it is listed and waiting."""
        self._started_count += 1
        saga_id = f"{self.queue}-{self._started_count}"
        handle = await module.place_order.start(self.client, saga_id, 1)
        await wait_for_report(handle, lambda report: report.waiting_for)
        await self.wait_until_listed(handle.id)
        return handle

    async def create_waiting_saga(self, module):
        """Call `start_waiting_saga` with a temporary worker for `module`."""
        async with self.run_worker(module):
            return await self.start_waiting_saga(module)

    async def wait_until_listed(self, workflow_id, condition="ExecutionStatus = 'Running'"):
        async def count_matches():
            query = f"WorkflowId = '{workflow_id}' AND {condition}"
            return (await self.client.count_workflows(query)).count

        await wait_until(count_matches)

    async def replay_task_queue(self, module):
        replayer = SagaReplayer([module], pydantic_data_converter)
        return (await replayer.replay_open_sagas(self.client, [self.queue])).replayed
