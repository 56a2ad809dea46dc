"""Renders the outline of a saga as a Mermaid flowchart."""

from collections import defaultdict

from sagas.analysis.flowchart import (
    BOX,
    DIAMOND,
    HEXAGON,
    PARALLELOGRAM,
    STADIUM,
    EdgeSource,
    Flowchart,
)
from sagas.analysis.outline import OutlineNode


def render_saga_diagram(root: OutlineNode) -> str:
    """Return the Mermaid source for the outline whose root node is `root`."""
    renderer = _OutlineRenderer()
    start_id = renderer.chart.add_node(root.label, shape=STADIUM)
    body = [node for node in root.parts if node.kind != "compensation"]
    if exits := renderer.render_jump_scope(body, [(start_id, "")], "return"):
        done_id = renderer.chart.add_node("done", sources=exits, shape=STADIUM, style="good")
        exits = [(done_id, "if compensated")]
    for compensation in root.parts[len(body) :]:
        with renderer.chart.open_subgraph(compensation.label):
            renderer.render_jump_scope(compensation.parts, exits, "return")
    return str(renderer.chart)


class _OutlineRenderer:
    """Adds outline nodes to `chart`.

    Each method takes the incoming edges as `sources`, and returns the outgoing edges.
    """

    def __init__(self) -> None:
        self.chart = Flowchart()
        self._pending_jumps: defaultdict[str, list[EdgeSource]] = defaultdict(list)

    def render_jump_scope(
        self, nodes: list[OutlineNode], sources: list[EdgeSource], keyword: str
    ) -> list[EdgeSource]:
        """Render `nodes` as a sequence whose end is the target of the `keyword` jumps in it."""
        outer_jumps = self._pending_jumps.pop(keyword, [])
        exits = self._render_sequence(nodes, sources) + self._pending_jumps[keyword]
        self._pending_jumps[keyword] = outer_jumps
        return exits

    def _render_sequence(
        self, nodes: list[OutlineNode], sources: list[EdgeSource]
    ) -> list[EdgeSource]:
        for node in nodes:
            sources = self._render_node(node, sources)
        return sources

    def _render_node(self, node: OutlineNode, sources: list[EdgeSource]) -> list[EdgeSource]:
        chart = self.chart
        match node.kind:
            case "step":
                node_id = chart.add_node(node.label, node.note, sources=sources)
                if node.compensation:
                    compensation_id = chart.add_node(node.compensation, style="compensation")
                    chart.add_edges([(node_id, "compensation")], compensation_id, "-.->")
                if node.confirmation:
                    confirmation_id = chart.add_node(node.confirmation, style="good")
                    chart.add_edges([(node_id, "confirmation")], confirmation_id, "-.->")
                return [(node_id, "")]
            case "pivot":
                step_names = [child.label for child in node.parts if child.kind == "step"]
                sources = sources if step_names else self._render_sequence(node.parts, sources)
                label = " on ".join(["pivot", *step_names])
                return [(chart.add_node(label, sources=sources, shape=HEXAGON, style="pivot"), "")]
            case "wait" | "publish" | "unknown":
                shape = BOX if node.kind == "unknown" else PARALLELOGRAM
                return [(chart.add_node(node.label, sources=sources, shape=shape), "")]
            case "raise":
                chart.add_node(node.label, sources=sources, shape=STADIUM, style="bad")
                return []
            case "continue_as_new":
                chart.add_node(node.label, sources=sources, shape=STADIUM)
                return []
            case "return" | "break" | "continue":
                self._pending_jumps[node.kind] += sources
                return []
            case "branch":
                node_id = chart.add_node(node.label, sources=sources, shape=DIAMOND)
                return [
                    edge
                    for arm in node.parts
                    for edge in self._render_sequence(arm.parts, [(node_id, arm.label)])
                ]
            case "loop" | "forever":
                return self._render_loop(node, sources)
            case "try":
                return self._render_try(node, sources)
            case "function":
                return self.render_jump_scope(node.parts, sources, "return")
        with chart.open_subgraph(node.label):
            if node.kind == "parallel":
                return [
                    edge
                    for branch in node.parts
                    for edge in self._render_sequence(branch.parts, sources)
                ]
            if node.kind == "saga":
                return self.render_jump_scope(node.parts, sources, "return")
            if node.kind == "each":
                return self._render_loop_body(node, sources)[0]
            exits = self._render_sequence(node.parts, sources)
        return sources if node.kind == "task" else exits

    def _render_loop_body(
        self, loop: OutlineNode, sources: list[EdgeSource]
    ) -> tuple[list[EdgeSource], list[EdgeSource]]:
        """Render the body of `loop`, and return its back edges and its `break` edges."""
        outer_breaks = self._pending_jumps.pop("break", [])
        back_edges = self.render_jump_scope(loop.parts, sources, "continue")
        break_edges, self._pending_jumps["break"] = self._pending_jumps["break"], outer_breaks
        return back_edges, break_edges

    def _render_loop(self, loop: OutlineNode, sources: list[EdgeSource]) -> list[EdgeSource]:
        header_id = self.chart.add_node(loop.label, sources=sources, shape=DIAMOND)
        back_edges, break_edges = self._render_loop_body(loop, [(header_id, "each time")])
        self.chart.add_edges(back_edges, header_id)
        return break_edges if loop.kind == "forever" else [(header_id, "then"), *break_edges]

    def _render_try(self, node: OutlineNode, sources: list[EdgeSource]) -> list[EdgeSource]:
        body, *clauses = node.parts
        if body.parts:
            with self.chart.open_subgraph("try") as try_id:
                exits = self._render_sequence(body.parts, sources)
        else:
            try_id = self.chart.add_node("try", sources=sources)
            exits = [(try_id, "")]
        handler_exits: list[EdgeSource] = []
        for clause in clauses:
            if clause.kind == "except":
                handler_exits += self._render_sequence(clause.parts, [(try_id, clause.label)])
            elif clause.kind == "else":
                exits = self._render_sequence(clause.parts, exits)
            else:
                entries = exits + handler_exits
                finally_exits = self._render_sequence(
                    clause.parts, entries or [(try_id, "finally")]
                )
                exits, handler_exits = finally_exits if entries else [], []
        return exits + handler_exits
