"""The interface through which callers and operators act on a saga, on either runtime."""

import asyncio
import getpass
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, overload

from sagas.client.repair_targets import RepairRequest
from sagas.definitions.durations import Duration, validate_duration_argument
from sagas.definitions.errors import (
    Conflict,
    InvalidValue,
    Refused,
)
from sagas.definitions.event import Event
from sagas.definitions.report import RepairAction, Report
from sagas.definitions.serialization import NULL, Json, ValueType
from sagas.definitions.signal import Signal
from sagas.definitions.update import Update
from sagas.engine.events import IncidentRepaired
from sagas.engine.limits import get_size_error
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.engine.updates import MAX_UPDATE_BYTES, hash_update_value

UNTYPED = ValueType(Any, "the value")
MAX_REASON_LENGTH = 1_000
_MAX_UPDATE_KEY_BYTES = 980  # Temporal allows 1,000, and a repeated request adds a prefix.


class Handle[R](ABC):
    """A reference to one saga. Get one from `a_saga.start`, `a_saga.handle` or `attach`.

    On Temporal, every method raises `NotFound` if the saga does not exist.
    """

    id: str
    """The saga id."""

    async def result(self, timeout: Duration | None = None, wait_for_repair: bool = False) -> R:
        """Wait for the saga's result.

        Args:
            timeout: The maximum time to wait. The default is no limit.
            wait_for_repair: Whether to keep waiting while the saga is `STUCK` or `BLOCKED`.

        Returns:
            The value that the saga body returned.

        Raises:
            RolledBack: The saga is `COMPENSATED` or `EXPIRED`.
            Stuck: The saga is `STUCK` or `BLOCKED`, and `wait_for_repair` is False.
            Failed: The saga is `FAILED`, `COMPENSATION_FAILED` or `INTERRUPTED`.
            TimeoutError: The saga is still open after `timeout`. It is not cancelled.
            SagaError: A cancellation ended the saga after an independent transaction had
                committed, so it is `COMPLETED` without a result.
        """
        seconds = (
            None if timeout is None else validate_duration_argument(timeout, "result: timeout")
        )
        if seconds is None:
            return await self._wait_for_result(wait_for_repair)
        try:
            async with asyncio.timeout(seconds):
                return await self._wait_for_result(wait_for_repair)
        except TimeoutError:
            raise TimeoutError(f"saga {self.id!r} is still open after {seconds:g} s") from None

    @abstractmethod
    async def report(self, *, include_values: bool = False) -> Report:
        """Read the saga's current state. This needs no worker.

        Args:
            include_values: Whether to add the saga's input and each step's arguments and result.

        Returns:
            The status, the step calls, the open incidents and the repairs.

        Raises:
            Refused: The saga's payloads need a codec that the client does not have.
        """

    @abstractmethod
    async def cancel(self, *, reason: str = "", force: bool = False) -> bool:
        """Request a rollback. If the pivot step is in flight, wait for its outcome.

        A `BLOCKED` saga rolls back when fixed code is deployed, unless `force` is True.

        Args:
            reason: Recorded in the history.
            force: Whether to roll a `BLOCKED` saga back without running its body: the workflow is
                terminated, and a recovery compensates the steps that its history records.

        Returns:
            True if the saga rolls back, and False if it has passed its pivot or completed. It is
            also False if the steps of a run before `continue_as_new` stay applied: the current run
            then compensates its own steps and closes as `FAILED`. Committed independent
            transactions stay applied even if it is True: the saga then closes as `COMPLETED`.

        Raises:
            Stuck: The outcome of the pivot step, or of local steps that the history does not
                record, is unknown and needs an operator.
            Refused: The saga is `INTERRUPTED`. With `force`: it is not `BLOCKED`, or it is at or
                past its pivot, and it was not terminated.
        """

    @abstractmethod
    async def recover(self, *, reason: str = "", wait: bool = True) -> Report:
        """Run the pending compensations of an `INTERRUPTED` saga, durably and once.

        Args:
            reason: Recorded in the history of the recovery.
            wait: Whether to wait until the recovery has closed or is stuck.

        Returns:
            The saga's report, which includes the recovery.

        Raises:
            Refused: The saga is not `INTERRUPTED`, or has passed its pivot or may have.
            Stuck: `wait` is True, and a compensation needs an operator.
            Failed: `wait` is True, and the recovery was abandoned or interrupted.
        """

    @abstractmethod
    async def resume(self, *, reason: str = "") -> Report:
        """Continue an `INTERRUPTED`, `FAILED` or `COMPENSATION_FAILED` saga from where it stopped.

        The saga keeps its idempotency keys, repeats no finished step, and retries the calls that
        had failed. This first waits for the attempts that were in flight to stop, and returns once
        the saga is open again. Use `result()` to wait for it to close.

        Args:
            reason: Recorded in `report.repairs`.

        Returns:
            The saga's report.

        Raises:
            Refused: The saga has another status, was acknowledged or runs in this process, or an
                attempt may run for more than another 40 s.
        """

    @abstractmethod
    async def acknowledge(self, *, reason: str = "") -> None:
        """Remove a closed saga that was corrected manually from the `needs_person` list.

        Its status, history and id stay, and it can no longer be recovered or resumed. This applies
        to every listed closed run of the id, and needs no worker and no codec.

        Args:
            reason: Recorded in `report.repairs`.

        Raises:
            Refused: The saga is not `INTERRUPTED`, `FAILED` or `COMPENSATION_FAILED`.
        """

    @abstractmethod
    async def compensate(self, *, reason: str = "", wait: bool = True) -> Report:
        """Compensate a `COMPLETED` saga with its recorded values, durably and once.

        It runs the saga's `@a_saga.compensation`, or else the compensations of its steps.

        Args:
            reason: Recorded in the history of the compensation.
            wait: Whether to wait until the compensation has closed or is stuck.

        Returns:
            The saga's report, which includes the compensation.

        Raises:
            Refused: The saga has not completed, has passed its pivot and has no compensation of its
                own, or is the child of a saga that is still open.
            NotFound: The saga does not exist, or retention has deleted its history.
            Stuck: `wait` is True, and a compensation needs an operator.
            Failed: `wait` is True, and the compensation was abandoned or interrupted.
        """

    async def wait_for_event[T](self, event: Event[T], timeout: Duration | None = None) -> T:
        """Wait until the saga has published `event`. Reading a recorded value needs no worker.

        Args:
            event: The event.
            timeout: The maximum time to wait. The default is no limit.

        Returns:
            The latest value, also after the saga has completed.

        Raises:
            SagaError: As for `result`, even if `event` has a value. During a rollback, the call
                waits for its outcome.
            Refused: The saga completed without publishing `event`.
            InvalidValue: `event` is not an `Event`, or the value does not match its type.
            TimeoutError: There is no value after `timeout`. The saga is not cancelled.
        """
        if not isinstance(event, Event):
            raise InvalidValue(f"wait_for_event: event={event!r} must be an Event[T](name)")
        problem = f"saga {self.id!r} has not published event {event.name}"
        async with _apply_timeout(timeout, "wait_for_event", problem):
            data = await self._wait_for_event(event.name)
        if data is None:
            raise Refused(f"saga {self.id!r} completed without publishing event {event.name}")
        return event.deserialize(data)

    async def execute_update[A, T](
        self,
        update: Update[A, T],
        value: A,
        id: str | None = None,
        *,
        timeout: Duration | None = None,
    ) -> T:
        """Send `update` to the saga, and wait for its reply. It waits for a handler to be set.

        Args:
            update: The update.
            value: The argument of the handler.
            id: An idempotency key: a call with the same `update` and `id` returns the first call's
                outcome instead of running the handler again.
            timeout: The maximum time to wait. The default is no limit.

        Returns:
            The handler's result.

        Raises:
            Rejected: The validator or the handler raised it. The saga continues. Any other
                exception of the handler is raised too.
            Refused: The value is invalid, or the saga has closed or is rolling back.
            Conflict: `id` was used with a different value.
            InvalidValue: `update`, `value` or `id` is invalid or too large.
            Stuck: The saga needs an operator before it can reply. Repeat the call with its `id`.
            Failed: The saga was interrupted after it had accepted the update.
            TimeoutError: There is no reply after `timeout`. The update may still be handled.
        """
        if not isinstance(update, Update):
            raise InvalidValue(f"execute_update: update={update!r} must be an Update[A, R](name)")
        if id is not None and not (isinstance(id, str) and id and id.isprintable()):
            raise InvalidValue(f"execute_update: id={id!r} must be a non-empty printable string")
        text = update.serialize(value).decode()
        if message := get_size_error(f"update {update.name}", len(text.encode()), MAX_UPDATE_BYTES):
            raise InvalidValue(message)
        key = f"{update.name!r} {id or uuid.uuid4()}"
        if len(key.encode()) > _MAX_UPDATE_KEY_BYTES:
            raise InvalidValue(f"execute_update: id={id!r} is too long for update {update.name}")
        problem = f"saga {self.id!r} has not replied to update {update.name}"
        async with _apply_timeout(timeout, "execute_update", problem):
            reply = await self._send_update(UpdateRequest(update.name, key, text))
        if id and reply.digest and reply.digest != hash_update_value(text):
            raise Conflict(f"update {update.name}: id={id!r} was used with a different value")
        if reply.failure:
            raise reply.failure.to_exception()
        assert reply.result
        result: T = update.result_type.deserialize(reply.result.encode())
        return result

    @overload
    async def send[T](
        self, signal: Signal[T], value: T, *, wait_for_start: Duration | None = None
    ) -> None: ...
    @overload
    async def send(
        self, signal: Signal[None], *, wait_for_start: Duration | None = None
    ) -> None: ...
    @overload
    async def send(
        self, signal: str, value: object = None, *, wait_for_start: Duration | None = None
    ) -> None: ...
    async def send(
        self,
        signal: Signal[Any] | str,
        value: object = None,
        *,
        wait_for_start: Duration | None = None,
    ) -> None:
        """Send a signal to the saga.

        Args:
            signal: A `Signal`, or its name. If a worker is running, it validates the name and
                `value` against the deployed saga.
            value: The signal's value.
            wait_for_start: How long to wait for the saga to exist, for a webhook that may precede
                its start. The default is not to wait.

        Raises:
            NotFound: The saga does not exist, after `wait_for_start`.
            InvalidValue: `value` does not match the `Signal`'s type, or is too large.
            Refused: The saga has closed, or its worker found the name or the value invalid.
        """
        name = signal if isinstance(signal, str) else signal.name
        data = (
            UNTYPED.serialize_unchecked(value)
            if isinstance(signal, str)
            else signal.serialize(value)
        )
        if message := get_size_error(f"signal {name}", await self._measure_stored_size(data)):
            raise InvalidValue(message)
        if wait_for_start is not None:
            seconds = validate_duration_argument(wait_for_start, "send: wait_for_start")
            await self._wait_for_start(seconds)
        await self._send_signal(name, data, is_typed=not isinstance(signal, str))

    async def retry(
        self, *, reason: str = "", call: int | str | None = None, incident: str | None = None
    ) -> None:
        """Repair an incident by running its step or compensation again.

        The idempotency key stays the same, unless the call was definitely rejected. Without an
        incident, the calls that are waiting out a backoff run now. A `BLOCKED` saga runs its
        workflow task now, and stays `BLOCKED` if that fails again.

        Args:
            reason: Recorded in the history.
            call: The call number or the name, if several calls are stuck or retrying.
            incident: The id of the expected incident, so that a newer one is not repaired instead.

        Raises:
            Refused: No single call matches, or it does not allow this repair.
            Unreachable: No worker is alive, or none accepted the repair within 30 s.
        """
        await self._repair_incident(RepairAction.RETRY, reason, call, incident)

    async def resolve(
        self,
        result: object = None,
        *,
        reason: str = "",
        call: int | str | None = None,
        incident: str | None = None,
    ) -> None:
        """Repair an incident by declaring that its step or compensation was done manually.

        For a call that is still retrying, this waits for its running attempt to end, and is refused
        if that attempt succeeds. So are `reject` and `abandon`.

        Args:
            result: For a step, the value that it would have returned.
            reason: Recorded in the history.
            call: The call number or the name, if several calls are stuck or retrying.
            incident: The id of the expected incident, so that a newer one is not repaired instead.

        Raises:
            Refused: No single call matches, or `result` does not match the step's type.
            InvalidValue: `result` is too large or cannot be serialized.
            Unreachable: No worker is alive, or none accepted the repair within 30 s.
        """
        data = UNTYPED.serialize_unchecked(result)
        if message := get_size_error("the result", len(data)):
            raise InvalidValue(message)
        await self._repair_incident(RepairAction.RESOLVE, reason, call, incident, data)

    async def reject(
        self, *, reason: str = "", call: int | str | None = None, incident: str | None = None
    ) -> None:
        """Repair an incident by declaring that a step with an unknown outcome had no effect.

        Args:
            reason: Recorded in the history.
            call: The call number or the name, if several calls are stuck or retrying.
            incident: The id of the expected incident, so that a newer one is not repaired instead.

        Raises:
            Refused: No single call matches, or its outcome is not unknown.
            Unreachable: No worker is alive, or none accepted the repair within 30 s.
        """
        await self._repair_incident(RepairAction.REJECT, reason, call, incident)

    async def abandon(
        self, *, reason: str = "", call: int | str | None = None, incident: str | None = None
    ) -> None:
        """Close a stuck saga as `FAILED` or `COMPENSATION_FAILED`, without further compensations.

        A saga that is `BLOCKED` at or past its pivot is terminated instead, so it is `INTERRUPTED`.

        Args:
            reason: Recorded in the history.
            call: The call number or the name of the incident to attribute this to.
            incident: The id of the expected incident, so that a newer one is not abandoned instead.

        Raises:
            Refused: No stuck or retrying call matches.
            Unreachable: No worker is alive, or none accepted the repair within 30 s.
        """
        await self._repair_incident(RepairAction.ABANDON, reason, call, incident)

    @abstractmethod
    async def _wait_for_result(self, wait_for_repair: bool) -> R: ...

    @abstractmethod
    async def _wait_for_event(self, name: str) -> Json | None:
        """Return the event's latest value, or `None` if the saga completed without one."""

    @abstractmethod
    async def _send_update(self, request: UpdateRequest) -> UpdateReply:
        """Return the final reply."""

    @abstractmethod
    async def _wait_for_start(self, timeout: float) -> None: ...

    @abstractmethod
    async def _send_signal(self, name: str, data: Json, *, is_typed: bool) -> None: ...

    @abstractmethod
    async def _send_repair(self, request: RepairRequest) -> None: ...

    async def _measure_stored_size(self, data: Json) -> int:
        return len(data)

    async def _repair_incident(
        self,
        action: RepairAction,
        reason: str,
        call: int | str | None,
        incident_id: str | None,
        result: Json = NULL,
    ) -> None:
        reason = reason[:MAX_REASON_LENGTH]
        repair = IncidentRepaired(
            0, incident_id or "", action, get_operator(), reason, result.decode()
        )
        await self._send_repair(RepairRequest(repair, call))


@asynccontextmanager
async def _apply_timeout(
    timeout: Duration | None, method_name: str, problem: str
) -> AsyncIterator[None]:
    label = f"{method_name}: timeout"
    seconds = None if timeout is None else validate_duration_argument(timeout, label)
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise TimeoutError(f"{problem} within {seconds:g} s") from None


def get_operator() -> str:
    """Return `user@host` of this process, to record in the history."""
    with suppress(OSError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()
