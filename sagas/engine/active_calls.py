"""The calls that are being dispatched, and the repairs that wait for their attempts to stop."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from sagas.definitions.errors import Refused
from sagas.definitions.report import Incident, Phase, RepairAction
from sagas.engine.cancellation import set_result_if_pending
from sagas.engine.events import (
    CallRetried,
    CallStarted,
    Event,
    IncidentOpened,
    IncidentRepaired,
    to_datetime,
)
from sagas.engine.failures import Failure
from sagas.engine.runtime import Outcome, Request


@dataclass(slots=True)
class RetryingCall:
    """A request that has failed and will be retried.

    Temporal does not report its retries to the engine, so the client reads this from the server.
    """

    key: str
    call_number: int
    attempts: int
    """The attempts that have failed so far."""
    cause: Failure
    is_attempt_running: bool = False


@dataclass(slots=True)
class CallRepair:
    """An operator's request to repair a call that is still retrying."""

    repaired: IncidentRepaired
    call: RetryingCall


@dataclass(slots=True, eq=False)
class ActiveCall:
    request: Request
    """The latest request of the call."""
    failure: Failure | None = None
    """The last failure that the engine has observed."""
    attempts: int = 0
    """The failed attempts that the engine has observed, including those before a repair."""
    overdue_timer: asyncio.Task[None] | None = None


@dataclass(slots=True)
class PendingRepair:
    """A `resolve`, `reject` or `abandon`. The result of `refusal` is `None` if it was applied."""

    repair: IncidentRepaired
    cause: Failure
    refusal: asyncio.Future[str | None]
    has_stopped_call: bool = False


class ActiveCalls:
    def __init__(self) -> None:
        self.calls: dict[ActiveCall, None] = {}
        """An ordered set, because the order of cancellations must be the same in a replay."""
        self.pending_repairs: dict[int, PendingRepair] = {}
        """By call number."""

    def list_retrying_calls(self) -> list[RetryingCall]:
        return [
            RetryingCall(event.key, event.call_number, call.attempts, call.failure)
            for call in self.calls
            if call.failure and (event := call.request.event).call_number
        ]

    def get_call(self, key: str) -> ActiveCall:
        """Return the call whose idempotency key is `key`, or raise `Refused`."""
        for call in self.calls:
            if call.request.event.key == key:
                if call.request.event.call_number in self.pending_repairs:
                    raise Refused(f"another repair of {call.request.event.name} is in progress")
                return call
        raise Refused("the call is no longer retrying; read the saga's report for its state")

    def stop_requests(self, call_number: int, key: str | None = None) -> None:
        """End the backoff and the runtime's retries of a call, or only of its request `key`."""
        for call in self.calls:
            event, stop_requested = call.request.event, call.request.stop_requested
            if stop_requested and event.call_number == call_number and key in (None, event.key):
                set_result_if_pending(stop_requested)

    def claim_outcome(self, event: CallStarted, outcome: Outcome, *, is_cancelled: bool) -> bool:
        """Return whether a pending repair replaces `outcome`. Otherwise refuse that repair."""
        pending = self.pending_repairs.get(event.call_number)
        if pending is None:
            return False
        refusal = None
        if outcome.failure is None:
            refusal = "its running attempt succeeded"
        elif is_cancelled:
            refusal = "the saga cancelled the call"
        elif outcome.was_attempt_cancelled and pending.repair.action is RepairAction.REJECT:
            refusal = "its running attempt was cancelled and may have taken effect; check again"
        # An `undo_with` function may have several steps in flight, and one has already raised.
        if refusal and not pending.has_stopped_call:
            del self.pending_repairs[event.call_number]
            message = f"{pending.repair.action} was not applied to {event.name}: {refusal}"
            pending.refusal.set_result(message)
            return False
        pending.has_stopped_call = outcome.is_repaired = True
        return True

    def get_repaired_failure(self, call_number: int) -> Failure | None:
        """Return the failure of call `call_number` if a pending repair has stopped it."""
        pending = self.pending_repairs.get(call_number)
        return pending.cause if pending and pending.has_stopped_call else None


def build_retry_incident(events: Iterable[Event], call: RetryingCall) -> Incident:
    """Describe `call` as an incident, from the `events` of its workflow run.

    The id changes with each repair of the call, so that a stale or repeated repair is refused.
    """
    started: CallStarted | None = None
    repair_count = 0
    for event in events:
        if getattr(event, "call_number", None) != call.call_number:
            continue
        if isinstance(event, CallRetried | IncidentOpened):
            repair_count += 1
        # The steps of an `undo_with` function are repaired as that compensation.
        elif isinstance(event, CallStarted) and event.phase is not Phase.AUXILIARY:
            started = started if started and started.phase is event.phase else event
    assert started
    is_step = started.phase is Phase.STEP
    return Incident(
        id=f"{started.phase}-{call.call_number}-{repair_count}-{int(started.timestamp * 1000):x}",
        call=call.call_number,
        name=started.name,
        phase=started.phase,
        reason=str(call.cause),
        in_doubt=is_step,
        actions=[action for action in RepairAction if is_step or action is not RepairAction.REJECT],
        since=to_datetime(started.timestamp),
        result_type=call.cause.result_type,
    )
