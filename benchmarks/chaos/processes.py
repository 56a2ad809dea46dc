"""Subprocesses that restart when they exit, and the Temporal server as one of them."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from sagas.client.dev_server import TUNING, find_free_port, find_temporal

COLD_WORKER_OPTIONS = {"max_cached_workflows": 0}
"""The options of a worker that replays the history in every workflow task."""
_SHUTDOWN_TIMEOUT = 90
_SERVER_SETTINGS = {
    **TUNING,
    # By default, the retry interval of a blocked saga's workflow task grows to minutes.
    "history.workflowTaskRetryMaxInterval": '"3s"',
}


class SupervisedProcess:
    """A subprocess that is restarted whenever it exits, with its output appended to `log_path`.

    Attributes:
        env: Additional environment variables. A change applies from the next restart.
        has_failed: Whether the process has ever exited with an error, instead of by a signal.
    """

    def __init__(
        self, command: Sequence[str | Path], log_path: Path, env: Mapping[str, str]
    ) -> None:
        self._command, self.log_path, self.env = command, log_path, dict(env)
        self._process: asyncio.subprocess.Process | None = None
        self._should_run = self.has_failed = False

    @asynccontextmanager
    async def run_in_background(self, stop_signal: signal.Signals) -> AsyncIterator[None]:
        """Keep the process running until the context exits, then stop it with `stop_signal`."""
        self._should_run = True
        supervisor_task = asyncio.create_task(self._run_restart_loop())
        try:
            yield
            self._should_run = False
            self.send_signal_if_running(stop_signal)
            await asyncio.wait([supervisor_task], timeout=_SHUTDOWN_TIMEOUT)
            if not supervisor_task.done():
                raise TimeoutError(
                    f"{self.log_path.stem} did not exit within {_SHUTDOWN_TIMEOUT} s of "
                    f"{stop_signal.name}; see {self.log_path}"
                )
        finally:
            self._should_run = False
            self.send_signal_if_running(signal.SIGKILL)
            await supervisor_task

    async def send_signal(self, signal_number: signal.Signals) -> None:
        """Send `signal_number` to the process, after waiting for any restart to end."""
        while not self.send_signal_if_running(signal_number):
            await asyncio.sleep(0.1)

    def send_signal_if_running(self, signal_number: signal.Signals) -> bool:
        """Send `signal_number` to the process. Return False if it is not running."""
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.send_signal(signal_number)
                return True
        return False

    async def _run_restart_loop(self) -> None:
        with self.log_path.open("a") as log_file:
            while self._should_run:
                self._process = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdout=log_file,
                    stderr=log_file,
                    env={**os.environ, **self.env},
                    cwd=Path(__file__).parents[2],
                )
                if not self._should_run:
                    self._process.kill()
                exit_code = await self._process.wait()
                self.has_failed |= exit_code > 0
                print("exited with code", exit_code, file=log_file, flush=True)
                await asyncio.sleep(0.5 if self._should_run else 0)


def create_server_process(output_directory: Path) -> tuple[SupervisedProcess, str]:
    """Return a Temporal server with its database in `output_directory`, and its address."""
    temporal_executable, port = find_temporal(), find_free_port()
    if temporal_executable is None:
        raise RuntimeError(
            "fault injection requires the `temporal` command on PATH; "
            "install it with `python -m scripts.install_tools temporal`"
        )
    command = [
        *(temporal_executable, "server", "start-dev", "--headless", "--log-level=error"),
        *("--ip=127.0.0.1", f"--port={port}"),
        f"--db-filename={output_directory / 'temporal.db'}",
        # Only the process is killed, not the machine, so its writes do not need `fsync`.
        *("--sqlite-pragma=journal_mode=wal", "--sqlite-pragma=synchronous=off"),
        *(f"--dynamic-config-value={key}={value}" for key, value in _SERVER_SETTINGS.items()),
    ]
    return SupervisedProcess(command, output_directory / "server.log", {}), f"127.0.0.1:{port}"


async def cancel_on_sigterm[T](run: Awaitable[T]) -> T:
    """Await `run`. SIGTERM cancels it, like Ctrl-C, which stops the servers and workers."""
    task = asyncio.ensure_future(run)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task
