"""Checks every saga and every workflow that uses `transaction()` in a list of modules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from sagas.analysis.findings import Finding, build_finding, collect_findings
from sagas.analysis.flow import (
    Flow,
    PivotPosition,
    StepCall,
    is_awaited_opaque_call,
    walk_child_calls,
    walk_nodes,
)
from sagas.analysis.flow_builder import (
    build_inline_compensation_flow,
    build_method_flow,
    build_saga_flow,
    get_entry_points,
    get_function_location,
    is_transactional_workflow,
)
from sagas.definitions.module_globals import get_globals
from sagas.definitions.references import find_references
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The result of `sagas check`. The field names are keys of its JSON output."""

    sagas: list[str]
    findings: list[Finding]
    unread: list[str]
    """The names of the sagas whose source could not be analyzed."""


@dataclass(frozen=True, slots=True)
class _CheckTarget:
    """A saga, or a workflow class that uses `transaction()`."""

    name: str
    flow: Flow
    references: list[object]

    @property
    def referenced_steps(self) -> list[Step[..., Any]]:
        return [reference for reference in self.references if isinstance(reference, Step)]


def check_modules(modules: Sequence[ModuleType]) -> CheckResult:
    """Analyze the sagas and workflow classes in `modules`, and return the sorted findings."""
    members = {
        id(member): member for module in modules for member in get_globals(vars(module))
    }.values()
    targets = [target for member in members if (target := _build_target(member))]
    compensations = {
        step.compensation_definition for target in targets for step in target.referenced_steps
    }
    compensations |= {
        reference.step.compensation_definition
        for target in targets
        for reference in target.references
        if isinstance(reference, SagaDefinition)
    }
    flows = [target.flow for target in targets] + [
        build_inline_compensation_flow(compensation)
        for compensation in compensations
        if compensation and compensation.is_inline
    ]
    findings = collect_findings([node for flow in flows for node in flow])
    module_names = {module.__name__ for module in modules}
    for step in {member.original for member in members if isinstance(member, Step)}:
        # A step defined outside `modules` may have other callers that need its compensation.
        if (
            step.compensation_definition
            and step.compensation_definition.fn.__module__ in module_names
        ):
            findings.update(_find_dead_compensation(step, targets))
    unread_names = [target.name for target in targets if is_awaited_opaque_call(target.flow[0])]
    return CheckResult([target.name for target in targets], sorted(findings), unread_names)


def _build_target(member: Any) -> _CheckTarget | None:
    if isinstance(member, SagaDefinition):
        return _CheckTarget(member.name, build_saga_flow(member), member.references)
    if is_transactional_workflow(member):
        flow = [
            node
            for method in get_entry_points(member)
            for node in build_method_flow(member, method)
        ]
        return _CheckTarget(member.__name__, flow, find_references(member))
    return None


def _find_dead_compensation(step: Step[..., Any], targets: list[_CheckTarget]) -> Iterator[Finding]:
    """Yield a `dead-compensation` finding if no call of `step` in `targets` can be compensated."""
    assert step.compensation_definition
    calls: list[StepCall] = []
    are_all_calls_known = True
    for target in targets:
        child_bodies = [call.child_body for call in walk_child_calls(target.flow)]
        nodes = list(walk_nodes(target.flow, *child_bodies))
        target_calls = [
            node for node in nodes if isinstance(node, StepCall) and node.step.original is step
        ]
        if target_calls or any(reference.original is step for reference in target.referenced_steps):
            are_all_calls_known &= bool(target_calls) and not any(
                is_awaited_opaque_call(node) and node.pivot_position is not PivotPosition.AFTER
                for node in nodes
            )
        calls += [call for call in target_calls if call.pivot_position]
    if step.settings.read_only and all(call.step.settings.read_only for call in calls):
        reason, fix = "is read_only", "remove either the compensation or read_only=True"
    elif (
        are_all_calls_known
        and calls
        and all(call.is_pivot_step or call.pivot_position is PivotPosition.AFTER for call in calls)
    ):
        reason = (
            "runs only as the pivot step or after the pivot"
            if any(call.is_pivot_step for call in calls)
            else "runs only after the pivot"
        )
        fix = "remove the compensation, or call the step before pivot()"
    else:
        return
    problem = (
        f"compensation {step.compensation_definition.name} can never run: step {step.name} {reason}"
    )
    yield build_finding(
        get_function_location(step.compensation_definition.fn), "dead-compensation", problem, fix
    )
