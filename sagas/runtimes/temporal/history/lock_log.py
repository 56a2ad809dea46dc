"""Stores a lock's table in the history of a workflow that no worker runs.

Each operation is a signal, so Temporal orders them, and every reader folds them to the same table.
A lock therefore depends on no task queue, worker version or codec. Its records contain only ids.

A run is sealed when its table becomes empty or its history is long. Later operations have no
effect, and their senders repeat them. Any sender may terminate a sealed run. If the table is not
empty, it first stores it in a second workflow, the carrier, from which the next run copies it.
"""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from uuid import uuid4

from temporalio.api.common.v1 import Payloads, WorkflowExecution, WorkflowType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    SignalWithStartWorkflowExecutionRequest,
    SignalWorkflowExecutionRequest,
    TerminateWorkflowExecutionRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.report import Report
from sagas.definitions.serialization import NULL, Json
from sagas.engine.lock_history import release_lock_reports
from sagas.engine.lock_table import LockEntry, LockOperation, LockTable
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.schema import StoredType

MAX_OPERATIONS_PER_RUN = 150
"""Every reader must use the same value, so it is part of the stored format."""
# An uncontended lock then adds no workflow task to the backlog of its task queue.
_START_DELAY = timedelta(days=36_500)
_OPERATION_SIGNAL, _SNAPSHOT_SIGNAL, _OPEN_SIGNAL = "operation", "snapshot", "open"

_initialized_run_ids: deque[str] = deque(maxlen=256)
"""Runs that have no snapshot left to copy. It is only a cache, which saves a request."""


@dataclass(slots=True)
class LockSnapshot:
    """The final entries of the run `run_id`, stored in the carrier `carrier_run_id`."""

    run_id: str
    carrier_run_id: str
    lock_entries: list[LockEntry]


LOCK_OPERATION = StoredType(LockOperation)
LOCK_SNAPSHOT = StoredType(LockSnapshot)


@dataclass(slots=True)
class _Run:
    workflow_id: str
    run_id: str
    is_open: bool = False
    snapshot: LockSnapshot | None = None
    operations: list[Json] = field(default_factory=list)

    def fold_operations(self) -> tuple[LockTable, int | None]:
        """Return the table and, if the run is sealed, the number of operations that it applied."""
        table = LockTable(self.snapshot.lock_entries if self.snapshot else ())
        for count, data in enumerate(self.operations, 1):
            table.apply_operation(LOCK_OPERATION.deserialize(data))
            if not table or count == MAX_OPERATIONS_PER_RUN:
                return table, count
        return table, None


class LockLog:
    """The table `table_id`. The service calls bypass the client's interceptors and converter."""

    def __init__(self, client: Client, table_id: str) -> None:
        self._client, self._workflow_id = client, names.get_lock_workflow_id(table_id)
        self._carrier_id = f"{self._workflow_id}:carrier"

    async def apply_operation(self, operation: LockOperation) -> LockTable:
        data = LOCK_OPERATION.serialize(operation)
        while True:
            run_id = await self._signal_with_start(self._workflow_id, _OPERATION_SIGNAL, data)
            run, carried = await self._read_with_carrier(run_id)
            if carried:
                await self._send_signal(run, _SNAPSHOT_SIGNAL, LOCK_SNAPSHOT.serialize(carried))
                await self._terminate_run(self._carrier_id, carried.carrier_run_id)
                run = await self._read_run(self._workflow_id, run_id)
            table, sealed_count = run.fold_operations()
            if sealed_count is None:
                if run.is_open:
                    return table
                continue
            if run.is_open:
                await self._close_run(run, table)
            if data not in run.operations[sealed_count:]:
                return table

    async def fetch_table(self) -> LockTable:
        while True:
            latest = await describe_workflow(self._client, self._workflow_id)
            if latest is None:
                return LockTable()
            run, carried = await self._read_with_carrier(latest.run_id)
            if run.is_open:
                run.snapshot = run.snapshot or carried
                return run.fold_operations()[0]
            carrier = await self._read_carrier()
            current = await describe_workflow(self._client, self._workflow_id)
            if current is None or current.run_id == latest.run_id:
                return LockTable(carrier.lock_entries if carrier else ())

    async def _read_with_carrier(self, run_id: str) -> tuple[_Run, LockSnapshot | None]:
        """Return the run, and the snapshot that it has yet to copy.

        A carrier is terminated only after its snapshot was copied, so it is read first.
        """
        carried = None if run_id in _initialized_run_ids else await self._read_carrier()
        run = await self._read_run(self._workflow_id, run_id)
        is_pending = carried and carried.run_id != run_id and run.is_open and not run.snapshot
        if not (is_pending or run_id in _initialized_run_ids):
            _initialized_run_ids.append(run_id)
        return run, carried if is_pending else None

    async def _read_carrier(self) -> LockSnapshot | None:
        carrier = await describe_workflow(self._client, self._carrier_id)
        if carrier is None or carrier.close_time:
            return None
        return (await self._read_run(self._carrier_id, carrier.run_id)).snapshot

    async def _close_run(self, run: _Run, table: LockTable) -> None:
        if run.snapshot:
            await self._terminate_run(self._carrier_id, run.snapshot.carrier_run_id)
        while table and not await self._store_snapshot(run, table):
            pass
        await self._terminate_run(run.workflow_id, run.run_id)

    async def _store_snapshot(self, run: _Run, table: LockTable) -> bool:
        """Return whether the carrier has `table`, or the sealed `run` has already closed."""
        carrier_run_id = await self._signal_with_start(self._carrier_id, _OPEN_SIGNAL, NULL)
        # While the run is open, the carrier cannot be that of a later run.
        description = await describe_workflow(self._client, run.workflow_id, run.run_id)
        is_late = description is None or description.close_time is not None
        # A late sender may have started this carrier, so it marks it as unused.
        snapshot = LockSnapshot(run.run_id, carrier_run_id, table.list_entries())
        data = NULL if is_late else LOCK_SNAPSHOT.serialize(snapshot)
        await self._send_signal(_Run(self._carrier_id, carrier_run_id), _SNAPSHOT_SIGNAL, data)
        if (await self._read_run(self._carrier_id, carrier_run_id)).snapshot:
            return True
        await self._terminate_run(self._carrier_id, carrier_run_id)
        return is_late

    async def _read_run(self, workflow_id: str, run_id: str) -> _Run:
        run, handle = (
            _Run(workflow_id, run_id),
            self._client.get_workflow_handle(workflow_id, run_id=run_id),
        )
        snapshots: list[Json] = []
        try:
            async for event in handle.fetch_history_events():
                signal = event.workflow_execution_signaled_event_attributes
                if signal.signal_name == _OPERATION_SIGNAL:
                    run.operations.append(signal.input.payloads[0].data)
                elif signal.signal_name == _SNAPSHOT_SIGNAL:
                    snapshots.append(signal.input.payloads[0].data)
                run.is_open = not event.HasField("workflow_execution_terminated_event_attributes")
        except RPCError as error:
            _raise_unless_not_found(error)
            run.is_open = False
        if snapshots and snapshots[0] != NULL:
            run.snapshot = LOCK_SNAPSHOT.deserialize(snapshots[0])
        return run

    async def _signal_with_start(self, workflow_id: str, signal_name: str, data: Json) -> str:
        request = SignalWithStartWorkflowExecutionRequest(
            workflow_id=workflow_id,
            workflow_type=WorkflowType(name=names.LOCK_WORKFLOW),
            task_queue=TaskQueue(name=names.UNPOLLED_TASK_QUEUE),
            signal_name=signal_name,
            signal_input=Payloads(payloads=[wrap_json(data).payload]),
            request_id=str(uuid4()),
            **self._get_common_fields(),
        )
        request.workflow_start_delay.FromTimedelta(_START_DELAY)
        service = self._client.workflow_service
        return (await service.signal_with_start_workflow_execution(request, retry=True)).run_id

    async def _send_signal(self, run: _Run, signal_name: str, data: Json) -> None:
        request = SignalWorkflowExecutionRequest(
            workflow_execution=WorkflowExecution(workflow_id=run.workflow_id, run_id=run.run_id),
            signal_name=signal_name,
            input=Payloads(payloads=[wrap_json(data).payload]),
            # Only the first snapshot counts, so the server may drop the others.
            request_id=run.run_id,
            **self._get_common_fields(),
        )
        try:
            await self._client.workflow_service.signal_workflow_execution(request, retry=True)
        except RPCError as error:
            _raise_unless_not_found(error)

    async def _terminate_run(self, workflow_id: str, run_id: str) -> None:
        request = TerminateWorkflowExecutionRequest(
            workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
            reason="the lock is idle, or continues in a new run",
            **self._get_common_fields(),
        )
        try:
            await self._client.workflow_service.terminate_workflow_execution(request, retry=True)
        except RPCError as error:
            _raise_unless_not_found(error)

    def _get_common_fields(self) -> dict[str, Any]:
        return {"namespace": self._client.namespace, "identity": self._client.identity}


async def update_lock_holders(client: Client, report: Report) -> None:
    """Set the current holder of each lock that the saga waits for, which its history lacks."""
    if report.acknowledged:
        release_lock_reports(report.locks)
    for lock in report.awaited_locks:
        with suppress(RPCError):
            table = await LockLog(client, lock.id).fetch_table()
            lock.holder = table.get_holder_id(report.id) or lock.holder


def _raise_unless_not_found(error: RPCError) -> None:
    if error.status is not RPCStatusCode.NOT_FOUND:
        raise error
