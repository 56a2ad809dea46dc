"""Finds the globals that a code object loads and mutates."""

import dis
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

_MUTATING_METHODS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "reverse", "rotate", "sort"),
    *("add", "discard", "setdefault", "subtract", "update"),
    *("clear", "pop", "popitem", "popleft", "remove"),
}


class GlobalUse(NamedTuple):
    """A use of a module's global, by its name or as an attribute of the module."""

    namespace: dict[str, Any]
    name: str
    offset: int
    is_assigned: bool = False
    is_mutated: bool = False


def iterate_global_uses(code: CodeType, module_globals: dict[str, Any]) -> Iterator[GlobalUse]:
    """Yield the uses in `code`, excluding its nested functions. `os.environ` is two uses."""
    instructions = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    # `items[key] = value` and `items.append` start at the same source position as `items`.
    mutated_positions = {
        _get_start(op)
        for op in instructions
        if op.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
        or (op.opname == "LOAD_ATTR" and op.argval in _MUTATING_METHODS)
    }
    modules_by_position: dict[object, dict[str, Any]] = {}
    for op in instructions:
        position = _get_start(op)
        if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            namespace = module_globals
        elif op.opname in ("LOAD_ATTR", "STORE_ATTR") and position in modules_by_position:
            namespace = modules_by_position[position]
        else:
            continue
        if op.argval in namespace:
            is_assigned = op.opname.startswith("STORE")
            yield GlobalUse(
                namespace, op.argval, op.offset, is_assigned, position in mutated_positions
            )
            if type(value := namespace[op.argval]) is ModuleType:
                modules_by_position[position] = vars(value)


def _get_start(instruction: dis.Instruction) -> object:
    positions = instruction.positions
    return positions and (positions.lineno, positions.col_offset)
