"""Typed updates: a request to a running saga, and its reply."""

import inspect
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Protocol

from sagas.definitions.context import require_saga_body
from sagas.definitions.errors import UsageError
from sagas.definitions.serialization import Json, ValueType
from sagas.definitions.signal import Message


class UpdateReceiver(Protocol):
    """The engine's interface for setting the handler of an update."""

    def set_update_handler(
        self,
        update: Update[Any, Any],
        fn: Callable[[Any], Any],
        validator: Callable[[Any], object] | None,
    ) -> None: ...


class Update[A, R](Message):
    """A request of type `A` with a reply of type `R`: `Update[Address, Quote]("change_address")`.

    Callers send it with `Handle.execute_update`.

    Args:
        name: Identifies the update within a saga.

    Raises:
        DefinitionError: `name` is empty, too long or reserved.
    """

    _kind = "update"
    _annotations = (Any, Any)

    def set_handler(
        self,
        fn: Callable[[A], Awaitable[R]] | Callable[[A], R],
        validator: Callable[[A], None] | None = None,
    ) -> None:
        """Handle this update from now on, in a saga body. It replaces any earlier handler.

        Args:
            fn: Takes the value and returns the reply. It may call steps. It runs in a savepoint,
                concurrently with the body, and its exception reaches the caller.
            validator: Takes the value, and raises to refuse it. It must not change any state.

        Raises:
            UsageError: The caller is not in a saga, `fn` is not callable, or `validator` is not a
                synchronous function.
        """
        body: UpdateReceiver = require_saga_body("Update.set_handler()")
        if not callable(fn):
            raise UsageError(f"update {self.name}: fn must be a function, not {type(fn).__name__}")
        if validator is not None and (not callable(validator) or _is_async(validator)):
            raise UsageError(
                f"update {self.name}: validator must be a synchronous function; "
                "to validate with a step, call it in the handler"
            )
        body.set_update_handler(self, fn, validator)

    def serialize(self, value: A) -> Json:
        """Validate and serialize a value of this update.

        Args:
            value: The value to send.

        Returns:
            The JSON of `value`.

        Raises:
            InvalidValue: `value` does not match the update's type.
        """
        # The `A` parameter makes the class invariant, so sending another type fails type checking.
        return self.value_type.serialize(value)

    @cached_property
    def result_type(self) -> ValueType:
        """The serializer of the replies."""
        return ValueType(self._annotations[1], f"update {self.name}: the result")

    def find_problems(self) -> list[str]:
        return super().find_problems() + self.result_type.find_ambiguous_unions()


def _is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
