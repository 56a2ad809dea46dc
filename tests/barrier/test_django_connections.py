"""The lifetime of the Django connections that steps open."""

import asyncio
import threading
import uuid

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, connections, transaction

from sagas import RolledBack, barrier, saga, step
from tests.barrier.test_django import create_django_writer
from tests.support.backends import wait_until
from tests.support.ledger import ONE_ATTEMPT


class ConnectionMonitor:
    def __init__(self, database):
        self.database, self.application_name = database, uuid.uuid4().hex
        # These references stop the garbage collector from closing a leaked connection.
        self.used_connections = []

    def write_once(self, name):
        self.used_connections.append(connections["default"])
        with transaction.atomic():
            barrier.once(connection, create_django_writer(name))

    def list_backend_pids(self):
        return self.database.fetch_column(
            f"SELECT pid FROM pg_stat_activity WHERE application_name = '{self.application_name}'"
        )

    async def wait_until_disconnected(self):
        assert self.used_connections
        assert all(used.connection is None for used in self.used_connections)
        await wait_until(lambda: not self.list_backend_pids())


@pytest.fixture
def monitor(add_django_database, postgres):
    monitor = ConnectionMonitor(postgres)
    add_django_database(postgres, application_name=monitor.application_name)
    return monitor


@pytest.fixture(params=["sync", "async"])
def adapt_function(request):
    """A decorator that leaves a function synchronous, or calls it through `sync_to_async`."""

    def make_async(fn):
        async def call_in_thread(name: str) -> None:
            await sync_to_async(fn)(name)

        return call_in_thread

    return make_async if request.param == "async" else lambda fn: fn


async def test_attempts_leave_no_connection_and_never_reuse_a_broken_one(
    backend, monitor, adapt_function
):
    @step(retry=ONE_ATTEMPT)
    @adapt_function
    def write_effect(name: str) -> None:
        monitor.write_once(name)
        pid = connection.connection.info.backend_pid
        assert pid in monitor.list_backend_pids()
        if name == "disconnect":
            monitor.database.fetch_column(f"SELECT pg_terminate_backend({pid}, 60000)")
        if name == "fail":
            raise LookupError

    @write_effect.compensation
    def reverse_effect(result: None, name: str) -> None:
        monitor.used_connections.append(connections["default"])
        with transaction.atomic():
            barrier.undo(connection, create_django_writer(f"undo {name}"))

    @saga
    async def write_effects() -> None:
        for name in ("disconnect", "fail"):
            await write_effect(name)

    await backend.run_expecting_error(RolledBack, write_effects)
    assert monitor.database.read_effects() == ["disconnect", "fail", "undo fail", "undo disconnect"]
    await monitor.wait_until_disconnected()


async def test_concurrent_steps_do_not_share_a_thread(monitor, adapt_function):
    all_started = threading.Barrier(3)

    @step
    @adapt_function
    def write_effect(name: str) -> None:
        monitor.write_once(name)
        all_started.wait(timeout=60)

    await asyncio.gather(*map(write_effect, "abc"))
    await monitor.wait_until_disconnected()


async def test_cancelled_step_ends_after_its_connection_is_closed(monitor, adapt_function):
    has_written, may_return = threading.Event(), threading.Event()

    @step
    @adapt_function
    def write_and_block(name: str) -> None:
        monitor.write_once(name)
        has_written.set()
        may_return.wait(timeout=60)

    task = asyncio.ensure_future(write_and_block("do"))
    await wait_until(has_written.is_set)
    for _ in range(10):
        task.cancel()
        await asyncio.sleep(0)
    assert not task.done()
    may_return.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    await monitor.wait_until_disconnected()


def test_async_step_under_async_to_sync_uses_the_callers_transaction(monitor):
    @step
    async def write_effect() -> None:
        await sync_to_async(monitor.write_once)("do")

    async def call_step():
        await write_effect()

    with transaction.atomic():
        async_to_sync(call_step)()
        assert monitor.used_connections == [connections["default"]]
    assert monitor.database.read_effects() == ["do"]
