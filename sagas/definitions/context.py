"""Context variables that identify the running step attempt or saga body."""

import inspect
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.checkpoint import Checkpoint
from sagas.definitions.errors import UsageError

# Temporal's sandbox replaces `sys.modules` while workflow code runs.
HOST_MODULES = sys.modules


@dataclass(frozen=True, slots=True)
class StepContext:
    """Information about the running attempt of a step or a compensation. See `current()`."""

    key: str
    """The idempotency key of the step call: the same in every attempt and in its compensation."""
    undo_key: str
    """The idempotency key for the compensation's own request."""
    saga_id: str
    """The saga id. Empty outside a saga."""
    attempt: int
    """The attempt number, counted from 1."""
    step: str = ""
    """The name of the running step or compensation."""
    undoing: bool | None = None
    """Whether a compensation is running. `None` outside a saga."""
    barrier_calls: dict[object, Any] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    """Internal: the calls of `sagas.barrier` in this attempt. `replace()` starts a new attempt."""
    checkpoint_store: Checkpoint = field(default_factory=Checkpoint, repr=False, compare=False)
    """Internal: holds `checkpoint`."""

    @property
    def checkpoint(self) -> Any:
        """The JSON form of the last value that an attempt of this call saved, or `None`."""
        return self.checkpoint_store.load_value()

    def save_checkpoint(self, value: object) -> None:
        """Save the progress of this call for its later attempts, without blocking.

        An attempt that raises or times out passes on its last checkpoint. After a worker crash,
        the next attempt gets the one in the last heartbeat.

        Args:
            value: A value of at most 32,000 bytes of JSON, such as an offset or a cursor.

        Raises:
            InvalidValue: `value` is too large or cannot be serialized.
            UsageError: The caller is an `undo_with` function, which has no attempts.
        """
        if running_body.get() is not None:
            raise UsageError(
                "save_checkpoint() does not work in an undo_with function, which is workflow code; "
                "call it in a step or a compensation"
            )
        self.checkpoint_store.save_value(value)


running_step: ContextVar[StepContext | None] = ContextVar("sagas.step", default=None)
running_body: ContextVar[Any] = ContextVar("sagas.body", default=None)
"""The engine's `workflow_api.SagaBody`, or `None`. That protocol imports this module."""


def current() -> StepContext:
    """Return the context of the running step or compensation.

    Returns:
        The idempotency keys, the saga id and the attempt number.

    Raises:
        UsageError: No step or compensation is running.
    """
    context = running_step.get()
    if context is None:
        raise UsageError(
            "current() works only inside a step or a compensation; "
            "to test one in isolation, use sagas.testing.step_context()"
        )
    return context


def get_saga_body() -> Any:
    """Return the `SagaBody` of the saga that the caller runs in, or `None`."""
    # The garbage collector runs the `finally` blocks of a discarded saga in an arbitrary thread
    # and context. A step called from one would be attributed to another saga, or to none.
    error = sys.exception()
    traceback = error.__traceback__ if type(error) is GeneratorExit else None
    if traceback and traceback.tb_frame.f_code.co_flags & inspect.CO_COROUTINE:
        raise GeneratorExit
    return running_body.get()


def require_saga_body(caller_name: str) -> Any:
    """Return the current `SagaBody`, or raise a `UsageError` that names `caller_name`."""
    body = get_saga_body()
    if body is None:
        raise UsageError(
            f"{caller_name} works only in the body of a @saga, "
            "or inside `async with transaction():`"
        )
    return body


def is_in_workflow() -> bool:
    """Return whether the caller is Temporal workflow code, without importing the SDK."""
    workflow = getattr(HOST_MODULES.get("temporalio"), "workflow", None)
    return workflow is not None and workflow.in_workflow()
