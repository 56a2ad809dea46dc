"""Plans, which describe a saga and its faults as data, and the strategies that generate them."""

from itertools import count
from typing import Literal

from hypothesis import strategies as st
from pydantic import BaseModel

STEP_FAULTS = [
    "reject",
    "fail",
    "lose every reply",
    "lose one reply",
    "lose one reply, then reject",
    "hang after the effect",
    "ignore a cancel",
]


class Node(BaseModel):
    """One construct in the syntax tree of a saga body. Durations are in abstract time units."""

    node_type: str
    id: int = 0
    children: list[Node] = []
    duration: int = 0
    fault: str | None = None
    compensation_duration: int = 0
    compensation_fault: str | None = None
    option: str | None = None

    def iter_nodes(self):
        """Yield this node and its descendants in pre-order."""
        yield self
        for child in self.children:
            yield from child.iter_nodes()

    def __repr__(self):
        fields = self.model_dump(exclude_defaults=True, exclude={"node_type", "children"})
        arguments = [
            repr(self.node_type),
            *map(repr, self.children),
            *(f"{name}={value!r}" for name, value in fields.items()),
        ]
        return f"build_node({', '.join(arguments)})"


def build_node(node_type, *children, **fields):
    return Node(node_type=node_type, children=list(children), **fields)


class Plan(BaseModel):
    """A saga body, its options, its interruption, and the operator's response to incidents."""

    root: Node
    cancel_at_event: int | None = None
    """Cancel the saga when its steps and compensations have recorded this many progress events."""
    cancel_at_time: int | None = None
    deadline: int | None = None
    repair_action: Literal["retry", "resolve", "reject", "abandon"] = "retry"
    keep_compensating: bool = False

    def model_post_init(self, _):
        self.root, node_ids = self.root.model_copy(deep=True), count(1)
        for node in self.root.iter_nodes():
            node.id = next(node_ids)


def _sample_weighted(default, alternatives, odds):
    """Return a strategy that draws `default` `odds` times as often as all of `alternatives`."""
    return st.sampled_from([default] * (odds * len(alternatives)) + alternatives)


_DURATIONS = st.integers(0, 3)
STEP_NODES = st.builds(
    build_node,
    st.just("step"),
    duration=_DURATIONS,
    fault=_sample_weighted(None, STEP_FAULTS, 2),
    compensation_duration=_DURATIONS,
    compensation_fault=_sample_weighted(None, ["fail once", "fail"], 4),
    option=_sample_weighted(None, ["read_only", "hold", "raises"], 3),
)
_NODE_TYPES = st.sampled_from(
    [
        *["step"] * 12,
        *["sequence", "gather", "task group", "savepoint", "try"] * 2,
        *["gather all", "nested", "timeout", "try timeout", "detached", "sleep", "raise"],
        *["suppress", "pivot", "pivot step", "pivot saga"],
    ]
)
_LEAF_NODE_TYPES = st.sampled_from(["step"] * 12 + ["sleep", "raise", "pivot", "pivot step"])
_INTERRUPT_FIELDS = st.one_of(
    st.none(), st.sampled_from(["cancel_at_event", "cancel_at_time", "deadline"])
)


def _draw_node(draw, max_depth):
    node_type = draw(_NODE_TYPES if max_depth else _LEAF_NODE_TYPES)
    match node_type:
        case "step":
            return draw(STEP_NODES)
        case "pivot step":
            return build_node(node_type, draw(STEP_NODES).model_copy(update={"option": None}))
        case "pivot":
            return build_node(node_type)
        case "sleep":
            return build_node(node_type, duration=draw(_DURATIONS))
        case "raise":
            return build_node(node_type, option=draw(st.sampled_from(["rejection", "bug"])))
    min_child_count = 2 if node_type in ("gather", "gather all", "task group", "try") else 1
    child_count = draw(st.integers(min_child_count, 3))
    children = [_draw_node(draw, max_depth - 1) for _ in range(child_count)]
    duration = draw(st.integers(0, 5)) if "timeout" in node_type else 0
    return build_node(node_type, *children, duration=duration)


@st.composite
def generate_plans(draw):
    children = [_draw_node(draw, draw(st.integers(1, 3))) for _ in range(draw(st.integers(1, 4)))]
    fields = {
        "repair_action": draw(_sample_weighted("retry", ["resolve", "reject", "abandon"], 1)),
        "keep_compensating": draw(_sample_weighted(False, [True], 5)),
    }
    if interrupt_field := draw(_INTERRUPT_FIELDS):
        max_value = 20 if interrupt_field == "cancel_at_event" else 10
        fields[interrupt_field] = draw(st.integers(1, max_value))
    return Plan(root=build_node("sequence", *children), **fields)
