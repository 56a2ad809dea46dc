"""Removes a closed run from the `needs_person` list. It needs no worker and no codec."""

from temporalio.client import Client

from sagas.definitions.errors import Refused
from sagas.definitions.report import ExitAction
from sagas.runtimes.temporal.exits.lock import lock_run, start_bare_workflow
from sagas.runtimes.temporal.exits.lock_store import release_run_locks
from sagas.runtimes.temporal.exits.run_state import RunState
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.exit_records import (
    ExitRecord,
    build_exit_repair,
    encode_exit_record,
)


def select_runs_to_acknowledge(states: list[RunState]) -> list[RunState]:
    """Return the runs that need an exit. Raise `Refused` if none does or was acknowledged."""
    selected = [state for state in states if state.needs_exit]
    if not (selected or any(state.is_acknowledged for state in states)):
        raise _build_status_error(states[0])
    return selected


async def acknowledge_run(client: Client, state: RunState, operator: str, reason: str) -> None:
    """Acknowledge the run in `state`, unless it has been, and release its locks."""
    await _record_acknowledgement(client, state, operator, reason)
    await release_run_locks(client, state)


async def _record_acknowledgement(
    client: Client, state: RunState, operator: str, reason: str
) -> None:
    async with lock_run(client, state.saga_id, state.run_id) as current:
        if current.is_acknowledged:
            return
        if current.latest.run_id != state.latest.run_id:
            raise Refused(
                f"another operator has just resumed or recovered saga {state.saga_id!r}, which is "
                f"now {current.status}; read its report"
            )
        workflow_id = names.get_acknowledgement_id(state.saga_id, state.run_id)
        repair = build_exit_repair(ExitAction.ACKNOWLEDGE, state.saga_name, operator, reason)
        payload = await encode_exit_record(client, workflow_id, ExitRecord(repairs=[repair]))
        # This workflow closes after the run, so the namespace retains it for at least as long.
        await start_bare_workflow(
            client, names.ACKNOWLEDGEMENT_WORKFLOW, workflow_id, timeout=1, args=[payload]
        )


def _build_status_error(state: RunState) -> Refused:
    hint = "; repair or abandon it first" if state.status.needs_person else ""
    return Refused(
        "acknowledge requires status INTERRUPTED, FAILED or COMPENSATION_FAILED; "
        f"saga {state.saga_id!r} is {state.status}{hint}"
    )
