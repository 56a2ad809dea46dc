"""Detects the open runs for which no worker has completed a workflow task.

An open run's visibility row has no history length, but the server adds the worker's build id to its
`BuildIds` attribute when the first workflow task completes.
"""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import batched

from temporalio.client import Client, WorkflowExecution
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode

from sagas.runtimes.temporal.history.runs import CONCURRENT_HISTORY_READS

START_THRESHOLD = timedelta(minutes=2)
"""How long a run may wait for a worker, after any start delay, before it needs an operator."""

_BUILD_IDS = SearchAttributeKey.for_keyword_list("BuildIds")
_MAX_VERIFIED_RUNS = 100
_HISTORY_PAGE_SIZE = 10


def build_unstarted_condition() -> str:
    """Return the visibility condition for the runs that have waited `START_THRESHOLD` or longer."""
    # A run that is pinned at its start has `BuildIds` before any worker has seen it.
    return (
        f"(ExecutionStatus = 'Running' AND ExecutionTime < '{_get_cutoff().isoformat()}' "
        f"AND ({_BUILD_IDS.name} IS NULL OR (TemporalWorkerDeploymentVersion IS NOT NULL "
        "AND TemporalUsedWorkerDeploymentVersions IS NULL)))"
    )


def is_past_start_threshold(row: WorkflowExecution) -> bool:
    """Return whether `row` was due to start at least `START_THRESHOLD` ago."""
    return (row.execution_time or row.start_time) < _get_cutoff()


class PendingRunDetector:
    """A row may lag behind its run, so this verifies the first 100 candidates in their history."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._remaining_read_count = _MAX_VERIFIED_RUNS

    async def find_pending_runs(self, rows: Iterable[WorkflowExecution]) -> set[str]:
        """Return the run ids of the open runs in `rows` that have completed no workflow task."""
        candidates = [row for row in rows if not (row.close_time or _has_worker_build_id(row))]
        pending = {row.run_id for row in candidates}
        verified = candidates[: self._remaining_read_count]
        self._remaining_read_count -= len(verified)

        async def verify_run(row: WorkflowExecution) -> None:
            if not await _is_pending(self._client, row):
                pending.discard(row.run_id)

        for batch in batched(verified, CONCURRENT_HISTORY_READS, strict=False):
            await asyncio.gather(*map(verify_run, batch))
        return pending


def _get_cutoff() -> datetime:
    return datetime.now(UTC) - START_THRESHOLD


def _has_worker_build_id(row: WorkflowExecution) -> bool:
    build_ids = row.typed_search_attributes.get(_BUILD_IDS) or ()
    return any(not build_id.startswith("pinned:") for build_id in build_ids)


async def _is_pending(client: Client, row: WorkflowExecution) -> bool:
    handle = client.get_workflow_handle(row.id, run_id=row.run_id)
    try:
        async for event in handle.fetch_history_events(page_size=_HISTORY_PAGE_SIZE):
            if event.HasField("workflow_task_completed_event_attributes"):
                return False
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:  # The run may have just been deleted.
            raise
    return True
