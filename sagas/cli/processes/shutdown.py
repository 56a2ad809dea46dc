"""Signal handling and shutdown for long-running processes."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Awaitable
from contextlib import suppress


def exit_on_sigterm() -> None:
    """Exit immediately on SIGTERM. Use it while importing user code, when no step is running."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def install_stop_handlers(shutdown_timeout: float | None = None) -> asyncio.Event:
    """Install handlers, and return an event that SIGTERM, Ctrl-C or the parent's exit sets.

    The process is forced to exit `shutdown_timeout` seconds after that, or on a second Ctrl-C. A
    second SIGTERM has no effect, because launchers forward a signal that the whole process group
    has already received.
    """
    loop, stop_event = asyncio.get_running_loop(), asyncio.Event()

    def request_stop() -> None:
        if shutdown_timeout is not None:
            # Use a thread, because the code that delays the shutdown may block the event loop.
            timer = threading.Timer(shutdown_timeout, _force_exit, [shutdown_timeout])
            timer.daemon = True
            timer.start()
        with suppress(RuntimeError):  # The loop is closed, so the process is already exiting.
            loop.call_soon_threadsafe(stop_event.set)

    def handle_sigint() -> None:
        if stop_event.is_set():
            kill_children()
            os._exit(130)
        request_stop()

    def watch_parent(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        request_stop()

    loop.add_signal_handler(signal.SIGTERM, request_stop)
    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch_parent, args=[parent], daemon=True).start()
    else:
        loop.add_signal_handler(signal.SIGINT, handle_sigint)
        # Stop when the terminal closes, unless SIGHUP is ignored, as it is under `nohup`.
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            loop.add_signal_handler(signal.SIGHUP, request_stop)
    return stop_event


def kill_children() -> None:
    for child in multiprocessing.active_children():
        assert child.pid
        kill_process_group(child.pid)
        child.kill()


def kill_process_group(leader_pid: int) -> None:
    """Send SIGKILL to the process group that `leader_pid` created, if there is one."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)


def _force_exit(shutdown_timeout: float) -> None:
    message = "worker did not stop within %g s; another worker will retry its unfinished steps"
    logging.getLogger("sagas").error(message, shutdown_timeout)
    os._exit(1)


async def wait_for_first(*awaitables: Awaitable[object]) -> None:
    """Wait for the first of `awaitables` to finish, cancel the rest, and re-raise its exception."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
