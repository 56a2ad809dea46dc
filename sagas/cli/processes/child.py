"""A child process that reports its readiness or its start-up error, and exits with its parent."""

import asyncio
import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from sagas.cli.errors import CommandError, to_command_error

type ReadyCallback = Callable[[], None]


class ChildProcess:
    """Runs `target(on_ready)`, which must return once the `stop_requested()` event is set."""

    def __init__(self, target: Callable[[ReadyCallback], None]) -> None:
        # A forked process would inherit the SDK's thread state, and stale modules after an edit.
        context = multiprocessing.get_context("spawn")
        self._status_reader, status_writer = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_target, args=[target, status_writer])
        self._process.start()
        status_writer.close()
        assert self._process.pid
        self.pid = self._process.pid

    async def wait_until_ready(self) -> None:
        """Wait for the target to call `on_ready`. Raise `CommandError` if it fails to start."""
        await _wait_until(lambda: self._status_reader.poll() or not self._process.is_alive())
        try:
            error: CommandError | None = self._status_reader.recv()
        except EOFError:
            exit_description = await self.wait_for_exit()
            error = CommandError(f"process {self.pid} {exit_description} before it was ready")
        if error:
            raise error

    async def wait_for_exit(self) -> str:
        """Wait for the process to exit, and return a description such as "exited with code 1"."""
        await _wait_until(lambda: not self._process.is_alive())
        exit_code = self._process.exitcode or 0
        if exit_code < 0:
            return f"was killed by signal {-exit_code}"
        return f"exited with code {exit_code}"

    async def stop_gracefully(self, timeout: float) -> None:
        """Send SIGTERM, then SIGKILL if the process is still running after `timeout` seconds."""
        self._process.terminate()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.wait_for_exit(), timeout)
        self._process.kill()
        await self.wait_for_exit()


async def _wait_until(condition: Callable[[], bool]) -> None:
    # Poll instead of waiting for EOF, because a grandchild process may keep the pipes open.
    while not condition():
        await asyncio.sleep(0.05)


def _run_target(target: Callable[[ReadyCallback], None], status_writer: Connection) -> None:
    """Run `target` in the child process, and send its start-up status to `status_writer`."""
    # Ctrl-C signals the whole process group. Ignore it, so that the parent orders the shutdown.
    signal.signal(signal.SIGINT, lambda *_: None)

    def send_status(error: CommandError | None = None) -> None:
        with suppress(BrokenPipeError), status_writer:
            status_writer.send(error)

    try:
        target(send_status)
    except Exception as error:
        if status_writer.closed or (command_error := to_command_error(error)) is None:
            # `multiprocessing` would print the traceback without calling the hook.
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(1)
        send_status(command_error)
        sys.exit(command_error.exit_code)
