"""Mutable state of the abstract interpreter: the partial flow and the deferred calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from sagas.analysis.flow import (
    DiagnosticNode,
    Flow,
    Loop,
    Node,
    OpaqueCall,
    Parallel,
    SourceLocation,
    Task,
    walk_nodes,
)
from sagas.analysis.syntax import FunctionNode, find_referenced_names, format_source
from sagas.analysis.values import (
    Alternatives,
    AttributeReference,
    Closure,
    CollectionValue,
    DeferredCall,
    KnownObject,
    LoopElement,
    Partial,
    Value,
)
from sagas.definitions.references import find_references
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step
from sagas.definitions.workflow_api import pivot, savepoint

# Nested function calls multiply, so the total for one flow is limited.
_MAX_INLINED_CALLS = 2_000


@dataclass(frozen=True, slots=True)
class AnalysisContext:
    """The settings that enclosing blocks and callers apply to the code being analyzed."""

    policy: str = "enforce"
    is_in_saga: bool = True
    is_pivot_forbidden: bool = False
    is_sandbox_unrestricted: bool = False
    """True inside `sandbox_unrestricted()`, where nondeterministic calls are deliberate."""
    loop_label: str | None = None
    call_stack: tuple[FunctionNode, ...] = ()


class BuilderState:
    def __init__(self, root_module: str, context: AnalysisContext) -> None:
        self.root_module, self.context = root_module, context
        self.flow: Flow = []
        self.deferred_calls: list[DeferredCall] = []
        self.remaining_inline_count = _MAX_INLINED_CALLS

    def add_node[N: Node](self, node: N) -> N:
        self.flow.append(node)
        return node

    @contextmanager
    def collect_flow(self, **context_changes: Any) -> Iterator[Flow]:
        """Collect the nodes added inside the block in a new flow, under `context_changes`."""
        outer_state = self.flow, self.context
        self.flow, self.context = [], replace(self.context, **context_changes)
        yield self.flow
        self.flow, self.context = outer_state

    def mark_escaped(self, value: Value, location: SourceLocation) -> None:
        """Record that `value` escapes to unanalyzed code, which may run any call it references."""
        if label := self._consume_references(value, set()):
            self.add_node(Task(location, "", [OpaqueCall(location, label, is_awaited=True)]))

    def _consume_references(self, value: Value, visited: set[Value]) -> str | None:
        """Mark the deferred calls that `value` references as consumed.

        Return the label of the first reference that may run a step, a saga or the pivot.
        """
        if value in visited:
            return None
        visited.add(value)
        label, references = None, list[Value]()
        match value:
            case DeferredCall(is_consumed=False):
                value.is_consumed = True
                label, references = format_source(value.node), list(value.arguments)
            case Alternatives(references) | CollectionValue(references):
                pass
            case LoopElement(element=inner_value) | AttributeReference(owner=inner_value):
                references = [inner_value]
            case Partial():
                references = [value.function, *value.arguments]
            case Closure(node):
                names = sorted(find_referenced_names(node))
                references = [value.enclosing_scope.get_variable(name) for name in names]
            case KnownObject(Step() | SagaDefinition() as definition):
                label = definition.name
            case KnownObject(obj) if callable(obj) and not isinstance(obj, type):
                if any(
                    reference is pivot or isinstance(reference, Step | SagaDefinition)
                    for reference in find_references(obj)
                ):
                    label = getattr(obj, "__name__", "a function")
        if isinstance(value, CollectionValue):
            value.is_exact = False
        labels = [self._consume_references(reference, visited) for reference in references]
        return next(filter(None, [label, *labels]), None)

    def join_tasks(self, tasks: list[Task]) -> None:
        """Record an `await` of `tasks`: each is parallel to the nodes added since it started."""
        pending_tasks, later_nodes = set(tasks), list[Node]()
        while pending_tasks & set(walk_nodes(self.flow)):
            node = self.flow.pop()
            started_tasks = [
                child
                for child in walk_nodes([node])
                if child in pending_tasks and isinstance(child, Task)
            ]
            pending_tasks -= set(started_tasks)
            for task in started_tasks:
                task.is_joined = isinstance(node, Task | Loop) or not later_nodes
            if isinstance(node, Loop) and started_tasks:
                node.is_concurrent = True
            if isinstance(node, Task) or (started_tasks and isinstance(node, Loop)):
                sibling_branches = (
                    later_nodes[0].branches
                    if len(later_nodes) == 1 and isinstance(later_nodes[0], Parallel)
                    else [later_nodes]
                )
                later_nodes = [Parallel(node.location, [[node], *filter(None, sibling_branches)])]
            else:
                later_nodes.insert(0, node)
        self.flow += later_nodes

    def finalize_flow(self) -> Flow:
        """Add a `never-awaited` diagnostic for each unconsumed call site, and return the flow."""
        handled_nodes = {call.node for call in self.deferred_calls if call.is_consumed}
        for call in self.deferred_calls:
            if call.node not in handled_nodes:
                handled_nodes.add(call.node)
                self.add_node(_build_never_awaited_diagnostic(call))
        return self.flow


def _build_never_awaited_diagnostic(call: DeferredCall) -> DiagnosticNode:
    source = format_source(call.node)
    callee = call.function.obj if isinstance(call.function, KnownObject) else None
    if callee is savepoint or getattr(callee, "__name__", "") == "transaction":
        problem, fix = f"{source} is never entered", f"write `async with {source}:`"
    else:
        name = (
            f"step {callee.name}"
            if isinstance(callee, Step)
            else f"{format_source(call.node.func)}()"
        )
        problem, fix = f"{name} is never awaited, so it never runs", f"write `await {source}`"
    return DiagnosticNode(call.location, "never-awaited", problem, fix)
