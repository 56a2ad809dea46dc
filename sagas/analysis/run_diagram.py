"""Renders the report of one saga run as a Mermaid flowchart."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from sagas.analysis.flowchart import BOX, HEXAGON, STADIUM, Flowchart
from sagas.definitions.report import (
    Report,
    StepReport,
    StepState,
    describe_lock_wait,
    get_forward_outcome,
)
from sagas.definitions.status import Status

_MAX_ERROR_LENGTH = 80


@dataclass(slots=True)
class _TimedNode:
    """A step, a compensation or the pivot, with its start and finish times."""

    lines: list[str]
    style: str
    started_at: datetime
    finished_at: datetime | None
    rank: float
    """Tie-breaker for nodes with equal `started_at`."""
    shape: str = BOX
    id: str = ""

    def is_before(self, successor: _TimedNode) -> bool:
        return self.finished_at is not None and self.finished_at <= successor.started_at


def render_run_diagram(report: Report) -> str:
    """Return the Mermaid source for the steps and compensations of `report`, in execution order.

    Calls that overlapped in time are rendered as parallel branches.
    """
    chart = Flowchart()
    start_id = chart.add_node(report.saga, report.id, shape=STADIUM)
    rendered_nodes: list[_TimedNode] = []
    ids_with_successor: set[str] = set()
    for node in sorted(_build_nodes(report), key=lambda node: (node.started_at, node.rank)):
        predecessors = [candidate for candidate in rendered_nodes if candidate.is_before(node)]
        direct_predecessor_ids = [
            predecessor.id
            for predecessor in predecessors
            if predecessor is predecessors[-1] or not predecessor.is_before(predecessors[-1])
        ]
        ids_with_successor.update(predecessor.id for predecessor in predecessors)
        sources = [(node_id, "") for node_id in direct_predecessor_ids or [start_id]]
        node.id = chart.add_node(*node.lines, sources=sources, shape=node.shape, style=node.style)
        rendered_nodes.append(node)
    leaf_ids = [node.id for node in rendered_nodes if node.id not in ids_with_successor]
    wait_lines = [f"waiting for {signal}" for signal in report.waiting_for]
    wait_lines += [f"waiting for {describe_lock_wait(lock)}" for lock in report.awaited_locks]
    default_style = "good" if report.status is Status.COMPLETED else ""
    chart.add_node(
        report.status.value,
        _truncate_error(report.cause),
        *wait_lines,
        sources=[(node_id, "") for node_id in leaf_ids or [start_id]],
        shape=STADIUM,
        style="bad" if report.status.needs_person else default_style,
    )
    return str(chart)


def _build_nodes(report: Report) -> Iterator[_TimedNode]:
    for step in report.steps:
        yield _build_step_node(step)
        if step.undo_started_at:
            yield _build_compensation_node(step, step.undo_started_at)
    has_pivot_step = any(step.decides and not step.error for step in report.steps)
    if (pivoted_at := report.pivoted_at) and not has_pivot_step:
        rank = max((step.call for step in report.steps if not step.past_pivot), default=0) + 0.5
        yield _TimedNode(["pivot"], "pivot", pivoted_at, pivoted_at, rank, HEXAGON)


def _build_step_node(step: StepReport) -> _TimedNode:
    outcome = get_forward_outcome(step)
    style = {"running": "", "rejected": "bad", "unknown outcome": "bad", "done": "good"}[outcome]
    name = f"pivot on {step.name}" if step.decides else step.name
    lines = [name, _format_outcome(outcome, step.attempts), _truncate_error(step.error)]
    # A step interrupted by termination has no `finished_at`, but it precedes its compensation.
    finished_at = step.finished_at or step.undo_started_at
    shape = HEXAGON if step.decides else BOX
    return _TimedNode(lines, style, step.started_at, finished_at, step.call, shape)


def _build_compensation_node(step: StepReport, started_at: datetime) -> _TimedNode:
    verb = {StepState.UNDONE: "compensated", StepState.UNDOING: "compensating"}.get(step.state)
    outcome = _format_outcome(f"{verb or 'failed to compensate'} {step.name}", step.undo_attempts)
    error = None if step.state is StepState.UNDONE else step.undo_error
    lines = [step.undo or "", outcome, _truncate_error(error)]
    finished_at = None if step.state is StepState.UNDOING else step.undo_finished_at
    # On equal timestamps, compensations sort after all steps, in reverse call order.
    return _TimedNode(
        lines, "compensation" if verb else "bad", started_at, finished_at, 1e9 - step.call
    )


def _format_outcome(outcome: str, attempt_count: int) -> str:
    return f"{outcome}, {attempt_count} attempts" if attempt_count > 1 else outcome


def _truncate_error(message: str | None) -> str:
    message = message or ""
    return message if len(message) <= _MAX_ERROR_LENGTH else message[: _MAX_ERROR_LENGTH - 1] + "…"
