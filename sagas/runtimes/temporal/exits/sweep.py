"""`when_interrupted="recover"`: one Temporal Schedule for each task queue finds interrupted sagas.

Each run makes one visibility query, whatever the number of workers. It has no cursor, so a late
visibility record or a period without workers loses nothing.
"""

import asyncio
import logging
from collections import defaultdict
from datetime import timedelta
from functools import partial

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError

from sagas.definitions.errors import NotFound, Refused, Unreachable
from sagas.definitions.report import RepairAction
from sagas.definitions.saga_ids import get_recovered_run_id, get_recovered_saga_id, get_recovery_id
from sagas.definitions.status import Status
from sagas.runtimes.temporal.exits.recover import start_recovery
from sagas.runtimes.temporal.exits.resume import TemporarilyRefused, get_resume_error, resume_run
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.exit_rules import get_recovery_error
from sagas.runtimes.temporal.history.lookup import fetch_run_snapshot
from sagas.runtimes.temporal.history.names import AUTOMATIC_OPERATOR
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE
from sagas.runtimes.temporal.history.visibility import build_saga_query, is_searchable, quote_string
from sagas.runtimes.temporal.local_detection import may_use_local_steps
from sagas.runtimes.temporal.throttling import get_retrying_client
from sagas.runtimes.temporal.worker_context import WorkerContext, get_worker_context

logger = logging.getLogger("sagas")

MAX_AUTOMATIC_EXITS = 3
"""A saga that exceeds a server limit is terminated again after each resumption."""
_CONCURRENCY = 8
_MAX_ORPHAN_WAIT_SECONDS = 10.0
_SWEEP_SECONDS = 30.0
"""A run starts no more exits after this long, so that the next run lists the newest sagas."""
SWEEP_TIMEOUT = timedelta(seconds=90)

_finished_run_ids: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
"""By namespace and task queue, the listed runs that need no further request. It is only a cache."""


@workflow.defn(name=names.SWEEP_WORKFLOW)
class SweepWorkflow:
    @workflow.run
    async def run(self) -> None:
        worker = get_worker_context()
        saga_names = get_swept_saga_names(worker)
        local_names = [name for name in saga_names if may_use_local_steps(worker.sagas[name])]
        await workflow.execute_local_activity(
            names.SWEEP_ACTIVITY,
            args=[saga_names, local_names],
            start_to_close_timeout=SWEEP_TIMEOUT,
        )


@activity.defn(name=names.SWEEP_ACTIVITY)
async def sweep_task_queue(saga_names: list[str], local_saga_names: list[str]) -> None:
    """Recover or resume the interrupted runs of `saga_names`, most recently closed first."""
    if not saga_names:
        return
    client, task_queue = get_retrying_client(activity.client()), activity.info().task_queue
    query = build_saga_query([Status.INTERRUPTED], None, None)
    if all(map(is_searchable, [task_queue, *saga_names])):
        query += f" AND TaskQueue = {quote_string(task_queue)}"
        query += f" AND {SAGA_ATTRIBUTE.name} IN ({', '.join(map(quote_string, saga_names))})"
    rows = [
        row
        async for row in client.list_workflows(query)
        if row.task_queue == task_queue
        and row.typed_search_attributes.get(SAGA_ATTRIBUTE) in saga_names
    ]
    finished = _finished_run_ids[client.namespace, task_queue]
    finished &= {row.run_id for row in rows}
    remaining = iter([row for row in rows if row.run_id not in finished])
    get_time = asyncio.get_running_loop().time
    expires_at = get_time() + _SWEEP_SECONDS

    async def process_remaining_rows() -> None:
        while get_time() < expires_at and (row := next(remaining, None)):
            try:
                await _apply_exit(client, row, local_saga_names)
            except TemporarilyRefused, RPCError, Unreachable:
                continue  # The next run tries again.
            except Exception as error:
                # The messages of other errors may contain decoded payloads.
                reason = error if isinstance(error, Refused | NotFound) else type(error).__name__
                logger.warning("interrupted workflow %r needs an operator: %s", row.id, reason)
            finished.add(row.run_id)

    await asyncio.gather(*(process_remaining_rows() for _ in range(_CONCURRENCY)))


async def _apply_exit(client: Client, row: WorkflowExecution, local_saga_names: list[str]) -> None:
    saga_id, run_id = row.id, row.run_id
    if row.workflow_type == names.RECOVERY_WORKFLOW:
        saga_id, run_id = get_recovered_saga_id(row.id), get_recovered_run_id(row.id)
    # These checks read no history and make no visibility query. A later run has its own row.
    run = await describe_workflow(client, saga_id, run_id)
    recovery = await describe_workflow(client, get_recovery_id(saga_id, run_id))
    if run is None or run.raw_description.workflow_extended_info.reset_run_id:
        return
    if recovery and recovery.run_id != row.run_id:
        return
    snapshot = await fetch_run_snapshot(client, saga_id, run_id)
    report = snapshot.report
    is_abandoned = bool(report.repairs) and report.repairs[-1].action is RepairAction.ABANDON
    if report.status is not Status.INTERRUPTED or report.acknowledged or is_abandoned:
        return
    if sum(repair.by == AUTOMATIC_OPERATOR for repair in report.repairs) >= MAX_AUTOMATIC_EXITS:
        raise Refused(f"it was interrupted again after {MAX_AUTOMATIC_EXITS} automatic attempts")
    reason = 'the saga has when_interrupted="recover"'
    resume = partial(
        resume_run, client, snapshot, AUTOMATIC_OPERATOR, reason, _MAX_ORPHAN_WAIT_SECONDS
    )
    # A recovery has no saga body, so it cannot repeat the local steps of a lost task.
    has_lost_steps = report.saga in local_saga_names and snapshot.histories[0].get_lost_tasks()
    if get_recovery_error(snapshot):
        await resume()
    elif has_lost_steps and not (snapshot.has_recovery or await get_resume_error(client, snapshot)):
        await resume(should_roll_back=True)
    else:
        await start_recovery(client, snapshot, AUTOMATIC_OPERATOR, reason)


def get_swept_saga_names(worker: WorkerContext) -> list[str]:
    sagas = worker.sagas.items()
    return [name for name, saga in sagas if saga.settings.when_interrupted == "recover"]
