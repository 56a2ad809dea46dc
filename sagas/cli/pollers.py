"""Caches which task queues have workers, for the commands that act on many sagas."""

import asyncio

from temporalio.client import Client

from sagas.client.pollers import (
    ACTIVITY_QUEUE,
    WORKFLOW_QUEUE,
    format_no_pollers,
    list_pollers,
    wait_for_poller,
)

__all__ = ["ACTIVITY_QUEUE", "WORKFLOW_QUEUE", "PollerCache", "format_no_pollers", "list_pollers"]


class PollerCache:
    """Checks each task queue for workers once, regardless of how many sagas use it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._checks: dict[str, asyncio.Task[bool]] = {}
        self.unresponsive_task_queues: set[str] = set()
        """Task queues whose pollers are still listed but did not respond to a request."""

    async def has_worker(self, task_queue: str) -> bool:
        if task_queue in self.unresponsive_task_queues:
            return False
        if task_queue not in self._checks:
            check = wait_for_poller(self._client, task_queue)
            self._checks[task_queue] = asyncio.create_task(check)
        return await asyncio.shield(self._checks[task_queue])
