"""Reduces a flow to the tree that `sagas graph` prints as text, Mermaid or JSON."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sagas.analysis.flow import (
    Block,
    Branch,
    ChildCall,
    ExceptHandler,
    Flow,
    Jump,
    Loop,
    Node,
    OpaqueCall,
    Parallel,
    Pivot,
    PivotPosition,
    Publication,
    StepCall,
    Task,
    Try,
    Wait,
)
from sagas.analysis.flow_builder import build_inline_compensation_flow
from sagas.definitions.step import Compensation

_AWAIT_KINDS = {"step", "pivot", "wait", "publish", "unknown", "continue_as_new"}
_JUMP_KINDS = {"return", "raise", "break", "continue"}


@dataclass(slots=True)
class OutlineNode:
    """A node of the outline. The field names are the keys of `sagas graph --json`."""

    kind: str
    label: str
    file: str
    line: int
    parts: list[OutlineNode] = field(default_factory=list)
    """The child nodes."""
    side: PivotPosition | None = None
    compensation: str | None = None
    """The name of the step's compensation, if it can run for this call."""
    note: str = ""
    confirmation: str | None = None

    def has_descendant(self, kinds: set[str]) -> bool:
        return any(child.kind in kinds or child.has_descendant(kinds) for child in self.parts)


def build_outline(name: str, flow: Flow, compensation: Compensation | None = None) -> OutlineNode:
    """Return the outline of `flow` under the label `name`, then of the saga's `compensation`."""
    root = _build_node(flow[0], "saga", name, _convert_saga_body(flow))
    if compensation:
        body = build_inline_compensation_flow(compensation, PivotPosition.AFTER)
        label = f"compensation {compensation.name}"
        root.parts.append(_build_node(body[0], "compensation", label, _convert_saga_body(body)))
    return root


def _build_node(
    source: Node | ExceptHandler, kind: str, label: str, children: list[OutlineNode] | None = None
) -> OutlineNode:
    position = source.pivot_position if isinstance(source, Node) else None
    location = source.location
    return OutlineNode(kind, label, location.file, location.line, children or [], position)


def _convert_flow(flow: Flow) -> list[OutlineNode]:
    """Convert the reachable nodes of `flow`."""
    return [child for node in flow if node.pivot_position for child in _convert_node(node)]


def _convert_saga_body(flow: Flow) -> list[OutlineNode]:
    """Convert `flow` without its `function` node, which would duplicate the `saga` node."""
    children = _convert_flow(flow)
    return children[0].parts if [child.kind for child in children] == ["function"] else children


def _convert_node(node: Node) -> Iterator[OutlineNode]:
    match node:
        case StepCall():
            yield _convert_step_call(node)
        case Pivot():
            yield _build_node(node, "pivot", "pivot", _convert_flow(node.argument_flow))
        case Wait():
            yield _build_node(node, "wait", node.label)
        case Publication():
            yield _build_node(node, "publish", node.label)
        case OpaqueCall(is_awaited=True):
            yield _build_node(node, "unknown", f"{node.label} (not followed)")
        case Jump():
            yield _build_node(node, node.keyword, f"{node.keyword} {node.label}".strip())
        case Branch():
            arms = [
                _build_node(node, "case", arm.label, _convert_flow(arm.body)) for arm in node.arms
            ]
            if any(arm.parts for arm in arms):
                yield _build_node(node, "branch", node.label, arms)
        case Loop():
            yield from _convert_loop(node)
        case Task() if children := _convert_flow(node.body):
            if node.is_joined or [child.kind for child in children] == ["unknown"]:
                yield from children
            else:
                yield _build_node(node, "task", "in the background", children)
        case Parallel():
            branches = [
                _build_node(node, "lane", "in order", branch_children)
                for branch_children in map(_convert_flow, node.branches)
                if branch_children
            ]
            if len(branches) > 1:
                yield _build_node(node, "parallel", "in parallel", branches)
            elif branches:
                yield from branches[0].parts
        case Try():
            yield from _convert_try(node)
        case Block(block_type="function"):
            yield from _convert_function(node)
        case Block(block_type="saga"):
            if children := _convert_saga_body(node.body):
                yield _build_node(node, "saga", f"saga {node.label}", children)
        case Block() if children := _convert_flow(node.body):
            yield _build_node(node, node.block_type, node.label, children)


def _convert_step_call(call: StepCall) -> OutlineNode:
    step_node, step = _build_node(call, "step", call.step.name), call.step
    if isinstance(call, ChildCall):
        step_node.label = f"child saga {step.name}"
    elif step.is_workflow:
        step_node.label = f"child workflow {step.name}"
    if step.settings.read_only:
        step_node.note = "read-only"
    elif call.pivot_position is PivotPosition.AFTER:
        step_node.note = "rolls forward"
    elif step.compensation_definition and not call.is_pivot_step:
        step_node.compensation = step.compensation_definition.name
    elif isinstance(call, ChildCall) and not call.is_pivot_step:
        step_node.compensation = f"rollback of {step.name}"
    elif not call.is_pivot_step:
        step_node.note = "no compensation"
    if step.confirmation_definition:
        step_node.confirmation = step.confirmation_definition.name
    return step_node


def _convert_loop(node: Loop) -> Iterator[OutlineNode]:
    kind = "each" if node.is_concurrent else "forever" if node.is_infinite else "loop"
    label = f"in parallel, {node.label}" if node.is_concurrent else node.label
    loop = _build_node(node, kind, label, _convert_flow(node.body))
    if loop.has_descendant(_AWAIT_KINDS | {"return", "raise"}):
        yield loop


def _convert_try(node: Try) -> Iterator[OutlineNode]:
    body = _build_node(node, "body", "try", _convert_flow(node.body))
    handlers = [
        _build_node(handler, "except", handler.label, _convert_flow(handler.body))
        for handler in node.handlers
        if handler.label
    ]
    else_clause = _build_node(node, "else", "else", _convert_flow(node.else_body))
    finally_clause = _build_node(node, "finally", "finally", _convert_flow(node.finally_body))
    clauses = [clause for clause in (else_clause, finally_clause) if clause.parts]
    try_node = _build_node(node, "try", "try", [body, *handlers, *clauses])
    if not handlers and not finally_clause.parts:
        yield from body.parts + else_clause.parts
    elif try_node.has_descendant(_AWAIT_KINDS | _JUMP_KINDS):
        yield try_node


def _convert_function(node: Block) -> Iterator[OutlineNode]:
    function = _build_node(node, "function", f"{node.label}()", _convert_flow(node.body))
    if function.parts and function.parts[-1].kind == "return":
        function.parts.pop()
    if function.has_descendant(_AWAIT_KINDS):
        # Without the `function` node, an early `return` would appear to exit the caller.
        yield from [function] if function.has_descendant({"return"}) else function.parts
