"""The summaries of workflows, activities and timers in the Temporal UI.

A step before the pivot has no summary: its name is enough, and each summary costs CPU time.
"""

import inspect
import json
from functools import cache
from typing import Any

from temporalio import workflow

from sagas.definitions.report import Phase
from sagas.definitions.saga import SagaDefinition
from sagas.engine.events import IncidentOpened
from sagas.engine.execution import SagaExecution
from sagas.engine.lifecycle import SagaResult
from sagas.engine.runtime import Request
from sagas.runtimes.temporal.ui.markdown import escape_markdown

type DisplayOptions = dict[str, Any]

# Temporal documents a limit of 200 bytes. The remainder is for the payload's metadata.
_MAX_SUMMARY_BYTES = 160
_ELLIPSIS = "…"
_ACCEPTS_EVENT_GROUPS = "event_groups" in inspect.signature(workflow.start_activity).parameters


def get_workflow_display_options(saga: SagaDefinition[..., Any]) -> DisplayOptions:
    """Return keyword arguments for `Client.start_workflow`."""
    return {"static_summary": _summarize_docstring(saga.__doc__)} if saga.__doc__ else {}


def get_activity_display_options(execution: SagaExecution, request: Request) -> DisplayOptions:
    """Return keyword arguments for `workflow.start_activity` or `start_local_activity`."""
    call = request.event
    if call.phase is Phase.STEP:
        if call.confirms:
            return {"summary": f"confirms step {call.confirms}"}
        if call.is_pivot_step:
            return {"summary": "the pivot"}
        return {"summary": "after the pivot"} if execution.is_pivoted else {}
    if not call.call_number:
        return {"summary": "the dead letter"}
    step = getattr(request.definition, "step", None)
    summary = f"compensates step {call.call_number}" + (f", {step.name}" if step else "")
    cause = execution.state.cause
    if cause is None:
        return {"summary": _truncate_summary(summary)}
    return {
        "summary": _truncate_summary(f"{summary}, after {cause.type}"),
        **_get_event_group_options(_truncate_summary(f"Rollback after {cause.type}")),
    }


def _get_event_group_options(label: str) -> DisplayOptions:
    """Event groups are experimental in the SDK, so a rollback runs without one on any error."""
    try:
        group = workflow.create_event_group("rollback", label=label)
    except Exception:
        return {}
    return {"event_groups": [group]} if _ACCEPTS_EVENT_GROUPS else {}


def get_child_display_options(request: Request) -> DisplayOptions:
    """Return keyword arguments for `workflow.start_child_workflow`."""
    call = request.event
    if call.phase is Phase.COMPENSATION:
        subject = escape_markdown(call.child_id or "earlier steps")
        return {"static_summary": _truncate_summary(f"compensates {subject}")}
    if call.confirms:
        return {"static_summary": "confirms earlier steps"}
    saga = getattr(request.definition, "saga", None)
    return get_workflow_display_options(saga) if saga else {}


def format_incident_summary(incident: IncidentOpened) -> str:
    cause = f" after {incident.cause.type}" if incident.cause else ""
    return _truncate_summary(f"STUCK at {incident.name}{cause}: waits for an operator")


def format_failure_message(result: SagaResult, *, has_codec: bool) -> str:
    """Return the workflow's failure message. It bypasses codecs, so with one it has no values."""
    assert result.cause
    cause = result.cause.type if has_codec else str(result.cause)
    needs_operator = result.status.needs_person
    outcome = "the saga needs an operator" if needs_operator else "every step was compensated"
    return f"{cause} ({result.status}: {outcome})"


@cache
def _summarize_docstring(docstring: str) -> str | None:
    return _truncate_summary(escape_markdown(docstring.strip().partition("\n")[0])) or None


def _truncate_summary(summary: str) -> str:
    """Limit the size of `summary` as ASCII-escaped JSON, which the SDK's default converter uses."""
    if len(json.dumps(summary)) <= _MAX_SUMMARY_BYTES:
        return summary
    prefix = summary[:_MAX_SUMMARY_BYTES]
    while len(json.dumps(prefix + _ELLIPSIS)) > _MAX_SUMMARY_BYTES:
        prefix = prefix[:-1]
    return prefix + _ELLIPSIS
