"""Starts a Temporal development server on loopback, for `sagas dev` and for tests."""

import os
import shutil
import socket
import sys
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from temporalio.testing import WorkflowEnvironment

from sagas.definitions.errors import Unreachable

TUNING = {
    # By default, each task of an otherwise idle server waits up to 50 ms for the next queue poll.
    "history.transferProcessorMaxPollRPS": "10000",
    # By default, timers and retries fire up to a second late.
    "history.timerProcessorMaxPollRPS": "10000",
    "history.timerProcessorMaxTimeShift": '"20ms"',
    "history.visibilityProcessorMaxPollRPS": "10000",
    # Hundreds of parallel steps exceed the default, and their events are then read from disk.
    "history.eventsCacheMaxSizeBytes": "16000000",
    # By default, a blocked saga is listed only after about a minute.
    "system.numConsecutiveWorkflowTaskProblemsToTriggerSearchAttribute": "2",
}
# Commits do not wait for fsync. Killing the server loses no data, but a power failure may.
_PRAGMAS = [
    "journal_mode=WAL",
    "synchronous=NORMAL",
    "wal_autocheckpoint=8000",
    "temp_store=MEMORY",
]
_STARTUP_TIMEOUT = timedelta(seconds=30)


def find_temporal() -> str | None:
    """Return the path of `temporal`, from PATH or else from the interpreter's directory."""
    return shutil.which("temporal") or shutil.which("temporal", path=Path(sys.executable).parent)


def find_free_port() -> int:
    """Return a loopback TCP port that is unused at the time of the call."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
        return port


def check_port_is_free(port: int) -> None:
    """Raise `Unreachable` if `port` is in use. The SDK would connect to its listener."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise Unreachable(
            f"port {port} is in use or not allowed ({os.strerror(error.errno or 0)}); "
            "stop the process that listens on it, or choose another port"
        ) from None


async def start_dev_server(
    *,
    port: int | None = None,
    ui_port: int | None = None,
    database: Path | None = None,
    tuned: bool = True,
    namespace: str = "default",
    settings: Mapping[str, str] | None = None,
    metrics_port: int | None = None,
    log_level: str = "error",
) -> WorkflowEnvironment:
    """Start a server, with its UI if `ui_port` is given. The SDK downloads it if none is installed.

    `settings` is additional dynamic configuration, with JSON values. `tuned` applies `TUNING`.
    The server logs to this process's standard error, and prints a failure to start at any
    `log_level`.
    """
    for requested_port in filter(None, (port, ui_port)):
        check_port_is_free(requested_port)
    extra_args = ["--output", "none"]  # Keeps its banner off this process's standard output.
    for key, value in {**(TUNING if tuned else {}), **(settings or {})}.items():
        extra_args += ["--dynamic-config-value", f"{key}={value}"]
    if metrics_port:
        extra_args += ["--metrics-port", str(metrics_port)]
    if database and tuned:
        extra_args += [f"--sqlite-pragma={pragma}" for pragma in _PRAGMAS]
    binary = find_temporal()
    try:
        return await WorkflowEnvironment.start_local(
            namespace=namespace,
            port=port,
            ui=ui_port is not None,
            ui_port=ui_port,
            dev_server_existing_path=binary,
            dev_server_database_filename=str(database) if database else None,
            dev_server_log_level=log_level,
            dev_server_extra_args=extra_args,
            dev_server_startup_timeout=_STARTUP_TIMEOUT,
        )
    except RuntimeError as error:
        if binary:
            raise Unreachable(f"{binary} did not start a server: {error}") from None
        raise Unreachable(
            "there is no `temporal` command on PATH, and downloading one failed; install it with "
            "`brew install temporal`, `conda install -c conda-forge temporalio-cli`, or from "
            "https://docs.temporal.io/cli"
        ) from error
