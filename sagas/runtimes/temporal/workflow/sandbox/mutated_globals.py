"""Finds the module globals that a saga's code mutates, and the code that depends on them.

A global that only other code mutates, such as a table that a resource loads, is not included.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from copy import copy
from types import FunctionType, ModuleType
from typing import Any

from sagas.definitions.references import (
    find_references,
    get_referenced_names,
    is_application_code,
    is_application_module,
    iterate_code_objects,
)
from sagas.runtimes.temporal.workflow.sandbox.bytecode import iterate_global_uses

_CONTAINER_TYPES = (list, dict, set, deque, defaultdict, Counter, OrderedDict)

isolated_globals: dict[int, dict[str, Any]] = {}
"""By the id of a module's globals: the values at worker start that each run needs a copy of."""
container_snapshots: dict[int, Any] = {}
"""By the id of a container in `isolated_globals`: its contents at worker start."""
_namespaces: dict[int, object] = {}
"""References to the globals in `isolated_globals`, so that their ids are not reused."""


def register_mutated_globals(references: Iterable[object], root_module: str) -> set[object]:
    """Add the globals that `references` mutate to `isolated_globals`.

    Returns:
        The functions in `references` that use those globals, directly or through other functions.
    """
    functions = {
        value
        for value in references
        if type(value) is FunctionType and is_application_code(value, root_module)
    }
    used_names = {name for fn in functions for name in get_referenced_names(fn.__code__)}
    uses = [
        (fn, use, use.namespace[use.name])
        for fn in functions
        # A class is referenced with all of its methods, including those that only steps call.
        if not _is_public_method(fn) or fn.__name__ in used_names
        for code in iterate_code_objects(fn.__code__)
        for use in iterate_global_uses(code, fn.__globals__)
        if is_application_module(str(use.namespace.get("__name__")), root_module)
    ]
    for _, use, value in uses:
        if use.is_assigned or (use.is_mutated and type(value) in _CONTAINER_TYPES):
            _isolate_global(use.namespace, use.name)
    direct_users = set()
    for fn, use, value in uses:
        if id(value) in container_snapshots or use.name in isolated_globals.get(
            id(use.namespace), ()
        ):
            _isolate_global(use.namespace, use.name)
            direct_users.add(id(fn))
    if not direct_users:
        return set()
    users: set[object] = {
        fn for fn in functions if not direct_users.isdisjoint(map(id, find_references(fn)))
    }
    # In reverse, so that in `package.module.function` each attribute precedes its module.
    for _, use, value in reversed(uses):
        if (type(value) is FunctionType and value in users) or (
            type(value) is ModuleType and id(vars(value)) in isolated_globals
        ):
            _isolate_global(use.namespace, use.name)
    return users


def copy_containers(value: Any) -> Any:
    """Copy nested lists, dicts and sets. All other objects are shared."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_containers(item) for item in value]
    return set(value) if type(value) is set else value


def copy_snapshot(container: Any) -> Any:
    """Copy a container of any supported type, and the lists, dicts and sets nested in it."""
    duplicate = copy(container)
    if isinstance(container, dict):
        for key, item in container.items():
            duplicate[key] = copy_containers(item)
        return duplicate
    return copy_containers(duplicate)


def _isolate_global(namespace: dict[str, Any], name: str) -> None:
    _namespaces[id(namespace)] = namespace
    value = isolated_globals.setdefault(id(namespace), {}).setdefault(name, namespace[name])
    if type(value) in _CONTAINER_TYPES and id(value) not in container_snapshots:
        container_snapshots[id(value)] = copy_snapshot(value)


def _is_public_method(fn: FunctionType) -> bool:
    return "." in fn.__qualname__.rpartition("<locals>.")[2] and not fn.__name__.startswith("_")
