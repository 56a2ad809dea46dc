"""Gives each attempt its own Django database connections, and closes them when the attempt ends.

Django keeps a connection per thread, and closes it at the end of an HTTP request. A worker has no
requests. Nothing here imports Django, or has any effect unless the application has configured it.
"""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

from sagas.definitions.context import HOST_MODULES

logger = logging.getLogger("sagas")


def close_thread_connections() -> None:
    """Close the calling thread's connections, or return them to Django's pool."""
    connections = _get_connections()
    for connection in connections.all(initialized_only=True) if connections else ():
        try:
            connection.close()
        except Exception:
            logger.exception("closing the Django connection %r failed", connection.alias)


def needs_orm_thread() -> bool:
    """Return whether an async function should run inside `open_orm_thread`."""
    asgiref = HOST_MODULES.get("asgiref.sync")
    if not (asgiref and _get_connections() and _accepts_executor(asgiref.ThreadSensitiveContext)):
        return False
    activity = HOST_MODULES.get("temporalio.activity")
    if activity and activity.in_activity():
        return True
    # A thread that waits in `async_to_sync`, as Django's `TestCase` does, owns the connections.
    return not (
        getattr(asgiref.AsyncToSync.executors, "current", None)
        or asyncio.get_running_loop() in asgiref.AsyncToSync.loop_thread_executors
    )


@asynccontextmanager
async def open_orm_thread() -> AsyncIterator[None]:
    """Run the block's `sync_to_async` calls, including the async ORM's, in a thread of its own.

    By default, all attempts would queue for one thread, whose connection is never replaced. The
    thread starts on first use. The block exits after its last call has, even if it is cancelled.
    """
    executor = _OrmExecutor(max_workers=1, thread_name_prefix="sagas-django")
    try:
        async with HOST_MODULES["asgiref.sync"].ThreadSensitiveContext(executor=executor):
            yield
    finally:
        if executor.is_used:
            closed = asyncio.wrap_future(executor.submit(close_thread_connections))
            executor.shutdown(wait=False)
            while not closed.done():
                # The block already has its outcome, which a cancellation must not discard.
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(closed)


class _OrmExecutor(ThreadPoolExecutor):
    is_used = False

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self.is_used = True
        return super().submit(fn, *args, **kwargs)


def _get_connections() -> Any:
    """Return `django.db.connections`, or `None` unless Django is imported and configured."""
    settings = getattr(HOST_MODULES.get("django.conf"), "settings", None)
    if settings is None or not settings.configured:
        return None
    return getattr(HOST_MODULES.get("django.db"), "connections", None)


@cache
def _accepts_executor(context_class: type) -> bool:
    """An application without the `django` extra may have an older asgiref."""
    return "executor" in inspect.signature(context_class).parameters
