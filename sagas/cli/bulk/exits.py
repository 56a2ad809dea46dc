"""The operations on a closed saga."""

from collections.abc import Collection
from typing import Any

from temporalio.client import Client

from sagas.cli.bulk.operations import AlreadyApplied, MetadataOperation, Operation
from sagas.client.compensate import needs_compensation, raise_refusal, start_compensation
from sagas.client.find import Listed
from sagas.client.handle import MAX_REASON_LENGTH, get_operator
from sagas.client.temporal_handle import TemporalHandle
from sagas.definitions.errors import Refused
from sagas.definitions.status import Status
from sagas.runtimes.temporal.exits.acknowledge import acknowledge_run, select_runs_to_acknowledge
from sagas.runtimes.temporal.exits.recovery_request import request_recovery
from sagas.runtimes.temporal.exits.resume import get_resume_error, select_run_to_resume
from sagas.runtimes.temporal.exits.run_state import RunState
from sagas.runtimes.temporal.history.lookup import fetch_saga_snapshot, fetch_saga_snapshots
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot

_UNFINISHED = (Status.INTERRUPTED, Status.FAILED, Status.COMPENSATION_FAILED)


class ResumeOperation(Operation):
    verb = "resume"
    applicable_statuses = _UNFINISHED

    def __init__(self, should_wait: bool) -> None:
        self.should_wait = should_wait
        self._errors: dict[str, str | None] = {}

    async def fetch_target(self, client: Client, saga_id: str) -> SagaSnapshot:
        snapshots = await fetch_saga_snapshots(client, saga_id, always_search=True)
        for snapshot in snapshots:
            if snapshot.report.needs_person and snapshot.report.status in _UNFINISHED:
                self._errors[snapshot.latest.run_id] = await get_resume_error(client, snapshot)
                return snapshot
        return snapshots[0]

    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        if select_run_to_resume([snapshot]) is None:
            raise AlreadyApplied("the saga was already resumed")
        if message := self._errors.get(snapshot.latest.run_id):
            raise Refused(message)
        return "resume"

    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        await handle.resume(reason=reason)


class CompensateOperation(Operation):
    verb = "compensate"
    applicable_statuses = (Status.COMPLETED,)

    def __init__(self, should_wait: bool) -> None:
        self.should_wait = should_wait
        self._refusals: dict[str, Refused] = {}

    async def fetch_target(self, client: Client, saga_id: str) -> SagaSnapshot:
        snapshot = await fetch_saga_snapshot(client, saga_id)
        try:
            if not await needs_compensation(client, snapshot):
                raise AlreadyApplied(f"the saga is already {snapshot.report.status}")
        except Refused as error:
            self._refusals[saga_id] = error
        return snapshot

    def plan_change(self, snapshot: SagaSnapshot, *, selected_by_id: bool) -> str:
        if error := self._refusals.pop(snapshot.report.id, None):
            raise error
        if snapshot.report.pivoted:
            return f"compensate, if its worker has @{snapshot.report.saga}.compensation"
        return "compensate"

    async def send_request(
        self,
        handle: TemporalHandle[Any],
        snapshot: SagaSnapshot,
        reason: str,
        *,
        selected_by_id: bool,
    ) -> None:
        await start_compensation(handle.client, snapshot, reason)

    async def check_outcome(self, client: Client, snapshot: SagaSnapshot) -> None:
        if snapshot.report.status is Status.COMPLETED:
            await raise_refusal(client, snapshot.histories[0])


class AcknowledgeOperation(MetadataOperation):
    verb = "acknowledge"
    applicable_statuses = _UNFINISHED

    def select_runs(self, states: list[RunState], listed: Collection[Listed]) -> list[RunState]:
        runs = _select_listed_runs(select_runs_to_acknowledge(states), listed)
        if not runs:
            raise AlreadyApplied("the saga was already acknowledged")
        return runs

    async def change_run(self, client: Client, state: RunState, reason: str) -> None:
        await acknowledge_run(client, state, get_operator(), reason[:MAX_REASON_LENGTH])


class RequestRecoveryOperation(MetadataOperation):
    """`recover` for a saga that a filter selected, and whose payloads this client cannot decode."""

    verb = "recover"

    def select_runs(self, states: list[RunState], listed: Collection[Listed]) -> list[RunState]:
        runs = [run for run in states if run.needs_exit and run.status is Status.INTERRUPTED]
        if not (runs := _select_listed_runs(runs, listed)):
            raise AlreadyApplied(f"the saga is already {states[0].status}")
        return runs

    async def change_run(self, client: Client, state: RunState, reason: str) -> None:
        await request_recovery(client, state, get_operator(), reason)


def _select_listed_runs(states: list[RunState], listed: Collection[Listed]) -> list[RunState]:
    """A filter may select only some runs of an id. `listed` is empty for a saga selected by id."""
    start_times = {entry.started_at.timestamp() for entry in listed}
    return [
        state
        for state in states
        # A visibility store may round the time.
        if not listed
        or any(abs(state.latest.start_time.timestamp() - t) < 1e-3 for t in start_times)
    ]
