"""The state of a saga whose history was deleted, from a recovery that has outlived it."""

from temporalio.client import Client, WorkflowExecution

from sagas.definitions.saga_ids import get_recovered_saga_id
from sagas.engine.events import SagaOpened, StackRestored
from sagas.runtimes.temporal.history.names import RECOVERY_WORKFLOW
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.snapshot import (
    SagaSnapshot,
    add_exits,
    add_pending_attempts,
    build_snapshot,
    fetch_earlier_recoveries,
    read_recovery_input,
)
from sagas.runtimes.temporal.history.visibility import get_listed_status


async def find_unfinished_recovery(client: Client, saga_id: str) -> WorkflowExecution | None:
    """Return the earliest recovery of `saga_id` that is open or needs an operator."""
    query = f"WorkflowType = '{RECOVERY_WORKFLOW}' AND ExecutionStatus != 'Completed'"
    rows = [
        row
        async for row in client.list_workflows(query)
        if get_recovered_saga_id(row.id) == saga_id
    ]
    # The recoveries of stored pages start after the one that compensates the whole stack.
    for row in sorted(rows, key=lambda row: row.start_time):
        if latest := await describe_workflow(client, row.id):
            status = get_listed_status(latest)
            if status.is_open or status.needs_person:
                return latest
    return None


async def fetch_recovery_snapshot(client: Client, recovery_id: str) -> SagaSnapshot | None:
    """Return the snapshot of the saga that `recovery_id` compensates, without its own history."""
    description = await describe_workflow(client, recovery_id)
    if description is None:
        return None
    recovery = await fetch_run_history(client, description.id, description.run_id)
    request = await read_recovery_input(recovery)
    recoveries = [*await fetch_earlier_recoveries(client, request), recovery]
    stack, started_at = (
        (await read_recovery_input(recoveries[0])).saved_stack,
        recoveries[0].requested_at,
    )
    saga_run = RunHistory(request.saga_id, request.run_id, request.saga_name, recovery.task_queue)
    saga_run.seed, saga_run.is_first_run = request.run_id, True
    saga_run.requested_at = saga_run.closed_at = started_at
    entries = stack.entries if stack and stack.entries else []
    saga_run.events = [SagaOpened(started_at), StackRestored(started_at, entries)]
    snapshot = build_snapshot([saga_run, *recoveries])
    snapshot.description = description
    await add_pending_attempts(snapshot)
    await add_exits(client, snapshot)
    return snapshot
