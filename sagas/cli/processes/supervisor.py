"""Supervision of the worker processes of `sagas worker --processes N`."""

import asyncio
import logging
import time
from dataclasses import replace

from sagas.cli.errors import CommandError
from sagas.cli.processes.child import ChildProcess
from sagas.cli.processes.shutdown import install_stop_handlers, wait_for_first
from sagas.cli.processes.worker import WorkerRunner
from sagas.telemetry.endpoints import parse_address

logger = logging.getLogger("sagas")

_INITIAL_BACKOFF, _MAX_BACKOFF = 0.25, 30.0


async def supervise_workers(runner: WorkerRunner, process_count: int) -> None:
    """Run `process_count` worker processes until a stop is requested.

    A process that fails its initial start-up raises `CommandError`. One that exits later is
    restarted with exponential backoff.
    """
    runner.configure_logging()
    stop_event = install_stop_handlers()
    runners = [
        replace(runner, http_address=_offset_port(runner.http_address, index))
        for index in range(process_count)
    ]
    children = [ChildProcess(process_runner.run_until_stopped) for process_runner in runners]

    async def restart_on_exit(index: int) -> None:
        await children[index].wait_until_ready()
        backoff = _INITIAL_BACKOFF
        while True:
            started_at = time.monotonic()
            exit_description = await children[index].wait_for_exit()
            if time.monotonic() - started_at > _MAX_BACKOFF:
                backoff = _INITIAL_BACKOFF
            await asyncio.sleep(backoff)
            pid = children[index].pid
            logger.error("worker process %d %s; restarting it", pid, exit_description)
            backoff = min(backoff * 2, _MAX_BACKOFF)
            children[index] = ChildProcess(runners[index].run_until_stopped)
            try:
                await children[index].wait_until_ready()
            except CommandError as error:
                logger.error("%s", error)

    try:
        await wait_for_first(stop_event.wait(), *map(restart_on_exit, range(process_count)))
    finally:
        timeout = runner.shutdown_timeout
        await asyncio.gather(*(child.stop_gracefully(timeout) for child in children))


def _offset_port(address: str | None, offset: int) -> str | None:
    """Add `offset` to the port of `address`. Metrics are per process, so each needs its port."""
    if not address:
        return None
    host, port = parse_address(address)
    return f"[{host}]:{port + offset}" if ":" in host else f"{host}:{port + offset}"
