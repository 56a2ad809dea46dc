"""Runs a batch of cases concurrently, on one server and one worker process, and audits them."""

import asyncio
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from temporalio.client import Client

import sagas
from benchmarks.chaos.processes import SupervisedProcess, create_server_process
from benchmarks.chaos.rpc import connect_with_plugin, retry_rpc
from tests.model.driver import POLL_INTERVAL, SagaDriver
from tests.model.generator import FEATURES, generate_case
from tests.model.ledger import Ledger
from tests.model.mechanisms import disable_mechanisms
from tests.model.oracle import find_lock_overlaps, find_violations
from tests.model.plans import CLUSTER_FAULTS, Case, Fault, NodeType
from tests.model.steps import LEDGER_VARIABLE
from tests.model.values import VERSION_VARIABLE

BATCH_SIZE = 2 * len(FEATURES)
_MAX_AUDIT_POLLS = 100
_WORKER_START_TIMEOUT = 300


@dataclass(frozen=True)
class Violation:
    case: Case
    messages: list[str]

    def __str__(self) -> str:
        return "\n".join(
            [*(f"VIOLATION {self.case.saga_id}: {text}" for text in self.messages), str(self.case)]
        )


@dataclass(frozen=True)
class BatchResult:
    violations: list[Violation]
    status_counts: Counter[sagas.Status]
    fault_counts: Counter[Fault]


async def run_batch(
    seed: int, indexes: Sequence[int], output_directory: Path, disabled: Sequence[str] = ()
) -> BatchResult:
    """Run the cases `indexes` of `seed`, with one injection of each cluster fault.

    Args:
        seed: The seed of the plans, the schedules and the order of the cluster faults.
        indexes: The cases to run.
        output_directory: An empty directory for the logs, the ledger and the server's database.
        disabled: Names in `MONKEYPATCHES`, which are applied here and in the worker.
    """
    cases = [generate_case(seed, index) for index in indexes]
    phases = Random(f"{seed}/{indexes[0]}").sample(CLUSTER_FAULTS, len(CLUSTER_FAULTS))
    cluster = _Cluster(output_directory, disabled)
    with disable_mechanisms(disabled):
        async with cluster.server.run_in_background(signal.SIGKILL):
            client = await connect_with_plugin(cluster.address)
            async with cluster.worker.run_in_background(signal.SIGKILL):
                await cluster.wait_for_worker()
                drivers = await _run_phases(cases, phases, cluster, client)
                violations = await _audit_sagas(drivers, cluster.ledger, client)
    observations = [driver.observation for driver in drivers]
    return BatchResult(
        violations,
        Counter(observation.report.status for observation in observations),
        Counter(fault for observation in observations for fault in observation.injected_faults),
    )


class _Cluster:
    def __init__(self, output_directory: Path, disabled: Sequence[str]) -> None:
        self.ledger = Ledger(output_directory / "ledger.db")
        self.ledger.create_tables()
        self.server, self.address = create_server_process(output_directory)
        self._ready_file = output_directory / "worker.ready"
        self.worker = SupervisedProcess(
            [sys.executable, "-m", "tests.model.worker", self.address, self._ready_file, *disabled],
            output_directory / "worker.log",
            {LEDGER_VARIABLE: str(self.ledger.path), VERSION_VARIABLE: "1"},
        )

    async def inject_fault(self, fault: Fault) -> None:
        if fault is Fault.RESTART_SERVER:
            await self.server.send_signal(signal.SIGKILL)
            await connect_with_plugin(self.address)
            return
        if fault is Fault.DEPLOY:
            self.worker.env[VERSION_VARIABLE] = "2"
        self._ready_file.unlink()
        await self.worker.send_signal(signal.SIGKILL)
        await self.wait_for_worker()

    async def wait_for_worker(self) -> None:
        async with asyncio.timeout(_WORKER_START_TIMEOUT):
            while not self._ready_file.exists():
                if self.worker.has_failed:
                    raise RuntimeError(f"the worker failed:\n{self.worker.log_path.read_text()}")
                await asyncio.sleep(0.1)


async def _run_phases(
    cases: list[Case], phases: list[Fault], cluster: _Cluster, client: Client
) -> list[SagaDriver]:
    """For each fault of `phases`, start its cases, wait until they have paused, and inject it."""
    events = {fault: asyncio.Event() for fault in phases}
    drivers = [SagaDriver(case, client, cluster.ledger, events) for case in cases]
    async with asyncio.TaskGroup() as tasks:
        for fault in phases:
            phase_drivers = [driver for driver in drivers if driver.case.schedule.phase is fault]
            for driver in phase_drivers:
                tasks.create_task(driver.run_schedule())
            for driver in phase_drivers:
                await driver.is_ready_for_cluster_fault.wait()
            await cluster.inject_fault(fault)
            events[fault].set()
    return drivers


async def _audit_sagas(
    drivers: list[SagaDriver], ledger: Ledger, client: Client
) -> list[Violation]:
    """Return the violations that persist, because visibility is eventually consistent."""

    async def list_ids_needing_operator() -> set[str]:
        return {listed.id async for listed in sagas.find(client, needs_person=True)}

    lock_holder_ids = {
        driver.case.saga_id for driver in drivers if driver.case.plan.nodes[0].type is NodeType.LOCK
    }
    violations: dict[SagaDriver, Violation] = {}
    for _ in range(_MAX_AUDIT_POLLS):
        audited_drivers = list(violations) or drivers
        await asyncio.gather(*(driver.update_observation() for driver in audited_drivers))
        listed_ids, violations = await retry_rpc(list_ids_needing_operator), {}
        for driver in audited_drivers:
            case, requests = driver.case, ledger.read_requests(driver.case.saga_id)
            is_listed = case.saga_id in listed_ids
            messages = list(
                find_violations(case, driver.observation, requests, is_listed=is_listed)
            )
            if case.saga_id in lock_holder_ids:
                other_requests = map(ledger.read_requests, lock_holder_ids - {case.saga_id})
                messages += find_lock_overlaps(requests, other_requests)
            if messages:
                violations[driver] = Violation(case, messages)
        if not violations:
            break
        await asyncio.sleep(POLL_INTERVAL)
    return list(violations.values())
