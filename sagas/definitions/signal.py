"""Typed signals, and what they have in common with events and updates."""

from functools import cached_property
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Protocol, get_args, get_origin

from sagas.definitions.context import require_saga_body
from sagas.definitions.durations import Duration, validate_duration_argument
from sagas.definitions.errors import DefinitionError
from sagas.definitions.serialization import Json, ValueType
from sagas.definitions.validation import validate_name


class SignalReceiver(Protocol):
    """The engine's interface for waiting for a signal."""

    async def receive_signal(self, signal: Signal[Any], timeout: float | None) -> Any: ...


class _TypedAlias(GenericAlias):
    """`Signal[T]` or the like. Calling it passes the type arguments to the new instance."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        message = get_origin(self)(*args, **kwargs)
        if len(get_args(self)) != len(message._annotations):
            raise DefinitionError(
                [f"{self!r}: expected {len(message._annotations)} type argument(s)"]
            )
        message._annotations = get_args(self)
        return message


class Message:
    """The base class of `Signal`, `Event` and `Update`: a name, and type arguments at run time."""

    _kind: str
    _annotations: tuple[Any, ...] = (Any,)

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(_TypedAlias)

    def __init__(self, name: str) -> None:
        try:
            self.name = validate_name(name)
        except ValueError as error:
            raise DefinitionError([f"{type(self).__name__}: name={name!r} {error}"]) from None

    @cached_property
    def value_type(self) -> ValueType:
        """The serializer of the values that are sent."""
        return ValueType(self._annotations[0], f"{self._kind} {self.name}: the value")

    def find_problems(self) -> list[str]:
        """Check the type arguments.

        Returns:
            A message for each ambiguous union.

        Raises:
            DefinitionError: A type cannot be serialized.
        """
        return self.value_type.find_ambiguous_unions()

    def __repr__(self) -> str:
        return f"<{self._kind} {self.name}>"


class Signal[T](Message):
    """A typed message to a running saga: `approval = Signal[bool]("approval")`.

    Values are validated when they are sent, and queued in order until the saga waits for them.

    Args:
        name: The Temporal signal name.

    Raises:
        DefinitionError: `name` is empty, too long or reserved.
    """

    _kind = "signal"

    async def wait(self, timeout: Duration | None = None) -> T:
        """Wait for the next value, in a saga body.

        Args:
            timeout: The maximum time to wait. The default is no limit.

        Returns:
            The oldest value that the saga has not received yet.

        Raises:
            TimeoutError: No value arrived within `timeout`.
            InvalidValue: `timeout` is not a valid duration.
            UsageError: The caller is not in a saga.
        """
        if timeout is not None:
            timeout = validate_duration_argument(timeout, f"signal {self.name}: timeout")
        body: SignalReceiver = require_saga_body("Signal.wait()")
        value: T = await body.receive_signal(self, timeout)
        return value

    def serialize(self, value: T) -> Json:
        """Validate and serialize a value of this signal.

        Args:
            value: The value to send.

        Returns:
            The JSON of `value`.

        Raises:
            InvalidValue: `value` does not match the signal's type.
        """
        # The `T` parameter makes the class invariant, so sending another type fails type checking.
        return self.value_type.serialize(value)
