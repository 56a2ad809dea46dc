"""Generates plans and schedules from a seed.

Case `index` has the feature `FEATURES[index % len(FEATURES)]`, so that even a short run has each of
them. Some features alternate between two variants. The rest of the case is random.
"""

from itertools import count
from random import Random

from tests.model.plans import (
    CLUSTER_FAULTS,
    PAUSED_BEHAVIORS,
    Behavior,
    Case,
    CodeChange,
    Fault,
    Node,
    NodeType,
    Plan,
    Schedule,
    ValueType,
)

type Feature = Behavior | ValueType | CodeChange | NodeType | tuple[Fault, ...]

_FAULT_SEQUENCES = [
    (),
    (Fault.CANCEL,),
    (Fault.TERMINATE,),
    (Fault.TERMINATE, Fault.RECOVER),
    (Fault.CANCEL, Fault.TERMINATE, Fault.RECOVER),
    (Fault.RESET,),
    (Fault.RESET, Fault.CANCEL),
    (Fault.RESET, Fault.TERMINATE, Fault.RECOVER),
    (Fault.TERMINATE, Fault.RESET),
    (Fault.TERMINATE, Fault.REUSE_ID),
    (Fault.TERMINATE, Fault.REUSE_ID, Fault.RECOVER),
]
_TRANSIENT_BEHAVIORS = [Behavior.SUCCEED] * 6 + [Behavior.LOSE_REPLY_ONCE, Behavior.WRITE_LATE_ONCE]
_FAILING_BEHAVIORS = [
    Behavior.REJECT,
    Behavior.LOSE_REPLY,
    Behavior.LOSE_REPLY_THEN_REJECT,
    Behavior.WRITE_LATE,
]
FEATURES: list[Feature] = [
    *_FAULT_SEQUENCES,
    *CodeChange,
    *ValueType,
    *_FAILING_BEHAVIORS,
    Behavior.WRITE_IN_THREAD,
    NodeType.RAW_ACTIVITY,
    NodeType.CONTINUE_AS_NEW,
    NodeType.WAIT,
    NodeType.CHILD_SAGA,
    NodeType.PIVOTING_CHILD_SAGA,
    NodeType.CONTINUE_SAGA,
    NodeType.LOCK,
]


def generate_case(seed: int, index: int) -> Case:
    """Return case `index` of `seed`. It does not depend on the number of cases in the run."""
    generator = _CaseGenerator(Random(f"{seed}/{index}"))
    repetition, feature_index = divmod(index, len(FEATURES))
    generator.add_feature(FEATURES[feature_index], is_variant=repetition % 2 == 1)
    return Case(f"saga-{index}", Plan(nodes=generator.nodes), generator.schedule)


class _CaseGenerator:
    def __init__(self, random: Random) -> None:
        self._random, self._node_ids, self._signal_indexes = random, count(1), count()
        self.nodes: list[Node] = []
        self.schedule = Schedule(
            phase=random.choice(CLUSTER_FAULTS),
            reset_fraction=random.choice([0, round(random.uniform(0, 0.99), 2)]),
            is_local=random.random() < 0.25,
            is_cold=random.random() < 0.3,
        )

    def add_feature(self, feature: Feature, *, is_variant: bool) -> None:
        match feature:
            case tuple():
                self._add_fault_sequence(feature)
            case CodeChange():
                self._add_code_change(feature, is_variant=is_variant)
            case ValueType():
                self._add_value(feature, is_in_argument=is_variant)
            case Behavior.WRITE_IN_THREAD:
                children = [self._create_step(feature), self._create_step(Behavior.REJECT)]
                self.nodes.append(self._create_block())
                self.nodes.append(self._create_node(NodeType.PARALLEL, children=children))
            case Behavior():
                self.nodes += [self._create_block(), self._create_step(feature)]
                self._add_ending()
            case NodeType.RAW_ACTIVITY:
                self.nodes += [self._create_block(), self._create_node(feature)]
                self.nodes.append(self._create_step(Behavior.REJECT))
            case NodeType.CONTINUE_AS_NEW:
                # A block may compensate all of its steps, so the first step ensures an effect.
                self.nodes.append(self._create_step(Behavior.SUCCEED))
                self.nodes += [self._create_block(), self._create_node(NodeType.PIVOT)]
                self.nodes += [self._create_node(feature), self._create_step()]
                self._add_pause(self._random.choice(_FAULT_SEQUENCES) if is_variant else ())
                self.nodes.append(self._create_step(Behavior.REJECT))
            case NodeType.WAIT:
                self._add_buffered_signal()
            case NodeType.LOCK:
                self._add_lock()
            case NodeType():
                self._add_composition(feature, is_completed=is_variant)

    def _add_lock(self) -> None:
        """Add a lock and steps under it. None writes late, which it could do after the release."""
        random = self._random
        # These sagas start together. None waits for that fault, which waits for all of them.
        self.schedule.phase, self.schedule.is_local = Fault.KILL_WORKER, False
        paused_step = self._create_step(Behavior.PAUSE)
        self.schedule.faults_by_node_id[paused_step.id] = random.choice(
            [(), (Fault.CANCEL,), (Fault.TERMINATE, Fault.RECOVER)]
        )
        child_nodes = [self._create_node(NodeType.LOCK), self._create_step(Behavior.SUCCEED)]
        self.nodes += [
            self._create_node(NodeType.LOCK),
            self._create_node(NodeType.CHILD_SAGA, children=child_nodes),
            self._create_node(random.choice([NodeType.CONTINUE_SAGA, NodeType.SEQUENCE])),
            paused_step,
            self._create_step(random.choice([Behavior.SUCCEED, Behavior.REJECT])),
        ]

    def _add_composition(self, node_type: NodeType, *, is_completed: bool) -> None:
        """Add children or a new run. If `is_completed`, the saga completes and is compensated."""
        random = self._random
        faults = () if is_completed else random.choice(_FAULT_SEQUENCES)
        self.nodes.append(self._create_step())
        if node_type is NodeType.CONTINUE_SAGA:
            self.nodes += [random.choice([self._create_block, self._create_child])()]
            self.nodes.append(self._create_node(node_type))
            self._add_pause(faults)
        else:
            child = self._create_child(node_type)
            self.nodes.append(child)
            if random.random() < 0.5:
                self._add_pause(faults)
            else:
                child.children.insert(1, paused_step := self._create_step(Behavior.PAUSE))
                self.schedule.faults_by_node_id[paused_step.id] = self._prepend_cluster_fault(
                    faults
                )
        if is_completed:
            self.schedule.final_faults = (Fault.COMPENSATE,)
        else:
            self._add_ending()

    def _create_child(self, node_type: NodeType = NodeType.CHILD_SAGA, depth: int = 0) -> Node:
        random = self._random
        if node_type is NodeType.PIVOTING_CHILD_SAGA:
            # A saga's compensation does not wait for `settle`, so these steps never write late.
            steps = [
                self._create_step(Behavior.SUCCEED),
                self._create_step(Behavior.LOSE_REPLY_ONCE),
            ]
            nodes = [steps[0], self._create_node(NodeType.PIVOT), steps[1]]
        else:
            nodes = [self._create_block(depth=1)]
            if not depth and random.random() < 0.6:
                nested_type = random.choice([NodeType.CHILD_SAGA, NodeType.PIVOTING_CHILD_SAGA])
                nodes.append(self._create_child(nested_type, depth + 1))
        if random.random() < 0.3:
            nodes.insert(random.randint(1, len(nodes)), self._create_node(NodeType.CONTINUE_SAGA))
        return self._create_node(node_type, children=nodes)

    def _add_fault_sequence(self, faults: tuple[Fault, ...]) -> None:
        random = self._random
        self.nodes += [self._create_step(), self._create_block()]
        if random.random() < 0.15:
            self._add_pivot()
            self._add_pause(faults)
            self._add_steps_after_pivot()
        elif random.random() < 0.2:
            paused_step = self._create_step(Behavior.PAUSE_COMPENSATION)
            self.schedule.faults_by_node_id[paused_step.id] = self._prepend_cluster_fault(faults)
            self.nodes += [paused_step, self._create_step(random.choice(_FAILING_BEHAVIORS))]
        else:
            self._add_pause(faults)
            if random.random() < 0.25:
                self._add_pause(random.choice(_FAULT_SEQUENCES), may_wait_for_cluster=False)
            self._add_ending()
        if Fault.REUSE_ID in faults and random.random() < 0.5:
            self.schedule.final_faults = (Fault.RECOVER,)
        elif random.random() < 0.15:
            self.schedule.final_faults = (Fault.RESET,)
        elif random.random() < 0.15:
            self.schedule.deadline = random.choice([1, 4])

    def _add_code_change(self, change: CodeChange, *, is_variant: bool) -> None:
        """Add a node that version 2 changes, and a pause after it during which it is deployed."""
        self.schedule.phase = Fault.DEPLOY
        self.nodes.append(self._create_block())
        node_type = NodeType.PIVOT if change is CodeChange.MOVED_PIVOT else NodeType.STEP
        paused_node = changed_node = self._create_node(node_type, code_change=change)
        self.nodes.append(changed_node)
        if change is CodeChange.CHANGED_ARGUMENT and is_variant:
            changed_node.behavior = Behavior.PAUSE
        else:
            if is_variant:
                self.schedule.is_local = True
                self.nodes.append(self._create_step(Behavior.SUCCEED))
            self.nodes.append(paused_node := self._create_wait())
        is_cancelled = change is CodeChange.MOVED_PIVOT or self._random.random() < 0.5
        faults = (Fault.DEPLOY, Fault.CANCEL) if is_cancelled else (Fault.DEPLOY,)
        self.schedule.faults_by_node_id[paused_node.id] = faults
        if change is not CodeChange.MOVED_PIVOT:
            self.nodes.append(self._create_step(self._random.choice(_FAILING_BEHAVIORS)))

    def _add_value(self, value_type: ValueType, *, is_in_argument: bool) -> None:
        node = self._create_step(Behavior.SUCCEED, value_type)
        node.is_value_in_argument = is_in_argument or value_type is ValueType.DEFAULT_FACTORY
        self.nodes += [self._create_block(), node]
        if value_type is ValueType.TIMESTAMP:
            self.schedule.reset_fraction = 0
            self._add_pause((Fault.RESET,))
        else:
            self.schedule.is_cold |= value_type is ValueType.DEFAULT_FACTORY
            self._add_pause(())
        self._add_ending()

    def _add_buffered_signal(self) -> None:
        """Add a wait whose signal is sent at the start, and so before the continue-as-new."""
        first_wait = self._create_wait()
        self.schedule.faults_by_node_id[first_wait.id] = self._prepend_cluster_fault(())
        self.nodes += [first_wait, self._create_node(NodeType.CONTINUE_AS_NEW)]
        self.nodes += [self._create_block(), self._create_wait()]
        self._add_ending()

    def _add_pause(self, faults: tuple[Fault, ...], *, may_wait_for_cluster: bool = True) -> None:
        """Add a signal wait or a paused step, at which `faults` are injected."""
        if self._random.random() < 0.5:
            node = paused_node = self._create_wait()
        else:
            node = paused_node = self._create_step(self._random.choice(PAUSED_BEHAVIORS))
            if self._random.random() < 0.3:
                children = [paused_node, self._create_step()]
                node = self._create_node(NodeType.PARALLEL, children=children)
        self.nodes.append(node)
        self.schedule.faults_by_node_id[paused_node.id] = (
            self._prepend_cluster_fault(faults) if may_wait_for_cluster else faults
        )

    def _prepend_cluster_fault(self, faults: tuple[Fault, ...]) -> tuple[Fault, ...]:
        should_prepend = not faults or self._random.random() < 0.4
        return (self.schedule.phase, *faults) if should_prepend else faults

    def _add_ending(self) -> None:
        choice = self._random.random()
        if choice < 0.4:
            self.nodes.append(self._create_step(self._random.choice(_FAILING_BEHAVIORS)))
        elif choice < 0.5:
            children = [self._create_step(Behavior.REJECT)]
            self.nodes.append(self._create_node(NodeType.PIVOT, children=children))
        elif choice < 0.85:
            self._add_pivot()
            self._add_steps_after_pivot()

    def _add_pivot(self) -> None:
        children = [self._create_step() for _ in range(self._random.randrange(2))]
        self.nodes.append(self._create_node(NodeType.PIVOT, children=children))

    def _add_steps_after_pivot(self) -> None:
        node_types = [NodeType.RAW_ACTIVITY, NodeType.CONTINUE_AS_NEW]
        self.nodes += [
            self._create_node(node_type) for node_type in node_types if self._random.random() < 0.25
        ]
        is_rejected = self._random.random() < 0.15
        self.nodes.append(self._create_step(Behavior.REJECT if is_rejected else None))

    def _create_block(self, depth: int = 0) -> Node:
        """Return a tree of steps. Any step that is planned to fail is inside a savepoint."""
        random = self._random
        if depth == 2 or random.random() < 0.4:
            return self._create_step()
        node_type = random.choice([NodeType.SEQUENCE, NodeType.PARALLEL, NodeType.SAVEPOINT])
        children = [self._create_block(depth + 1) for _ in range(2)]
        if node_type is NodeType.SAVEPOINT and random.random() < 0.6:
            children.append(self._create_step(random.choice(_FAILING_BEHAVIORS)))
            if random.random() < 0.5:
                children = [self._create_node(NodeType.PARALLEL, children=children)]
        return self._create_node(node_type, children=children)

    def _create_step(
        self, behavior: Behavior | None = None, value_type: ValueType = ValueType.PLAIN
    ) -> Node:
        behavior = behavior or self._random.choice(_TRANSIENT_BEHAVIORS)
        return self._create_node(NodeType.STEP, behavior=behavior, value_type=value_type)

    def _create_wait(self) -> Node:
        return self._create_node(NodeType.WAIT, signal_index=next(self._signal_indexes))

    def _create_node(self, node_type: NodeType, **fields: object) -> Node:
        return Node(id=next(self._node_ids), type=node_type, **fields)
