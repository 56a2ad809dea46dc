"""The status of a saga id, which covers every run of that workflow id.

A reused id, a workflow retry and a cron schedule start runs that have their own idempotency keys.
An earlier one that needs an operator determines the status of the id until it has an exit.
"""

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import NotFound
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.runtimes.temporal.history.reader import build_not_found_error, fetch_run_history
from sagas.runtimes.temporal.history.recoveries import (
    fetch_recovery_snapshot,
    find_unfinished_recovery,
)
from sagas.runtimes.temporal.history.resets import fetch_earlier_snapshots, inherit_calls
from sagas.runtimes.temporal.history.runs import ResetGroup, fetch_reset_group, list_runs
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE
from sagas.runtimes.temporal.history.snapshot import (
    SagaSnapshot,
    add_pending_attempts,
    build_snapshot,
    fetch_snapshot,
)
from sagas.runtimes.temporal.history.visibility import MAY_NEED_OPERATOR, get_listed_status


async def fetch_saga_snapshots(
    client: Client, saga_id: str, *, always_search: bool = False
) -> list[SagaSnapshot]:
    """Return the latest run and the earlier ones that needed an operator, most urgent first.

    Args:
        client: A client for the saga's namespace.
        saga_id: The saga id.
        always_search: Whether to query visibility also if the latest run has the search attributes
            of `a_saga.start`, which refuses a used id, and needs no operator. Another tool can copy
            those attributes.
    """
    try:
        latest = await fetch_latest_snapshot(client, saga_id)
    except NotFound:
        # A recovery starts after its saga has closed, so the namespace retains it for longer.
        recovery = await find_unfinished_recovery(client, saga_id)
        if snapshot := recovery and await fetch_recovery_snapshot(client, recovery.id):
            return [snapshot]
        raise
    run, snapshots = latest.histories[0], [latest]
    is_explained = latest.report.status.needs_person or latest.was_interrupted
    if run.is_first_run and (is_explained or not always_search):
        return snapshots
    visited = {run.run_id}
    for candidate in await _list_candidates(client, latest):
        if candidate.run_id in visited:
            continue
        if group := await fetch_reset_group(client, saga_id, candidate.run_id):
            is_new = group.current.run_id not in visited
            visited |= {member.run_id for member in group.runs}
            if is_new:
                snapshot = await _fetch_group_snapshot(client, group)
                is_saga = candidate.typed_search_attributes.get(SAGA_ATTRIBUTE) is not None
                needed_operator = snapshot.report.status.needs_person or snapshot.was_interrupted
                if needed_operator and (is_saga or snapshot.report.steps):
                    snapshots.append(_mark_earlier_run(snapshot))
    return sorted(snapshots, key=_get_priority)


async def fetch_saga_snapshot(
    client: Client, saga_id: str, *, always_search: bool = False
) -> SagaSnapshot:
    """Return the snapshot of the run that determines the status of `saga_id`."""
    return (await fetch_saga_snapshots(client, saga_id, always_search=always_search))[0]


async def fetch_latest_snapshot(client: Client, saga_id: str) -> SagaSnapshot:
    """Return the snapshot of the latest run, which receives signals and cancellations."""
    snapshot = await fetch_snapshot(client, saga_id)
    run = snapshot.histories[0]
    if snapshot.was_interrupted and run.seed != run.run_id:
        return await fetch_run_snapshot(client, saga_id, run.run_id)
    return snapshot


async def fetch_rollback_snapshot(client: Client, saga_id: str) -> SagaSnapshot | None:
    """Return the snapshot if the id's only run has rolled back, which its history alone shows."""
    run = await fetch_run_history(client, saga_id, "")
    snapshot = build_snapshot([run])
    is_only_run = run.is_first_run and not run.reset_base_run_ids
    is_rolled_back = run.closed_at and snapshot.report.status in ROLLED_BACK
    return snapshot if is_only_run and is_rolled_back else None


async def fetch_run_snapshot(client: Client, saga_id: str, run_id: str) -> SagaSnapshot:
    """Return the snapshot of run `run_id`, or of the run that a reset has replaced it with."""
    group = await fetch_reset_group(client, saga_id, run_id)
    if group:
        return await _fetch_group_snapshot(client, group)
    if snapshot := await fetch_recovery_snapshot(client, get_recovery_id(saga_id, run_id)):
        return snapshot
    raise build_not_found_error(client, saga_id)


async def _fetch_group_snapshot(client: Client, group: ResetGroup) -> SagaSnapshot:
    run = group.current
    snapshot = await fetch_snapshot(client, run.id, run.run_id)
    if snapshot.was_interrupted and len(group.runs) > 1:
        snapshot = inherit_calls(snapshot, await fetch_earlier_snapshots(client, group, run.run_id))
        await add_pending_attempts(snapshot)
    return snapshot


async def _list_candidates(client: Client, latest: SagaSnapshot) -> list[WorkflowExecution]:
    """Return the runs that may need an operator, latest first."""
    run = latest.histories[0]
    # The status of an open run is true without its earlier runs, so it does not wait for them.
    required_run_id = None if run.closed_at is None else run.run_id
    try:
        rows = await list_runs(client, run.workflow_id, MAY_NEED_OPERATOR, required_run_id)
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT:
            raise
        # The namespace does not have the search attributes.
        rows = await list_runs(client, run.workflow_id, required_run_id=required_run_id)
    replaced_run_ids = {run.seed, *run.reset_base_run_ids} if run.closed_at is None else set()
    candidates = [
        row
        for row in rows
        # Visibility may still show an earlier run as open.
        if (row.close_time is None or get_listed_status(row).needs_person)
        and row.run_id not in replaced_run_ids
    ]
    return sorted(candidates, key=lambda row: row.start_time, reverse=True)


def _mark_earlier_run(snapshot: SagaSnapshot) -> SagaSnapshot:
    snapshot.is_earlier_run = True
    snapshot.report.cause = f"earlier run {snapshot.histories[0].run_id}: {snapshot.report.cause}"
    return snapshot


def _get_priority(snapshot: SagaSnapshot) -> int:
    status = snapshot.report.status
    if snapshot.report.needs_person:
        return 0 if status.is_open else 1 if status is Status.INTERRUPTED else 2
    if snapshot.is_earlier_run:
        return 3 if status.is_open else 5
    return 4
