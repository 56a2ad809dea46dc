"""The Temporal server and the workers of a chaos run, and the faults injected into them."""

import asyncio
import signal
import sys
from collections.abc import AsyncIterator, Set
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from benchmarks.chaos.plan import VERSION_VARIABLE, WORKER_COUNT, CodeVersion, Mode, ProcessFault
from benchmarks.chaos.processes import SupervisedProcess, create_server_process
from benchmarks.chaos.saga import HEARTBEAT_TIMEOUT
from benchmarks.chaos.transport import DATABASE_URL_VARIABLE, OUTPUT_DIRECTORY_VARIABLE

# Also exceeds the 10 s workflow task timeout, after which the server reassigns the workflow task.
_SUSPEND_SECONDS = HEARTBEAT_TIMEOUT + 4
# Lets the transfers that the deploy changes run their first step under the old code.
_DEPLOY_DELAY = 2.0
_SIGNAL_BY_FAULT = {
    ProcessFault.KILL_WORKER: signal.SIGKILL,
    ProcessFault.SUSPEND_WORKER: signal.SIGSTOP,
    ProcessFault.DRAIN_WORKER: signal.SIGTERM,
}


class Cluster:
    """One Temporal server on loopback and `WORKER_COUNT` workers of one implementation.

    The first worker has no workflow cache, so each of its workflow tasks is a cold replay.
    """

    def __init__(self, modes: Set[Mode], database_url: str, output_directory: Path) -> None:
        self.server, self.address = create_server_process(output_directory)
        command = [sys.executable, "-m", "benchmarks.chaos.worker", self.address]
        env = {
            DATABASE_URL_VARIABLE: database_url,
            OUTPUT_DIRECTORY_VARIABLE: str(output_directory),
            VERSION_VARIABLE: CodeVersion.ORIGINAL,
        }
        self._workers = [
            SupervisedProcess(
                [*command, "cached" if index else "cold", *modes],
                output_directory / f"worker-{index}.log",
                env,
            )
            for index in range(WORKER_COUNT)
        ]
        self._fault_locks = [asyncio.Lock() for _ in self._workers]

    @asynccontextmanager
    async def run_workers(self) -> AsyncIterator[None]:
        """Run the workers, and drain them on exit so that no database write is still in flight."""
        async with AsyncExitStack() as stack:
            for worker in self._workers:
                await stack.enter_async_context(worker.run_in_background(signal.SIGTERM))
            yield

    def revert_harmful_change(self) -> None:
        """Select the fixed code for the next start of the workers.

        One worker keeps the changed code, for the sagas whose histories have the changed argument.
        """
        for worker in self._workers[:-1]:
            worker.env[VERSION_VARIABLE] = CodeVersion.FIXED

    async def inject_fault(self, fault: ProcessFault, worker_index: int) -> None:
        """Inject `fault` into the server, all workers, or worker `worker_index`, as it requires."""
        if fault is ProcessFault.RESTART_SERVER:
            await self.server.send_signal(signal.SIGKILL)
        elif fault is ProcessFault.DEPLOY:
            await asyncio.sleep(_DEPLOY_DELAY)
            for worker in self._workers:
                worker.env[VERSION_VARIABLE] = CodeVersion.CHANGED
            await asyncio.gather(*(worker.send_signal(signal.SIGKILL) for worker in self._workers))
        else:
            worker = self._workers[worker_index]
            async with self._fault_locks[worker_index]:
                await worker.send_signal(_SIGNAL_BY_FAULT[fault])
                if fault is ProcessFault.SUSPEND_WORKER:
                    await asyncio.sleep(_SUSPEND_SECONDS)
                    worker.send_signal_if_running(signal.SIGCONT)
