"""The Temporal server of `sagas dev`.

It runs under a supervisor process, which stops it even if `sagas dev` is killed.
"""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from sagas.cli.errors import BadInputError
from sagas.cli.processes.child import ChildProcess, ReadyCallback
from sagas.cli.processes.shutdown import install_stop_handlers, kill_process_group, wait_for_first

_SHUTDOWN_TIMEOUT = 35.0
# Batched visibility indexing takes less CPU from running sagas. It delays list results by up to
# 0.2 s, which is not noticeable in interactive use.
_BATCHED_INDEXING_SETTINGS = {"history.visibilityProcessorMaxPollRPS": "5"}


@dataclass(frozen=True)
class LocalServer:
    port: int
    ui_port: int
    database: Path
    namespace: str

    @asynccontextmanager
    async def start_supervisor(self) -> AsyncIterator[ChildProcess]:
        """Yield the process that runs the server, and stop both when the context exits."""
        supervisor = ChildProcess(self._run_supervisor)
        try:
            yield supervisor
        finally:
            await supervisor.stop_gracefully(_SHUTDOWN_TIMEOUT)
            # If the supervisor was killed, the server is still running in its process group.
            kill_process_group(supervisor.pid)

    def _run_supervisor(self, on_ready: ReadyCallback) -> None:
        # A new session does not receive Ctrl-C. The worker needs the server while it drains.
        os.setsid()
        # Reserve one core for the worker, to avoid CPU contention on a small machine.
        os.environ.setdefault("GOMAXPROCS", str(max((os.process_cpu_count() or 1) - 1, 1)))
        with self._lock_database():
            asyncio.run(self._run_server(on_ready))

    async def _run_server(self, on_ready: ReadyCallback) -> None:
        from sagas.client.dev_server import start_dev_server

        stop_event = install_stop_handlers()
        server = await start_dev_server(
            port=self.port,
            ui_port=self.ui_port,
            database=self.database,
            namespace=self.namespace,
            settings=_BATCHED_INDEXING_SETTINGS,
        )
        try:
            on_ready()
            await wait_for_first(stop_event.wait(), _wait_for_server_exit())
        finally:
            await server.shutdown()

    def _lock_database(self) -> IO[str]:
        """Return the held lock file. Two servers on one database would take each other's tasks."""
        try:
            if self.database.is_dir():
                raise BadInputError(f"--db {self.database} is a directory; pass a file path")
            self.database.parent.mkdir(parents=True, exist_ok=True)
            lock_file = Path(f"{self.database}.lock").open("w")  # noqa: SIM115
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInputError(
                f"another `sagas dev` is using {self.database}; stop it, or pass another --db"
            ) from None
        except OSError as error:
            raise BadInputError(
                f"{self.database} cannot be written ({error.strerror}); pass another --db"
            ) from None
        return lock_file


async def _wait_for_server_exit() -> None:
    """Wait for this process's only child, the server, to exit. The SDK does not report that."""
    with suppress(ChildProcessError):
        while not os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            await asyncio.sleep(0.25)
