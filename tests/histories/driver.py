"""Runs scenarios on a server. It uses only public names, so it works with every release."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowHandle, WorkflowHistory
from temporalio.service import RPCError, RPCStatusCode

import sagas
from tests.histories import fulfillment
from tests.histories.checkout import Checkout
from tests.histories.codec import XorCodec
from tests.histories.ledger import Fault, Ledger

ORDER = fulfillment.Order(sku="confidential-sku", amount=Decimal("12.50"))
TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.25

type Operation = Callable[[ScenarioRun], Awaitable[object]]


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A saga that one worker takes to `handover_status` and a second one to `final_status`.

    Attributes:
        saga: The saga or workflow class to start.
        faults: The faults under the first worker, by activity name.
        setup: The operations that follow the start request.
        starts_without_worker: Whether the start request follows the first worker's shutdown.
        has_pending_activity: Whether an activity is running or being retried at the handover.
        is_timing_dependent: Whether a slow machine changes the outcome. Such a scenario is
            recorded, but not run by the tests.
        later_faults: The faults under the second worker.
        continuation: The operations under the second worker.
        expected_calls: The activities that the second worker runs, in order, without retries. A
            set holds activities that run concurrently.
        expected_effects: The steps whose side effects remain at the end.
        expected_cause: The `__cause__` of the error from `result()`, or its class.
        renewed_keys: The activities that the second worker calls with a new idempotency key.
        compensation_results: The result that a compensation receives, by its name, where that
            differs from what the step returned.
    """

    name: str
    saga: Any = fulfillment.fulfill_order
    faults: dict[str, Fault] = field(default_factory=dict)
    setup: Iterable[Operation] = ()
    starts_without_worker: bool = False
    has_pending_activity: bool = False
    is_timing_dependent: bool = False
    handover_status: str
    later_faults: dict[str, Fault] = field(default_factory=dict)
    continuation: Iterable[Operation] = ()
    final_status: str
    expected_calls: Iterable[str | set[str]] = ()
    expected_effects: Iterable[str] = ()
    expected_cause: BaseException | type[BaseException] | None = None
    renewed_keys: Iterable[str] = ()
    compensation_results: dict[str, object] = field(default_factory=dict)


async def wait_until(get_value: Callable[[], Awaitable[Any]], predicate: Callable[[Any], Any]):
    """Poll `get_value` and return the first value that satisfies `predicate`."""
    value = None
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not predicate(value := await get_value()):
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
    except TimeoutError:
        raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s; last value: {value!r}") from None
    return value


@dataclass(frozen=True)
class ScenarioRun:
    """One scenario on one client, which may have a payload codec."""

    scenario: Scenario
    client: Client
    ledger: Ledger

    @property
    def has_codec(self) -> bool:
        return self.client.data_converter.payload_codec is not None

    @property
    def saga_id(self) -> str:
        return f"codec-{self.scenario.name}" if self.has_codec else self.scenario.name

    @property
    def handle(self) -> sagas.Handle[Any]:
        if self.scenario.saga is Checkout:
            return sagas.attach(self.client, self.saga_id)
        return self.scenario.saga.handle(self.client, self.saga_id)

    @property
    def workflow_handle(self) -> WorkflowHandle[Any, Any]:
        return self.client.get_workflow_handle(self.saga_id)

    async def run_to_handover(self) -> None:
        scenario, task_queue = self.scenario, get_task_queue(self.client)
        self.ledger.set_faults(self.saga_id, scenario.faults)
        if scenario.saga is Checkout:
            await self.client.start_workflow(
                Checkout.run, ORDER, id=self.saga_id, task_queue=task_queue
            )
        else:
            saga = scenario.saga.options(task_queue=task_queue)
            await saga.start(self.client, self.saga_id, ORDER)
        for operation in scenario.setup:
            await operation(self)
        await self.wait_for_status(scenario.handover_status)

    async def run_to_completion(self) -> None:
        for operation in self.scenario.continuation:
            await operation(self)
        await self.wait_for_status(self.scenario.final_status)
        await wait_until(self.workflow_handle.describe, lambda workflow: workflow.close_time)

    async def wait_for_status(self, status: str) -> sagas.Report:
        return await wait_until(self.handle.report, lambda report: report.status == status)

    async def get_recovery_id(self) -> str:
        return f"recover:{(await self.workflow_handle.describe()).run_id}:{self.saga_id}"

    async def fetch_histories(self) -> list[WorkflowHistory]:
        """Return the history of the saga's latest run, then those of its recoveries in order."""
        histories = [await self.workflow_handle.fetch_history()]
        recovery_id = await self.get_recovery_id()
        try:
            latest = await self.client.get_workflow_handle(recovery_id).describe()
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                return histories
            raise

        async def list_run_ids() -> list[str]:
            rows = [row async for row in self.client.list_workflows(f"WorkflowId='{recovery_id}'")]
            return [row.run_id for row in sorted(rows, key=lambda row: row.start_time)]

        for run_id in await wait_until(list_run_ids, lambda run_ids: latest.run_id in run_ids):
            recovery = self.client.get_workflow_handle(recovery_id, run_id=run_id)
            histories.append(await recovery.fetch_history())
        return histories

    async def reset_workflow(self, task_index: int) -> None:
        """Reset the workflow to just before the end of the workflow task at `task_index`."""
        history = await self.workflow_handle.fetch_history()
        completed_event_ids = [
            event.event_id
            for event in history.events
            if event.HasField("workflow_task_completed_event_attributes")
        ]
        await self.client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=self.client.namespace,
                workflow_execution=WorkflowExecution(workflow_id=self.saga_id),
                workflow_task_finish_event_id=completed_event_ids[task_index],
                request_id=str(uuid.uuid4()),
                reason="operator reset",
            )
        )


def get_task_queue(client: Client) -> str:
    return "fulfillment-codec" if client.data_converter.payload_codec else "fulfillment"


async def create_runs(
    address: str, ledger: Ledger, scenarios: Iterable[Scenario]
) -> list[ScenarioRun]:
    """Return two runs of each scenario: one without a payload codec and one with."""
    # The default identity holds the host name, which must not reach a saved history.
    clients = [
        await sagas.connect(address, namespace="default", identity="recorder", codec=codec)
        for codec in (None, XorCodec())
    ]
    return [ScenarioRun(scenario, client, ledger) for scenario in scenarios for client in clients]


@asynccontextmanager
async def run_workers(runs: list[ScenarioRun]) -> AsyncIterator[None]:
    """Run one worker for each client of `runs`."""
    async with AsyncExitStack() as stack:
        for client, ledger in {run.client: run.ledger for run in runs}.items():
            worker = sagas.Worker(
                client,
                fulfillment,
                task_queue=get_task_queue(client),
                resources={fulfillment.shared_ledger: ledger},
                workflows=[Checkout],
                activities=[fulfillment.Warehouse(ledger).book_dock],
                graceful_shutdown_timeout=timedelta(0),
                sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            )
            await stack.enter_async_context(worker)
        yield


async def run_concurrently(runs: Iterable[ScenarioRun], operation: Operation) -> None:
    """Apply `operation` to every run. An exception has the id of its saga as a note."""

    async def run_operation(run: ScenarioRun) -> None:
        try:
            await operation(run)
        except Exception as error:
            error.add_note(f"saga_id={run.saga_id!r}")
            raise

    async with asyncio.TaskGroup() as group:
        for run in runs:
            group.create_task(run_operation(run))


async def run_first_worker(runs: list[ScenarioRun]) -> None:
    """Take every run to its `handover_status`, stop the workers, and inject `later_faults`."""
    queued_runs = [run for run in runs if run.scenario.starts_without_worker]
    served_runs = [run for run in runs if not run.scenario.starts_without_worker]
    fulfillment.deployment.has_defect = True
    async with run_workers(runs):
        await run_concurrently(served_runs, ScenarioRun.run_to_handover)
    fulfillment.deployment.has_defect = False
    await run_concurrently(queued_runs, ScenarioRun.run_to_handover)
    for run in runs:
        run.ledger.set_faults(run.saga_id, run.scenario.later_faults)
