"""A plan is the input that the interpreter executes. A schedule is the faults injected into it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto

from pydantic import BaseModel


class NodeType(StrEnum):
    STEP = auto()
    RAW_ACTIVITY = auto()
    SEQUENCE = auto()
    PARALLEL = auto()
    SAVEPOINT = auto()
    WAIT = auto()
    PIVOT = auto()
    """Its child, if it has one, is the pivot step."""
    CONTINUE_AS_NEW = auto()
    """`workflow.continue_as_new`, which carries no compensation."""
    CONTINUE_SAGA = auto()
    """`sagas.continue_as_new`."""
    LOCK = auto()
    """Acquires the lock that all such sagas share. It is the first node of its plan."""
    CHILD_SAGA = auto()
    """Its children are the child's plan."""
    PIVOTING_CHILD_SAGA = auto()
    """A child saga that has `@a_saga.compensation`."""


class Behavior(StrEnum):
    """What the attempts of a step do. `_ONCE` applies to the first attempt only."""

    SUCCEED = auto()
    REJECT = auto()
    LOSE_REPLY = auto()
    LOSE_REPLY_ONCE = auto()
    LOSE_REPLY_THEN_REJECT = auto()
    WRITE_LATE = auto()
    """The attempt times out, and its write takes effect later, within the default `settle`."""
    WRITE_LATE_ONCE = auto()
    WRITE_IN_THREAD = auto()
    """The attempt awaits a thread, which writes within the timeout even if it is cancelled."""
    PAUSE = auto()
    """Each attempt writes and times out, until the driver resumes the step."""
    PAUSE_AND_WRITE_LATE = auto()
    PAUSE_COMPENSATION = auto()
    """The step succeeds. Its compensation fails until the driver resumes it."""


PAUSED_BEHAVIORS = (Behavior.PAUSE, Behavior.PAUSE_AND_WRITE_LATE)


class ValueType(StrEnum):
    """The value that a step returns, and may also receive."""

    PLAIN = auto()
    TIMESTAMP = auto()
    """Contains `sagas.now()`, which differs after a reset."""
    UNION = auto()
    SUBCLASS = auto()
    INFINITY = auto()
    UNSET_FIELD = auto()
    DEFAULT_FACTORY = auto()


class CodeChange(StrEnum):
    """A harmful difference in version 2 of the code. Harmless ones apply to every saga."""

    CHANGED_ARGUMENT = auto()
    REMOVED_COMPENSATION = auto()
    MOVED_PIVOT = auto()


class Fault(StrEnum):
    KILL_WORKER = auto()
    RESTART_SERVER = auto()
    DEPLOY = auto()
    CANCEL = auto()
    TERMINATE = auto()
    RECOVER = auto()
    RESET = auto()
    REUSE_ID = auto()
    COMPENSATE = auto()


CLUSTER_FAULTS = (Fault.KILL_WORKER, Fault.RESTART_SERVER, Fault.DEPLOY)
"""These also affect every other saga that is open at that moment."""


class Node(BaseModel):
    id: int
    type: NodeType
    children: list[Node] = []
    behavior: Behavior = Behavior.SUCCEED
    value_type: ValueType = ValueType.PLAIN
    is_value_in_argument: bool = False
    """If False, only the step's result has `value_type`, so it cannot be refused in advance."""
    signal_index: int = 0
    code_change: CodeChange | None = None

    def walk_tree(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk_tree()

    def __str__(self) -> str:
        details = [
            str(detail)
            for detail in (self.behavior, self.value_type, self.code_change, *self.children)
            if detail not in (Behavior.SUCCEED, ValueType.PLAIN, None)
        ]
        details += ["in argument"] * self.is_value_in_argument
        return f"{self.type}#{self.id}" + (f"({', '.join(details)})" if details else "")


def get_root_id(saga_id: str) -> str:
    """Return the id of the outermost saga. A child's id extends its parent's, after a slash."""
    return saga_id.partition("/")[0]


class Effect(BaseModel, frozen=True):
    """One applied step, with the text forms of its argument and result."""

    node_id: int
    argument: str
    result: str

    def __str__(self) -> str:
        return f"#{self.node_id} {self.argument} -> {self.result}"


class Plan(BaseModel):
    nodes: list[Node]
    start_count: int = 1
    """How often the saga id has been started. It is part of every argument."""
    earlier_effects: list[Effect] = []
    """The effects of the runs before a continue-as-new."""

    def walk_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from node.walk_tree()

    def split_at_pivot(self) -> tuple[list[Node], list[Node]]:
        """Return all nodes up to and including the pivot step, and all nodes after it."""
        types = [node.type for node in self.nodes]
        end = types.index(NodeType.PIVOT) + 1 if NodeType.PIVOT in types else len(types)
        before, after = Plan(nodes=self.nodes[:end]), Plan(nodes=self.nodes[end:])
        return list(before.walk_nodes()), list(after.walk_nodes())


@dataclass
class Schedule:
    phase: Fault
    """The saga starts shortly before this cluster fault."""
    faults_by_node_id: dict[int, tuple[Fault, ...]] = field(default_factory=dict)
    """The saga pauses at each of these nodes until their faults have been injected."""
    final_faults: tuple[Fault, ...] = ()
    """Injected when the saga has closed or needs an operator."""
    reset_fraction: float = 0
    """The position of a reset point among the completed workflow tasks, from 0 to below 1."""
    is_local: bool = False
    is_cold: bool = False
    """Whether every workflow task replays the history, on a worker without a workflow cache."""
    deadline: float | None = None

    def __str__(self) -> str:
        faults = [
            f"at #{node_id}: {' '.join(faults)}"
            for node_id, faults in self.faults_by_node_id.items()
        ]
        return (
            f"starts before {self.phase}; {'; '.join(faults) or 'no pause'}; "
            f"finally: {' '.join(self.final_faults) or 'nothing'}; "
            f"reset_fraction={self.reset_fraction}, is_local={self.is_local}, "
            f"is_cold={self.is_cold}, deadline={self.deadline}"
        )


@dataclass(frozen=True)
class Case:
    saga_id: str
    plan: Plan
    schedule: Schedule

    def __str__(self) -> str:
        return f"  plan: {', '.join(map(str, self.plan.nodes))}\n  schedule: {self.schedule}"
