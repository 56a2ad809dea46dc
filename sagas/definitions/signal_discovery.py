"""Determines from a saga's code which signals and updates it can receive, and validates them."""

import gc
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from dis import opmap
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any, get_origin
from weakref import WeakKeyDictionary

from sagas.definitions.errors import InvalidValue
from sagas.definitions.references import (
    get_referenced_names,
    is_application_code,
    iterate_code_objects,
)
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.serialization import Json
from sagas.definitions.signal import Message, Signal
from sagas.definitions.update import Update

_CONTAINER_TYPES = (dict, list, tuple, set, frozenset, MappingProxyType, SimpleNamespace)
_SCALAR_TYPES = frozenset({str, bytes, int, float, bool})
_HANDLER_SETTER_NAMES = frozenset({"set_signal_handler", "set_dynamic_signal_handler"})
_LOOKUP_NAMES = frozenset({"getattr", "globals", "vars"})


@dataclass(frozen=True, slots=True)
class DeclaredSignals:
    by_name: dict[str, Signal[Any]]
    is_complete: bool
    """False if the saga may create a signal, look one up or set a raw handler at run time."""
    updates: dict[str, Update[Any, Any]]
    has_all_updates: bool


_declared_signals: WeakKeyDictionary[object, DeclaredSignals] = WeakKeyDictionary()


def get_declared_signals(saga: SagaDefinition[..., Any]) -> DeclaredSignals:
    """Return the signals that `saga` refers to. The first call must be outside the sandbox."""
    if saga not in _declared_signals:
        _declared_signals[saga] = _find_signals(saga)
    return _declared_signals[saga]


def get_signal_error(
    saga: SagaDefinition[..., Any],
    awaited: Mapping[str, Signal[Any]],
    name: str,
    data: Json,
    *,
    accepts_dynamic_name: bool,
) -> str:
    """Return why a run must refuse the signal `name` with the value `data`, or else `""`.

    Args:
        saga: The run's saga.
        awaited: The signals that the run has waited for.
        name: The signal name.
        data: The serialized value.
        accepts_dynamic_name: Whether to accept an unknown `name` if the saga may define it later.
    """
    declared = get_declared_signals(saga)
    signals = {**declared.by_name, **awaited}
    if name in signals:
        return get_value_error(signals[name], data)
    if accepts_dynamic_name and not declared.is_complete:
        return ""
    return f"the saga has no signal {name!r}; its signals are: {', '.join(signals) or 'none'}"


def get_value_error(message: Message, data: Json) -> str:
    """Return why `data` is not a valid value of `message`, or `""` if it is."""
    try:
        message.value_type.deserialize_input(data)
    except InvalidValue as error:
        return str(error)
    return ""


def _find_signals(saga: SagaDefinition[..., Any]) -> DeclaredSignals:
    """Search the references of `saga`, and the containers and objects that those omit."""
    signals: dict[str, Signal[Any]] = {}
    updates: dict[str, Update[Any, Any]] = {}
    root_module, is_complete, has_all_updates = saga.fn.__module__, True, True
    unvisited, visited_ids = saga.references[::-1], set[int]()
    while unvisited:
        value = unvisited.pop()
        if type(value) in _SCALAR_TYPES or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, Signal):
            signals[value.name] = value
            continue
        if isinstance(value, Update):
            updates[value.name] = value
            continue
        has_all_updates = has_all_updates and not _may_define(Update, value, root_module)
        if _may_define(Signal, value, root_module):
            is_complete = False
        elif isinstance(value, _CONTAINER_TYPES) or is_application_code(type(value), root_module):
            unvisited += gc.get_referents(value)
    return DeclaredSignals(signals, is_complete, updates, has_all_updates)


def _may_define(cls: type[Message], value: object, root_module: str) -> bool:
    """Return whether `value` may create or look up an instance of `cls` at run time."""
    if value is cls or get_origin(value) is cls:
        return True
    owner = value if isinstance(value, FunctionType | type) else type(value)
    if not is_application_code(owner, root_module):
        # References do not lead into an installed library, which may have signals of its own.
        module = sys.modules.get(owner.__module__)
        package = str(owner.__module__).partition(".")[0]
        if module is None or package == "sagas" or package in sys.stdlib_module_names:
            return False
        return any(member is cls or type(member) is cls for member in vars(module).values())
    if not isinstance(value, FunctionType):
        return False
    names, codes = get_referenced_names(value.__code__), iterate_code_objects(value.__code__)
    has_import = any(opmap["IMPORT_NAME"] in code.co_code[::2] for code in codes)
    has_lookup = has_import or not _LOOKUP_NAMES.isdisjoint(names)
    if cls is Update:
        return has_lookup and "set_handler" in names
    return (has_lookup and "wait" in names) or not _HANDLER_SETTER_NAMES.isdisjoint(names)
