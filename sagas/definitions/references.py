"""Finds the objects that a function refers to, without calling it."""

import builtins
import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from sys import stdlib_module_names
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from sagas.definitions.context import HOST_MODULES
from sagas.definitions.module_globals import get_globals
from sagas.definitions.resource import Resource
from sagas.definitions.wrappers import unwrap_function

# `frozendict` is new in Python 3.15. Other mappings are not read, since that may run their code.
_MAPPING_TYPES: Any = (dict, MappingProxyType, getattr(builtins, "frozendict", dict))
_CONTAINER_TYPES: Any = (*_MAPPING_TYPES, list, tuple, set, frozenset)


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


@lru_cache(maxsize=4096)
def get_referenced_names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names used in `code` and its nested functions."""
    names = (name for nested in iterate_code_objects(code) for name in nested.co_names)
    return tuple(dict.fromkeys(names))


@lru_cache(maxsize=4096)
def get_child_saga_names(code: CodeType) -> frozenset[str]:
    """Return the names on which `code` and its nested functions call `run_child`."""
    return frozenset(
        str(owner.argval)
        for nested in iterate_code_objects(code)
        if "run_child" in nested.co_names
        for owner, attribute in pairwise(dis.get_instructions(nested))
        if (attribute.opname, attribute.argval) == ("LOAD_ATTR", "run_child")
    )


def has_empty_body(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` has no statement but `...`, `pass` or `raise NotImplementedError`."""
    code = inspect.unwrap(fn).__code__
    if code.co_names == ("NotImplementedError",):
        return not code.co_freevars
    # Only operands are compared, since the opcode that loads `None` depends on the Python version.
    loaded = [op.argval for op in dis.get_instructions(code) if op.opname.startswith("LOAD")]
    return not code.co_names and loaded == [None]


def find_references(fn: Callable[..., Any], skip: Iterable[object] = ()) -> list[object]:
    """Return what `fn` refers to, through the application's functions, classes and resources.

    The order is depth-first, with each object after the objects that it refers to. Steps and sagas
    are included but not traversed. The objects in `skip` are neither.
    """
    references: list[object] = []
    visited = {id(value) for value in skip}
    root_package = _get_root_package(fn)

    def visit_value(value: object, names: tuple[str, ...]) -> None:
        # A module is visited once per referring function, since each may use other attributes.
        identity = hash((id(value), names)) if isinstance(value, ModuleType) else id(value)
        if identity in visited:
            return
        visited.add(identity)
        if isinstance(value, FunctionType):
            names = get_referenced_names(value.__code__)
        for child in _get_direct_references(value, names, root_package):
            visit_value(child, names)
        references.append(value)

    visit_value(fn, ())
    return references


def find_resources(fn: Callable[..., Any], skip: Iterable[object] = ()) -> list[Resource[Any]]:
    """Return the resources that `fn` refers to, each after those that it depends on."""
    return [value for value in find_references(fn, skip) if isinstance(value, Resource)]


def is_application_code(value: Any, root_module: str) -> bool:
    """Return whether `value` is defined in the package of `root_module`, or in uninstalled code.

    Other installed libraries are large and contain no steps, so callers do not traverse them.
    """
    return is_application_module(str(getattr(value, "__module__", "")), root_module)


def is_application_module(module: str, root_module: str) -> bool:
    """Return whether `module` is in the package of `root_module`, or is not installed."""
    package = module.partition(".")[0]
    if package == "sagas" or package in stdlib_module_names:
        return False
    file = getattr(HOST_MODULES.get(module), "__file__", None) or ""
    return package == root_module.partition(".")[0] or "-packages" not in file


def _get_direct_references(value: Any, names: tuple[str, ...], root_package: str) -> list[object]:
    if isinstance(value, Resource):
        return [value.fn]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, _CONTAINER_TYPES):
        members = [*value, *value.values()] if isinstance(value, _MAPPING_TYPES) else list(value)
        return [member for member in members if _may_refer_to_definition(member)]
    if isinstance(value, ModuleType):
        return get_globals(vars(value), names)
    if isinstance(value, FunctionType):
        children = [inspect.unwrap(value)]
        if not is_application_code(value, root_package):
            return children
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The closure variable is not assigned yet.
                children.append(cell.cell_contents)
        children += value.__defaults__ or ()
        return children + get_globals(value.__globals__, names)
    cls = value if isinstance(value, type) else type(value)
    if is_application_code(cls, root_package):
        members = [*cls.__bases__, *vars(cls).values(), *getattr(value, "__dict__", {}).values()]
        return members if value is cls else [*bind_method_steps(value), *members]
    return []


def bind_method_steps(instance: object) -> list[object]:
    """Return the steps that the `@step` methods of the class of `instance` have on it."""
    members = {
        name: unwrap_function(member)
        for cls in reversed(type(instance).__mro__)
        for name, member in vars(cls).items()
    }
    # `MethodStep` is matched by a method, because its module imports this one.
    unbound: list[Any] = [
        member for member in members.values() if hasattr(type(member), "bind_compensation")
    ]
    return [method_step.__get__(instance) for method_step in unbound]


def _may_refer_to_definition(member: object) -> bool:
    """Return whether to visit the `member` of a container. Data, which may be large, is skipped."""
    if type(member) in (str, int, float):
        return False
    # `Signal` is matched by its module, which imports this one.
    is_signal = any(cls.__module__ == "sagas.definitions.signal" for cls in type(member).__mro__)
    return is_signal or callable(member) or isinstance(member, (Resource, *_CONTAINER_TYPES))


def _get_root_package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]
