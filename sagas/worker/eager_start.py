"""Decides whether a start request may give its first workflow task to a worker in this process.

Eager workflow start ignores the task queue's current and ramping versions. It is therefore used
only if neither the local workers nor the task queue use worker versioning.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from sagas.runtimes.temporal.history.versions import describe_task_queue
from sagas.runtimes.temporal.throttling import is_transient

ROUTING_POLL_INTERVAL = 10.0


@dataclass(eq=False, slots=True)
class _LocalWorker:
    client: Client
    task_queue: str
    uses_versioning: bool
    """Whether the worker is versioned, or its task queue routes new workflows to a version."""

    async def refresh_routing(self) -> None:
        try:
            routing = (await describe_task_queue(self.client, self.task_queue)).versioning_info
        except RPCError as error:
            self.uses_versioning |= is_transient(error)  # It is unknown until the next poll.
            return
        self.uses_versioning = bool(
            routing.current_deployment_version.build_id
            or routing.ramping_deployment_version.build_id
        )

    async def poll_routing(self) -> None:
        while True:
            await asyncio.sleep(ROUTING_POLL_INTERVAL)
            await self.refresh_routing()


_local_workers: list[_LocalWorker] = []


def can_start_eagerly(client: Client, task_queue: str) -> bool:
    """Return whether this process polls `task_queue`, and does so without worker versioning."""
    workers = [
        worker
        for worker in tuple(_local_workers)
        if worker.task_queue == task_queue and worker.client.namespace == client.namespace
    ]
    return bool(workers) and not any(worker.uses_versioning for worker in workers)


@asynccontextmanager
async def register_local_worker(worker: Worker) -> AsyncIterator[None]:
    """Include `worker` in the result of `can_start_eagerly` until the block exits."""
    config = worker.config(active_config=True)
    if not config.get("workflows"):
        yield
        return
    deployment = config.get("deployment_config")
    is_versioned = (
        deployment.use_worker_versioning if deployment else config.get("use_worker_versioning")
    )
    local_worker = _LocalWorker(worker.client, worker.task_queue, bool(is_versioned))
    poll_task = None
    if not is_versioned:
        await local_worker.refresh_routing()
        poll_task = asyncio.create_task(local_worker.poll_routing())
    _local_workers.append(local_worker)
    try:
        yield
    finally:
        _local_workers.remove(local_worker)
        if poll_task:
            poll_task.cancel()
