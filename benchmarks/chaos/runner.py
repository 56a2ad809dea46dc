"""Run one chaos test: transfers under fault injection, an audit, repairs and a second audit."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from benchmarks.chaos import bank
from benchmarks.chaos.audit import AuditResult, TransferState, Violation, audit_ledger, audit_locks
from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.implementations import create_implementation
from benchmarks.chaos.plan import Interruption, Mode, PlannedTransfer, generate_plan
from benchmarks.chaos.repairs import Operator
from benchmarks.chaos.rpc import reset_workflow, restart_workflow, retry_rpc, terminate_workflow
from benchmarks.chaos.transport import read_fault_counts, record_fault
from benchmarks.postgres import start_postgres_server
from sagas import Status, find

_MAX_CONCURRENT_TRANSFERS = 100
_OPERATION_TIMEOUT = 300.0
_REPAIR_TIMEOUT = 900.0
_AUTOMATIC_RECOVERY_TIMEOUT = 150.0
_VISIBILITY_POLL_ATTEMPTS = 20


@dataclass(frozen=True)
class ChaosResult:
    fault_counts: Counter[str]
    before_repairs: AuditResult
    """The audit taken before any terminated or stuck transfer is repaired."""
    after_repairs: AuditResult
    command_counts: Counter[str]
    """By operator command, the number of sagas that accepted it."""
    cause_counts: Counter[str]
    """By status and error class, the number of sagas that were listed before the repairs."""

    @property
    def violations(self) -> list[Violation]:
        """The violations of both audits, without duplicates."""
        return list(dict.fromkeys(self.before_repairs.violations + self.after_repairs.violations))


async def run_chaos_test(
    modes: Set[Mode], seed: int, transfer_count: int, output_directory: Path
) -> ChaosResult:
    """Run `transfer_count` transfers under fault injection, on temporary servers.

    Args:
        modes: The implementation of the transfer, and its options.
        seed: The seed for the transfers and the fault schedule.
        transfer_count: The number of transfers.
        output_directory: The directory for the logs and the Temporal server's database.

    Returns:
        The counts of the injected faults, and the audits before and after the repairs.
    """
    with start_postgres_server() as database_url:
        engine = create_async_engine(database_url)
        cluster = Cluster(modes, database_url, output_directory)
        try:
            async with cluster.server.run_in_background(signal.SIGKILL):
                plan = generate_plan(seed, transfer_count)
                runner = _ChaosRunner(modes, plan, cluster, engine, output_directory)
                return await runner.execute_plan()
        finally:
            await engine.dispose()


class _ChaosRunner:
    def __init__(
        self,
        modes: Set[Mode],
        plan: list[PlannedTransfer],
        cluster: Cluster,
        engine: AsyncEngine,
        output_directory: Path,
    ) -> None:
        self._implementation, self._plan = create_implementation(modes), plan
        self._modes = modes
        self._cluster, self._engine, self._output_directory = cluster, engine, output_directory
        self._transfers = {planned.transfer.id: planned.transfer for planned in plan}
        self._client_results: list[tuple[str, TransferState]] = []
        self._reused_ids: set[str] = set()

    async def execute_plan(self) -> ChaosResult:
        async with self._engine.begin() as tx:
            await bank.initialize_database(tx)
        async with asyncio.timeout(_OPERATION_TIMEOUT):
            await self._connect_with_retry()
        async with self._cluster.run_workers():
            await self._run_transfers()
        self._cluster.revert_harmful_change()
        if Mode.AUTO_RECOVER in self._modes:
            async with self._cluster.run_workers():
                await self._wait_for_automatic_recovery()
        before_repairs, _ = await self._run_audit()
        operator = Operator(
            self._cluster.address,
            self._output_directory / "operator.log",
            self._engine,
            self._transfers,
            self._reused_ids,
        )
        after_repairs = before_repairs
        if Mode.HAND_WRITTEN not in self._modes:
            await operator.count_causes()
            async with self._cluster.run_workers():
                with suppress(TimeoutError):  # The audit reports the sagas that remain.
                    await asyncio.wait_for(operator.repair_sagas(), _REPAIR_TIMEOUT)
            after_repairs, listed_ids = await self._run_audit()
            after_repairs.violations.extend(
                Violation(transfer_id, "saga still needs an operator after the repairs")
                for transfer_id in sorted(listed_ids)
            )
        fault_counts = read_fault_counts(self._output_directory)
        return ChaosResult(
            fault_counts,
            before_repairs,
            after_repairs,
            operator.command_counts,
            operator.cause_counts,
        )

    async def _connect_with_retry(self) -> None:
        while True:
            with suppress(RuntimeError):
                return await self._implementation.connect_client(self._cluster.address)
            await asyncio.sleep(0.2)

    async def _run_transfers(self) -> None:
        # If a short plan started all its transfers at once, process faults would hit idle workers.
        semaphore = asyncio.Semaphore(min(_MAX_CONCURRENT_TRANSFERS, len(self._plan) // 3 + 1))
        async with asyncio.TaskGroup() as tasks:
            for planned in self._plan:
                await semaphore.acquire()
                async with self._engine.begin() as tx:
                    await bank.set_frozen_accounts(tx, planned.frozen_account_ids)
                transfer_task = tasks.create_task(self._run_transfer(planned))
                transfer_task.add_done_callback(lambda _: semaphore.release())
                if fault := planned.process_fault:
                    record_fault(self._output_directory, fault)
                    tasks.create_task(self._cluster.inject_fault(fault, planned.worker_index))

    async def _run_transfer(self, planned: PlannedTransfer) -> None:
        """Start the transfer, send its interruption if it has one, and record the results."""
        transfer_id = planned.transfer.id
        await retry_rpc(lambda: self._implementation.start_transfer(planned.transfer))
        wait_for_result = partial(self._implementation.wait_for_result, transfer_id)
        # The audit detects a saga that is still open after the timeout.
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPERATION_TIMEOUT), asyncio.TaskGroup() as tasks:
                result_task = tasks.create_task(retry_rpc(wait_for_result))
                if planned.interruption and await self._wait_for_entries(
                    transfer_id, planned.interrupt_after_entry_count, result_task
                ):
                    record_fault(self._output_directory, planned.interruption)
                    state = await self._interrupt_transfer(planned)
                    self._client_results.append((transfer_id, state))
                    if planned.interruption in (Interruption.RESET, Interruption.REUSE_ID):
                        # The pending result may be that of the earlier run.
                        result_task.cancel()
                        result_task = tasks.create_task(retry_rpc(wait_for_result))
                self._client_results.append((transfer_id, await result_task))

    async def _wait_for_entries(
        self, transfer_id: str, entry_count: int, result_task: asyncio.Task[TransferState]
    ) -> bool:
        """Wait for `entry_count` ledger entries. Return False if `result_task` finishes first."""
        while not (await asyncio.wait([result_task], timeout=0.2))[0]:
            async with self._engine.connect() as connection:
                if await bank.count_entries(connection, transfer_id) >= entry_count:
                    return True
        return False

    async def _interrupt_transfer(self, planned: PlannedTransfer) -> TransferState:
        """Send the planned interruption. Return the guaranteed final state, or `UNFINISHED`."""
        client, transfer = self._implementation.client, planned.transfer
        match planned.interruption:
            case Interruption.CANCEL:
                return await retry_rpc(lambda: self._implementation.cancel_transfer(transfer.id))
            case Interruption.TERMINATE:
                describe_position = self._implementation.describe_pivot_position
                if await terminate_workflow(client, transfer.id) and (
                    position := await retry_rpc(partial(describe_position, transfer.id))
                ):
                    record_fault(self._output_directory, f"termination {position} the pivot")
            case Interruption.RESET:
                await reset_workflow(client, transfer.id, planned.reset_fraction)
            case Interruption.REUSE_ID:
                await terminate_workflow(client, transfer.id)
                if await restart_workflow(client, transfer.id, transfer):
                    self._reused_ids.add(transfer.id)
        return TransferState.UNFINISHED

    async def _wait_for_automatic_recovery(self) -> None:
        """Wait until no saga can make progress without an operator."""
        statuses = [Status.PENDING, Status.RUNNING, Status.COMPENSATING, Status.BLOCKED]
        client, idle_count = self._implementation.client, 0
        started_at = time.monotonic()
        while idle_count < 2:  # The list is eventually consistent.
            await asyncio.sleep(2)
            elapsed = time.monotonic() - started_at
            # A saga that the sweep cannot resume stays INTERRUPTED, and needs an operator.
            active = [*statuses, *[Status.INTERRUPTED] * (elapsed < _AUTOMATIC_RECOVERY_TIMEOUT)]
            is_busy = [listed async for listed in find(client, status=active)]
            idle_count = 0 if is_busy and elapsed < _OPERATION_TIMEOUT else idle_count + 1

    async def _count_completed_runs(self) -> dict[str, int]:
        """Count the completed runs of each reused id, if its first run may have been resumed."""
        if Mode.AUTO_RECOVER not in self._modes:
            return {}
        query = "WorkflowId = '{}' AND ExecutionStatus = 'Completed'"
        count_workflows = self._implementation.client.count_workflows
        return {id: (await count_workflows(query.format(id))).count for id in self._reused_ids}

    async def _run_audit(self) -> tuple[AuditResult, set[str]]:
        """Return the audit result and the ids that are listed as needing an operator."""
        saga_states: dict[str, TransferState] = {}
        for transfer_ids in batched(self._transfers, 20, strict=False):
            requests = [
                retry_rpc(partial(self._implementation.get_state, transfer_id))
                for transfer_id in transfer_ids
            ]
            saga_states.update(zip(transfer_ids, await asyncio.gather(*requests), strict=True))
        unfinished_ids = {
            transfer_id
            for transfer_id, state in saga_states.items()
            if state is TransferState.UNFINISHED
        }
        # Temporal's visibility store is eventually consistent.
        for _ in range(_VISIBILITY_POLL_ATTEMPTS):
            listed_ids = await retry_rpc(self._implementation.list_ids_needing_operator)
            if unfinished_ids <= listed_ids <= unfinished_ids | self._reused_ids:
                break
            await asyncio.sleep(1)
        async with self._engine.connect() as connection:
            ledger = await bank.read_ledger(connection)
        transfers = list(self._transfers.values())
        result = audit_ledger(
            transfers,
            ledger,
            saga_states,
            listed_ids,
            self._client_results,
            self._reused_ids,
            await retry_rpc(self._count_completed_runs),
        )
        if Mode.COMPOSED in self._modes:
            result.violations.extend(audit_locks(transfers, ledger.write_order, self._reused_ids))
        return result, listed_ids
