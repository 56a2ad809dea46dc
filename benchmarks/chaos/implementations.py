"""The client and the worker for each implementation of the transfer."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Set
from contextlib import suppress
from typing import Any

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import Worker

import sagas
from benchmarks.chaos.audit import TransferState
from benchmarks.chaos.hand_written import TASK_QUEUE, HandWrittenTransfer, TransferActivities
from benchmarks.chaos.plan import Mode, Transfer, get_transfer_id
from benchmarks.chaos.rpc import cancel_workflow, connect_with_plugin
from benchmarks.chaos.saga import define_transfer_saga
from benchmarks.chaos.transport import open_transport
from sagas import Status
from sagas.worker.worker import DRAIN_TIMEOUT

_TERMINATED_QUERY = "ExecutionStatus = 'Terminated'"
_STATE_BY_STATUS = {Status.COMPLETED: TransferState.WHOLE, Status.COMPENSATED: TransferState.ABSENT}


class Implementation(ABC):
    """The interface through which the chaos test runs transfers."""

    client: Client

    @abstractmethod
    async def connect_client(self, address: str) -> None:
        """Set `client` to a connection to the Temporal server at `address`."""

    @abstractmethod
    async def run_worker(self, stop_requested: asyncio.Event, **options: Any) -> None:
        """Run a worker with the SDK's `options` until `stop_requested` is set."""

    @abstractmethod
    async def start_transfer(self, transfer: Transfer) -> None:
        """Start the workflow for `transfer`. Idempotent."""

    @abstractmethod
    async def wait_for_result(self, transfer_id: str) -> TransferState:
        """Wait for the workflow's result, and return the state that it implies."""

    @abstractmethod
    async def cancel_transfer(self, transfer_id: str) -> TransferState:
        """Request cancellation. Return the guaranteed final state, or `UNFINISHED` if none is."""

    @abstractmethod
    async def get_state(self, transfer_id: str) -> TransferState:
        """Return the state that the workflow's current status implies."""

    @abstractmethod
    async def list_ids_needing_operator(self) -> set[str]:
        """Return the ids of the transfers that are listed as needing an operator."""

    @abstractmethod
    async def describe_pivot_position(self, transfer_id: str) -> str | None:
        """Return whether the transfer is "before", "at" or "past" its pivot, if that is known."""


class SagasImplementation(Implementation):
    def __init__(self, saga: sagas.Saga[[Transfer], None]) -> None:
        self._saga = saga

    async def connect_client(self, address: str) -> None:
        self.client = await connect_with_plugin(address)

    async def run_worker(self, stop_requested: asyncio.Event, **options: Any) -> None:
        async with sagas.Worker(self.client, self._saga, **options):
            await stop_requested.wait()

    async def start_transfer(self, transfer: Transfer) -> None:
        await self._saga.start(self.client, transfer.id, transfer)

    async def wait_for_result(self, transfer_id: str) -> TransferState:
        try:
            await self._get_handle(transfer_id).result()
        except sagas.RolledBack:
            return TransferState.ABSENT
        except sagas.SagaError:
            return TransferState.UNFINISHED
        return TransferState.WHOLE

    async def cancel_transfer(self, transfer_id: str) -> TransferState:
        try:
            is_cancelled = await self._get_handle(transfer_id).cancel()
        except sagas.Stuck:
            return TransferState.UNFINISHED
        return TransferState.ABSENT if is_cancelled else TransferState.WHOLE

    async def get_state(self, transfer_id: str) -> TransferState:
        report = await self._get_handle(transfer_id).report()
        return _STATE_BY_STATUS.get(report.status, TransferState.UNFINISHED)

    async def list_ids_needing_operator(self) -> set[str]:
        listed_sagas = sagas.find(self.client, needs_person=True)
        return {get_transfer_id(listed.id) async for listed in listed_sagas}

    async def describe_pivot_position(self, transfer_id: str) -> str | None:
        report = await self._get_handle(transfer_id).report()
        return "past" if report.pivoted else "at" if report.undecided else "before"

    def _get_handle(self, transfer_id: str) -> sagas.Handle[None]:
        return self._saga.handle(self.client, transfer_id)


class HandWrittenImplementation(Implementation):
    async def connect_client(self, address: str) -> None:
        self.client = await Client.connect(address, data_converter=pydantic_data_converter)

    async def run_worker(self, stop_requested: asyncio.Event, **options: Any) -> None:
        async with open_transport() as transport:
            activities = TransferActivities(transport)
            async with Worker(
                self.client,
                task_queue=TASK_QUEUE,
                workflows=[HandWrittenTransfer],
                activities=[activities.post_leg, activities.reverse_leg],
                graceful_shutdown_timeout=DRAIN_TIMEOUT,
                **options,
            ):
                await stop_requested.wait()

    async def start_transfer(self, transfer: Transfer) -> None:
        with suppress(WorkflowAlreadyStartedError):
            await self.client.start_workflow(
                HandWrittenTransfer.run,
                transfer,
                id=transfer.id,
                task_queue=TASK_QUEUE,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            )

    async def wait_for_result(self, transfer_id: str) -> TransferState:
        try:
            await self.client.get_workflow_handle(transfer_id).result()
        except WorkflowFailureError:
            return await self.get_state(transfer_id)
        return TransferState.WHOLE

    async def cancel_transfer(self, transfer_id: str) -> TransferState:
        await cancel_workflow(self.client, transfer_id)
        return TransferState.UNFINISHED

    async def get_state(self, transfer_id: str) -> TransferState:
        match (await self.client.get_workflow_handle(transfer_id).describe()).status:
            case WorkflowExecutionStatus.COMPLETED:
                return TransferState.WHOLE
            case WorkflowExecutionStatus.FAILED | WorkflowExecutionStatus.CANCELED:
                return TransferState.ABSENT
        return TransferState.UNFINISHED

    async def list_ids_needing_operator(self) -> set[str]:
        # A reset or a second start replaces a terminated run.
        return {
            execution.id
            async for execution in self.client.list_workflows(_TERMINATED_QUERY)
            if await self.get_state(execution.id) is TransferState.UNFINISHED
        }

    async def describe_pivot_position(self, transfer_id: str) -> str | None:
        return None


def create_implementation(modes: Set[Mode]) -> Implementation:
    if Mode.HAND_WRITTEN in modes:
        return HandWrittenImplementation()
    return SagasImplementation(define_transfer_saga(modes))
