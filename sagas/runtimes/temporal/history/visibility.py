"""Builds visibility queries for sagas, and derives a saga's status from a visibility record."""

from collections.abc import Collection
from datetime import UTC, datetime

from temporalio.client import WorkflowExecution, WorkflowExecutionStatus

from sagas.definitions.status import Status
from sagas.engine.state import derive_status
from sagas.runtimes.temporal.history.names import RECOVERY_WORKFLOW
from sagas.runtimes.temporal.history.search_attributes import (
    OVERDUE_VALUES,
    SAGA_ATTRIBUTE,
    STATUS_ATTRIBUTE,
)

_PROBLEMS = "TemporalReportedProblems"
_STATUS = STATUS_ATTRIBUTE.name
IS_OPEN = "ExecutionStatus IN ('Running', 'Paused')"
_COMPLETED = "ExecutionStatus = 'Completed'"
_OVERDUE = ", ".join(f"'{value}'" for value in OVERDUE_VALUES.values())
_OVERDUE_STATUSES = {value: status for status, value in OVERDUE_VALUES.items()}
_RUNNING = f"({IS_OPEN} AND ({_STATUS} IS NULL OR {_STATUS} IN ('RUNNING', 'RUNNING_OVERDUE')))"
OVERDUE_CONDITION = f"({IS_OPEN} AND {_STATUS} IN ({_OVERDUE}))"
"""Matches the sagas with a compensation or a roll-forward step that keeps failing and retrying."""
_STATUS_CONDITIONS = {
    Status.PENDING: _RUNNING,
    Status.RUNNING: _RUNNING,
    Status.COMPENSATING: f"({IS_OPEN} AND {_STATUS} IN ('COMPENSATING', 'COMPENSATING_OVERDUE'))",
    Status.STUCK: f"({IS_OPEN} AND {_STATUS} = 'STUCK')",
    Status.BLOCKED: f"({IS_OPEN} AND {_PROBLEMS} IS NOT NULL)",
    Status.COMPLETED: f"({_STATUS} = 'COMPLETED' OR ({_COMPLETED} AND {_STATUS} IS NULL))",
    Status.INTERRUPTED: (
        "(ExecutionStatus NOT IN ('Running', 'Paused') "
        f"AND ({_STATUS} IN ('RUNNING', 'COMPENSATING', 'STUCK', {_OVERDUE}) "
        f"OR ({_STATUS} IS NULL AND ExecutionStatus != 'Completed')))"
    ),
}
MAY_NEED_OPERATOR = (
    f"({IS_OPEN} OR {_STATUS} IN ('FAILED', 'COMPENSATION_FAILED') "
    f"OR {_STATUS_CONDITIONS[Status.INTERRUPTED]})"
)
"""Matches the closed runs that need an operator, and the runs that are indexed as open."""


def quote_string(text: str) -> str:
    """Return `text` as a string literal of a visibility query."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def is_searchable(text: str) -> bool:
    """Return whether a query can match `text`. SQL stores escape some characters twice."""
    return text.isprintable() and '"' not in text and "\\" not in text


def build_saga_query(
    statuses: Collection[Status],
    saga_name: str | None,
    started_before: datetime | None,
    extra_conditions: Collection[str] = (),
) -> str:
    """Return a query for the sagas that are in `statuses` or match one of `extra_conditions`."""
    name_condition = "IS NOT NULL"
    if saga_name and is_searchable(saga_name):
        name_condition = f"= {quote_string(saga_name)}"
    clauses = [f"{SAGA_ATTRIBUTE.name} {name_condition}", "ExecutionStatus != 'ContinuedAsNew'"]
    if len(statuses) < len(Status):
        conditions = [
            _STATUS_CONDITIONS.get(status, f"{_STATUS} = '{status}'") for status in sorted(statuses)
        ]
        conditions += extra_conditions
        clauses.append(f"({' OR '.join(dict.fromkeys(conditions))})")
    if started_before:
        clauses.append(f"StartTime < '{started_before.astimezone(UTC).isoformat()}'")
    return " AND ".join(clauses)


def has_reported_problems(execution: WorkflowExecution) -> bool:
    """Return whether the server has marked the workflow task of `execution` as failing."""
    return any(pair.key.name == _PROBLEMS for pair in execution.typed_search_attributes)


def is_overdue(execution: WorkflowExecution) -> bool:
    """Return whether `execution` matches `OVERDUE_CONDITION`."""
    value = execution.typed_search_attributes.get(STATUS_ATTRIBUTE)
    return execution.close_time is None and value in _OVERDUE_STATUSES


def get_listed_status(execution: WorkflowExecution) -> Status:
    """Return the status of `execution`. Only `pending_runs` can detect `PENDING`."""
    attributes = execution.typed_search_attributes
    is_completed = execution.status in (
        WorkflowExecutionStatus.COMPLETED,
        WorkflowExecutionStatus.CONTINUED_AS_NEW,
    )
    default = Status.COMPLETED if is_completed else Status.RUNNING
    value = attributes.get(STATUS_ATTRIBUTE) or default
    return derive_status(
        _OVERDUE_STATUSES.get(value) or Status(value),
        is_workflow_closed=execution.close_time is not None,
        is_task_failing=has_reported_problems(execution),
        is_recovery=execution.workflow_type == RECOVERY_WORKFLOW,
    )
