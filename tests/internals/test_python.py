"""Undocumented behaviour of CPython. Each docstring names the code that depends on it."""

import asyncio
import ctypes
import operator
import threading

import pytest

from sagas.analysis.awaits import _SYNCHRONIZATION_MODULES
from sagas.runtimes.temporal.workflow.sandbox.module_copies import TaskGroup


async def raise_value_error():
    raise ValueError


async def test_task_instance_allows_replacing_and_restoring_cancel():
    """`transaction._intercept_cancellation` assigns to `task.cancel`, then deletes it."""
    task, messages = asyncio.create_task(asyncio.Event().wait()), []

    task.cancel = messages.append
    task.cancel("intercepted")
    assert (messages, task.cancelling()) == (["intercepted"], 0)

    del task.cancel
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_task_has_log_traceback_flag_until_exception_is_retrieved():
    """`TaskTracker.wait_and_raise_failures` reads `_log_traceback` to find unawaited failures."""
    task = asyncio.create_task(raise_value_error())
    await asyncio.wait([task])

    assert task._log_traceback is True
    task.exception()
    assert task._log_traceback is False


async def test_task_group_cancels_tasks_in_order_of_its_tasks_attribute():
    """`sandbox.TaskGroup` replaces the set `_tasks` with an ordered set."""
    assert vars(asyncio.TaskGroup())["_tasks"] == set()
    cancelled_indexes = []

    async def record_cancellation(index):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled_indexes.append(index)

    with pytest.RaisesGroup(ValueError):
        async with TaskGroup() as group:
            tasks = [group.create_task(record_cancellation(index)) for index in range(50)]
            assert list(group._tasks) == tasks
            group.create_task(raise_value_error())

    assert cancelled_indexes == list(range(50))


async def test_set_running_loop_replaces_loop_that_is_running():
    """`SagaLoop` runs its callbacks inside a callback of the host loop."""
    host_loop, nested_loop = asyncio.get_running_loop(), asyncio.AbstractEventLoop()

    asyncio._set_running_loop(nested_loop)
    try:
        running_loop = asyncio.get_running_loop()
    finally:
        asyncio._set_running_loop(host_loop)

    assert running_loop is nested_loop
    assert asyncio.get_running_loop() is host_loop


@pytest.mark.parametrize("is_cleared", [False, True])
def test_set_async_exc_raises_in_thread_unless_cleared(is_cleared):
    """`invocation.run_in_thread` cancels a synchronous function with this C function."""
    started, released, outcomes = threading.Lock(), threading.Lock(), []
    started.acquire()
    released.acquire()

    def wait_for_release():
        try:
            # `map` makes both calls from C, so no bytecode runs, and raises, between them.
            list(map(operator.call, [started.release, released.acquire]))
            for _ in range(1_000):
                pass
            outcomes.append("returned")
        except asyncio.CancelledError:
            outcomes.append("cancelled")

    thread = threading.Thread(target=wait_for_release, daemon=True)
    thread.start()
    started.acquire()
    set_async_exception, thread_id = (
        ctypes.pythonapi.PyThreadState_SetAsyncExc,
        ctypes.c_ulong(thread.ident),
    )
    assert set_async_exception(thread_id, ctypes.py_object(asyncio.CancelledError)) == 1
    if is_cleared:
        assert set_async_exception(thread_id, None) == 1
    released.release()
    thread.join()

    assert outcomes == ["returned" if is_cleared else "cancelled"]


@pytest.mark.parametrize(
    "cls", [asyncio.Lock, asyncio.Event, asyncio.Condition, asyncio.Semaphore, asyncio.Queue]
)
def test_synchronization_class_is_defined_in_expected_module(cls):
    """`analysis.awaits` recognizes these classes by `__module__`."""
    assert cls.__module__ in _SYNCHRONIZATION_MODULES
