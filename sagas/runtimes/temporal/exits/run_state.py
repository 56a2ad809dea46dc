"""The state of a saga id's runs, from Temporal's metadata. It decodes no payload."""

from dataclasses import dataclass

from temporalio.client import Client, WorkflowExecution

from sagas.definitions.saga_ids import get_recovered_run_id, get_recovered_saga_id, get_recovery_id
from sagas.definitions.status import Status
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.reader import build_not_found_error
from sagas.runtimes.temporal.history.runs import describe_workflow, fetch_reset_group, list_runs
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE
from sagas.runtimes.temporal.history.visibility import MAY_NEED_OPERATOR, get_listed_status


@dataclass(frozen=True, slots=True)
class RunState:
    saga_id: str
    run_id: str
    """The saga's run, or the run that a reset has replaced it with."""
    latest: WorkflowExecution
    """The last recovery of that run, or else the run."""
    is_acknowledged: bool

    @property
    def saga_name(self) -> str:
        return self.latest.typed_search_attributes.get(SAGA_ATTRIBUTE) or self.latest.workflow_type

    @property
    def status(self) -> Status:
        return get_listed_status(self.latest)

    @property
    def needs_exit(self) -> bool:
        """Whether the run is closed, and listed for an operator."""
        return self.status.needs_person and not (self.status.is_open or self.is_acknowledged)


async def fetch_run_state(client: Client, saga_id: str, run_id: str) -> RunState:
    """Return the state of run `run_id`, or raise `NotFound`."""
    group = await fetch_reset_group(client, saga_id, run_id)
    run_id = group.current.run_id if group else run_id
    recovery = await describe_workflow(client, get_recovery_id(saga_id, run_id))
    latest = recovery or (group.current if group else None)
    if latest is None:
        raise build_not_found_error(client, saga_id)
    acknowledgement = await describe_workflow(client, names.get_acknowledgement_id(saga_id, run_id))
    return RunState(saga_id, run_id, latest, acknowledgement is not None)


async def fetch_run_states(client: Client, saga_id: str) -> list[RunState]:
    """Return the latest run, then the earlier ones that needed an operator, or raise `NotFound`."""
    if latest := await describe_workflow(client, saga_id):
        run_ids = [latest.run_id]
        if latest.typed_search_attributes.get(SAGA_ATTRIBUTE):
            rows = await list_runs(client, saga_id, MAY_NEED_OPERATOR, latest.run_id)
        else:
            rows = await list_runs(client, saga_id, required_run_id=latest.run_id)
        run_ids += [
            row.run_id
            for row in rows
            if row.typed_search_attributes.get(SAGA_ATTRIBUTE)
            and (row.close_time is None or get_listed_status(row).needs_person)
        ]
    else:  # A recovery closes after its saga, so the namespace retains it for longer.
        query = f"WorkflowType = '{names.RECOVERY_WORKFLOW}' AND ExecutionStatus != 'Completed'"
        run_ids = [
            get_recovered_run_id(row.id)
            async for row in client.list_workflows(query)
            if get_recovered_saga_id(row.id) == saga_id
        ]
    if not run_ids:
        raise build_not_found_error(client, saga_id)
    states = [await fetch_run_state(client, saga_id, run_id) for run_id in dict.fromkeys(run_ids)]
    return list({state.run_id: state for state in states}.values())
