"""The control-flow tree of a saga body, as derived from its source code."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step

type Flow = list[Node]


@dataclass(frozen=True, slots=True, order=True)
class SourceLocation:
    file: str
    line: int


class PivotPosition(StrEnum):
    """Whether a node runs before or after the pivot on every path that reaches it."""

    BEFORE = "before"
    AFTER = "past"
    UNKNOWN = "unknown"


@dataclass(eq=False)
class Node:
    location: SourceLocation
    pivot_position: PivotPosition | None = field(default=None, kw_only=True)
    """`None` if the node is unreachable."""

    @property
    def child_flows(self) -> list[Flow]:
        return []


@dataclass(eq=False)
class StepCall(Node):
    step: Step[..., Any]
    policy: str
    is_exact: bool
    """False if the step, or one of its options, is selected only at run time."""
    is_pivot_step: bool = False


@dataclass(eq=False)
class ChildCall(StepCall):
    """A call of `run_child`. To the calling saga it is one step."""

    saga: SagaDefinition[..., Any] = field(kw_only=True)
    """The child saga, with the options of this call."""
    child_body: Flow = field(kw_only=True)
    """The child's flow for this call's arguments. It has its own pivot, so it is not walked."""
    always_pivots: bool = False
    """Whether the child cannot return without passing its pivot."""


@dataclass(eq=False)
class RawCommand(Node):
    """A Temporal command with a side effect that is not a step."""

    label: str
    policy: str


@dataclass(eq=False)
class Pivot(Node):
    argument_flow: Flow
    """The flow of the step or saga passed to `pivot()`. Empty if it has no argument."""
    is_forbidden: bool
    """Whether the call is inside a savepoint or a nested saga."""

    @property
    def child_flows(self) -> list[Flow]:
        return [self.argument_flow]


@dataclass(eq=False)
class Wait(Node):
    label: str


@dataclass(eq=False)
class Publication(Node):
    """A call of `Event.publish`."""

    label: str


@dataclass(eq=False)
class OpaqueCall(Node):
    """Code that cannot be analyzed.

    It may raise any exception. If `is_awaited`, it may also call steps or `pivot()`.
    """

    label: str
    is_awaited: bool


@dataclass(eq=False)
class DiagnosticNode(Node):
    """A finding that does not depend on the rest of the flow."""

    code: str
    problem: str
    fix: str


@dataclass(eq=False)
class Jump(Node):
    keyword: Literal["return", "raise", "break", "continue", "continue_as_new"]
    label: str = ""
    is_forbidden: bool = False
    """Whether it is a `continue_as_new` inside a savepoint or a nested saga."""


@dataclass(eq=False)
class BranchArm:
    label: str
    body: Flow


@dataclass(eq=False)
class Branch(Node):
    label: str
    arms: list[BranchArm]

    @property
    def child_flows(self) -> list[Flow]:
        return [arm.body for arm in self.arms]


@dataclass(eq=False)
class Parallel(Node):
    branches: list[Flow]

    @property
    def child_flows(self) -> list[Flow]:
        return self.branches


@dataclass(eq=False)
class _CompoundNode(Node):
    label: str
    body: Flow

    @property
    def child_flows(self) -> list[Flow]:
        return [self.body]


@dataclass(eq=False)
class Loop(_CompoundNode):
    is_infinite: bool = False
    is_concurrent: bool = False


@dataclass(eq=False)
class Task(_CompoundNode):
    is_in_task_group: bool = False
    is_joined: bool = False
    """Whether the analysis located the `await` of this task."""


@dataclass(eq=False)
class Block(_CompoundNode):
    block_type: Literal["function", "saga", "savepoint", "transaction"]


@dataclass(eq=False)
class ExceptHandler:
    location: SourceLocation
    label: str
    """Empty for a context manager that might suppress an exception."""
    exception_types: tuple[type[BaseException], ...] | None
    """`None` if the types cannot be resolved."""
    body: Flow


@dataclass(eq=False)
class Try(Node):
    body: Flow
    handlers: list[ExceptHandler]
    else_body: Flow = field(default_factory=list)
    finally_body: Flow = field(default_factory=list)
    has_only_steps: bool = False
    """Whether `body` consists only of awaited step calls."""

    @property
    def child_flows(self) -> list[Flow]:
        handler_bodies = [handler.body for handler in self.handlers]
        return [self.body, *handler_bodies, self.else_body, self.finally_body]


def walk_nodes(*flows: Flow) -> Iterator[Node]:
    """Yield every node of `flows` recursively, in pre-order."""
    for flow in flows:
        for node in flow:
            yield node
            yield from walk_nodes(*node.child_flows)


def walk_child_calls(flow: Flow) -> Iterator[ChildCall]:
    """Yield every reachable call of a child saga in `flow`, and in those children."""
    for node in walk_nodes(flow):
        if isinstance(node, ChildCall) and node.pivot_position:
            yield node
            yield from walk_child_calls(node.child_body)


def is_awaited_opaque_call(node: Node) -> bool:
    """Return True if `node` may call steps or `pivot()` that the flow does not contain."""
    return isinstance(node, OpaqueCall) and node.is_awaited
