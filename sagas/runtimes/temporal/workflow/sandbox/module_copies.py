"""Gives each workflow run a copy of its saga's module globals.

A run copies only the globals that the saga body refers to: restricted modules and functions are
imported through the sandbox, functions are rebound to the copy, and lists, dicts and sets are reset
to their values at worker start. In methods and other modules, it copies the `isolated_globals`.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import workflow
from temporalio.worker.workflow_sandbox import SandboxRestrictions

from sagas.definitions.context import HOST_MODULES
from sagas.definitions.references import get_referenced_names, is_application_code
from sagas.runtimes.temporal.workflow.sandbox.mutated_globals import (
    container_snapshots,
    copy_containers,
    copy_snapshot,
    isolated_globals,
)

type _GlobalFactory = Callable[[ModuleCopies], object]

ORIGINAL_GLOBALS_KEY = "__sagas_original_globals__"
"""In a copy of a module's globals, the key of the original."""

_RESTRICTED_MEMBERS = SandboxRestrictions.invalid_module_members_default
_factories: WeakKeyDictionary[FunctionType, dict[str, _GlobalFactory]] = WeakKeyDictionary()


class _OrderedSet(dict[object, None]):
    def add(self, member: object) -> None:
        self[member] = None

    def discard(self, member: object) -> None:
        self.pop(member, None)


class TaskGroup(asyncio.TaskGroup):
    """Cancels its tasks in creation order. The order in asyncio depends on memory addresses."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: Any = _OrderedSet()


_DETERMINISTIC_MEMBERS = {
    "TaskGroup": TaskGroup,
    "wait": workflow.wait,
    "as_completed": workflow.as_completed,
}
_deterministic_asyncio = ModuleType("asyncio")
vars(_deterministic_asyncio).update(vars(asyncio), **_DETERMINISTIC_MEMBERS)
_REPLACEMENTS_BY_ID = {id(asyncio): _deterministic_asyncio} | {
    id(getattr(asyncio, name)): member for name, member in _DETERMINISTIC_MEMBERS.items()
}


class ModuleCopies:
    """The copies of module globals that belong to one workflow run."""

    def __init__(self) -> None:
        # By the id of the original globals: the copy, and the names that were replaced in it.
        self._copies: dict[int, tuple[ModuleType, set[str]]] = {}
        self._containers: dict[int, object] = {}

    def bind_function(self, fn: Any, *, is_restricted: bool = True) -> Any:
        """Return a copy of `fn` that uses this run's globals. Other callables are unchanged.

        Args:
            fn: The function to copy.
            is_restricted: If False, only the `isolated_globals` are replaced for `fn`.
        """
        if type(fn) is not FunctionType:
            return fn
        module, replaced_names = self._copy_module(fn.__globals__)
        run_globals = vars(module)
        for name, create_value in get_global_factories(fn).items() if is_restricted else ():
            if name not in replaced_names:
                replaced_names.add(name)
                run_globals[name] = create_value(self)
        closure = fn.__closure__ and tuple(
            self._bind_cell(fn, cell, is_restricted) for cell in fn.__closure__
        )
        bound = FunctionType(fn.__code__, run_globals, fn.__name__, fn.__defaults__, closure)
        bound.__kwdefaults__, bound.__dict__ = fn.__kwdefaults__, fn.__dict__
        return bound

    def break_reference_cycles(self) -> None:
        """Restore the original functions and modules. A closure may outlive the run."""
        for module, replaced_names in self._copies.values():
            run_globals = vars(module)
            original = run_globals[ORIGINAL_GLOBALS_KEY]
            for name in (*replaced_names, *isolated_globals.get(id(original), ())):
                if type(run_globals.get(name)) in (FunctionType, ModuleType) and name in original:
                    run_globals[name] = original[name]

    def _bind_cell(self, fn: FunctionType, cell: CellType, is_restricted: bool) -> CellType:
        """Bind the function in `cell` if `fn` is a decorator's wrapper around it."""
        with suppress(ValueError, AttributeError):
            if cell.cell_contents is fn.__wrapped__:  # type: ignore[attr-defined]
                return CellType(self.bind_function(cell.cell_contents, is_restricted=is_restricted))
        return cell

    def _copy_module(self, original: dict[str, Any]) -> tuple[ModuleType, set[str]]:
        original = original.get(ORIGINAL_GLOBALS_KEY, original)
        if id(original) not in self._copies:
            module, replaced_names = self._copies[id(original)] = ModuleType(""), set()
            run_globals = vars(module)
            run_globals.update(original)
            run_globals[ORIGINAL_GLOBALS_KEY] = original
            for name, value in list(isolated_globals.get(id(original), {}).items()):
                run_globals[name] = self._copy_value(value)
                if type(value) is not FunctionType:
                    replaced_names.add(name)
        return self._copies[id(original)]

    def _copy_value(self, value: object) -> object:
        if type(value) is ModuleType:
            return self._copy_module(vars(value))[0]
        if id(value) not in container_snapshots:
            return self.bind_function(value, is_restricted=False)
        if id(value) not in self._containers:  # Several modules may import one container.
            self._containers[id(value)] = copy_snapshot(container_snapshots[id(value)])
        return self._containers[id(value)]


def get_global_factories(fn: FunctionType) -> dict[str, _GlobalFactory]:
    """Return, cached, a factory for each global of `fn` that needs a separate value in each run."""
    if fn not in _factories:
        names = [name for name in get_referenced_names(fn.__code__) if name in fn.__globals__]
        factories = {name: _build_factory(fn, name, fn.__globals__[name]) for name in names}
        _factories[fn] = {name: factory for name, factory in factories.items() if factory}
    return _factories[fn]


def _build_factory(owner: FunctionType, name: str, value: Any) -> _GlobalFactory | None:
    if id(value) in _REPLACEMENTS_BY_ID:
        return lambda _: _REPLACEMENTS_BY_ID[id(value)]
    if type(value) in (list, dict, set):
        snapshot = copy_containers(value)
        return lambda _: copy_containers(snapshot)
    if type(value) is ModuleType:
        if _RESTRICTED_MEMBERS.child_matcher(*value.__name__.split(".")):
            return lambda _: __import__(value.__name__, fromlist=["__name__"])
        return None
    if type(value) is FunctionType and (
        getattr(inspect.unwrap(value), "__globals__", None) is owner.__globals__
        or (inspect.iscoroutinefunction(value) and is_application_code(value, owner.__module__))
    ):
        return lambda copies: copies.bind_function(value)
    member = getattr(value, "__name__", name) if callable(value) else name
    for module in (*_RESTRICTED_MEMBERS.children, str(getattr(value, "__module__", ""))):
        is_member = getattr(HOST_MODULES.get(module), "__dict__", {}).get(member, owner) is value
        if is_member and _RESTRICTED_MEMBERS.child_matcher(*module.split("."), member):
            return lambda _: getattr(__import__(module, fromlist=[member]), member)
    return None
