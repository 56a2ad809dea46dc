"""Data-flow analysis that determines whether each node runs before or after the pivot."""

from collections.abc import Iterable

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
    is_awaited_opaque_call,
    walk_nodes,
)
from sagas.definitions.errors import StepError

RAISING_KEYWORDS = ("raise", "continue_as_new")
"""`continue_as_new` raises the error of a step that was in flight."""


def assign_pivot_positions(flow: Flow, entry_position: PivotPosition) -> PivotPosition | None:
    """Set `pivot_position` on each reachable node of `flow`, and of its child sagas.

    Return the position at which `flow` returns, or `None` if it never does.
    """
    exit_position = _PivotAnalyzer(flow).visit_flow(flow, entry_position)
    nodes = list(walk_nodes(flow))
    # The pivot state carries over, so the next run starts at the position of `continue_as_new`.
    positions = [
        node.pivot_position
        for node in nodes
        if isinstance(node, Jump) and node.keyword == "continue_as_new"
    ]
    if (merged_position := _merge_positions([entry_position, *positions])) is not entry_position:
        exit_position = _PivotAnalyzer(flow).visit_flow(flow, merged_position)
    for node in nodes:
        if isinstance(node, ChildCall) and node.pivot_position:
            exit_of_child = assign_pivot_positions(node.child_body, PivotPosition.BEFORE)
            node.always_pivots = exit_of_child is PivotPosition.AFTER
    return exit_position


def is_step_error_handler(handler: ExceptHandler) -> bool:
    """Return True if `handler` catches only subclasses of `StepError`."""
    return handler.exception_types is not None and all(
        issubclass(exception_type, StepError) for exception_type in handler.exception_types
    )


def _merge_positions(positions: Iterable[PivotPosition | None]) -> PivotPosition | None:
    """Return the position where paths join: `UNKNOWN` if they differ, `None` if there are none."""
    distinct_positions = set(filter(None, positions))
    if len(distinct_positions) > 1:
        return PivotPosition.UNKNOWN
    return next(iter(distinct_positions), None)


def _find_possible_pivots(*flows: Flow) -> set[Node]:
    return {
        node
        for node in walk_nodes(*flows)
        if isinstance(node, Pivot) or is_awaited_opaque_call(node)
    }


def _widen_position(position: PivotPosition) -> PivotPosition:
    """Return the position after code that may pass the pivot: `BEFORE` becomes `UNKNOWN`."""
    return PivotPosition.UNKNOWN if position is PivotPosition.BEFORE else position


class _PivotAnalyzer:
    """Propagates the pivot position through a flow.

    Each visitor takes the position on entry and returns the position on exit, or `None` if
    control never falls through.
    """

    def __init__(self, root_flow: Flow) -> None:
        self._possible_pivots = _find_possible_pivots(root_flow)
        self._pending_jumps: list[tuple[str, PivotPosition]] = []
        """The keyword and position of each jump whose target has not been visited yet."""
        self._has_concurrent_pivot = False
        """Whether another task may pass the pivot while the current task is suspended."""

    def visit_flow(self, flow: Flow, position: PivotPosition | None) -> PivotPosition | None:
        for node in flow:
            if position is None:
                break
            node.pivot_position = position
            position = self._visit_node(node, position)
        return position

    def _visit_node(self, node: Node, position: PivotPosition) -> PivotPosition | None:
        match node:
            case Pivot():
                self.visit_flow(node.argument_flow, position)
                return PivotPosition.AFTER
            case Jump():
                self._pending_jumps.append((node.keyword, position))
                return None
            case Branch():
                return _merge_positions([self.visit_flow(arm.body, position) for arm in node.arms])
            case Loop():
                return self._visit_loop(node, position)
            case Try():
                return self._visit_try(node, position)
            case Block(block_type="transaction"):
                # Each transaction has its own pivot, which does not affect the enclosing code.
                return self.visit_flow(node.body, PivotPosition.BEFORE) and position
            case Block(block_type="function"):
                start_index = len(self._pending_jumps)
                exit_position = self.visit_flow(node.body, position)
                return _merge_positions([exit_position, *self._pop_jumps(start_index, "return")])
            case Block():
                return self.visit_flow(node.body, position)
            case Task():
                task_pivots = _find_possible_pivots(node.body)
                has_concurrent_pivot = not node.is_joined and bool(
                    self._possible_pivots - task_pivots
                )
                self._visit_concurrent_flow(node.body, position, has_concurrent_pivot)
                return _widen_position(position) if task_pivots else position
            case Parallel():
                possible_pivots = _find_possible_pivots(*node.branches)
                for branch in node.branches:
                    has_concurrent_pivot = bool(possible_pivots - _find_possible_pivots(branch))
                    self._visit_concurrent_flow(branch, position, has_concurrent_pivot)
                # Exit positions are ignored: a branch may be the rest of the body, and may return.
                return _widen_position(position) if possible_pivots else position
            case OpaqueCall(is_awaited=False) | Publication():
                return position
        if is_awaited_opaque_call(node) or self._has_concurrent_pivot:
            return _widen_position(position)
        return position

    def _visit_concurrent_flow(
        self, flow: Flow, position: PivotPosition, has_concurrent_pivot: bool
    ) -> None:
        had_concurrent_pivot = self._has_concurrent_pivot
        self._has_concurrent_pivot |= has_concurrent_pivot
        self.visit_flow(flow, position)
        self._has_concurrent_pivot = had_concurrent_pivot

    def _pop_jumps(self, start_index: int, target_keyword: str) -> list[PivotPosition]:
        """Remove the `target_keyword` jumps from `start_index` on, and return their positions."""
        jumps = self._pending_jumps[start_index:]
        self._pending_jumps[start_index:] = [
            (keyword, position) for keyword, position in jumps if keyword != target_keyword
        ]
        return [position for keyword, position in jumps if keyword == target_keyword]

    def _visit_loop(self, node: Loop, position: PivotPosition) -> PivotPosition | None:
        start_index = len(self._pending_jumps)
        body_exit = self.visit_flow(node.body, position)
        header = _merge_positions([position, body_exit, *self._pop_jumps(start_index, "continue")])
        if header is not position:
            # A later iteration starts at a different position, so the body is analyzed again.
            del self._pending_jumps[start_index:]
            self.visit_flow(node.body, header)
        self._pop_jumps(start_index, "continue")
        loop_exit = None if node.is_infinite else header
        return _merge_positions([loop_exit, *self._pop_jumps(start_index, "break")])

    def _visit_try(self, node: Try, position: PivotPosition) -> PivotPosition | None:
        start_index = len(self._pending_jumps)
        body_exit = self.visit_flow(node.body, position)
        any_error_position = self._merge_positions_within([node.body], position)
        exits = [self.visit_flow(node.else_body, body_exit)]
        # A `StepError` is raised at the position of its step. A pivot step that raises one has
        # not passed the pivot.
        error_sources = [
            child
            for child in walk_nodes(node.body)
            if isinstance(child, StepCall | OpaqueCall)
            or (isinstance(child, Jump) and child.keyword in RAISING_KEYWORDS)
        ]
        step_error_position = _merge_positions(
            _widen_position(source.pivot_position)
            if is_awaited_opaque_call(source)
            else source.pivot_position
            for source in error_sources
            if source.pivot_position
        )
        for handler in node.handlers:
            is_precise = is_step_error_handler(handler) and not self._has_concurrent_pivot
            handler_entry = (is_precise and step_error_position) or any_error_position
            exits.append(self.visit_flow(handler.body, handler_entry))
        finally_entry = self._merge_positions_within(node.child_flows[:-1], position)
        if self.visit_flow(node.finally_body, finally_entry) is None:
            return None
        if _find_possible_pivots(node.finally_body):
            self._pending_jumps[start_index:] = [
                (keyword, _widen_position(jump_position))
                for keyword, jump_position in self._pending_jumps[start_index:]
            ]
            exits = [exit_position and _widen_position(exit_position) for exit_position in exits]
        return _merge_positions(exits)

    def _merge_positions_within(
        self, flows: list[Flow], entry_position: PivotPosition
    ) -> PivotPosition:
        """Return the position that holds at every point of `flows`, given `entry_position`."""
        if _find_possible_pivots(*flows) or self._has_concurrent_pivot:
            return _widen_position(entry_position)
        return entry_position
