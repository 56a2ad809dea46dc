"""Derives the list of sagas from the rows of Temporal's visibility store."""

from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import batched

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import Unreachable
from sagas.definitions.saga_ids import get_recovered_run_id, get_recovered_saga_id, get_recovery_id
from sagas.definitions.status import Status
from sagas.runtimes.temporal.history.names import RECOVERY_WORKFLOW, get_acknowledgement_id
from sagas.runtimes.temporal.history.pending_runs import (
    PendingRunDetector,
    build_unstarted_condition,
    is_past_start_threshold,
)
from sagas.runtimes.temporal.history.runs import (
    describe_workflow,
    fetch_reset_group,
    list_runs,
)
from sagas.runtimes.temporal.history.search_attributes import (
    OVERDUE_VALUES,
    SAGA_ATTRIBUTE,
    format_registration_command,
    has_search_attributes,
)
from sagas.runtimes.temporal.history.visibility import (
    OVERDUE_CONDITION,
    build_saga_query,
    get_listed_status,
    is_overdue,
    is_searchable,
    quote_string,
)

_SAGAS_PER_QUERY = 100
_MAX_PAGE_SIZE = 1_000
_NEEDS_OPERATOR = {status for status in Status if status.needs_person}


@dataclass(frozen=True, slots=True)
class SagaEntry:
    """A saga as the visibility store has it."""

    id: str
    """The saga id."""
    saga: str
    """The saga's name."""
    status: Status
    """The saga's status."""
    started_at: datetime
    """When the workflow started."""
    closed_at: datetime | None
    """When the workflow closed, if it has."""
    task_queue: str
    """The workflow's task queue."""
    earlier_run_id: str | None = None
    """The run id, if this is an unresolved run of an id that has since started another run."""
    acknowledged: bool = False
    """Whether an operator has acknowledged the closed saga as corrected manually."""
    is_unstarted: bool = False
    """Whether no worker has started the saga, or its recovery, two minutes after it was due."""
    is_overdue: bool = False
    """Whether a compensation or a roll-forward step has been failing for minutes, and retries."""

    @property
    def needs_person(self) -> bool:
        """Whether the saga needs an operator, because of its status or of one of the above."""
        is_unresolved = self.status.needs_person and not self.acknowledged
        return is_unresolved or self.is_unstarted or self.is_overdue


async def list_sagas(
    client: Client,
    statuses: Collection[Status],
    *,
    saga_name: str | None = None,
    needs_operator: bool | None = None,
    overdue: bool | None = None,
    start_cutoff: datetime | None = None,
    page_size: int = _MAX_PAGE_SIZE,
) -> AsyncIterator[SagaEntry]:
    """Yield the entries that match every filter, as `find` describes."""
    queried_statuses, extra_conditions = set(statuses), []
    if needs_operator or overdue:
        # These two conditions select sagas that need an operator although their status does not.
        queried_statuses = set() if overdue else queried_statuses & _NEEDS_OPERATOR
        if overdue is not False and OVERDUE_VALUES.keys() & statuses:
            extra_conditions.append(OVERDUE_CONDITION)
        if not overdue and {Status.PENDING, Status.COMPENSATING} & set(statuses):
            extra_conditions.append(build_unstarted_condition())
    elif needs_operator is not None:
        queried_statuses -= {status for status in _NEEDS_OPERATOR if status.is_open}
    if not queried_statuses and not extra_conditions:
        return
    query = build_saga_query(queried_statuses, saga_name, start_cutoff, extra_conditions)
    resolver, detector = _ClosedRunResolver(client), PendingRunDetector(client)
    open_ids: set[str] = set()
    closed_ids: set[str] = set()
    open_statuses: set[tuple[str, Status]] = set()
    async for page in _fetch_pages(client, query, page_size):
        resolved = await resolver.resolve_page(page)
        pending_run_ids = await detector.find_pending_runs(page)
        for row in page:
            saga_id = _get_saga_id(row)
            if row.close_time is None:
                open_ids.add(saga_id)
                entries = [_build_open_entry(row, is_pending=row.run_id in pending_run_ids)]
                # The recoveries of a saga's stored pages run beside it, and repeat its status.
                if (saga_id, entries[0].status) in open_statuses:
                    continue
                open_statuses.add((saga_id, entries[0].status))
            elif saga_id in closed_ids:
                continue
            else:
                closed_ids.add(saga_id)
                entries = resolved.get(saga_id, [] if saga_id in open_ids else [_build_entry(row)])
            for entry in entries:
                is_old_enough = start_cutoff is None or entry.started_at < start_cutoff
                is_selected = entry.status in statuses and needs_operator in (
                    None,
                    entry.needs_person,
                )
                is_selected &= overdue in (None, entry.is_overdue)
                if is_selected and saga_name in (None, entry.saga) and is_old_enough:
                    yield entry


class _ClosedRunResolver:
    """Determines the closed entries of the ids whose status depends on more than one row.

    The search attributes of a closed run cannot change, so a later run, a reset and a recovery
    are separate rows.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._flagged_ids: set[str] | None = None
        """The ids that have a row that needs an operator."""

    async def resolve_page(self, page: list[WorkflowExecution]) -> dict[str, list[SagaEntry]]:
        """Return the entries by saga id. An id is omitted if its row alone is its entry."""
        rows = [row for row in page if row.close_time and await self._is_flagged(row)]
        entries: dict[str, list[SagaEntry]] = {}
        for batch in batched(rows, _SAGAS_PER_QUERY, strict=False):
            runs_by_id = await self._list_related_runs(batch)
            for row in batch:
                if (saga_id := _get_saga_id(row)) not in entries:
                    entries[saga_id] = await self._resolve_id(row, runs_by_id)
        return entries

    async def _is_flagged(self, row: WorkflowExecution) -> bool:
        if row.workflow_type == RECOVERY_WORKFLOW or get_listed_status(row).needs_person:
            return True
        if self._flagged_ids is None:
            query = build_saga_query(_NEEDS_OPERATOR, None, None)
            # The recovery of a completed saga replaces its status, too.
            query = f"({query}) OR WorkflowType = '{RECOVERY_WORKFLOW}'"
            pages = _fetch_pages(self._client, query, _MAX_PAGE_SIZE)
            self._flagged_ids = {_get_saga_id(run) async for page in pages for run in page}
        return row.id in self._flagged_ids

    async def _list_related_runs(
        self, rows: Iterable[WorkflowExecution]
    ) -> dict[str, list[WorkflowExecution]]:
        """Return the runs of the sagas in `rows` and of those rows' exits, by workflow id."""
        runs_by_id: dict[str, list[WorkflowExecution]] = {}
        for row in rows:
            saga_id, run_id = _get_saga_id(row), _get_saga_run_id(row)
            runs_by_id[saga_id] = []
            runs_by_id[get_recovery_id(saga_id, run_id)] = []
            runs_by_id[get_acknowledgement_id(saga_id, run_id)] = []
        query = f"WorkflowId IN ({', '.join(map(quote_string, runs_by_id))})"
        async for run in self._client.list_workflows(query):
            runs_by_id.setdefault(run.id, []).append(run)
        for id in runs_by_id:
            if not is_searchable(id):
                runs_by_id[id] = await list_runs(self._client, id)
        return runs_by_id

    async def _resolve_id(
        self, row: WorkflowExecution, runs_by_id: dict[str, list[WorkflowExecution]]
    ) -> list[SagaEntry]:
        saga_id = _get_saga_id(row)
        runs = sorted(runs_by_id[saga_id], key=lambda run: run.start_time, reverse=True)
        if not runs:  # The saga's run was deleted, and its recovery was not.
            return [await self._build_closed_entry(row, runs_by_id)]
        entries: dict[str, SagaEntry] = {}
        replaced_run_ids: set[str] = set()
        for run in runs:
            saga_name = run.typed_search_attributes.get(SAGA_ATTRIBUTE)
            is_flagged = run.close_time is not None and get_listed_status(run).needs_person
            if not saga_name or run.run_id in replaced_run_ids:
                continue
            current = run
            if is_flagged and run is not runs[0]:
                group = await fetch_reset_group(self._client, saga_id, run.run_id)
                if group is None:
                    continue
                current = group.current
                replaced_run_ids |= {member.run_id for member in group.runs}
            elif run is not runs[0]:
                continue
            last_run = await self._find_last_run(current, runs_by_id)
            entry = await self._build_closed_entry(last_run, runs_by_id, saga_name)
            if current.run_id == runs[0].run_id:
                entries[current.run_id] = entry
            elif entry.needs_person or entry.status.is_open:
                entries[current.run_id] = replace(entry, earlier_run_id=current.run_id)
        has_earlier_run = any(entry.earlier_run_id for entry in entries.values())
        return [
            entry
            for entry in entries.values()
            # An open run has its own row.
            if entry.closed_at and (entry.needs_person or not has_earlier_run)
        ]

    async def _build_closed_entry(
        self,
        row: WorkflowExecution,
        runs_by_id: dict[str, list[WorkflowExecution]],
        saga_name: str | None = None,
    ) -> SagaEntry:
        entry = _build_entry(row, name=saga_name)
        if entry.closed_at is None or not entry.status.needs_person:
            return entry
        workflow_id = get_acknowledgement_id(entry.id, _get_saga_run_id(row))
        if workflow_id in runs_by_id:
            return replace(entry, acknowledged=bool(runs_by_id[workflow_id]))
        return replace(entry, acknowledged=bool(await describe_workflow(self._client, workflow_id)))

    async def _find_last_run(
        self, run: WorkflowExecution, runs_by_id: dict[str, list[WorkflowExecution]]
    ) -> WorkflowExecution:
        """Return the latest recovery of `run`, or else `run`."""
        status = get_listed_status(run)
        if run.close_time is None or not (status.needs_person or status is Status.COMPLETED):
            return run
        recovery_id = get_recovery_id(run.id, run.run_id)
        if recovery_id in runs_by_id:
            return max(runs_by_id[recovery_id], key=lambda run: run.start_time, default=run)
        return await describe_workflow(self._client, recovery_id) or run


def _get_saga_id(row: WorkflowExecution) -> str:
    return get_recovered_saga_id(row.id) if row.workflow_type == RECOVERY_WORKFLOW else row.id


def _get_saga_run_id(row: WorkflowExecution) -> str:
    return get_recovered_run_id(row.id) if row.workflow_type == RECOVERY_WORKFLOW else row.run_id


def _build_open_entry(row: WorkflowExecution, *, is_pending: bool) -> SagaEntry:
    entry = _build_entry(row)
    if not is_pending:
        return entry
    # A recovery is `COMPENSATING`, and a saga with an unknown name becomes `BLOCKED`.
    status = Status.PENDING if entry.status is Status.RUNNING else entry.status
    return replace(entry, status=status, is_unstarted=is_past_start_threshold(row))


def _build_entry(row: WorkflowExecution, name: str | None = None) -> SagaEntry:
    status = get_listed_status(row)
    return SagaEntry(
        _get_saga_id(row),
        name or row.typed_search_attributes.get(SAGA_ATTRIBUTE) or row.workflow_type,
        status,
        row.start_time,
        row.close_time,
        row.task_queue,
        is_overdue=status in OVERDUE_VALUES and is_overdue(row),
    )


async def _fetch_pages(
    client: Client, query: str, page_size: int
) -> AsyncIterator[list[WorkflowExecution]]:
    iterator = client.list_workflows(query, page_size=page_size)
    while True:
        try:
            await iterator.fetch_next_page()
        except RPCError as error:
            is_invalid_query = error.status is RPCStatusCode.INVALID_ARGUMENT
            if is_invalid_query and not await has_search_attributes(client):
                raise Unreachable(
                    f"namespace {client.namespace!r} lacks the search attributes that list sagas; "
                    f"start a worker, or add them: {format_registration_command(client)}"
                ) from None
            raise
        yield list(iterator.current_page or ())
        if not iterator.next_page_token:
            return
