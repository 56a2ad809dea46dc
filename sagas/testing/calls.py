"""The record of one attempt that ran under a harness."""

from collections.abc import Sequence
from typing import Any, Self

from sagas.definitions.context import StepContext


class Call(str):
    """One attempt of a step or a compensation.

    A `Call` is a string equal to its `name`, so a test can assert
    `harness.calls == ["reserve", "capture", "release"]`.

    Attributes:
        name: The name of the step or the compensation.
        is_undo: Whether this is an attempt of a compensation.
        args: The positional arguments. For a compensation, the first is the step's result.
        kwargs: The keyword arguments.
        key: The idempotency key, which a step shares with its compensation.
        saga_id: The id of the saga that made the call.
        attempt: The attempt number. The first attempt is 1.
        result: The return value, or `None` if the attempt has not returned.
        error: The exception that the attempt raised, or `None`.
        injected: Whether `error` came from fault injection rather than from the code under test.
    """

    name: str
    is_undo: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: str
    saga_id: str
    attempt: int
    result: Any = None
    error: BaseException | None = None
    injected: bool = False

    @classmethod
    def from_context(
        cls, context: StepContext, args: Sequence[Any], kwargs: dict[str, Any], *, is_undo: bool
    ) -> Self:
        """Create the record of an attempt that is starting.

        Args:
            context: The context of the attempt.
            args: The positional arguments of the attempt.
            kwargs: The keyword arguments of the attempt.
            is_undo: Whether this is an attempt of a compensation.

        Returns:
            A record that has no `result` or `error` yet.
        """
        call = cls(context.step)
        call.name, call.is_undo, call.args, call.kwargs = context.step, is_undo, (*args,), kwargs
        call.key, call.saga_id, call.attempt = context.key, context.saga_id, context.attempt
        return call
