"""The faults that `explore` injects, and the attempts to which each applies."""

from dataclasses import dataclass
from enum import StrEnum

from sagas.definitions.errors import Rejected
from sagas.definitions.report import Phase
from sagas.definitions.step import Step
from sagas.engine.runtime import Request
from sagas.testing.saga_doubles import SagaBodyStep


class FaultKind(StrEnum):
    """A category of fault. The values are public: they appear in the labels that `only=` takes."""

    REJECTION = "rejection"
    FAILURE = "failure"
    LOST_REPLY = "lost reply"
    TIMEOUT = "timeout"
    DUPLICATE = "duplicate"
    LATE_ACTION = "late action"
    CANCEL = "cancel"
    DEADLINE = "deadline"


_DESCRIPTIONS = {
    FaultKind.REJECTION: "it is rejected and has no effect",
    FaultKind.FAILURE: "it fails before its effect, with no retry left",
    FaultKind.LOST_REPLY: "it takes effect, but the reply is lost",
    FaultKind.TIMEOUT: "it takes effect, but times out, with no retry left",
    FaultKind.DUPLICATE: "it is delivered twice",
    FaultKind.LATE_ACTION: "it times out with its request still in flight",
    FaultKind.CANCEL: "the saga is cancelled",
    FaultKind.DEADLINE: "the saga's deadline expires",
}


@dataclass(frozen=True, slots=True)
class Fault:
    """A fault at one location in a run. `str(fault)` is its label in a schedule."""

    kind: FaultKind
    location: str
    """`reserve`, `reserve #2` (its second call), `reserve (attempt 2)` or `wait #1`."""
    rejection: Rejected | None = None
    """The exception to raise, if `kind` is `REJECTION`."""

    def __str__(self) -> str:
        name = self.kind if self.rejection is None else type(self.rejection).__name__
        return f"{name} at {self.location}"

    @property
    def annotation(self) -> str:
        """The text that marks this fault in the timeline of a failure message."""
        return f"<- {self}: {_DESCRIPTIONS[self.kind]}"


class LostReply(ConnectionError):
    """The retryable error that the `lost reply` fault raises."""


class OutOfRetries(TimeoutError):
    """A non-retryable error that simulates exhausted retries without running every attempt."""

    non_retryable = True


def get_attempt_fault_kinds(request: Request) -> list[FaultKind]:
    """Return the faults that apply to an attempt of `request`.

    Rejections, cancellation and the deadline are excluded, because they depend on the saga.
    """
    # Temporal runs a child saga once, and never loses its result.
    if isinstance(getattr(request.definition, "step", request.definition), SagaBodyStep):
        return [FaultKind.FAILURE]
    if request.event.phase is Phase.COMPENSATION:
        return [FaultKind.FAILURE, FaultKind.LOST_REPLY, FaultKind.DUPLICATE]
    fault_kinds = [FaultKind.FAILURE, FaultKind.LOST_REPLY, FaultKind.TIMEOUT, FaultKind.DUPLICATE]
    assert isinstance(request.definition, Step)
    # With `on_doubt="hold"`, an operator decides when the request is no longer in flight.
    if request.event.compensation and not request.event.compensation.holds_unknown_outcome:
        fault_kinds.append(FaultKind.LATE_ACTION)
    return fault_kinds
