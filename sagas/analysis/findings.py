"""Derives the findings of `sagas check` from a flow."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from sagas.analysis.flow import (
    ChildCall,
    DiagnosticNode,
    ExceptHandler,
    Flow,
    Jump,
    OpaqueCall,
    Pivot,
    PivotPosition,
    RawCommand,
    SourceLocation,
    StepCall,
    Try,
    walk_child_calls,
    walk_nodes,
)
from sagas.analysis.pivot_analysis import RAISING_KEYWORDS, is_step_error_handler
from sagas.definitions.errors import Rejected
from sagas.definitions.saga import SagaStep
from sagas.definitions.step_policy import (
    get_confirmation_error,
    get_missing_compensation_error,
    get_raw_command_error,
)

type Severity = Literal["error", "warning"]

MISSING_COMPENSATION = "missing-compensation"


@dataclass(frozen=True, slots=True, order=True)
class Finding:
    """A problem in source code. The field names are the keys of `sagas check --json`."""

    file: str
    line: int
    code: str
    problem: str
    fix: str
    severity: Severity = "error"


def build_finding(
    location: SourceLocation, code: str, problem: str, fix: str, severity: Severity = "error"
) -> Finding:
    return Finding(location.file, location.line, code, problem, fix, severity)


def collect_findings(flow: Flow) -> set[Finding]:
    """Return the findings of `flow` and of the child sagas that it runs."""
    nodes = list(walk_nodes(flow, *(call.child_body for call in walk_child_calls(flow))))
    try_nodes = [node for node in nodes if isinstance(node, Try) and node.pivot_position]
    findings = set(_find_dead_handlers(try_nodes))
    for node in nodes:
        match node:
            case DiagnosticNode():
                findings.add(build_finding(node.location, node.code, node.problem, node.fix))
            case ChildCall(pivot_position=PivotPosition.BEFORE, is_pivot_step=False):
                findings.update(_check_child_pivot(node))
            case Jump(is_forbidden=True):
                problem = "continue_as_new() is in a savepoint or a nested saga"
                fix = "move it to the body of the outermost saga, or use run_child()"
                findings.add(build_finding(node.location, "misplaced-continue", problem, fix))
            case StepCall(
                pivot_position=PivotPosition.BEFORE, is_pivot_step=False, is_exact=True
            ) if message := get_confirmation_error(node.step):
                problem, _, fix = message.rpartition("; ")
                findings.add(build_finding(node.location, MISSING_COMPENSATION, problem, fix))
            case StepCall(
                pivot_position=PivotPosition.BEFORE,
                is_pivot_step=False,
                is_exact=True,
                policy="enforce" | "warn",
            ):
                if message := get_missing_compensation_error(node.step):
                    findings.add(_build_policy_finding(node, MISSING_COMPENSATION, message))
            case RawCommand(pivot_position=PivotPosition.BEFORE, policy="enforce" | "warn"):
                message = get_raw_command_error(node.label)
                findings.add(_build_policy_finding(node, "raw-command", message))
            case Pivot(pivot_position=PivotPosition.BEFORE, is_forbidden=True):
                problem = (
                    "pivot() is in a savepoint or a nested saga, which must be able to roll back"
                )
                fix = (
                    "move pivot() to the outer saga, or make the nested saga the pivot step: "
                    "await pivot(inner(...))"
                )
                findings.add(build_finding(node.location, "misplaced-pivot", problem, fix))
    return findings


def _check_child_pivot(call: ChildCall) -> Iterator[Finding]:
    """The engine refuses such a pivot under every `policy`."""
    has_pivot = any(
        isinstance(node, Pivot) and node.pivot_position and not node.is_forbidden
        for node in walk_nodes(call.child_body)
    )
    if has_pivot and not call.step.compensation_definition:
        verb = "passes" if call.always_pivots else "may pass"
        problem = (
            f"child saga {call.saga.name} {verb} its pivot before this saga's pivot, "
            "and has no compensation"
        )
        fix = f"add @{call.saga.fn.__name__}.compensation, or run it as or after the pivot"
        severity: Severity = "error" if call.always_pivots and call.is_exact else "warning"
        yield build_finding(call.location, MISSING_COMPENSATION, problem, fix, severity)


def _build_policy_finding(node: StepCall | RawCommand, code: str, message: str) -> Finding:
    problem, _, fix = message.rpartition("; ")
    severity: Severity = "warning" if node.policy == "warn" else "error"
    return build_finding(node.location, code, problem, fix, severity)


def _find_dead_handlers(try_nodes: list[Try]) -> Iterator[Finding]:
    """Yield a `dead-except` finding for each unreachable handler in `try_nodes`.

    A function is inlined once per call site, so a handler must be unreachable in every copy.
    """
    handlers = [(node, handler) for node in try_nodes for handler in node.handlers]
    reachable_locations = {
        handler.location for node, handler in handlers if not _is_dead_handler(node, handler)
    }
    for node, handler in handlers:
        if handler.location in reachable_locations:
            continue
        step = next(child.step for child in walk_nodes(node.body) if isinstance(child, StepCall))
        rejection_names = [
            exception_type.__name__
            for exception_type in handler.exception_types or ()
            if issubclass(exception_type, Rejected)
        ]
        problem = (
            f"`{handler.label}` is unreachable: after the pivot, a failure of {step.name} is "
            "retried and then waits for an operator"
        )
        fix = (
            f"raise its rejections in the saga body with {step.fn.__name__}.options(raises="
            f"{next(iter(rejection_names), 'Rejected')}), or remove the handler"
        )
        if isinstance(step, SagaStep):
            fix = f"handle the error inside child saga {step.name}, or remove the handler"
        yield build_finding(handler.location, "dead-except", problem, fix)


def _is_dead_handler(node: Try, handler: ExceptHandler) -> bool:
    """Return True if `handler` catches only step errors that the body of `node` cannot raise."""
    caught_types = handler.exception_types
    if not caught_types or not (
        is_step_error_handler(handler) or (node.has_only_steps and caught_types == (Exception,))
    ):
        return False
    children = list(walk_nodes(node.body))
    calls = [child for child in children if isinstance(child, StepCall)]
    raised_types = [raised_type for call in calls for raised_type in call.step.settings.raises]
    return (
        bool(calls)
        and all(call.pivot_position is PivotPosition.AFTER and call.is_exact for call in calls)
        and not any(
            issubclass(raised_type, caught_type) or issubclass(caught_type, raised_type)
            for raised_type in raised_types
            for caught_type in caught_types
        )
        and not any(
            isinstance(child, OpaqueCall)
            or (isinstance(child, Jump) and child.keyword in RAISING_KEYWORDS)
            for child in children
        )
        and not any(
            isinstance(child, Pivot) and child.pivot_position is not PivotPosition.AFTER
            for child in children
        )
    )
