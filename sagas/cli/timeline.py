"""Rendering of a saga's status and its chronological timeline for the terminal."""

from dataclasses import dataclass
from datetime import UTC, datetime

from sagas.cli.diagnosis import Diagnosis
from sagas.cli.formatting import (
    format_count,
    format_duration,
    format_elapsed_time,
    format_value,
    get_status_style,
)
from sagas.cli.output import Line, Segment, build_line
from sagas.definitions.report import (
    LockState,
    Phase,
    Repair,
    Report,
    StepReport,
    StepState,
    get_forward_outcome,
    list_unconfirmed_steps,
)
from sagas.definitions.saga_ids import get_recovered_saga_id
from sagas.definitions.status import Status

_MAX_NAME_WIDTH = 32
_MAX_INPUT_LENGTH = 500
_MAX_STEP_VALUE_LENGTH = 200


@dataclass(frozen=True)
class _Row:
    timestamp: datetime
    symbol: Segment
    call_number: int | None
    name: str
    outcome: Segment
    detail: str = ""
    values: tuple[tuple[str, str], ...] = ()
    """The label and the text of each line below the row."""


def render_diagnosis(diagnosis: Diagnosis) -> list[Line]:
    """Render the output of `sagas show`: its non-empty sections, separated by blank lines."""
    sections = [
        _render_header(diagnosis),
        render_timeline(diagnosis.report),
        _render_open_items(diagnosis),
        _render_suggestions(diagnosis),
    ]
    return [line for section in sections if section for line in (build_line(), *section)][1:]


def render_title(report: Report) -> Line:
    """Render the id, saga name and status of `report` on one line."""
    status = (report.status, get_status_style(report.status))
    return build_line((report.id, "bold"), "  ", report.saga, "  ", status)


def render_timeline(report: Report) -> list[Line]:
    """Render a line for each step, compensation and repair of `report`, and for its pivot."""
    # The sort is stable, so rows with equal timestamps keep this order.
    timeline = [_build_repair_row(repair) for repair in report.repairs]
    timeline += [_build_step_row(step) for step in report.steps if not step.past_pivot]
    if report.pivoted_at:
        timeline.append(
            _Row(report.pivoted_at, ("◆", "magenta"), None, "pivot", ("passed", "magenta"))
        )
    timeline += [_build_step_row(step) for step in report.steps if step.past_pivot]
    timeline += [
        _build_compensation_row(step) for step in reversed(report.steps) if step.undo_started_at
    ]
    timeline.sort(key=lambda row: row.timestamp)
    name_width = min(max((len(row.name) for row in timeline), default=0), _MAX_NAME_WIDTH)
    call_width = len(str(len(report.steps)))

    def render_row(row: _Row) -> Line:
        offset = row.timestamp - (report.started_at or row.timestamp)
        return build_line(
            (f"{'+' + format_duration(offset.total_seconds()):>8}", "dim"),
            "  ",
            row.symbol,
            (f" {row.call_number or '':>{call_width}} ", "dim"),
            f"{row.name:<{name_width}}  ",
            row.outcome,
            f"  {row.detail}" if row.detail else "",
        )

    lines, indent = [], " " * (call_width + 15)
    for row in timeline:
        lines.append(render_row(row))
        lines += [build_line((f"{indent}{label:<8}", "dim"), text) for label, text in row.values]
    return lines


def render_field(label: str, text: str, label_style: str = "bold") -> Line:
    return build_line((f"{label:<9}", label_style), text)


def _build_step_row(step: StepReport) -> _Row:
    symbol, label, style = {
        "running": ("…", "running", "cyan"),
        "rejected": ("✗", "rejected", "yellow"),
        "unknown outcome": ("?", "unknown outcome", "red"),
        "done": ("✓", "done", "green"),
    }[get_forward_outcome(step)]
    detail = _format_detail(step.started_at, step.finished_at, step.attempts, step.error)
    values = [("args", _format_arguments(step.args, _MAX_STEP_VALUE_LENGTH))] if step.args else []
    if step.child:
        values.insert(0, ("child", step.child))
    if step.result is not None:
        values.append(("result", format_value(step.result, _MAX_STEP_VALUE_LENGTH)))
    outcome = (f"{label}, confirms call {step.confirms}" if step.confirms else label, style)
    return _Row(step.started_at, (symbol, style), step.call, step.name, outcome, detail, (*values,))


def _format_arguments(args: list[object], max_length: int) -> str:
    return ", ".join(format_value(argument, max_length) for argument in args)


def _build_compensation_row(step: StepReport) -> _Row:
    assert step.undo_started_at
    symbol, label, style = {
        StepState.UNDONE: ("↩", "compensated", "yellow"),
        StepState.UNDO_FAILED: ("✗", "failed to compensate", "red"),
    }.get(step.state, ("…", "compensating", "cyan"))
    finished_at = None if step.state is StepState.UNDOING else step.undo_finished_at
    error = None if step.state is StepState.UNDONE else step.undo_error
    detail = _format_detail(step.undo_started_at, finished_at, step.undo_attempts, error)
    outcome = (f"{label} {step.name}", style)
    return _Row(step.undo_started_at, (symbol, style), step.call, step.undo or "", outcome, detail)


def _build_repair_row(repair: Repair) -> _Row:
    detail = ": ".join(filter(None, [f"by {repair.by}", repair.reason]))
    return _Row(repair.at, ("●", "blue"), repair.call, repair.name, (repair.action, "blue"), detail)


def _format_detail(
    started_at: datetime, finished_at: datetime | None, attempt_count: int, error: str | None
) -> str:
    statistics = []
    if finished_at:
        statistics.append(format_duration((finished_at - started_at).total_seconds()))
    if attempt_count > 1:
        statistics.append(format_count(attempt_count, "attempt"))
    return "  ".join(filter(None, [", ".join(statistics), error]))


def _render_header(diagnosis: Diagnosis) -> list[Line]:
    report = diagnosis.report
    lines = [render_title(report)]
    if started_at := report.started_at:
        timing = f"{started_at:%Y-%m-%d %H:%M:%S} UTC, {format_elapsed_time(started_at)} ago"
        if report.closed_at:
            duration = report.closed_at - started_at
            timing += f"; closed after {format_duration(duration.total_seconds())}"
        lines.append(render_field("Started", timing))
    if report.input:
        lines.append(render_field("Input", _format_arguments(report.input, _MAX_INPUT_LENGTH)))
    if count := report.committed_transactions:
        lines.append(render_field("Final", format_count(count, "committed transaction")))
    if report.cause:
        lines.append(render_field("Cause", report.cause))
    for name, value in report.events.items():
        text = format_value(value, _MAX_STEP_VALUE_LENGTH)
        lines.append(render_field("Event", f"{name} = {text}"))
    if diagnosis.url:
        lines.append(render_field("UI", diagnosis.url))
    return lines


def _render_open_items(diagnosis: Diagnosis) -> list[Line]:
    """Render the open incidents, the blockers and the pending compensations of `diagnosis`."""
    report, lines = diagnosis.report, []
    steps_by_call = {step.call: step for step in report.steps}
    for incident in [*report.incidents, *diagnosis.retrying_calls]:
        call_suffix = f" (call {incident.call})" if incident.call else ""
        elapsed_time = format_elapsed_time(incident.since)
        text = f"{incident.name}{call_suffix}, for {elapsed_time}: {incident.reason}"
        label = "Stuck" if incident in report.incidents else "Failing"
        lines.append(render_field(label, text, "bold red"))
        if incident.child:  # The idempotency key is that of a call of the descendant.
            is_recovery = incident.child.startswith("recover:") and incident.child.count(":") > 1
            child_id = get_recovered_saga_id(incident.child) if is_recovery else incident.child
            if child_id != report.id:
                lines.append(render_field("", f"In child saga {child_id}"))
        elif incident.call and incident.phase is Phase.STEP:
            prefix = "The outcome is unknown. " if incident.in_doubt else ""
            idempotency_key = steps_by_call[incident.call].key
            lines.append(render_field("", f"{prefix}Idempotency key: {idempotency_key}"))
        if incident.result_type:
            lines.append(render_field("", f"`resolve --result` takes {incident.result_type}"))
    for attempt in diagnosis.next_attempts:
        call_suffix = f" (call {attempt.call})" if attempt.call else ""
        delay = format_duration((attempt.at - datetime.now(UTC)).total_seconds())
        text = f"next attempt at {attempt.at:%Y-%m-%d %H:%M:%S} UTC, in {delay}"
        lines.append(render_field("Retry", f"{attempt.name}{call_suffix}: {text}"))
    held_locks = [lock for lock in report.locks or () if lock.state is LockState.HELD]
    lines += [render_field("Lock", f"holds {lock.key!r}") for lock in held_locks]
    lines += [render_field("Blocker", blocker, "bold red") for blocker in diagnosis.blockers]
    if report.status is not Status.RUNNING:
        may_roll_forward = report.undecided or any(
            incident.phase is not Phase.COMPENSATION for incident in report.incidents
        )
        condition = ", if the saga rolls back" if may_roll_forward else ""
        lines += [
            render_field(
                "Pending",
                f"{step.undo}, to compensate {step.name} (idempotency key {step.key}){condition}",
            )
            for step in report.owed
        ]
    if report.pivoted:
        lines += [
            render_field(
                "Pending", f"{step.confirmation}, to confirm {step.name} (call {step.call})"
            )
            for step in list_unconfirmed_steps(report)
        ]
    return lines


def _render_suggestions(diagnosis: Diagnosis) -> list[Line]:
    lines = []
    for suggestion in diagnosis.suggestions:
        lines += [build_line(f"{suggestion.when}:"), build_line("  ", (suggestion.command, "cyan"))]
    return lines
