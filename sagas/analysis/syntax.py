"""Lookup of a function's AST, and queries on AST nodes."""

import ast
import linecache
import warnings
from functools import lru_cache
from types import FunctionType

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_MAX_SOURCE_LENGTH = 60


def find_function_node(function: FunctionType) -> FunctionNode | None:
    """Return the AST of `function`, or `None` if its source is missing or ambiguous."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    candidates = _index_functions(source).get((code.co_firstlineno, code.co_name), [])
    return candidates[0] if len(candidates) == 1 else None


@lru_cache(maxsize=64)
def _index_functions(source: str) -> dict[tuple[int, str], list[FunctionNode]]:
    """Index the functions in `source` by first line and name, which identify a code object."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError:  # The file was modified after it was imported.
        return {}
    index: dict[tuple[int, str], list[FunctionNode]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            index.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(header.lineno for header in [node, *node.decorator_list])
            index.setdefault((first_line, node.name), []).append(node)
    return index


def find_assigned_names(*nodes: ast.AST) -> set[str]:
    """Return the names that `nodes` may bind."""
    names: set[str] = set()
    for node in nodes:
        match node:
            case (
                ast.Name(id=name, ctx=ast.Store() | ast.Del())
                | ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
            ):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
                continue
            case ast.comprehension():
                names |= find_assigned_names(node.iter, *node.ifs)
                continue
        names |= find_assigned_names(*ast.iter_child_nodes(node))
    return names


def find_referenced_names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


@lru_cache(maxsize=1024)
def find_shared_names(function: FunctionNode) -> frozenset[str]:
    """Return the `nonlocal` and `global` names in `function`, which other code may rebind."""
    declarations = [
        node for node in ast.walk(function) if isinstance(node, ast.Nonlocal | ast.Global)
    ]
    return frozenset(name for declaration in declarations for name in declaration.names)


def has_node_type(statements: list[ast.stmt], *node_types: type[ast.AST]) -> bool:
    """Return True if `statements` contain a node of one of `node_types`, at any depth."""
    return any(
        isinstance(node, node_types) for statement in statements for node in ast.walk(statement)
    )


def is_async_function(node: FunctionNode) -> bool:
    return isinstance(node, ast.AsyncFunctionDef)


def format_source(node: ast.AST) -> str:
    """Return the source of `node`, truncated to `_MAX_SOURCE_LENGTH` characters."""
    source = ast.unparse(node)
    return source if len(source) <= _MAX_SOURCE_LENGTH else source[: _MAX_SOURCE_LENGTH - 1] + "…"
