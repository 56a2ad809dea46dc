"""Renders a report as the Markdown of a workflow's current details in the Temporal UI."""

from pydantic_core import to_json

from sagas.definitions.report import (
    Incident,
    Phase,
    RepairAction,
    Report,
    StepReport,
    StepState,
    is_completed_by_cancellation,
)
from sagas.definitions.shell_commands import format_operator_command
from sagas.definitions.status import Status
from sagas.runtimes.temporal.ui.markdown import format_code

_MAX_STEPS = 30
_MAX_ITEMS = 5
_HEADINGS = {
    Status.RUNNING: "Running: a failure would roll it back",
    Status.COMPENSATING: "Rolling back",
    Status.STUCK: "Stuck: it waits for an operator",
    Status.COMPLETED: "Completed: every step was applied",
    Status.COMPENSATED: "Rolled back: every step was compensated",
    Status.EXPIRED: "Expired: every step was compensated",
    Status.FAILED: "Failed after the pivot: it needs an operator",
    Status.COMPENSATION_FAILED: "Abandoned during the rollback: it needs an operator",
}
_STATE_TEMPLATES = {
    StepState.RUNNING: "running",
    StepState.DONE: "done",
    StepState.REJECTED: "**rejected**",
    StepState.IN_DOUBT: "**failed** with an unknown outcome",
    StepState.UNDOING: "being compensated by {compensation}",
    StepState.UNDONE: "**compensated** by {compensation}",
    StepState.UNDO_FAILED: "**not compensated**: {compensation} failed",
}
_REPAIR_HINTS = {
    RepairAction.RETRY: "once the fault is fixed",
    RepairAction.RESOLVE: "if it was done manually",
    RepairAction.REJECT: "if it had no effect",
    RepairAction.ABANDON: "to close the saga unfinished",
}


def render_details(report: Report, *, is_continued: bool = False) -> str:
    """`is_continued` is for a run that has closed, and whose saga continues in the next one."""
    heading = _HEADINGS.get(report.status, report.status.capitalize())
    if report.status is Status.RUNNING and report.pivoted:
        heading = "Running after the pivot: it can only roll forward"
    elif report.status is Status.RUNNING and report.committed_transactions:
        heading = "Running: its committed transactions are final"
    elif is_completed_by_cancellation(report):
        heading = "Cancelled: its committed transactions are final"
    if is_continued:
        heading = "Continued as new: the latest run has the saga's status"
    paragraphs = [f"### {heading}"]
    if report.committed_transactions:
        paragraphs.append(f"**Committed transactions:** {report.committed_transactions:,}")
    incident_causes = [f"{incident.name}: {incident.reason}" for incident in report.incidents]
    if report.cause and report.cause not in incident_causes:
        paragraphs.append(f"**Cause:** {format_code(report.cause)}")
    for signal_name in report.waiting_for[:_MAX_ITEMS]:
        paragraphs.append(f"**Waiting for** signal {format_code(signal_name)}")
    for lock in (report.locks or [])[-_MAX_ITEMS:]:
        holder = f", first held by {format_code(lock.holder)}" if lock.holder else ""
        paragraphs.append(f"**Lock** {format_code(lock.key)}: {lock.state.lower()}{holder}")
    for name, value in list(report.events.items())[-_MAX_ITEMS:]:
        paragraphs.append(f"**Event** {format_code(name)}: {format_code(to_json(value).decode())}")
    paragraphs += map(_render_incident, report.incidents[:_MAX_ITEMS])
    if report.steps or report.pivoted:
        paragraphs.append(_render_steps(report))
    if report.incidents:
        paragraphs += ["**To repair:**", _render_commands(report, report.incidents[0])]
    for repair in report.repairs[-_MAX_ITEMS:]:
        operator = format_code(repair.by) if repair.by else "An operator"
        reason = f": {format_code(repair.reason)}" if repair.reason else ""
        paragraphs.append(
            f"{operator} chose to **{repair.action}** {format_code(repair.name)}{reason}"
        )
    return "\n\n".join(paragraphs)


def _render_incident(incident: Incident) -> str:
    subject = {Phase.STEP: "step", Phase.COMPENSATION: "compensation"}.get(incident.phase, "saga")
    return f"**Stuck at** {subject} {format_code(incident.name)}: {format_code(incident.reason)}"


def _render_commands(report: Report, incident: Incident) -> str:
    needs_call = len(report.incidents) > 1 and incident.call is not None
    options = ["--call", str(incident.call)] if needs_call else []
    return "\n".join(
        f"- {format_code(format_operator_command(action, report.id, *options))} "
        f"{_REPAIR_HINTS[action]}"
        for action in incident.actions
    )


def _render_steps(report: Report) -> str:
    """Return a list, because the UI renders a table without padding between cells."""
    # For a long saga, keep the failed or unfinished calls, then the latest ones.
    steps = sorted(report.steps, key=lambda step: (_is_noteworthy(step), step.call))[-_MAX_STEPS:]
    steps.sort(key=lambda step: step.call)
    lines = list(map(_render_step, steps))
    if report.pivoted:
        # Each independent transaction has a pivot. Only the last one is displayed.
        index = max((i for i, step in enumerate(steps, 1) if not step.past_pivot), default=0)
        lines.insert(index, "**The pivot was passed**: no step is compensated after it")
    if omitted_count := len(report.steps) - len(steps):
        lines.append(f"{omitted_count:,} more are omitted; `sagas show` lists them all")
    return "\n".join(f"- {line}" for line in lines)


def _is_noteworthy(step: StepReport) -> bool:
    return bool(step.error) or step.state not in (StepState.DONE, StepState.UNDONE)


def _render_step(step: StepReport) -> str:
    name = format_code(step.name) + (", the pivot" if step.decides else "")
    if step.child:
        name += f", child {format_code(step.child)}"
    name += f", confirms step {step.confirms}" if step.confirms else ""
    compensation = format_code(step.undo or "its compensation")
    state = _STATE_TEMPLATES[step.state].format(compensation=compensation)
    if (attempts := step.undo_attempts if step.undo_started_at else step.attempts) > 1:
        state += f" ({attempts:,} attempts)"
    error = step.undo_error if step.state is StepState.UNDO_FAILED else step.error
    return f"Step {step.call} {name}: {state}" + (f" {format_code(error)}" if error else "")
