"""The configuration and the main loop of one worker process."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

import uvloop

from sagas.cli.connection import ConnectionOptions
from sagas.cli.errors import CommandError, to_command_error
from sagas.cli.loading import find_error_location, load_module
from sagas.cli.processes.child import ReadyCallback
from sagas.cli.processes.shutdown import exit_on_sigterm, install_stop_handlers, wait_for_first

logger = logging.getLogger("sagas")

# Seconds after the drain timeout for cancelled steps to stop and for telemetry to be flushed.
_CLEANUP_TIMEOUT = 15.0


@dataclass(frozen=True)
class WorkerRunner:
    """Runs one worker. It is picklable, so that a child process can receive it."""

    module_targets: list[str]
    connection: ConnectionOptions
    drain_timeout: float
    log_format: Literal["text", "json"]
    log_level: str
    http_address: str | None = None
    log_exception_messages: bool = False
    """Whether logged tracebacks include exception messages, which may contain argument values."""
    client_options: dict[str, Any] = field(default_factory=dict)
    worker_options: dict[str, Any] = field(default_factory=dict)

    @property
    def shutdown_timeout(self) -> float:
        return self.drain_timeout + _CLEANUP_TIMEOUT

    def configure_logging(self) -> None:
        from sagas.telemetry.logs import configure_logging
        from sagas.telemetry.uncaught import capture_uncaught_errors

        capture_uncaught_errors()
        configure_logging(self.log_format, self.log_level, messages=self.log_exception_messages)

    @contextmanager
    def log_command_errors(self) -> Iterator[None]:
        """With the JSON format, log an error that the command would print as text, and exit."""
        try:
            yield
        except Exception as error:
            if self.log_format != "json" or (command_error := to_command_error(error)) is None:
                raise
            logger.critical("%s", command_error)
            raise SystemExit(command_error.exit_code) from None

    def load_modules(self) -> list[ModuleType]:
        """Import and validate the modules and the codec, so that errors show without a server."""
        from sagas.worker.plugin import Plugin

        modules = [load_module(target) for target in self.module_targets]
        Plugin(*modules)
        self.connection.load_data_converter()
        return modules

    def run_until_stopped(self, on_ready: ReadyCallback = lambda: None) -> None:
        """Run the worker until a stop is requested, then drain. Call `on_ready` when it polls."""
        exit_on_sigterm()
        self.configure_logging()
        uvloop.run(self._run_worker(self.load_modules(), on_ready))

    async def _run_worker(self, modules: list[ModuleType], on_ready: ReadyCallback) -> None:
        from datetime import timedelta

        from sagas.telemetry.process import configure_telemetry
        from sagas.worker.worker import Worker

        stop_event, worker = install_stop_handlers(self.shutdown_timeout), None

        def is_healthy() -> bool:
            return worker is not None and worker.running.is_set()

        async with configure_telemetry(http_address=self.http_address, is_healthy=is_healthy):
            client = await self.connection.connect_client(**self.client_options)
            drain_timeout = timedelta(seconds=self.drain_timeout)
            worker = Worker(
                client, *modules, graceful_shutdown_timeout=drain_timeout, **self.worker_options
            )
            worker_task = asyncio.create_task(worker.run())
            try:
                await wait_for_first(
                    asyncio.shield(worker_task), worker.running.wait(), stop_event.wait()
                )
            except Exception as error:
                raise to_command_error(error) or _build_startup_error(error) from None
            if not worker.running.is_set():
                worker_task.cancel()  # A resource may be blocked on an unavailable database.
                await asyncio.wait([worker_task])
                return
            logger.info(
                "worker is ready: serving %s on task queue %s, namespace %s at %s",
                ", ".join(worker.registry.sagas or worker.registry.steps),
                ", ".join(worker.task_queues),
                client.namespace,
                client.service_client.config.target_host,
            )
            on_ready()
            await wait_for_first(asyncio.shield(worker_task), stop_event.wait())
            logger.info("worker is draining: running steps have %g s to finish", self.drain_timeout)
            worker.shutdown()
            await worker_task
            logger.info("worker has stopped")


def _build_startup_error(error: Exception) -> CommandError:
    location_suffix = f" at {location}" if (location := find_error_location(error)) else ""
    return CommandError(
        f"the worker failed to start: {type(error).__name__}{location_suffix}: {error}"
    )
