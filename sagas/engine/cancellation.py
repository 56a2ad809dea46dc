"""Waits that defer cancellation, so that the engine observes the end of everything it starts."""

import asyncio
from collections.abc import Callable
from typing import Any

from sagas.engine.runtime import Runtime


class _UncancellableFuture(asyncio.Future[None]):
    """Refuses `cancel()`, so the awaiting task gets `CancelledError` only when it completes.

    Tasks therefore resume in completion order, regardless of the order of cancellation.
    """

    runtime: Runtime
    on_cancel: Callable[[], object] | None

    def cancel(self, msg: object = None) -> bool:
        if self.runtime.is_evicting():
            return super().cancel(msg)
        if self.on_cancel and not self.done():
            self.on_cancel()
        return False


async def wait_deferring_cancellation(
    runtime: Runtime, future: asyncio.Future[Any], on_cancel: Callable[[], object] | None = None
) -> bool:
    """Wait for `future`, and return whether the current task was cancelled in the meantime.

    `on_cancel` is called at each cancellation. An exception of `future` is raised.
    """
    was_cancelled = False
    if not future.done():
        waiter = _UncancellableFuture(loop=future.get_loop())
        waiter.runtime, waiter.on_cancel = runtime, on_cancel
        future.add_done_callback(lambda _: set_result_if_pending(waiter))
        try:
            await waiter
        except asyncio.CancelledError:
            if runtime.is_evicting():
                raise
            was_cancelled = True
    future.result()
    return was_cancelled


def reschedule_cancellation() -> None:
    """Deliver a deferred cancellation of the current task at its next `await`."""
    task = asyncio.current_task()
    assert task
    task.uncancel()
    task.cancel()


def set_result_if_pending(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def wait_for_first(*futures: asyncio.Future[Any]) -> None:
    """Wait until one of `futures` is done. `asyncio.wait` is not deterministic."""
    if any(future.done() for future in futures):
        return
    waiter: asyncio.Future[None] = futures[0].get_loop().create_future()

    def wake_waiter(_: object) -> None:
        set_result_if_pending(waiter)

    for future in futures:
        future.add_done_callback(wake_waiter)
    try:
        await waiter
    finally:
        for future in futures:
            future.remove_done_callback(wake_waiter)


async def sleep_unless_cancelled(
    runtime: Runtime, seconds: float, summary: str, *cancellations: asyncio.Future[None]
) -> None:
    """Sleep for `seconds`, or until one of `cancellations` is done."""
    if seconds > 0 and not any(future.done() for future in cancellations):
        timer = asyncio.create_task(runtime.sleep(seconds, summary))
        for future in cancellations:
            future.add_done_callback(lambda _: timer.cancel())
        try:
            await timer
        except asyncio.CancelledError:
            if not any(future.done() for future in cancellations) or runtime.is_evicting():
                raise
