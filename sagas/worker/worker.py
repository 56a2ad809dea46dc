"""A worker for sagas: one Temporal worker for each task queue, with suitable defaults."""

import asyncio
import inspect
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Self

from temporalio.client import Client
from temporalio.worker import Worker as TemporalWorker

from sagas.definitions.errors import DefinitionError
from sagas.definitions.registry import Servable
from sagas.definitions.resource import Resource, open_resources
from sagas.engine.cancellation import set_result_if_pending
from sagas.worker.attribute_monitor import check_search_attributes
from sagas.worker.plugin import Plugin

DRAIN_TIMEOUT = timedelta(seconds=20)
MAX_EAGER_ACTIVITIES = 50
"""The steps of one fan-out that run on the saga's own worker, while it has free slots."""

_RATE_LIMIT_OPTIONS = ("max_activities_per_second", "max_task_queue_activities_per_second")
_SDK_OPTIONS = list(inspect.signature(TemporalWorker).parameters)


class _TaskQueuePlugin(Plugin):
    """Serves the sagas of `task_queue`, or all sagas if it is `None`."""

    task_queue: str | None = None

    def _should_serve(self, task_queue: str) -> bool:
        return self.task_queue in (None, task_queue)


class Worker:
    """Serves sagas and steps. Use it with `async with`, or call `await worker.run()`.

    Args:
        client: A Temporal client.
        *served: The sagas, steps, resources and modules to serve. A saga includes the steps that
            its module defines or imports.
        task_queue: The only task queue to poll. By default, the worker polls the task queue of
            each saga and step in `served`.
        resources: Values to use for these resources, instead of opening them.
        **options: Options of `temporalio.worker.Worker`.

    Attributes:
        running: An event that is set while the worker is polling.
        task_queues: The task queues that the worker polls.

    Raises:
        DefinitionError: An argument or a definition is invalid, or two have the same name.
    """

    def __init__(
        self,
        client: Client,
        *served: Servable,
        task_queue: str | None = None,
        resources: Mapping[Resource[Any], object] | None = None,
        **options: Any,
    ) -> None:
        problems = [_format_unknown_option(name) for name in options if name not in _SDK_OPTIONS]
        if not isinstance(client, Client):
            problems.append(f"Worker takes a client first, not {client!r}: Worker(client, a_saga)")
        if not served:
            problems.append("Worker has nothing to serve; pass sagas, steps or modules")
        try:
            self._plugin = _TaskQueuePlugin(*served)
        except DefinitionError as error:
            problems += error.problems
        if problems:
            raise DefinitionError(problems)
        self.client, self.registry = client, self._plugin.registry
        self.task_queues = [task_queue] if task_queue else self.registry.get_task_queues()
        self._has_explicit_task_queue = task_queue is not None
        self._resource_overrides, self._options = resources, options
        self._shutdown_requested = asyncio.Event()
        self.running = asyncio.Event()

    async def run(self) -> None:
        """Poll until `shutdown()` or cancellation, then give running steps 20 s to finish."""
        with ExitStack() as cleanup:
            cleanup.callback(set_result_if_pending, self._stopped)
            resources = [
                resource
                for task_queue in self.task_queues
                for definition in self.registry.get_activities(task_queue)
                for resource in definition.resources
            ]
            resources += self.registry.resources
            async with open_resources(resources, self._resource_overrides):
                workers = [self._create_worker(name, cleanup) for name in self.task_queues]
                await check_search_attributes(self.client)
                await self._run_workers(workers)

    def shutdown(self) -> asyncio.Future[None]:
        """Stop polling for tasks.

        Returns:
            A future that completes when `run()` has returned.
        """
        self._shutdown_requested.set()
        return self._stopped

    async def __aenter__(self) -> Self:
        self._run_task = asyncio.create_task(self.run())
        started = asyncio.create_task(self.running.wait())
        try:
            await asyncio.wait([self._run_task, started], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._run_task.cancel()
            raise
        finally:
            started.cancel()
        if self._run_task.done():
            self._run_task.result()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.shutdown()
        await self._run_task

    async def _run_workers(self, workers: list[TemporalWorker]) -> None:
        run_tasks = [asyncio.create_task(worker.run()) for worker in workers]
        shutdown_requested = asyncio.create_task(self._shutdown_requested.wait())
        try:
            while not any(task.done() for task in run_tasks):
                if all(worker.is_running for worker in workers):
                    self.running.set()
                    break
                await asyncio.sleep(0.002)
            await asyncio.wait(
                [shutdown_requested, *run_tasks], return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            self.running.clear()
            shutdown_requested.cancel()
            # The SDK's `shutdown()` never returns for a crashed worker, so wait for `run()`.
            shutdown_tasks = [asyncio.create_task(worker.shutdown()) for worker in workers]
            await asyncio.wait(run_tasks)
            for task in shutdown_tasks:
                task.cancel()
            await asyncio.gather(*run_tasks)

    @cached_property
    def _stopped(self) -> asyncio.Future[None]:
        return asyncio.get_running_loop().create_future()

    def _create_worker(self, task_queue: str, cleanup: ExitStack) -> TemporalWorker:
        self._plugin.task_queue = None if self._has_explicit_task_queue else task_queue
        defaults: dict[str, Any] = {
            "graceful_shutdown_timeout": DRAIN_TIMEOUT,
            # The library throttles a step's heartbeats itself, and the SDK must not delay them.
            "max_heartbeat_throttle_interval": timedelta(seconds=1),
            # For synchronous external activities. Threads are created on demand.
            "activity_executor": cleanup.enter_context(ThreadPoolExecutor(1_000)),
        }
        # An eager activity skips the server's task queue, and so the rate limits.
        if not any(map(self._options.get, _RATE_LIMIT_OPTIONS)):
            defaults["max_eager_activity_reservations_per_workflow_task"] = MAX_EAGER_ACTIVITIES
        plugins = [*self._options.get("plugins", ()), self._plugin]
        options: dict[str, Any] = {**defaults, **self._options, "plugins": plugins}
        return TemporalWorker(self.client, task_queue=task_queue, **options)


def _format_unknown_option(name: str) -> str:
    matches = get_close_matches(name, [*_SDK_OPTIONS, "resources"], n=1)
    fix = (
        f"did you mean {matches[0]}?" if matches else "see the options of temporalio.worker.Worker"
    )
    return f"Worker has no option {name!r}; {fix}"
