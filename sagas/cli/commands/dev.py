"""The `sagas dev` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sagas.cli.connection import CodecOption, ConnectionOptions
from sagas.cli.errors import BadInputError, CommandError
from sagas.cli.options import (
    JsonLogsOption,
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    ModulesArgument,
    TaskQueueOption,
)
from sagas.definitions.errors import Unreachable

if TYPE_CHECKING:
    from sagas.cli.processes.local_server import LocalServer
    from sagas.cli.processes.reloading import ReloadingWorker

_DEFAULT_PORT = 7233
_DRAIN_TIMEOUT = 3.0


def run_dev_environment(
    modules: ModulesArgument,
    port: Annotated[
        int, typer.Option("--port", metavar="PORT", min=1, max=65_535, help="Server gRPC port.")
    ] = _DEFAULT_PORT,
    ui_port: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=1, max=65_535, help="UI port. Default: --port + 1000."),
    ] = None,
    db: Annotated[
        Path, typer.Option(metavar="FILE", help="SQLite file for the server's state.")
    ] = Path(".sagas/temporal.db"),
    namespace: Annotated[
        str,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            envvar="TEMPORAL_NAMESPACE",
            help="Temporal namespace.",
        ),
    ] = "default",
    task_queue: TaskQueueOption = None,
    codec: CodecOption = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    log_level: LogLevelOption = LogLevel.INFO,
    as_json: JsonLogsOption = False,
) -> None:
    """Run a local Temporal server, its UI and an auto-reloading worker."""
    import asyncio

    from sagas.cli.processes.local_server import LocalServer
    from sagas.cli.processes.reloading import ReloadingWorker, find_source_directories
    from sagas.cli.processes.shutdown import exit_on_sigterm
    from sagas.cli.processes.worker import WorkerRunner
    from sagas.cli.ui_link import UI_PORT_OFFSET

    exit_on_sigterm()
    server = LocalServer(port, ui_port or port + UI_PORT_OFFSET, db.expanduser(), namespace)
    runner = WorkerRunner(
        modules,
        ConnectionOptions(f"127.0.0.1:{port}", namespace, codec=codec),
        _DRAIN_TIMEOUT,
        "json" if as_json or log_format is LogFormat.JSON else "text",
        log_level.name,
        log_exception_messages=True,
        # The environment may contain the credentials of a production server.
        client_options={"tls": False, "api_key": None, "rpc_metadata": {}},
        worker_options={"task_queue": task_queue},
    )
    directories = find_source_directories(runner.load_modules())
    _check_ports(server)
    worker = ReloadingWorker(runner, directories)
    asyncio.run(_run_server_and_worker(server, worker, runner.log_format == "json"))


def _check_ports(server: LocalServer) -> None:
    from sagas.client.dev_server import check_port_is_free

    if server.ui_port == server.port or server.ui_port > 65_535:
        raise BadInputError(
            f"the UI port {server.ui_port} must differ from --port and be at most 65535; "
            "pass another with --ui-port"
        )
    for option, port in {"--port": server.port, "--ui-port": server.ui_port}.items():
        try:
            check_port_is_free(port)
        except Unreachable as error:
            raise BadInputError(f"{error} with {option}") from None


async def _run_server_and_worker(
    server: LocalServer, worker: ReloadingWorker, as_json: bool
) -> None:
    from sagas.cli.processes.shutdown import install_stop_handlers, kill_children, wait_for_first

    stop_event = install_stop_handlers()
    async with server.start_supervisor() as supervisor:

        async def fail_on_server_exit() -> None:
            await supervisor.wait_for_exit()
            kill_children()  # A worker cannot drain without its server.
            raise CommandError("the server has stopped; run `sagas dev` again")

        await wait_for_first(stop_event.wait(), supervisor.wait_until_ready())
        if not stop_event.is_set():
            await wait_for_first(
                stop_event.wait(),
                fail_on_server_exit(),
                worker.serve_forever(on_ready=lambda: _print_banner(server, as_json)),
            )


def _print_banner(server: LocalServer, as_json: bool) -> None:
    """Print the addresses of `server`, and the variables that other commands need to reach it."""
    import json

    from sagas.cli.output import print_line
    from sagas.cli.ui_link import UI_PORT_OFFSET

    address, ui_url = f"localhost:{server.port}", f"http://localhost:{server.ui_port}"
    if as_json:
        banner = {"address": address, "ui": ui_url, "db": str(server.database)}
        print(json.dumps(banner), flush=True)
        return
    print_line(("Server  ", "bold"), address)
    print_line(("UI      ", "bold"), ui_url)
    print_line(("State   ", "bold"), str(server.database))
    exports = []
    if os.environ.get("TEMPORAL_ADDRESS", f"localhost:{_DEFAULT_PORT}") != address:
        exports.append(f"TEMPORAL_ADDRESS={address}")
    if os.environ.get("TEMPORAL_NAMESPACE", "default") != server.namespace:
        exports.append(f"TEMPORAL_NAMESPACE={server.namespace}")
    if server.ui_port != server.port + UI_PORT_OFFSET:
        exports.append(f"SAGAS_UI_URL={ui_url}")
    if exports:
        print_line("In other terminals: ", (f"export {' '.join(exports)}", "cyan"))
    print_line(("Ready.", "bold green"), " Saving a Python file reloads the worker. Ctrl-C stops.")
