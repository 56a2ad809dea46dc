"""A Mermaid flowchart builder that escapes all markup in labels."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sagas.definitions.text import escape_control_characters

type EdgeSource = tuple[str, str]
"""The source node id and the label of an edge whose target is not assigned yet."""

BOX, STADIUM, HEXAGON, DIAMOND, PARALLELOGRAM = "[]", "([])", "{{}}", "{}", "[//]"

_CLASS_STYLES = {
    "good": "fill:#dcfce7,stroke:#15803d,color:#052e16",
    "bad": "fill:#fee2e2,stroke:#b91c1c,color:#450a0a",
    "compensation": "fill:#f1f5f9,stroke:#64748b,color:#0f172a,stroke-dasharray:4 3",
    "pivot": "fill:#fef3c7,stroke:#b45309,color:#451a03",
}
# Mermaid parses labels as Markdown and HTML, in which `-`, `_` and `.` are literal inside a word.
# It also parses any line that contains "direction TB" as a statement.
_MARKUP = re.compile(r"(?<=direction) |(?<=www)\.|(?<![^\W_])[-_.]|[-_.](?![^\W_])|[^-\w .,'?=]")


def _format_label(lines: Iterable[str]) -> str:
    escaped = (
        _MARKUP.sub(lambda match: f"#{ord(match[0])};", escape_control_characters(line))
        for line in lines
    )
    return '"' + ("<br>".join(filter(None, escaped)) or " ") + '"'


class Flowchart:
    def __init__(self) -> None:
        self._node_lines = ["flowchart TD"]
        self._edge_lines: list[str] = []
        self._node_ids_by_style: dict[str, list[str]] = {}
        self._node_count = 0
        self._indent = "    "

    def add_node(
        self, *lines: str, sources: Iterable[EdgeSource] = (), shape: str = BOX, style: str = ""
    ) -> str:
        """Add a node labeled `lines` with an edge from each of `sources`, and return its id."""
        node_id, midpoint = self._allocate_id(), len(shape) // 2
        opening, closing = shape[:midpoint], shape[midpoint:]
        self._node_lines.append(f"{self._indent}{node_id}{opening}{_format_label(lines)}{closing}")
        if style:
            self._node_ids_by_style.setdefault(style, []).append(node_id)
        self.add_edges(sources, node_id)
        return node_id

    def add_edges(self, sources: Iterable[EdgeSource], target_id: str, arrow: str = "-->") -> None:
        for source_id, text in sources:
            label = f"|{_format_label([text])}|" if text else ""
            self._edge_lines.append(f"    {source_id} {arrow}{label} {target_id}")

    @contextmanager
    def open_subgraph(self, title: str) -> Iterator[str]:
        """Yield the id of a new subgraph that contains the nodes added inside the block."""
        subgraph_id, outer_indent = self._allocate_id(), self._indent
        self._node_lines.append(f"{outer_indent}subgraph {subgraph_id} [{_format_label([title])}]")
        self._indent += "    "
        yield subgraph_id
        self._indent = outer_indent
        self._node_lines.append(f"{outer_indent}end")

    def __str__(self) -> str:
        style_lines = [
            f"    classDef {style} {_CLASS_STYLES[style]}\n    class {','.join(node_ids)} {style}"
            for style, node_ids in self._node_ids_by_style.items()
        ]
        # Edges follow all nodes: an edge declared in a subgraph moves both endpoints into it.
        return "\n".join([*self._node_lines, *self._edge_lines, *style_lines])

    def _allocate_id(self) -> str:
        self._node_count += 1
        return f"n{self._node_count}"
