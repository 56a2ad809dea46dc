"""The functions that a saga body calls, other than steps."""

import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, NoReturn, Protocol, overload
from uuid import UUID

from sagas.definitions.context import require_saga_body
from sagas.definitions.durations import Duration, validate_duration_argument
from sagas.definitions.errors import InvalidValue, UsageError
from sagas.definitions.event import EventPublisher
from sagas.definitions.saga import SagaCaller, SagaDefinition
from sagas.definitions.signal import SignalReceiver
from sagas.definitions.step import Step, StepCaller
from sagas.definitions.update import UpdateReceiver

_PIVOT_ARGUMENT_CODE = [
    fn.__code__ for fn in (Step.__call__, SagaDefinition.__call__, SagaDefinition.run_child)
]
_OMITTED: Any = object()


class SagaBody(StepCaller, SagaCaller, SignalReceiver, EventPublisher, UpdateReceiver, Protocol):
    """The engine's whole interface for a saga body: the value of `running_body`."""

    async def execute_pivot(self, pivot_call: Coroutine[Any, Any, Any] | None) -> Any: ...
    def open_savepoint(
        self, keep_compensating: bool | None
    ) -> AbstractAsyncContextManager[None]: ...
    async def continue_as_new(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> NoReturn: ...
    @property
    def should_continue_as_new(self) -> Callable[[], bool]: ...
    async def acquire_lock(self, key: str, timeout: float | None) -> None: ...
    def get_current_time(self) -> datetime: ...
    def generate_uuid(self) -> UUID: ...
    def is_patched(self, patch_id: str) -> bool: ...


def _require_body(caller_name: str) -> SagaBody:
    body: SagaBody = require_saga_body(caller_name)
    return body


@overload
async def pivot() -> None: ...
@overload
async def pivot[R](call: Coroutine[Any, Any, R], /) -> R: ...
async def pivot(call: Any = _OMITTED, /) -> Any:
    """Pass the pivot. After it, failed steps are retried and nothing is compensated.

    Waits for the steps in flight first.

    Args:
        call: An unawaited call of the pivot step, a nested saga or a child saga, as in
            `await pivot(capture(order))`. The pivot is passed if it succeeds and not passed if it
            is rejected. If its outcome is unknown it is retried.

    Returns:
        The result of `call`, or `None` without one.

    Raises:
        Rejected: The pivot step was rejected.
        StepError: A step that was in flight failed.
        UsageError: `call` is not a step or saga call, or the caller is outside a saga, in a
            savepoint or in a nested saga.
    """
    if call is _OMITTED:
        return await _require_body("pivot()").execute_pivot(None)
    try:
        if getattr(call, "cr_code", None) not in _PIVOT_ARGUMENT_CODE:
            raise UsageError(
                f"pivot() got a {type(call).__name__}, but takes one unawaited call of a step or "
                "a saga: await pivot(capture(order))"
            )
        return await _require_body("pivot()").execute_pivot(call)
    finally:
        if inspect.iscoroutine(call) and inspect.getcoroutinestate(call) == "CORO_CREATED":
            call.close()


def savepoint(*, keep_compensating: bool | None = None) -> AbstractAsyncContextManager[None]:
    """Open a block whose steps are compensated if an exception propagates out of it.

    Args:
        keep_compensating: Whether the remaining compensations run after one fails. The default is
            the saga's option.

    Returns:
        A context manager for `async with`. It re-raises the exception after compensating.

    Raises:
        UsageError: The caller is not in a saga.
    """
    return _require_body("savepoint()").open_savepoint(keep_compensating)


async def continue_as_new(*args: object, **kwargs: object) -> NoReturn:
    """Continue this saga in a new run, which has an empty history and calls the body again.

    Waits for the steps in flight first. The compensation stack, the pivot state, the deadline and
    the signals that were not received carry over.

    Args:
        *args: The body's positional arguments in the new run.
        **kwargs: The body's keyword arguments in the new run.

    Raises:
        InvalidValue: An argument does not match its annotation, or is too large.
        StepError: A step that was in flight failed.
        UsageError: The caller is outside a `@saga`, or in a savepoint or a nested saga.
    """
    await _require_body("continue_as_new()").continue_as_new(args, kwargs)


def should_continue_as_new() -> bool:
    """Return whether this run has grown enough to call `continue_as_new`, deterministically.

    Returns:
        True after 1,000 step calls in this run, or once Temporal suggests it.

    Raises:
        UsageError: The caller is not in a saga.
    """
    return _require_body("should_continue_as_new()").should_continue_as_new()


async def acquire_lock(key: str, timeout: Duration | None = None) -> None:
    """Wait until this saga holds the lock `key`, which excludes the namespace's other sagas.

    Sagas get a lock in the order of their requests, and hold it until their last compensation or
    confirmation has finished. It is re-entrant within a saga and its children.

    Args:
        key: Any non-empty string, such as `f"account:{account_id}"`.
        timeout: The maximum time to wait. The default is no limit, and 0 does not wait.

    Raises:
        TimeoutError: Another saga still held the lock after `timeout`.
        Conflict: Waiting would be a deadlock.
        OverflowError: The lock has too many waiters, or the saga has too many locks.
        InvalidValue: `key` is not a non-empty string, or `timeout` is not a valid duration.
        UsageError: The caller is not in a saga body.
    """
    body = _require_body("acquire_lock()")
    if not isinstance(key, str) or not key:
        received = "empty" if isinstance(key, str) else f"of type {type(key).__name__}"
        raise InvalidValue(
            f"acquire_lock: key is {received}, but must be a non-empty string: "
            'await sagas.acquire_lock(f"account:{account_id}")'
        )
    if timeout is not None:
        timeout = validate_duration_argument(timeout, "acquire_lock: timeout")
    await body.acquire_lock(key, timeout)


def now() -> datetime:
    """Return the current time, deterministically.

    Returns:
        The time in UTC. A replay gets the same value.

    Raises:
        UsageError: The caller is not in a saga.
    """
    return _require_body("now()").get_current_time()


def uuid4() -> UUID:
    """Generate a random UUID, deterministically.

    Returns:
        A version 4 UUID. A replay gets the same value.

    Raises:
        UsageError: The caller is not in a saga.
    """
    return _require_body("uuid4()").generate_uuid()


def patched(id: str) -> bool:
    """Branch on a code change, like `temporalio.workflow.patched`.

    Args:
        id: A unique name for the change.

    Returns:
        False if the saga executed this point before the change was deployed, otherwise True.

    Raises:
        UsageError: The caller is not in a saga.
    """
    return _require_body("patched()").is_patched(id)
