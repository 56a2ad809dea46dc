"""The test harness that runs sagas on a Temporal dev server."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from contextvars import Context
from datetime import timedelta
from functools import cached_property
from typing import Any

from temporalio import worker as sdk_worker
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

from sagas.analysis.workflow_definition import get_workflow_definition
from sagas.client.connect import connect
from sagas.client.dev_server import start_dev_server
from sagas.client.handle import Handle
from sagas.client.saga import Saga
from sagas.client.start import start_saga
from sagas.definitions.errors import UsageError
from sagas.definitions.registry import Registry
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.serialization import Json
from sagas.testing.child_router import ChildRouter, MockWorkflow
from sagas.testing.harness import Harness
from sagas.testing.interceptor import MockInterceptor
from sagas.testing.server_clock import TIME_SKIPPING_SETTINGS, ServerClock
from sagas.testing.skipping_handle import TimeSkippingHandle
from sagas.worker.worker import Worker


class TemporalHarness(Harness):
    """A `Harness` that runs sagas on its own Temporal dev server.

    The server starts with the first saga, and each saga definition gets its own worker. Use the
    `temporal_harness` pytest fixture, or `async with TemporalHarness() as harness:`.

    Args:
        data_converter: The application's data converter, including its payload codec.
    """

    def __init__(self, *, data_converter: DataConverter = pydantic_data_converter) -> None:
        super().__init__()
        self._data_converter = data_converter
        self._exit_stack = AsyncExitStack()
        self._startup_lock = asyncio.Lock()
        self._clock: ServerClock | None = None
        self._worker_starts: dict[str, asyncio.Task[None]] = {}
        """By task queue."""
        self._worker_options: dict[str, Any] = {}

    @property
    def client(self) -> Client:
        """The client of the dev server, for queries, updates and histories.

        Raises:
            UsageError: No saga has been started, so the server is not running.
        """
        if self._clock is None:
            raise UsageError("client is unavailable until the server runs; call start() first")
        return self._clock.client

    def serve(self, **options: Any) -> None:
        """Set options for the workers that the harness starts.

        Args:
            **options: Keyword arguments of `temporalio.worker.Worker`, such as the `workflows` and
                `activities` that a saga calls through the Temporal SDK.

        Raises:
            UsageError: A worker is already running. Call `serve` before the first `start`.
        """
        if self._worker_starts:
            raise UsageError("serve: a worker is already running; call serve() before start()")
        self._worker_options |= options

    def get_handle[R](self, saga: Saga[..., R], id: str, /) -> Handle[R]:
        """Return the handle of a saga that has started, such as a child saga.

        Args:
            saga: The saga's definition.
            id: The saga id.

        Returns:
            The handle of the saga. Its methods raise `NotFound` if no saga has `id`.

        Raises:
            UsageError: No saga has been started, so the server is not running.
        """
        if self._clock is None:
            raise UsageError("get_handle: the server is not running; call start() first")
        return TimeSkippingHandle(self._clock, id, saga.signature.result_type)

    @cached_property
    def _router(self) -> ChildRouter:
        router = ChildRouter(self._mock_registry, self._request_worker)
        definitions = map(get_workflow_definition, self._worker_options.get("workflows", ()))
        router.served_workflow_names = {definition.name for definition in definitions if definition}
        return router

    async def _start_saga[R](
        self, saga: Saga[..., R], saga_id: str, serialized_args: Sequence[Json]
    ) -> Handle[R]:
        async with self._startup_lock:
            clock = self._clock = self._clock or await self._start_server()
        task_queue = self._router.route_saga(saga, saga_id)
        await asyncio.shield(self._request_worker(task_queue, saga))
        await start_saga(
            clock.client, saga.options(task_queue=task_queue), saga_id, serialized_args
        )
        return self.get_handle(saga, saga_id)

    def _request_worker(
        self, task_queue: str, saga: SagaDefinition[..., Any] | None
    ) -> asyncio.Future[None]:
        if task_queue not in self._worker_starts:
            # Activities inherit their worker's context, which must not be the caller's.
            start = asyncio.create_task(self._start_worker(task_queue, saga), context=Context())
            self._worker_starts[task_queue] = start
        return self._worker_starts[task_queue]

    async def _start_server(self) -> ServerClock:
        server = await self._exit_stack.enter_async_context(
            await start_dev_server(settings=TIME_SKIPPING_SETTINGS)
        )
        client = await _connect_to_dev_server(server.client, self._data_converter)
        return await ServerClock.from_client(client)

    async def _start_worker(self, task_queue: str, saga: SagaDefinition[..., Any] | None) -> None:
        """Start a worker for `saga`, or for the mocked workflow steps if it is `None`."""
        if self._is_closed:
            return
        if saga is None:
            await self._exit_stack.enter_async_context(
                sdk_worker.Worker(self.client, task_queue=task_queue, workflows=[MockWorkflow])
            )
            return
        registry, resource_values = Registry([saga]), self._resources.values
        interceptor = MockInterceptor(registry, self._mock_registry, resource_values, self._router)
        options = {"graceful_shutdown_timeout": timedelta(0), **self._worker_options}
        options["interceptors"] = [*self._worker_options.get("interceptors", ()), interceptor]
        options["activities"] = interceptor.build_activities(
            task_queue, self._worker_options.get("activities", ())
        )
        # The placeholder values stop the worker from opening these resources. The harness opens
        # those that are needed, and the interceptor provides them to the activities.
        resources = {
            resource: None
            for action in registry.get_activities(task_queue)
            for resource in action.resources
        }
        worker = Worker(self.client, saga, task_queue=task_queue, resources=resources, **options)
        await self._exit_stack.enter_async_context(worker)

    async def _advance_clock(self, duration_seconds: float) -> None:
        if clock := self._clock:
            await clock.advance_workflows(list(self._started_sagas), duration_seconds)

    async def _stop_sagas(self) -> None:
        try:
            # A child's worker starts in the background.
            unfinished = [start for start in self._worker_starts.values() if not start.done()]
            await asyncio.gather(*unfinished)
        finally:
            await self._exit_stack.aclose()


async def _connect_to_dev_server(server_client: Client, data_converter: DataConverter) -> Client:
    """Connect to the address of `server_client`.

    Every setting is explicit, so that the TLS settings, API key and metadata that the environment
    configures for another server are not sent to this one.
    """
    address = server_client.service_client.config.target_host
    return await connect(
        address,
        namespace=server_client.namespace,
        tls=False,
        api_key=None,
        rpc_metadata={},
        data_converter=data_converter,
    )
