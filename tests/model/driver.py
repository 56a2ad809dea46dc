"""Starts one saga and injects the faults of its schedule."""

import asyncio
from contextlib import suppress

from temporalio.client import Client

import sagas
from benchmarks.chaos.rpc import (
    cancel_workflow,
    reset_workflow,
    restart_workflow,
    retry_rpc,
    terminate_workflow,
)
from sagas import Status
from tests.model.interpreter import COLD_TASK_QUEUE, TASK_QUEUE, execute_plan, get_signal
from tests.model.ledger import Ledger
from tests.model.oracle import Observation, may_block
from tests.model.plans import CLUSTER_FAULTS, Case, Fault, Node, NodeType

POLL_INTERVAL = 0.4
# Polls are counted instead of seconds, because a slow machine also polls more slowly.
_MAX_POLLS_WITHOUT_PROGRESS = 200


class SagaDriver:
    """Drives `case`. Each event of `cluster_events` is set once its fault has been injected."""

    observation: Observation

    def __init__(
        self, case: Case, client: Client, ledger: Ledger, cluster_events: dict[Fault, asyncio.Event]
    ) -> None:
        self.case, self._client, self._ledger = case, client, ledger
        self._cluster_events = cluster_events
        self._handle = execute_plan.handle(client, case.saga_id)
        self._task_queue = COLD_TASK_QUEUE if case.schedule.is_cold else TASK_QUEUE
        self._pending_faults = dict(case.schedule.faults_by_node_id)
        self._waits = [node for node in case.plan.walk_nodes() if node.type is NodeType.WAIT]
        self._start_count = 1
        self.is_ready_for_cluster_fault = asyncio.Event()

    async def run_schedule(self) -> None:
        """Return when the saga has closed, needs an operator, or makes no progress."""
        case, schedule = self.case, self.case.schedule
        options = {"deadline": schedule.deadline} if schedule.deadline else {}
        saga = execute_plan.options(task_queue=self._task_queue, local=schedule.is_local, **options)
        await retry_rpc(lambda: saga.start(self._client, case.saga_id, case.plan))
        self.observation = Observation(await retry_rpc(self._handle.report))
        await self._send_signals(self._waits)
        if not any(schedule.phase in faults for faults in self._pending_faults.values()):
            self.is_ready_for_cluster_fault.set()
        await self._run_until_final_status()
        self.is_ready_for_cluster_fault.set()
        for fault in schedule.final_faults:
            await self._inject_fault(fault)
            await self._run_until_final_status()

    async def update_observation(self) -> None:
        """Read the saga's report, its result, and whether it lost a workflow task."""
        observation, report = self.observation, await self._read_report()
        if report.status is Status.COMPLETED:
            with suppress(sagas.SagaError):
                observation.believed_effects = await retry_rpc(self._handle.result)
        elif report.status is Status.STUCK:
            workflow = self._client.get_workflow_handle(self.case.saga_id)
            observation.has_lost_task = any(
                event.HasField("workflow_task_timed_out_event_attributes")
                or event.HasField("workflow_task_failed_event_attributes")
                for event in (await retry_rpc(workflow.fetch_history)).events
            )

    async def _read_report(self) -> sagas.Report:
        self.observation.report = report = await retry_rpc(self._handle.report)
        # The report of a reused id may describe either start.
        self.observation.has_pivoted |= report.pivoted and self._start_count == 1
        return report

    async def _run_until_final_status(self) -> None:
        idle_poll_count = 0
        while idle_poll_count < _MAX_POLLS_WITHOUT_PROGRESS:
            previous_report, report = self.observation.report, await self._read_report()
            idle_poll_count = idle_poll_count + 1 if report == previous_report else 0
            if paused_node_ids := self._find_paused_node_ids(report):
                await self._inject_faults_and_resume(min(paused_node_ids))
            elif self._is_final(report.status):
                return
            await asyncio.sleep(POLL_INTERVAL)

    def _is_final(self, status: Status) -> bool:
        if status is Status.BLOCKED:
            # On a slow machine, a workflow task can fail and then succeed.
            return may_block(self.case, self.observation)
        return status is Status.STUCK or not status.is_open

    def _find_paused_node_ids(self, report: sagas.Report) -> set[int]:
        node_ids = self._ledger.read_paused_node_ids(self.case.saga_id)
        node_ids |= {node.id for node in self._waits if get_signal(node).name in report.waiting_for}
        return node_ids & self._pending_faults.keys()

    async def _inject_faults_and_resume(self, node_id: int) -> None:
        for fault in self._pending_faults[node_id]:
            await self._inject_fault(fault)
        del self._pending_faults[node_id]
        self._ledger.resume_node(self.case.saga_id, node_id)
        await self._send_signals([node for node in self._waits if node.id == node_id])

    async def _inject_fault(self, fault: Fault) -> None:
        client, saga_id, is_injected = self._client, self.case.saga_id, True
        if fault in CLUSTER_FAULTS:
            self.is_ready_for_cluster_fault.set()
            await self._cluster_events[fault].wait()
        elif fault is Fault.CANCEL:
            is_injected = await cancel_workflow(client, saga_id)
        elif fault is Fault.TERMINATE:
            is_injected = await terminate_workflow(client, saga_id)
        elif fault is Fault.RESET:
            is_injected = await reset_workflow(client, saga_id, self.case.schedule.reset_fraction)
        elif fault is Fault.REUSE_ID:
            is_injected = await self._reuse_saga_id()
        else:
            operation = self._handle.recover if fault is Fault.RECOVER else self._handle.compensate
            try:
                await retry_rpc(lambda: operation(wait=False))
            except sagas.Refused, sagas.SagaError:
                is_injected = False
        if is_injected:
            self.observation.injected_faults.append(fault)
            if fault in (Fault.RESET, Fault.REUSE_ID):
                await self._send_signals(self._waits)

    async def _reuse_saga_id(self) -> bool:
        plan = self.case.plan.model_copy(update={"start_count": self._start_count + 1})
        if not await restart_workflow(self._client, self.case.saga_id, plan):
            return False
        self._start_count, self.observation.has_pivoted = plan.start_count, False
        return True

    async def _send_signals(self, waits: list[Node]) -> None:
        """Send the signal of each node in `waits`, unless the saga must still pause there."""
        for node in waits:
            if node.id not in self._pending_faults:
                with suppress(sagas.Refused):
                    await retry_rpc(lambda node=node: self._handle.send(get_signal(node)))
