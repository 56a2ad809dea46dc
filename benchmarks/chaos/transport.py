"""Fault injection for the requests from steps to the bank. All implementations use it."""

import asyncio
import os
import signal
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from benchmarks.chaos.plan import STEP_TIMEOUT, Leg, RequestFault, Transfer
from sagas import resource

DATABASE_URL_VARIABLE = "CHAOS_DATABASE"
OUTPUT_DIRECTORY_VARIABLE = "CHAOS_DIRECTORY"
CRASH_AFTER_COMMIT = "SIGKILL right after a commit"
_FAULT_LOG_NAME = "faults"
_LATE_COMMIT_DELAYS = {
    RequestFault.LATE_REQUEST: 3.0,
    # Within the default `settle`, which equals the timeout.
    RequestFault.COMMIT_AFTER_TIMEOUT: 1.5 * STEP_TIMEOUT,
}

type Request = Callable[[AsyncConnection], Awaitable[object]]


@dataclass
class FaultyTransport:
    """Executes requests on `engine` and injects the faults planned for each transfer."""

    engine: AsyncEngine
    output_directory: Path
    late_requests: list[asyncio.Task[None]] = field(default_factory=list)

    async def send_request(
        self, transfer: Transfer, request_name: str, attempt: int, request: Request
    ) -> None:
        """Run `request` in a transaction, with the fault planned for this name and `attempt`."""
        crash_marker = self.output_directory / f"{transfer.id}.crashed"
        planned_faults = transfer.request_faults.get(request_name, [])
        fault = planned_faults[attempt - 1] if attempt <= len(planned_faults) else None
        if transfer.fails_after_crash and request_name == Leg.WITHDRAW and crash_marker.exists():
            fault = RequestFault.LOST_REQUEST
        if fault:
            record_fault(self.output_directory, fault)
        if fault in _LATE_COMMIT_DELAYS:
            late_request = self._execute_request(request, _LATE_COMMIT_DELAYS[fault])
            self.late_requests.append(asyncio.create_task(late_request))
        if fault is RequestFault.COMMIT_AFTER_TIMEOUT:
            await asyncio.sleep(2 * STEP_TIMEOUT)
        if fault is RequestFault.LOST_REQUEST or fault in _LATE_COMMIT_DELAYS:
            raise ConnectionError(fault)
        delay = STEP_TIMEOUT / 4 if fault is RequestFault.SLOW_REQUEST else 0
        await self._execute_request(request, delay)
        if request_name == transfer.crash_after and not crash_marker.exists():
            crash_marker.touch()
            record_fault(self.output_directory, CRASH_AFTER_COMMIT)
            os.kill(os.getpid(), signal.SIGKILL)
        if fault is RequestFault.HANG_AFTER_COMMIT:
            await asyncio.sleep(2 * STEP_TIMEOUT)
        if fault in (RequestFault.LOST_REPLY, RequestFault.HANG_AFTER_COMMIT):
            raise ConnectionError(fault)

    async def _execute_request(self, request: Request, delay: float) -> None:
        await asyncio.sleep(delay)
        async with self.engine.begin() as tx:
            await request(tx)


@asynccontextmanager
async def open_transport() -> AsyncIterator[FaultyTransport]:
    """Create a transport from the environment variables. On exit, wait for its late requests."""
    engine = create_async_engine(os.environ[DATABASE_URL_VARIABLE], pool_size=10, max_overflow=30)
    faulty_transport = FaultyTransport(engine, Path(os.environ[OUTPUT_DIRECTORY_VARIABLE]))
    try:
        yield faulty_transport
    finally:
        # The attempt that sent a late request has already failed, so its exception is discarded.
        await asyncio.gather(*faulty_transport.late_requests, return_exceptions=True)
        await engine.dispose()


@resource
async def transport() -> AsyncIterator[FaultyTransport]:
    async with open_transport() as faulty_transport:
        yield faulty_transport


def record_fault(output_directory: Path, fault: str) -> None:
    """Append the injected `fault` to a file, so that the record survives a process crash."""
    with (output_directory / _FAULT_LOG_NAME).open("a") as file:
        file.write(f"{fault}\n")


def read_fault_counts(output_directory: Path) -> Counter[str]:
    return Counter((output_directory / _FAULT_LOG_NAME).read_text().splitlines())
