"""Validates updates and runs their handlers, each in a savepoint."""

import asyncio
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json, to_json

from sagas.definitions.context import running_body
from sagas.definitions.errors import InvalidValue, Refused, Rejected, StepError
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.signal_discovery import get_declared_signals, get_value_error
from sagas.definitions.update import Update
from sagas.engine.cancellation import set_result_if_pending
from sagas.engine.event_log import EventLog
from sagas.engine.events import UpdateHandled
from sagas.engine.failures import Failure, serialize_exception, unwrap_group
from sagas.engine.lifecycle import Lifecycle
from sagas.engine.limits import get_size_error
from sagas.engine.runtime import Runtime
from sagas.engine.scope import Scope
from sagas.engine.update_messages import UpdateReply, UpdateRequest

# Temporal allows a run 10 updates in flight and 2,000 in all. The remainder is for repairs.
MAX_UPDATES_IN_FLIGHT = 8
MAX_UPDATES_PER_RUN = 1_900
MAX_UPDATE_BYTES = 200_000
"""A value or a result. Those of all updates in flight must fit in one workflow task."""
_MAX_CARRIED_REPLY_BYTES = 4_000
_MAX_CARRIED_BYTES = 64_000


@dataclass(slots=True)
class UpdateHandler:
    update: Update[Any, Any]
    fn: Callable[[Any], Any]
    validator: Callable[[Any], object] | None
    owner: Scope
    """The scope that set the handler."""
    open_savepoint: Callable[[], AbstractAsyncContextManager[Scope]]


class UpdateManager:
    """The updates of one saga run or `transaction()` block.

    Attributes:
        saga: The `@saga`. Only an update that its code refers to is accepted before its handler.
        replies: The reply of each handled update, by idempotency key, oldest first.
    """

    def __init__(self, runtime: Runtime, log: EventLog, lifecycle: Lifecycle) -> None:
        self._runtime, self._log, self._lifecycle = runtime, log, lifecycle
        self.saga: SagaDefinition[..., Any] | None = None
        self.replies: dict[str, UpdateReply] = {}
        self._handlers: dict[str, UpdateHandler] = {}
        self._running: dict[asyncio.Task[Any], Scope] = {}
        self._running_keys: set[str] = set()
        self._waiters: list[asyncio.Future[None]] = []
        self._accepted_count = self._in_flight_count = self._pause_count = 0

    @property
    def has_running_handler(self) -> bool:
        return bool(self._running)

    @property
    def is_near_limit(self) -> bool:
        return self._accepted_count >= MAX_UPDATES_PER_RUN // 2

    @property
    def is_closing(self) -> bool:
        return self._lifecycle.is_closing

    def set_handler(self, handler: UpdateHandler) -> None:
        self._handlers[handler.update.name] = handler
        self._wake_waiters()

    def check_update(self, request: UpdateRequest) -> UpdateReply | None:
        """Return the reply to `request`, or `None` to accept it. This changes no state."""
        name = request.name
        if reply := self.replies.get(request.key) or self._check_closing(name):
            return reply
        if self._accepted_count >= MAX_UPDATES_PER_RUN:
            return _build_refusal(
                name,
                f"this run has accepted {MAX_UPDATES_PER_RUN:,} updates, the limit; "
                "call sagas.continue_as_new() when sagas.should_continue_as_new() is true",
            )
        if self._pause_count or self._in_flight_count >= MAX_UPDATES_IN_FLIGHT:
            return UpdateReply()
        if name in self._handlers:
            return self._validate_request(request)
        return check_declaration(self.saga, request)

    async def execute_update(
        self, request: UpdateRequest, *, is_validated: bool = True
    ) -> UpdateReply:
        """Handle an accepted `request` in the current task.

        Nothing else runs between `check_update` and the handler, so the validation still holds.
        It is repeated if `is_validated` is false, or if the update had to wait for its handler.

        Raises:
            Blocked: The handler has a code defect.
        """
        name, lifecycle = request.name, self._lifecycle
        self._accepted_count += 1
        self._in_flight_count += 1
        try:
            reply = self.replies.get(request.key)
            while not (reply or lifecycle.is_closing) and (
                self._pause_count or name not in self._handlers or request.key in self._running_keys
            ):
                is_validated = False
                await self.wait_for_change()
                reply = self.replies.get(request.key)
            reply = reply or self._check_closing(name)
            if not is_validated:
                reply = reply or self._validate_request(request)
            if reply is None:
                reply = self.replies[request.key] = await self._call_handler(request)
            return reply
        finally:
            self._in_flight_count -= 1
            self._wake_waiters()

    async def wait_for_handlers(
        self, *, only_with_steps: bool = False, transaction: Scope | None = None
    ) -> bool:
        """Wait for the running handlers, and start no others. Return whether there were any.

        In an independent `transaction`, only its handlers count: the others are waiting for it.
        """
        has_waited = False
        if self._in_flight_count:
            await self._runtime.wait_until_idle()  # An update may have just received its handler.
        while any(
            (scope.records or not only_with_steps) and transaction in (None, scope.transaction)
            for scope in self._running.values()
        ):
            with self.pause_updates():
                has_waited = True
                await self.wait_for_change()
        return has_waited

    @contextmanager
    def pause_updates(self) -> Iterator[None]:
        """Start no handler during the block."""
        self._pause_count += 1
        try:
            yield
        finally:
            self._pause_count -= 1
            if not self._pause_count:
                self._wake_waiters()

    async def finish_updates(self) -> None:
        """Wait for the running handlers, and start no further one: the run is about to close."""
        await self.wait_for_handlers()
        self.stop_updates()

    def stop_updates(self) -> None:
        self._pause_count += 1

    def cancel_updates(self) -> None:
        """Call once the saga is closing, so that every accepted update gets its reply."""
        for task in self._running:
            if task is not asyncio.current_task():
                task.cancel()
        self._wake_waiters()

    def get_carried_replies(self) -> dict[str, UpdateReply]:
        """Return as many of the latest replies as fit in the input of the next run."""
        carried, total_size = [], 0
        for key, reply in reversed(self.replies.items()):
            if len(to_json(reply)) > _MAX_CARRIED_REPLY_BYTES:
                error = Refused(f"update {key} was already handled; its reply is too large to keep")
                reply = UpdateReply(failure=serialize_exception(error), digest=reply.digest)
            total_size += len(key) + len(to_json(reply))
            if total_size > _MAX_CARRIED_BYTES:
                break
            carried.append((key, reply))
        return dict(reversed(carried))

    def _check_closing(self, name: str) -> UpdateReply | None:
        if not self._lifecycle.is_closing:
            return None
        if self._lifecycle.is_rolling_back:
            return _build_refusal(name, "the saga is rolling back or has rolled back")
        return UpdateReply()  # The caller finds out whether there is a next run.

    def _validate_request(self, request: UpdateRequest) -> UpdateReply | None:
        name, handler = request.name, self._handlers[request.name]
        if handler.owner.is_unwinding:
            return _build_refusal(
                name, "the savepoint or nested saga that set its handler rolled back"
            )
        try:
            value = handler.update.value_type.deserialize_input(request.value.encode())
            if handler.validator:
                with running_body.set(None):
                    handler.validator(value)
        except Rejected as error:
            return UpdateReply(failure=serialize_exception(error))
        except Exception as error:
            if self._runtime.should_fail_task(error):
                raise
            cause = serialize_exception(error)
            return _build_refusal(name, str(cause), cause)
        return None

    async def _call_handler(self, request: UpdateRequest) -> UpdateReply:
        name, runtime, lifecycle = request.name, self._runtime, self._lifecycle
        handler, task = self._handlers[name], asyncio.current_task()
        assert task
        self._running_keys.add(request.key)
        try:
            async with handler.open_savepoint() as scope:
                self._running[task] = scope
                result = handler.fn(handler.update.value_type.deserialize(request.value.encode()))
                result = await result if inspect.isawaitable(result) else result
                data = handler.update.result_type.serialize(result)
                label = f"the result of update {name}"
                if message := get_size_error(label, len(data), MAX_UPDATE_BYTES):
                    raise InvalidValue(message)
                if scope.is_unwinding:  # The handler suppressed its cancellation.
                    raise asyncio.CancelledError
            reply = UpdateReply(data.decode())
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            if runtime.is_evicting() or runtime.should_fail_task(error):
                raise
            reply = UpdateReply(failure=serialize_exception(error))
            if lifecycle.is_closing or isinstance(error, asyncio.CancelledError):
                reason = "rolled back" if lifecycle.is_rolling_back else "cancelled the handler"
                reply = _build_refusal(name, f"the saga {reason} before the handler returned")
            elif (
                lifecycle.is_pivoted
                and not isinstance(unwrap_group(error), StepError)
                and any(record.has_side_effect for record in scope.records)
            ):
                # As in the body: these steps cannot be compensated, so the code must be fixed.
                await lifecycle.fail_saga(error)
        finally:
            self._running.pop(task, None)
            self._running_keys.remove(request.key)
        if self._log.state.status.is_open:
            error_type = reply.failure.type if reply.failure else None
            event = UpdateHandled(task.get_loop().time(), name, error_type)
            self._log.emit_event(event, is_implied=True)
        return replace(reply, digest=hash_update_value(request.value))

    async def wait_for_change(self) -> None:
        """Return when an update that could not be handled may have become possible."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await waiter

    def _wake_waiters(self) -> None:
        if self._waiters and not self._runtime.is_evicting():
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                set_result_if_pending(waiter)


def check_declaration(
    saga: SagaDefinition[..., Any] | None, request: UpdateRequest
) -> UpdateReply | None:
    """Like `check_update`, from the code of `saga` alone, for an update that has no handler yet."""
    name, declared = request.name, get_declared_signals(saga) if saga else None
    if declared and name in declared.updates:
        message = get_value_error(declared.updates[name], request.value.encode())
        return _build_refusal(name, message) if message else None
    if declared and declared.has_all_updates:
        names = ", ".join(declared.updates) or "none"
        return _build_refusal(name, f"the saga has no such update; its updates are: {names}")
    return UpdateReply()


def hash_update_value(value: str) -> str:
    """Hash the JSON `value` regardless of member order, which differs by process for a set."""

    def serialize_canonically(data: object) -> bytes:
        if isinstance(data, dict):
            return b"{%b}" % b",".join(
                sorted(to_json(k) + serialize_canonically(v) for k, v in data.items())
            )
        if isinstance(data, list):
            return b"[%b]" % b",".join(sorted(map(serialize_canonically, data)))
        return to_json(data)

    return hashlib.blake2b(serialize_canonically(from_json(value)), digest_size=8).hexdigest()


def _build_refusal(name: str, reason: str, cause: Failure | None = None) -> UpdateReply:
    failure = serialize_exception(Refused(f"update {name} was refused: {reason}"))
    return UpdateReply(failure=replace(failure, cause=cause))
