"""Counts sagas by task queue and name. Visibility can group by neither, so this counts rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from temporalio.client import Client, WorkflowExecution

from sagas.definitions.status import Status
from sagas.runtimes.temporal.history.listing import list_sagas
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE, STATUS_ATTRIBUTE
from sagas.runtimes.temporal.history.visibility import (
    IS_OPEN,
    OVERDUE_CONDITION,
    build_saga_query,
    get_listed_status,
    is_overdue,
    is_searchable,
    quote_string,
)
from sagas.telemetry.gauges import GaugeName

PAGE_SIZE = 1_000
TASK_QUEUE_GAUGES: tuple[GaugeName, ...] = (
    "in_flight",
    "currently_stuck",
    "currently_blocked",
    "currently_overdue",
)
NAMESPACE_GAUGES: tuple[GaugeName, ...] = ("currently_unstarted", "currently_interrupted")
_TROUBLED = build_saga_query([Status.STUCK, Status.BLOCKED], None, None, [OVERDUE_CONDITION])


class SagaKey(NamedTuple):
    task_queue: str
    saga: str


type SagaCounts = dict[SagaKey, Counter[GaugeName]]


async def count_task_queue_sagas(client: Client, task_queues: Collection[str]) -> SagaCounts:
    """Return the `TASK_QUEUE_GAUGES`. Up to `PAGE_SIZE` open sagas cost one request."""
    query = f"{SAGA_ATTRIBUTE.name} IS NOT NULL AND {IS_OPEN}"
    if all(map(is_searchable, task_queues)):
        query += f" AND TaskQueue IN ({', '.join(map(quote_string, sorted(task_queues)))})"
    counts: SagaCounts = defaultdict(Counter)
    while large_keys := await _count_rows(client, query, counts):
        # Read only the rows of `large_keys` that another gauge counts.
        conditions = list(map(_build_key_condition, large_keys))
        troubled = f"{query} AND ({' OR '.join(conditions)}) AND {_TROUBLED}"
        async for row in client.list_workflows(troubled, page_size=PAGE_SIZE):
            _add_row(counts, row)
        for key, condition in zip(large_keys, conditions, strict=True):
            result = await client.count_workflows(f"{query} AND {condition}")
            counts[key]["in_flight"] = result.count
        query = " AND ".join([query, *map(_build_key_exclusion, large_keys)])
    return {key: value for key, value in counts.items() if key.task_queue in task_queues}


async def count_namespace_sagas(client: Client) -> SagaCounts:
    """Return the `NAMESPACE_GAUGES`, which include the task queues that have no worker."""
    counts: SagaCounts = defaultdict(Counter)
    statuses = {Status.PENDING, Status.COMPENSATING, Status.BLOCKED, Status.INTERRUPTED}
    async for saga in list_sagas(client, statuses, needs_operator=True, overdue=False):
        key = SagaKey(saga.task_queue, saga.saga)
        counts[key]["currently_unstarted"] += saga.is_unstarted
        counts[key]["currently_interrupted"] += saga.status is Status.INTERRUPTED
    return dict(counts)


async def _count_rows(client: Client, query: str, counts: SagaCounts) -> list[SagaKey]:
    """Add the rows of `query` to `counts`, or return keys that take fewer requests to count."""
    rows = client.list_workflows(query, page_size=PAGE_SIZE)
    await rows.fetch_next_page()
    if rows.next_page_token:
        keys = set(map(_get_key, rows.current_page or ()))
        page_count = math.ceil((await client.count_workflows(query)).count / PAGE_SIZE)
        if page_count > len(keys) + 3 and all(is_searchable("".join(key)) for key in keys):
            return sorted(keys)
    async for row in rows:
        _add_row(counts, row)
    return []


def _add_row(counts: SagaCounts, row: WorkflowExecution) -> None:
    gauges = counts[_get_key(row)]
    gauges["in_flight"] += 1
    gauges["currently_stuck"] += row.typed_search_attributes.get(STATUS_ATTRIBUTE) == Status.STUCK
    gauges["currently_blocked"] += get_listed_status(row) is Status.BLOCKED
    gauges["currently_overdue"] += is_overdue(row)


def _get_key(row: WorkflowExecution) -> SagaKey:
    return SagaKey(row.task_queue, row.typed_search_attributes.get(SAGA_ATTRIBUTE) or "")


def _build_key_condition(key: SagaKey) -> str:
    task_queue, name = map(quote_string, key)
    return f"(TaskQueue = {task_queue} AND {SAGA_ATTRIBUTE.name} = {name})"


def _build_key_exclusion(key: SagaKey) -> str:
    task_queue, name = map(quote_string, key)
    return f"(TaskQueue != {task_queue} OR {SAGA_ATTRIBUTE.name} != {name})"
