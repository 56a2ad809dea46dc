"""Finds the runs of a workflow id, and the ones that resets relate. It decodes no payload."""

import asyncio
from dataclasses import dataclass, field
from itertools import batched, takewhile

from pydantic_core import from_json
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import Unreachable
from sagas.runtimes.temporal.history.names import RECONCILE_ACTIVITY
from sagas.runtimes.temporal.history.visibility import (
    get_listed_status,
    is_searchable,
    quote_string,
)

CONCURRENT_HISTORY_READS = 20
_VISIBILITY_TIMEOUT = 10.0
_RESET_CAUSE = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW


@dataclass(slots=True)
class ResetGroup:
    """An original run and the runs that resets created from it. They share idempotency keys."""

    runs: list[WorkflowExecutionDescription]
    """Oldest first."""
    current: WorkflowExecutionDescription
    """The run that determines the status of the group."""
    deleted_run_ids: list[str]
    """The runs that another run refers to, and that the namespace does not have."""


@dataclass(slots=True)
class _Lineage:
    description: WorkflowExecutionDescription
    seed: str = ""
    linked_run_ids: set[str] = field(default_factory=set)
    is_reconciled: bool = True
    """Whether the run has inspected the other runs since its last reset."""

    @property
    def replaces_earlier_runs(self) -> bool:
        """False if the workflow closed without reaching a `transaction()` block after its reset."""
        is_open = self.description.close_time is None
        return self.is_reconciled or is_open or get_listed_status(self.description).needs_person


async def describe_workflow(
    client: Client, workflow_id: str, run_id: str | None = None
) -> WorkflowExecutionDescription | None:
    """Return the workflow's description, or `None` if it does not exist."""
    try:
        return await client.get_workflow_handle(workflow_id, run_id=run_id).describe()
    except RPCError as error:
        if error.status is RPCStatusCode.NOT_FOUND:
            return None
        raise


async def list_runs(
    client: Client, workflow_id: str, condition: str = "", required_run_id: str | None = None
) -> list[WorkflowExecution]:
    """Return the runs of `workflow_id` that match the visibility `condition`.

    Visibility indexes the runs of an id in order, so it has the runs that started before
    `required_run_id` once it has that one. Raise `Unreachable` if that takes more than 10 s.
    """
    query = f"WorkflowId = {quote_string(workflow_id)}"
    if not is_searchable(workflow_id):
        prefix = "".join(takewhile(is_searchable, workflow_id))
        query = f"WorkflowId STARTS_WITH {quote_string(prefix)}" if prefix else "WorkflowId != ''"
    if condition:
        query += f" AND ({condition} OR RunId = {quote_string(required_run_id or '')})"
    get_time, interval = asyncio.get_running_loop().time, 0.05
    expires_at = get_time() + _VISIBILITY_TIMEOUT
    while True:
        runs = [run async for run in client.list_workflows(query) if run.id == workflow_id]
        if required_run_id is None or any(run.run_id == required_run_id for run in runs):
            return runs
        if get_time() >= expires_at:
            raise Unreachable(
                f"the visibility store has not indexed run {required_run_id} of {workflow_id!r} "
                f"after {_VISIBILITY_TIMEOUT:g} s, so its earlier runs are unknown; try again later"
            )
        await asyncio.sleep(interval := min(interval * 2, 1))


async def fetch_reset_group(client: Client, workflow_id: str, run_id: str) -> ResetGroup | None:
    """Return the group of run `run_id`, or `None` if that run does not exist."""
    first = await _fetch_lineage(client, workflow_id, run_id)
    if first is None:
        return None
    members, visited, deleted = [first], {run_id}, []
    linked = set(first.linked_run_ids)
    # The links are never stale, but a second reset of one run overwrites the link to the first.
    listed = await list_runs(client, workflow_id, required_run_id=run_id) if linked else []
    while unvisited := (linked | {run.run_id for run in listed}) - visited:
        visited |= unvisited
        for batch in batched(unvisited, CONCURRENT_HISTORY_READS, strict=False):
            lineages = await asyncio.gather(
                *(_fetch_lineage(client, workflow_id, id, first.seed) for id in batch)
            )
            deleted += [id for id, lineage in zip(batch, lineages, strict=True) if not lineage]
            for lineage in lineages:
                if lineage and lineage.seed == first.seed:
                    members.append(lineage)
                    linked |= lineage.linked_run_ids
    members.sort(key=lambda member: member.description.start_time)
    current = next((run for run in reversed(members) if run.replaces_earlier_runs), members[-1])
    runs = [member.description for member in members]
    return ResetGroup(runs, current.description, sorted(linked.intersection(deleted)))


async def _fetch_lineage(
    client: Client, workflow_id: str, run_id: str, expected_seed: str | None = None
) -> _Lineage | None:
    """Read past the first event only for a reset run that has `expected_seed`, if it is set."""
    description = await describe_workflow(client, workflow_id, run_id)
    if description is None:
        return None
    lineage = _Lineage(description)
    if reset_run_id := description.raw_description.workflow_extended_info.reset_run_id:
        lineage.linked_run_ids.add(reset_run_id)
    async for event in client.get_workflow_handle(
        workflow_id, run_id=run_id
    ).fetch_history_events():
        if not lineage.seed:
            started = event.workflow_execution_started_event_attributes
            lineage.seed = started.original_execution_run_id
            if lineage.seed == run_id or expected_seed not in (None, lineage.seed):
                break
            lineage.linked_run_ids.add(lineage.seed)
        elif (failed := event.workflow_task_failed_event_attributes).cause == _RESET_CAUSE:
            lineage.linked_run_ids.add(failed.base_run_id)
            lineage.is_reconciled = False
        elif "result" in (details := event.marker_recorded_event_attributes.details):
            marker = from_json(details["data"].payloads[0].data)
            lineage.is_reconciled |= marker["activity_type"] == RECONCILE_ACTIVITY
    return lineage
