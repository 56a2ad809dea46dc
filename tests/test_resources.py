"""Resources that are synchronous generators."""

import asyncio
import threading

import pytest

from sagas import resource, saga, step
from sagas.definitions.resource import open_resources
from tests.support.backends import wait_until


async def test_step_reads_synchronous_resource(backend):
    @resource
    def open_pool():
        yield "pool"

    @step(read_only=True)
    def read_pool() -> str:
        return open_pool.get()

    @saga
    async def place_order() -> str:
        return await read_pool()

    assert await backend.run_saga(place_order) == "pool"


async def test_resource_uses_earlier_one_and_closes_on_its_own_thread_after_an_error():
    threads = []

    @resource
    async def load_url():
        yield "url"

    @resource
    def open_pool():
        threads.append(threading.current_thread())
        yield f"pool at {load_url.get()}"
        threads.append(threading.current_thread())

    with pytest.raises(KeyError):
        async with open_resources([load_url, open_pool]) as values:
            raise KeyError

    assert values[open_pool] == "pool at url"
    assert threads[0] is threads[1] is not threading.current_thread()


async def test_error_names_resource():
    @resource
    def open_pool():
        raise OSError
        yield

    with pytest.raises(OSError, match="while opening the resource open_pool"):
        await open_resources([open_pool]).__aenter__()


async def test_resource_that_opens_after_cancellation_is_closed():
    started, release, closed = threading.Event(), threading.Event(), threading.Event()

    @resource
    def open_pool():
        started.set()
        release.wait()
        yield
        closed.set()

    async def use_pool():
        async with open_resources([open_pool]):
            pass

    task = asyncio.create_task(use_pool())
    await wait_until(started.is_set)
    task.cancel()
    await asyncio.wait([task])
    release.set()
    await wait_until(closed.is_set)
