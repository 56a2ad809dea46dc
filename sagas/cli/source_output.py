"""The output of `sagas check`, `sagas graph` and `sagas replay`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.tree import Tree

from sagas.analysis.check import CheckResult
from sagas.analysis.outline import OutlineNode
from sagas.analysis.saga_diagram import render_saga_diagram
from sagas.cli.formatting import format_count
from sagas.cli.output import Line, build_line, get_console, print_json, print_line, print_notice

if TYPE_CHECKING:
    from sagas.worker.replay import ReplaySummary

_NODE_STYLES = {
    "step": "bold",
    "pivot": "bold yellow",
    "wait": "cyan",
    "publish": "cyan",
    "raise": "red",
    "unknown": "dim",
}
_REPLAY_OUTCOME_LABELS = {
    "blocked": "would block",
    "changed": "would change",
    "unreadable": "could not be read",
}


def print_findings(check_result: CheckResult, *, ok: bool, as_json: bool) -> None:
    findings = [
        replace(finding, file=_to_relative_path(finding.file)) for finding in check_result.findings
    ]
    if as_json:
        print_json({"ok": ok, **asdict(replace(check_result, findings=findings))})
        return
    for finding in findings:
        print_line(
            (f"{finding.file}:{finding.line}: ", "bold"),
            (finding.severity, "bold red" if finding.severity == "error" else "bold yellow"),
            f": {finding.problem} ",
            (f"[{finding.code}]", "dim"),
        )
        print_line(f"  fix: {finding.fix}")
    for name in check_result.unread:
        print_notice(f"The source of {name} could not be read, so it was not checked.")
    saga_count = len(check_result.sagas) - len(check_result.unread)
    summary = format_count(len(findings), "problem") if findings else "no problems"
    print_line(f"Checked {format_count(saga_count, 'saga')}: {summary}.")


def print_outline(root: OutlineNode, *, mermaid: bool, as_json: bool) -> None:
    if as_json:
        print_json({**asdict(root), "mermaid": render_saga_diagram(root)})
    elif mermaid:
        print(render_saga_diagram(root))
    else:
        tree = Tree(build_line((root.label, "bold")))
        _add_nodes(tree, root.parts)
        get_console().print(tree)


def _add_nodes(tree: Tree, nodes: list[OutlineNode]) -> None:
    """Add `nodes` to `tree` recursively, flattening those that only group their children."""
    for node in nodes:
        children = node.parts
        if node.kind == "try" or (node.kind == "lane" and len(children) == 1):
            _add_nodes(tree, children)
        elif node.kind == "branch" and [child.label for child in children] == ["yes", "no"]:
            _add_nodes(tree.add(_render_node(node)), children[0].parts)
            if children[1].parts:
                _add_nodes(tree.add("else"), children[1].parts)
        elif node.kind == "pivot" and [child.kind for child in children] == ["step"]:
            tree.add(_render_node(replace(node, label=f"pivot on {children[0].label}")))
        elif node.kind == "case" and not node.label and len(children) == 1:
            _add_nodes(tree, children)
        elif children or node.kind != "case":
            _add_nodes(tree.add(_render_node(node)), children)


def _render_node(node: OutlineNode) -> Line:
    label = f"case {node.label}".strip() if node.kind == "case" else node.label
    annotation = f"compensation: {node.compensation}" if node.compensation else node.note
    if node.confirmation:
        annotation = ", ".join(filter(None, [annotation, f"confirmation: {node.confirmation}"]))
    return build_line(
        (label, _NODE_STYLES.get(node.kind, "")), (f"  ({annotation})" if annotation else "", "dim")
    )


def print_replay_results(results: ReplaySummary, *, ok: bool, as_json: bool) -> None:
    failures = [result for result in results.replayed if result.outcome != "ok"]
    skipped, unpolled = _build_count_rows(results.skipped), _build_count_rows(results.unpolled)
    unchecked = _build_count_rows(results.unchecked)
    pinned = [
        {"saga": saga_name, "deployment": deployment, "build_id": build_id, "count": count}
        for (saga_name, deployment, build_id), count in sorted(results.pinned.items())
    ]
    if as_json:
        details = {"problems": failures, "skipped": skipped, "unpolled": unpolled}
        details |= {"unchecked": unchecked, "pinned": pinned}
        print_json({"ok": ok, "replayed": len(results.replayed), **details})
        return
    for failure in failures:
        origin = ", ".join(filter(None, [failure.saga, failure.file]))
        print_line(
            (failure.id, "bold"),
            f" ({origin}) ",
            (_REPLAY_OUTCOME_LABELS[failure.outcome], "bold red"),
            f": {failure.reason}",
        )
    for row in unchecked:
        print_line(
            ("Not checked: ", "bold red"),
            f"{row['count']} of {row['saga']} on task queue {row['task_queue']}. ",
            "It calls only steps of this code, which may have renamed it. ",
            "Pass each task queue that this code serves with --task-queue.",
        )
    for row in pinned:
        print_line(
            ("Pinned: ", "yellow"),
            f"{row['count']} of {row['saga']} on build {row['build_id']} of {row['deployment']}. ",
            "Keep that version's workers running, or pass --build-id to check a move to this code.",
        )
    for row in _build_count_rows(results.skipped - results.unchecked):
        print_line(
            ("Not replayed: ", "yellow"),
            f"{row['count']} of {row['saga']} on task queue {row['task_queue']}. ",
            "This code does not define that saga. If it was renamed or removed, ",
            "pass its task queue with --task-queue.",
        )
    for row in unpolled:
        print_line(
            ("Note: ", "yellow"),
            f"{row['count']} of {row['saga']} on task queue {row['task_queue']}. ",
            "This code does not declare that task queue, so keep a worker running on it.",
        )
    if not results.replayed:
        prefix = "Nothing" if unchecked else "There is no open saga for this code, so nothing"
        print_line(f"{prefix} was replayed.")
        return
    outcome_counts = Counter(failure.outcome for failure in failures)
    summary = ", ".join(
        f"{count} {_REPLAY_OUTCOME_LABELS[outcome]}" for outcome, count in outcome_counts.items()
    )
    saga_count = format_count(len(results.replayed), "saga")
    print_line(f"Replayed {saga_count}: {summary or 'all are compatible with this code'}.")


def _build_count_rows(counts: Mapping[tuple[str, str], int]) -> list[dict[str, object]]:
    """Convert `counts`, keyed by saga name and task queue, to sorted JSON objects."""
    return [
        {"saga": saga_name, "task_queue": task_queue, "count": count}
        for (saga_name, task_queue), count in sorted(counts.items())
    ]


def _to_relative_path(filename: str) -> str:
    """Return `filename` relative to the current directory, or unchanged if it is outside it."""
    path = Path(filename)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else filename
