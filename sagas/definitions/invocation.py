"""Invocation of a user's function. A synchronous function runs in an interruptible thread."""

import asyncio
import contextvars
import ctypes
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from sagas.definitions import django_connections


async def invoke_function(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call the async or synchronous function `fn` and return its result."""
    if django_connections.needs_orm_thread():
        async with django_connections.open_orm_thread():
            return await _call_function(fn, args, kwargs)
    return await _call_function(fn, args, kwargs)


async def _call_function(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if inspect.iscoroutinefunction(fn):
        return await fn(*args, **kwargs)
    result = await run_in_thread(lambda: fn(*args, **kwargs))
    # A synchronous decorator around an `async def` returns a coroutine that has not run yet.
    return await result if inspect.isawaitable(result) else result


async def run_in_thread[T](fn: Callable[[], T]) -> T:
    """Run `fn` in a new thread.

    Unlike `asyncio.to_thread`, cancellation raises `CancelledError` inside the thread, and this
    function returns only after `fn` has exited.
    """
    thread_outcome: Future[tuple[T] | BaseException] = Future()
    lock = threading.Lock()
    is_cancelling = is_running = False

    def run_thread() -> None:
        nonlocal is_running
        outcome: tuple[T] | BaseException = asyncio.CancelledError()
        # `CancelledError` is injected at most once, and may be raised anywhere in this block.
        with suppress(asyncio.CancelledError):
            with lock:
                is_running = not is_cancelling
            try:
                if is_running:
                    outcome = (fn(),)
            except BaseException as error:
                outcome = error
            with lock:
                is_running = False
                _set_async_exception(threading.get_ident(), None)
        is_running = False
        try:
            django_connections.close_thread_connections()
        finally:
            thread_outcome.set_result(outcome)

    # A thread pool could queue the attempt, or deliver a late cancellation to the next attempt.
    thread = threading.Thread(
        target=contextvars.copy_context().run, args=(run_thread,), daemon=True
    )
    thread.start()
    future = asyncio.wrap_future(thread_outcome)
    while not future.done():
        try:
            await asyncio.shield(future)
        except asyncio.CancelledError:
            with lock:
                if is_running and not is_cancelling and thread.ident:
                    _set_async_exception(thread.ident, ctypes.py_object(asyncio.CancelledError))
                is_cancelling = True
    outcome = future.result()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]


def _set_async_exception(thread_id: int, exception: object) -> None:
    """Raise `exception` at the thread's next bytecode instruction. `None` clears a pending one."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), exception)
