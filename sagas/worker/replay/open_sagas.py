"""Selects the open workflows to replay, and fetches their histories from the server."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import batched

from temporalio.client import Client, WorkflowExecution, WorkflowHistory
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import NeedsCodec, NotFound
from sagas.definitions.registry import Registry
from sagas.definitions.report import Phase
from sagas.engine.events import CallStarted
from sagas.runtimes.temporal.history.names import (
    FORMAT_MEMO_KEY,
    OPTIONS_MEMO_KEY,
    RECORD_MEMO_KEY,
    RECOVERY_WORKFLOW,
    RESERVED_PREFIX,
)
from sagas.runtimes.temporal.history.reader import fetch_run_history
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.search_attributes import SAGA_ATTRIBUTE, has_search_attributes
from sagas.runtimes.temporal.history.versions import get_pinned_version
from sagas.runtimes.temporal.history.visibility import IS_OPEN, quote_string
from sagas.worker.replay.results import ReplaySummary

_CONCURRENT_REQUESTS = 8
"""Also the number of histories in memory, each of up to 50 MB."""
_SAGA_MEMO_KEYS = (FORMAT_MEMO_KEY, OPTIONS_MEMO_KEY, RECORD_MEMO_KEY)


def is_internal_workflow(workflow_type: str) -> bool:
    """Return whether `workflow_type` runs no application code, so no deploy can block it."""
    return workflow_type.startswith(RESERVED_PREFIX) and workflow_type != RECOVERY_WORKFLOW


async def select_open_executions(
    client: Client,
    registry: Registry,
    workflow_names: Collection[str | None],
    task_queues: Collection[str],
    build_ids: Collection[str],
    summary: ReplaySummary,
) -> list[WorkflowExecution]:
    """Return the open executions to replay, and count the others in `summary`.

    An execution is selected if its name is in `workflow_names`, or if it is a saga or a recovery
    on a served task queue. The served task queues are `task_queues` if any are given. Otherwise
    they are those that `registry` declares and those where one of `workflow_names` is open. The
    name `None` is a dynamic workflow, which serves every workflow type on those task queues.
    A pinned execution is selected only if its build id is in `build_ids`.
    """
    declared_queues = {saga.settings.task_queue for saga in registry.sagas.values()}
    static_names = {name for name in workflow_names if name is not None}
    query = await _build_query(client, static_names, task_queues, declared_queues)
    executions = [
        execution
        async for execution in client.list_workflows(query)
        if not is_internal_workflow(execution.workflow_type)
    ]
    served_queues = set(task_queues) or declared_queues | {
        execution.task_queue for execution in executions if execution.workflow_type in static_names
    }
    groups: defaultdict[tuple[str, str], list[WorkflowExecution]] = defaultdict(list)
    for execution in executions:
        name = execution.typed_search_attributes.get(SAGA_ATTRIBUTE) or execution.workflow_type
        groups[name, execution.task_queue].append(execution)
    # The new name of a renamed saga has no open run.
    may_have_renamed = bool(set(workflow_names) - {name for name, _ in groups})
    selected_executions = []
    for (name, task_queue), group in groups.items():
        is_served = task_queue in served_queues
        is_selected = name in static_names or (
            is_served and (None in workflow_names or await _contains_saga(client, group))
        )
        if not is_selected:
            summary.skipped[name, task_queue] += len(group)
            is_candidate = may_have_renamed and not is_served
            if not (is_candidate and await _uses_steps(client, group, registry)):
                continue
        async for execution, description in _fetch_for_each(
            group, lambda execution: describe_workflow(client, execution.id, execution.run_id)
        ):
            version = description and get_pinned_version(description)
            if version and version.build_id not in build_ids:
                summary.pinned[name, version.deployment_name, version.build_id] += 1
            elif not is_selected:
                summary.unchecked[name, task_queue] += 1
            else:
                if name in registry.sagas and not task_queues and task_queue not in declared_queues:
                    summary.unpolled[name, task_queue] += 1
                selected_executions.append(execution)
    return selected_executions


async def _contains_saga(client: Client, group: list[WorkflowExecution]) -> bool:
    """Return whether the workflows in `group`, which have one name, are sagas."""
    if any(
        execution.typed_search_attributes.get(SAGA_ATTRIBUTE)
        or execution.workflow_type == RECOVERY_WORKFLOW
        or any(key in execution.raw_info.memo.fields for key in _SAGA_MEMO_KEYS)
        for execution in group
    ):
        return True
    # A saga has no search attribute if the namespace did not have it when the saga started.
    try:
        return bool(await _fetch_step_names(client, group))
    except NeedsCodec:
        return True  # The replay reports it as unreadable.


async def _uses_steps(client: Client, group: list[WorkflowExecution], registry: Registry) -> bool:
    """Return whether `group` has called only steps of `registry`, as a renamed saga has."""
    try:
        step_names = await _fetch_step_names(client, group)
    except RPCError:
        raise
    except Exception:  # Another service has another codec, and this one may raise any exception.
        return False
    return bool(step_names) and step_names <= {step.name for step in registry.steps.values()}


async def _fetch_step_names(client: Client, group: list[WorkflowExecution]) -> set[str]:
    """Return the names of the steps that the oldest existing workflow in `group` has called."""
    for execution in sorted(group, key=lambda execution: execution.start_time):
        try:
            history = await fetch_run_history(client, execution.id, execution.run_id)
        except NotFound:
            continue
        calls = [event for event in history.events if isinstance(event, CallStarted)]
        return {call.name for call in calls if call.phase is Phase.STEP}
    return set()


async def fetch_histories(
    client: Client, executions: Sequence[WorkflowExecution]
) -> AsyncIterator[WorkflowHistory]:
    """Yield the history of each of `executions` that still exists, in order."""
    async for _, history in _fetch_for_each(executions, partial(_fetch_history, client)):
        if history:
            yield history


async def _fetch_for_each[T](
    executions: Sequence[WorkflowExecution], fetch: Callable[[WorkflowExecution], Awaitable[T]]
) -> AsyncIterator[tuple[WorkflowExecution, T]]:
    for batch in batched(executions, _CONCURRENT_REQUESTS, strict=False):
        for pair in zip(batch, await asyncio.gather(*map(fetch, batch)), strict=True):
            yield pair


async def _fetch_history(client: Client, execution: WorkflowExecution) -> WorkflowHistory | None:
    """Return the history of `execution`, or `None` if it was deleted after it was listed."""
    handle = client.get_workflow_handle(execution.id, run_id=execution.run_id)
    try:
        return await handle.fetch_history()
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        return None


async def _build_query(
    client: Client,
    workflow_names: Collection[str],
    task_queues: Collection[str],
    declared_queues: Collection[str],
) -> str:
    clauses = _build_in_clauses("TaskQueue", task_queues or declared_queues)
    if not task_queues:
        clauses += _build_in_clauses("WorkflowType", workflow_names)
        clauses += (
            [f"{SAGA_ATTRIBUTE.name} IS NOT NULL"] if await has_search_attributes(client) else []
        )
    return f"{IS_OPEN} AND ({' OR '.join(clauses)})" if clauses else IS_OPEN


def _build_in_clauses(attribute: str, values: Collection[str]) -> list[str]:
    """Return one `IN` clause for `attribute`, or no clause if `values` is empty."""
    return [f"{attribute} IN ({', '.join(map(quote_string, sorted(values)))})"] if values else []
