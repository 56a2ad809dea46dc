"""Serializable exceptions, which cross process boundaries with their class and attributes."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Any, get_type_hints

from pydantic_core import from_json, to_json

from sagas.definitions.errors import DefinitionError, InvalidValue, Rejected
from sagas.definitions.serialization import ValueType

AFTER_PIVOT_SUFFIX = ", raised after the pivot"
MAX_MESSAGE_LENGTH = 1_000
_MAX_FIELD_BYTES = 32_000
_MAX_GROUP_MEMBERS = 10
_MAX_CAUSE_DEPTH = 3
_UNTYPED_FIELD = ValueType(Any, "the field")


class Blocked(Exception):
    """The saga's code has a defect that must not cause a rollback. It fails the workflow task.

    Histories store the name of this class.
    """


class ChildFailed(Exception):
    """A child saga or its recovery closed with neither a result nor a complete rollback."""


class CompensationRequested(Exception):
    """The cause of a rollback that a parent saga or `Handle.compensate` requested."""


# Histories store these paths, so they stay the same wherever the classes are defined.
_STORED_CLASS_PATHS: dict[type, str] = {
    Rejected: "sagas.definitions.errors:Rejected",
    Blocked: "sagas.engine.run:Blocked",
}
_STORED_CLASSES = {path: cls for cls, path in _STORED_CLASS_PATHS.items()}


@dataclass(slots=True)
class Failure:
    """A serialized exception. `classes` has `module:name` of its class, then of each base class."""

    type: str
    message: str = ""
    classes: list[str] = field(default_factory=list)
    args: list[Any] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    cause: Failure | None = None
    members: list[Failure] = field(default_factory=list)
    has_no_effect: bool = False
    """Whether the attempt had no side effect, although the exception is not a rejection."""
    retry_delay: float | None = None
    """The delay before the next attempt, if the exception requested one."""
    result_type: str | None = None
    """If a step is retried after this failure: the type of the result that `resolve` takes."""

    @property
    def is_deferral(self) -> bool:
        """Whether the attempt raised `RetryAfter`."""
        return self.has_no_effect and self.retry_delay is not None

    @property
    def is_rejection(self) -> bool:
        return _STORED_CLASS_PATHS[Rejected] in self.classes

    @property
    def is_interruption(self) -> bool:
        """Whether this is a timeout or a cancellation, after which a request may be in flight."""
        if self.is_deferral:
            return False
        # HTTP and database clients define timeout classes that do not derive from `TimeoutError`.
        names = [self.type, *(path.rpartition(":")[2] for path in self.classes)]
        if any("Timeout" in name or name == "CancelledError" for name in names):
            return not self.is_rejection
        related = [*self.members, self.cause] if self.cause else self.members
        return any(failure.is_interruption for failure in related)

    def __str__(self) -> str:
        if self.members:
            return "; ".join(map(str, self.members))
        return f"{self.type}: {self.message}" if self.message else self.type

    def to_exception(self) -> BaseException:
        """Return an instance of the first of `classes` that this process has loaded."""
        error = self._create_instance()
        if self.cause:
            error.__cause__ = self.cause.to_exception()
        return error

    def _create_instance(self) -> BaseException:
        if self.members:
            members = [member.to_exception() for member in self.members]
            return BaseExceptionGroup(self.message, members)
        for depth, path in enumerate(self.classes):
            # If a class cannot be restored with the same message, try its base class.
            with suppress(Exception):
                cls: Any = find_exception_class(path)
                error: BaseException = cls.__new__(cls)
                error.args = tuple(self.args) if depth == 0 else (str(self),)
                for name, value in self.fields.items():
                    object.__setattr__(
                        error, name, _deserialize_field(value, _get_field_type(cls, name))
                    )
                if not self.is_rejection and depth == 0 and _get_message(error) != self.message:
                    error.args = (self.message,)
                if self.is_rejection or depth or _get_message(error) == self.message:
                    return error
        return Exception(str(self))


def serialize_exception(error: BaseException, depth: int = 0) -> Failure:
    """Convert `error` to a `Failure`. An exception group with one member is unwrapped."""
    error = unwrap_group(error)
    cls: Any = type(error)
    classes = [get_class_path(base) for base in cls.__mro__ if issubclass(base, BaseException)]
    failure = Failure(cls.__name__, _get_message(error), classes[:-1] or classes)
    if isinstance(error, BaseExceptionGroup):
        failure.message = error.message[:MAX_MESSAGE_LENGTH]
        members = _flatten_group(error)[:_MAX_GROUP_MEMBERS]
        failure.members = [serialize_exception(member, depth + 1) for member in members]
        return failure
    # Only a rejection keeps all attributes. Those of other errors may hold requests or credentials.
    kept_types = object if isinstance(error, Rejected) else str | int | float | None
    failure.args = [_serialize_field(arg) for arg in error.args if isinstance(arg, kept_types)]
    try:
        failure.fields = {
            name: _serialize_field(value, _get_field_type(cls, name))
            for name, value in _iterate_attributes(error)
            if isinstance(value, kept_types)
            and (kept_types is object or not isinstance(value, str))
        }
    except InvalidValue as refusal:
        return replace(serialize_exception(InvalidValue(str(refusal))), has_no_effect=True)
    if not failure.message and isinstance(error, Rejected):
        fields = ", ".join(
            f"{name}={_deserialize_field(value)!r}" for name, value in failure.fields.items()
        )
        failure.message = fields[:MAX_MESSAGE_LENGTH]
    if error.__cause__ and depth < _MAX_CAUSE_DEPTH:
        failure.cause = serialize_exception(error.__cause__, depth + 1)
    return failure


def unwrap_group(error: BaseException) -> BaseException:
    """Return the only member of `error` if it is a group with one member, otherwise `error`."""
    members = _flatten_group(error)
    return members[0] if len(members) == 1 else error


def has_only_rejections(error: BaseException) -> bool:
    """Return whether `error` is a `Rejected`, or a group in which every member is one."""
    return all(isinstance(member, Rejected) for member in _flatten_group(error))


def get_class_path(cls: type) -> str:
    """Return the `module:name` under which histories store `cls`."""
    # Temporal's sandbox imports the main script again as `__temporal_main__`.
    module_name = cls.__module__.replace("__temporal_main__", "__main__")
    return _STORED_CLASS_PATHS.get(cls) or f"{module_name}:{cls.__qualname__}"


def _flatten_group(error: BaseException) -> list[BaseException]:
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    leaves = {id(leaf): leaf for member in error.exceptions for leaf in _flatten_group(member)}
    return list(leaves.values())


def _get_message(error: BaseException) -> str:
    try:
        return str(error)[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    except Exception:
        return "(its __str__ failed)"


def _iterate_attributes(error: BaseException) -> Iterator[tuple[str, object]]:
    slots = [name for cls in type(error).__mro__ for name in vars(cls).get("__slots__", ())]
    for name in [*vars(error), *slots]:
        if not name.startswith("__") and hasattr(error, name):
            yield name, getattr(error, name)


def _serialize_field(value: object, value_type: ValueType | None = None) -> Any:
    """Return the parsed JSON of `value`. Raise `InvalidValue` if `value_type` would change it."""
    try:
        data = value_type.serialize(value) if value_type else to_json(value, fallback=repr)
    except ValueError:
        if value_type is None or value_type.annotation is Any:
            return _serialize_field(value if value_type else ascii(value))
        # JSON data that does not match its annotation is restored without validation.
        untyped = _serialize_field(value)
        if isinstance(value, str | float) or _deserialize_field(untyped, value_type) == value:
            return untyped
        raise
    return from_json(data) if len(data) <= _MAX_FIELD_BYTES else f"({len(data):,} bytes, omitted)"


def _deserialize_field(value: Any, value_type: ValueType | None = None) -> Any:
    with suppress(InvalidValue):
        return (value_type or _UNTYPED_FIELD).deserialize(to_json(value))
    return value


@lru_cache(maxsize=1024)
def _get_field_type(cls: Any, name: str) -> ValueType | None:
    with suppress(NameError, KeyError, DefinitionError):
        initializers = [
            vars(base)["__init__"] for base in reversed(cls.__mro__) if "__init__" in vars(base)
        ]
        hints = [get_type_hints(owner, include_extras=True) for owner in (*initializers, cls)]
        return ValueType(reduce(dict.__or__, hints)[name], f"{cls.__name__}: field {name}")
    return None


def find_exception_class(path: str) -> type[BaseException]:
    """Search the loaded classes only: a name in a history must never cause an import."""
    if path in _STORED_CLASSES:
        return _STORED_CLASSES[path]
    module_name, _, name = path.partition(":")
    for candidate in (module_name, module_name.replace("__main__", "__temporal_main__")):
        with suppress(KeyError, AttributeError):
            attribute: Any = reduce(getattr, name.split("."), sys.modules[candidate])
            if issubclass(attribute, BaseException):
                return attribute  # type: ignore[no-any-return]
    same_name = [cls for cls in _iterate_subclasses(Exception) if cls.__qualname__ == name]
    # The same file may be `__main__` in one process and an imported module in another.
    matches = [cls for cls in same_name if get_class_path(cls) == path] or [
        cls for cls in same_name if "__main__" in (module_name, cls.__module__)
    ]
    return matches[-1 if "<locals>" in name else 0]


def _iterate_subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _iterate_subclasses(subclass)
