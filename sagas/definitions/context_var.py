"""`ContextVar`: a typed value that follows a saga from its caller to its steps."""

import contextvars
from functools import cached_property
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Self, get_args, get_origin, overload

from sagas.definitions.errors import DefinitionError, InvalidValue, UsageError
from sagas.definitions.serialization import ValueType
from sagas.definitions.validation import validate_name

type ContextValues = dict[str, str]
"""The JSON of each variable that is set, by name. It is replaced, never mutated."""

# Values are keyed by name, because Temporal's sandbox may declare a variable again in each run.
context_values: contextvars.ContextVar[ContextValues | None] = contextvars.ContextVar(
    "sagas.context", default=None
)

_MAX_CONTEXT_BYTES = 4_000
"""The history stores the values with each step and each compensation."""
_MISSING: Any = object()


class _TypedContextVarAlias(GenericAlias):
    """`ContextVar[T]`. Calling it passes `T` to the new instance."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        variable = get_origin(self)(*args, **kwargs)
        (variable._annotation,) = get_args(self)
        return variable


class Token:
    """The result of `ContextVar.set`. As a context manager, it restores the previous value."""

    def __init__(self, name: str, previous_json: str | None) -> None:
        self.name, self._previous_json, self._is_used = name, previous_json, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        # The garbage collector closes the coroutine of a discarded saga in an arbitrary context.
        if exception_type is not GeneratorExit:
            self.restore_value()

    def restore_value(self) -> None:
        if self._is_used:
            raise UsageError(f"context variable {self.name}: the token has already been used")
        self._is_used = True
        context_values.set(_replace_value(self.name, self._previous_json))


class ContextVar[T]:
    """A typed value that follows a saga: `tenant = ContextVar[str]("tenant")`.

    The value at the start of a saga reaches its body, handlers, steps, child workflows and later
    runs. A compensation gets the value that its step had, also in a recovery.

    Args:
        name: Identifies the variable in the history, and between processes.
        default: The value of `get()` while the variable is not set.

    Raises:
        DefinitionError: `name` is empty, too long or reserved.
    """

    _annotation: Any = Any

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(_TypedContextVarAlias)

    def __init__(self, name: str, *, default: T = _MISSING) -> None:
        try:
            self.name = validate_name(name)
        except ValueError as error:
            raise DefinitionError([f"ContextVar: name={name!r} {error}"]) from None
        self._default = default

    @overload
    def get(self, /) -> T: ...
    @overload
    def get[D](self, default: D, /) -> T | D: ...
    def get(self, default: Any = _MISSING, /) -> Any:
        """Return a copy of the current value.

        Args:
            default: The result if the variable is not set. It overrides the variable's default.

        Returns:
            The value, or the default.

        Raises:
            LookupError: The variable is not set, and there is no default.
            InvalidValue: The value was set through a variable of this name with another type.
        """
        text = (context_values.get() or {}).get(self.name)
        if text is not None:
            return self._value_type.deserialize(text.encode())
        value = self._default if default is _MISSING else default
        if value is _MISSING:
            raise LookupError(
                f"context variable {self.name} is not set; call set() before the saga starts, "
                "or pass a default"
            )
        return value

    def set(self, value: T, /) -> Token:
        """Set the value for the current task, and for the tasks and sagas that it starts.

        Args:
            value: The new value.

        Returns:
            A token for `reset`. It is also a context manager, which resets the variable on exit.

        Raises:
            InvalidValue: `value` does not match the type, or all values exceed 4,000 bytes of JSON.
        """
        values = _replace_value(self.name, self._value_type.serialize(value).decode())
        assert values
        size = sum(len(f"{name}{text}".encode()) for name, text in values.items())
        if size > _MAX_CONTEXT_BYTES:
            raise InvalidValue(
                f"context variable {self.name}: the context would have {size:,} bytes, and the "
                f"limit is {_MAX_CONTEXT_BYTES:,}; pass a large value as an argument"
            )
        token = Token(self.name, (context_values.get() or {}).get(self.name))
        context_values.set(values)
        return token

    def reset(self, token: Token, /) -> None:
        """Restore the value that the variable had before a `set`.

        Args:
            token: The result of that `set`.

        Raises:
            UsageError: `token` belongs to another variable, or has already been used.
        """
        if token.name != self.name:
            raise UsageError(f"context variable {self.name}: the token belongs to {token.name}")
        token.restore_value()

    @cached_property
    def _value_type(self) -> ValueType:
        return ValueType(self._annotation, f"context variable {self.name}: the value")

    def __repr__(self) -> str:
        return f"<context variable {self.name}>"


def _replace_value(name: str, text: str | None) -> ContextValues | None:
    """Return the current values with `name` set to `text`, or removed if `text` is `None`."""
    values = {**(context_values.get() or {}), name: text}
    return {key: value for key, value in values.items() if value is not None} or None
