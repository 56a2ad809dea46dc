"""Abstract values of expressions. Most are `UNKNOWN`, which never produces a finding."""

import ast
import builtins
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from sagas.analysis.flow import SourceLocation, Task
from sagas.analysis.syntax import FunctionNode, find_assigned_names, find_shared_names
from sagas.definitions.module_globals import get_global
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step

_MAX_COLLECTION_SIZE = 50
_MISSING = object()


class Value: ...


UNKNOWN = Value()


@dataclass(eq=False)
class KnownObject(Value):
    """An object that exists at analysis time: a global, a closure variable or a literal."""

    obj: Any
    is_exact: bool = True
    """False for a step with computed options or from a container. It is drawn but not checked."""


@dataclass(eq=False)
class Instance(Value):
    """An instance of `cls` that is created at run time."""

    cls: type


@dataclass(eq=False)
class Alternatives(Value):
    """One of `values`, selected at run time."""

    values: list[Value]


@dataclass(eq=False)
class CollectionValue(Value):
    """A list, tuple or set. If `is_exact` is False, `elements` may be incomplete."""

    elements: list[Value]
    is_exact: bool = True


@dataclass(eq=False)
class LoopElement(Value):
    """An element that a loop added to a `CollectionValue`, once per iteration."""

    loop_label: str
    element: Value


@dataclass(eq=False)
class AttributeReference(Value):
    """An attribute of a collection, a step or another value whose methods are modeled."""

    owner: Value
    name: str


@dataclass(eq=False)
class Arguments:
    positional: list[Value] = field(default_factory=list)
    keyword: dict[str, Value] = field(default_factory=dict)
    unpacked: list[Value] = field(default_factory=list)
    """Arguments whose position or name is unknown, as from `*args` and `**kwargs`."""

    def __iter__(self) -> Iterator[Value]:
        return iter([*self.positional, *self.keyword.values(), *self.unpacked])


@dataclass(eq=False)
class Partial(Value):
    """A `functools.partial` object or a bound method."""

    function: Value
    arguments: Arguments


@dataclass(eq=False)
class Closure(Value):
    """A function with an AST: one that the saga body defines, or one whose source was found."""

    node: FunctionNode
    enclosing_scope: VariableScope
    defaults: dict[str, Value]


@dataclass(eq=False)
class DeferredCall(Value):
    """A coroutine or context manager, which has no effect until it is awaited or entered."""

    function: Value
    arguments: Arguments
    node: ast.Call
    location: SourceLocation
    is_consumed: bool = False


@dataclass(eq=False)
class StartedTask(Value):
    task: Task


class VariableScope:
    """The variables of one function call.

    A name that is in neither this scope nor a `parent` is resolved in the closure cells and the
    globals of `root_function`.
    """

    def __init__(
        self, root_function: FunctionType, node: FunctionNode | None, parent: VariableScope | None
    ) -> None:
        self.root_function, self.parent = root_function, parent
        inherited_names: frozenset[str] = parent.shared_names if parent else frozenset()
        self.shared_names: frozenset[str] = find_shared_names(node) if node else inherited_names
        self.variables: dict[str, Value] = {}
        if node:
            body = node.body if isinstance(node.body, list) else [node.body]
            self.variables = dict.fromkeys(find_assigned_names(*body), UNKNOWN)

    def get_variable(self, name: str) -> Value:
        if name in self.variables:
            return self.variables[name]
        if self.parent:
            return self.parent.get_variable(name)
        function = self.root_function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        with suppress(ValueError, KeyError):  # The variable is not assigned yet.
            if name in cells:
                return wrap_object(cells[name].cell_contents)
            builtin = vars(builtins).get(name, _MISSING)
            return wrap_object(get_global(function.__globals__, name, builtin))
        return UNKNOWN

    def set_variable(self, name: str, value: Value) -> None:
        is_shared = name in self.shared_names
        self.variables[name] = merge_values([value, UNKNOWN]) if is_shared else value

    def invalidate_variables(self, names: Iterable[str]) -> None:
        """Add `UNKNOWN` to the possible values of `names`, which may have been rebound."""
        for name in names:
            self.variables[name] = merge_values([self.variables.get(name, UNKNOWN), UNKNOWN])


def wrap_object(obj: object, *, is_exact: bool = True) -> Value:
    """Return the abstract value of the Python object `obj`."""
    if obj is _MISSING:
        return UNKNOWN
    if type(obj) is MethodType:
        return Partial(KnownObject(obj.__func__), Arguments([KnownObject(obj.__self__)]))
    return KnownObject(obj, is_exact)


def merge_values(values: Iterable[Value]) -> Value:
    """Return the union of `values` without duplicates, or `UNKNOWN` if there are none."""
    values_by_identity: dict[object, Value] = {}
    for value in values:
        for alternative in list_alternatives(value):
            identity: object = alternative
            if type(alternative) is KnownObject:
                identity = id(alternative.obj), alternative.is_exact
            values_by_identity.setdefault(identity, alternative)
    distinct_values = list(values_by_identity.values())
    if len(distinct_values) > 1:
        return Alternatives(distinct_values)
    return distinct_values[0] if distinct_values else UNKNOWN


def list_alternatives(value: Value) -> list[Value]:
    return value.values if isinstance(value, Alternatives) else [value]


def convert_to_collection(value: Value) -> CollectionValue:
    """Return the elements that iteration over `value` yields."""
    match value:
        case CollectionValue():
            return value
        case KnownObject(obj) if type(obj) in (list, tuple) and len(obj) <= _MAX_COLLECTION_SIZE:
            # A list may be mutated before the saga runs.
            elements = [wrap_object(element, is_exact=False) for element in obj]
            return CollectionValue(elements, is_exact=type(obj) is tuple or bool(obj))
        case Alternatives():
            collections = map(convert_to_collection, value.values)
            elements = [element for collection in collections for element in collection.elements]
            return CollectionValue(elements, is_exact=False)
    return CollectionValue([UNKNOWN], is_exact=False)


def merge_elements(value: Value) -> Value:
    """Return the abstract value of an arbitrary element of the container `value`."""
    if (
        isinstance(value, KnownObject)
        and type(value.obj) is dict
        and len(value.obj) <= _MAX_COLLECTION_SIZE
    ):
        elements = [wrap_object(element, is_exact=False) for element in value.obj.values()]
        return merge_values(elements if all(map(callable, value.obj.values())) else [UNKNOWN])
    return merge_values(map(unwrap_loop_element, convert_to_collection(value).elements))


def unwrap_loop_element(value: Value) -> Value:
    return unwrap_loop_element(value.element) if isinstance(value, LoopElement) else value


def resolve_attribute(value: Value, name: str) -> Value:
    """Resolve the attribute `name` of `value` without executing application code."""
    match value:
        case Alternatives():
            return merge_values(resolve_attribute(owner, name) for owner in value.values)
        case CollectionValue() | DeferredCall() | StartedTask():
            return AttributeReference(value, name)
        case KnownObject(Step() | SagaDefinition()) if name in ("options", "fn"):
            return AttributeReference(value, name)
        case KnownObject(SagaDefinition()) if name == "run_child":
            return AttributeReference(value, name)
        case KnownObject(ModuleType(__name__="sagas") as module):
            return wrap_object(getattr(module, name, _MISSING))  # Its exports are loaded lazily.
        case KnownObject(ModuleType() as module):
            return wrap_object(get_global(vars(module), name, _MISSING))
        case KnownObject(obj) | Instance(obj):
            return _resolve_static_attribute(value, obj, name)
    return UNKNOWN


def _resolve_static_attribute(owner: Value, obj: object, name: str) -> Value:
    attribute = inspect.getattr_static(obj, name, _MISSING)
    is_class = isinstance(owner, KnownObject) and isinstance(obj, type)
    cls = obj if isinstance(obj, type) else type(obj)
    if isinstance(attribute, staticmethod):
        return KnownObject(attribute.__func__)
    if isinstance(attribute, classmethod):
        return Partial(KnownObject(attribute.__func__), Arguments([KnownObject(cls)]))
    if (
        inspect.isroutine(attribute)
        and not is_class
        and inspect.getattr_static(cls, name, None) is attribute
    ):
        is_bound = not isinstance(attribute, BuiltinFunctionType)
        if isinstance(attribute, FunctionType) or callable(attribute):
            function = KnownObject(attribute)
            return Partial(function, Arguments([owner])) if is_bound else function
    # A data attribute may be reassigned before the saga runs.
    is_data = not callable(attribute) and type(attribute).__module__.partition(".")[0] != "sagas"
    return UNKNOWN if is_data else wrap_object(attribute)


def get_truth_value(value: Value) -> bool | None:
    """Return `bool(value)` if `value` is a known bool, int, str or `None`, and otherwise `None`."""
    if isinstance(value, KnownObject) and type(value.obj) in (bool, int, str, type(None)):
        return bool(value.obj)
    return None
