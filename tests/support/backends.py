"""A common interface for running sagas in process and on Temporal, and polling functions."""

import asyncio
import inspect
import uuid
from contextlib import AsyncExitStack
from datetime import timedelta
from functools import cached_property

import pytest

import sagas
from sagas.client.process_handle import ProcessHandle
from sagas.definitions.resource import open_resources
from sagas.runtimes.process.loop import SagaLoop
from sagas.runtimes.process.runtime import ProcessRuntime


async def wait_until(condition, timeout=60, interval=0.02):
    """Poll `condition` every `interval` seconds until it returns a truthy value, and return that.

    `condition` may be synchronous or asynchronous. Raise `TimeoutError` after `timeout` seconds.
    """
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(interval)


async def wait_for_report(handle, expected, **options):
    """Poll the report of `handle` until it matches `expected`, and return the report.

    `expected` is a status, or a predicate that takes the report. `options` go to `wait_until`.
    """

    async def get_matching_report():
        report = await handle.report()
        is_match = expected(report) if callable(expected) else report.status == expected
        return report if is_match else None

    return await wait_until(get_matching_report, **options)


async def wait_for_error(error_type, handle, **options):
    """Assert that `handle.result(**options)` raises `error_type`, and return the exception."""
    with pytest.raises(error_type) as exc_info:
        await handle.result(timeout=90, **options)
    return exc_info.value


class Backend(AsyncExitStack):
    """Base class of the backends. A subclass implements `start` for one runtime."""

    async def run_saga(self, saga, *args):
        return await (await self.start_saga(saga, *args)).result(timeout=90)

    async def run_expecting_error(self, error_type, saga, *args):
        return await wait_for_error(error_type, await self.start_saga(saga, *args))


class ProcessBackend(Backend):
    """Backend that runs sagas on the in-process runtime, in real time."""

    @cached_property
    def loop(self):
        loop = SagaLoop(is_virtual=False)
        self.push_async_callback(loop.evict_sagas)
        return loop

    async def serve(self, *definitions):
        """Every saga can run in process."""

    def get_handle(self, saga, id):
        return ProcessHandle(saga, self.loop.workflows[id])

    async def start_saga(self, saga, *args):
        async with open_resources(saga.resources) as resources:
            serialized_args = saga.signature.serialize_arguments(args, {})
            runtime = ProcessRuntime(self.loop, saga, str(uuid.uuid4()), serialized_args, resources)
        return ProcessHandle(saga, runtime)


class TemporalBackend(Backend):
    """Backend that runs sagas on Temporal, with at most one worker, which polls `queue`.

    On exit, it replays the history of each saga that it started, to detect nondeterminism.
    Set `replay_on_exit` to False to skip the replay.
    """

    replay_on_exit = True

    def __init__(self, client, queue):
        super().__init__()
        self.client, self.queue = client, queue
        self.worker = None
        self.options = {"graceful_shutdown_timeout": timedelta(0)}
        self.push_async_callback(self.stop_worker)

    async def start_worker(self, *definitions, **options):
        """Replace the current worker with one for `definitions`, built with `options`."""
        await self.stop_worker()
        worker = sagas.Worker(
            self.client, *definitions, task_queue=self.queue, **self.options | options
        )
        self.worker = await worker.__aenter__()

    serve = start_worker

    def get_handle(self, saga, id):
        return saga.handle(self.client, id)

    async def stop_worker(self):
        if worker := self.worker:
            self.worker = None
            await worker.__aexit__()

    async def start_saga(self, saga, *args, id=None, serve=True):
        """Start `saga` and return its handle. If `serve` is true, start a missing worker first."""
        if serve and not self.worker:
            await self.start_worker(saga)
        saga = saga.options(task_queue=self.queue)
        handle = await saga.start(self.client, id or f"saga-{uuid.uuid4()}", *args)
        self.push_async_callback(self.replay_history, saga, handle.id)
        return handle

    async def fetch_history(self, id):
        return await self.client.get_workflow_handle(id).fetch_history()

    async def replay_history(self, saga, id):
        from temporalio.worker import Replayer

        replayer = Replayer(
            workflows=[], plugins=[sagas.Plugin(saga)], data_converter=self.client.data_converter
        )
        if self.replay_on_exit:
            await replayer.replay_workflow(await self.fetch_history(id))
