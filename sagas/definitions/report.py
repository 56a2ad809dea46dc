"""The report of a saga.

Field names and enum values are public JSON, and histories store them in a dead letter's argument.
"""

from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, Field

from sagas.definitions.status import Status

_OMITTED_IF_NONE: Any = Field(default=None, exclude_if=lambda value: value is None)


class Phase(StrEnum):
    """The subject of an activity or an incident."""

    STEP = "step"
    COMPENSATION = "undo"
    AUXILIARY = "aside"
    """Not on the compensation stack: a dead letter, a step of an `undo_with`, or the whole saga."""


class RepairAction(StrEnum):
    """An operator's response to an incident."""

    RETRY = "retry"
    RESOLVE = "resolve"
    REJECT = "reject"
    ABANDON = "abandon"


class ExitAction(StrEnum):
    """An operator's response to a saga that closed unfinished."""

    RECOVER = "recover"
    COMPENSATE = "compensate"
    RESUME = "resume"
    ACKNOWLEDGE = "acknowledge"


class StepState(StrEnum):
    """The state of a step call and its compensation."""

    RUNNING = "RUNNING"
    """The step is in flight."""
    DONE = "DONE"
    """The step succeeded."""
    REJECTED = "REJECTED"
    """The step failed without a side effect."""
    IN_DOUBT = "IN_DOUBT"
    """The step failed with an unknown outcome: it may have had a side effect."""
    UNDOING = "UNDOING"
    """The compensation is in flight."""
    UNDONE = "UNDONE"
    """The compensation succeeded."""
    UNDO_FAILED = "UNDO_FAILED"
    """The compensation failed, and is not being retried."""


class LockState(StrEnum):
    """The state of a saga's request for a lock."""

    WAITING = "WAITING"
    HELD = "HELD"
    RELEASED = "RELEASED"
    """The saga has closed. A child's parent retains the lock while it can compensate the child."""
    WITHDRAWN = "WITHDRAWN"
    """The wait ended without the lock."""


class LockReport(BaseModel):
    """One lock that the saga has requested."""

    id: str
    """The hash of the key. The lock's workflow id is `sagas.lock:{id}`."""
    key: str
    """The key, truncated to 200 characters."""
    state: LockState
    """The state of the request."""
    since: datetime
    """When the saga began to wait for the lock, acquired it or stopped waiting."""
    holder: str | None = None
    """While waiting: the id of the saga that holds the lock."""


def describe_lock_wait(lock: LockReport) -> str:
    return f"lock {lock.key!r}" + (f", which saga {lock.holder!r} holds" if lock.holder else "")


class StepReport(BaseModel):
    """One step call, with its compensation."""

    call: int
    """The call number, counted from 1 in each workflow."""
    name: str
    """The step's name."""
    key: str
    """The call's idempotency key."""
    state: StepState = StepState.RUNNING
    """The state of the step, or of its compensation once that has started."""
    attempts: int = 0
    """The number of attempts of the step."""
    started_at: datetime
    """When the step was first scheduled."""
    finished_at: datetime | None = None
    """When the step ended, if it has."""
    error: str | None = None
    """The step's last error, unless it succeeded."""
    decides: bool = False
    """Whether this is the pivot step."""
    past_pivot: bool = False
    """Whether the call started after the pivot."""
    undo: str | None = None
    """The name of the compensation, if the call can be compensated."""
    undo_attempts: int = 0
    """The number of attempts of the compensation."""
    undo_started_at: datetime | None = None
    """When the compensation was first scheduled."""
    undo_finished_at: datetime | None = None
    """When the compensation last ended."""
    undo_error: str | None = None
    """The compensation's last error."""
    owed: bool = False
    """Whether the compensation is pending: a rollback would have to run it."""
    args: list[Any] | None = _OMITTED_IF_NONE
    """With `include_values`: the step's arguments as JSON data, in parameter order."""
    result: Any = _OMITTED_IF_NONE
    """With `include_values`: the step's result as JSON data, if it has one."""
    child: str | None = _OMITTED_IF_NONE
    """The id of the child saga or child workflow, if the step is one."""
    confirmation: str | None = _OMITTED_IF_NONE
    """The name of the step's confirmation, if it has one."""
    confirms: int | None = _OMITTED_IF_NONE
    """If this call is a confirmation, the number of the call that it confirms."""


def get_forward_outcome(step: StepReport) -> str:
    """Return the outcome of the step itself, which `state` hides once compensation starts."""
    if step.state is StepState.RUNNING:
        return "running"
    if step.state is StepState.REJECTED:
        return "rejected"
    return "unknown outcome" if step.error or not step.finished_at else "done"


class Incident(BaseModel):
    """A failure that needs an operator's repair."""

    id: str
    """Identifies the incident within its saga."""
    call: int | None
    """The call number, or `None` if the incident concerns the whole saga."""
    name: str
    """The name of the step, the compensation or the saga."""
    phase: Phase
    """`"step"`, `"undo"` for a compensation, or `"aside"` for the whole saga."""
    reason: str
    """The description of the failure."""
    in_doubt: bool
    """Whether the step's outcome is unknown."""
    actions: list[RepairAction]
    """The repairs that apply: `"retry"`, `"resolve"`, `"reject"` or `"abandon"`."""
    since: datetime
    """When the incident opened."""
    result_type: str | None = _OMITTED_IF_NONE
    """A description of the type of the result that `resolve` takes, if it takes one."""
    child: str | None = _OMITTED_IF_NONE
    """The id of the descendant workflow that has the incident, and receives its repair."""


class Repair(BaseModel):
    """An operator's repair of an incident, or of a saga that closed unfinished."""

    action: RepairAction | ExitAction
    """`"retry"`, `"resolve"`, `"reject"`, `"abandon"`, `"recover"`, `"resume"`, `"acknowledge"`."""
    call: int | None
    """The incident's call number."""
    name: str
    """The name of the step, the compensation or the saga."""
    by: str
    """The operator, as `user@host`."""
    reason: str
    """The reason that the operator gave."""
    at: datetime
    """When the saga applied the repair."""


class Report(BaseModel):
    """A saga's status and timeline. By default it contains no arguments and no results."""

    id: str
    """The saga id, which is the workflow id."""
    saga: str
    """The saga's name."""
    status: Status = Status.PENDING
    """The saga's status."""
    cause: str | None = None
    """Why the saga rolled back or needs an operator."""
    pivoted: bool = False
    """Whether the saga, or its open independent transaction, has passed its pivot."""
    steps: list[StepReport] = Field(default_factory=list)
    """The step calls, by call number."""
    incidents: list[Incident] = Field(default_factory=list)
    """The open incidents."""
    repairs: list[Repair] = Field(default_factory=list)
    """The repairs, oldest first."""
    waiting_for: list[str] = Field(default_factory=list)
    """The names of the signals that the saga body is waiting for."""
    events: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda events: not events)
    """The latest value of each published `Event`, as JSON data, by name."""
    started_at: datetime | None = None
    """When the saga was started."""
    pivoted_at: datetime | None = None
    """When the saga passed its pivot."""
    closed_at: datetime | None = None
    """When the saga closed."""
    input: list[Any] | None = _OMITTED_IF_NONE
    """With `include_values`: the saga's arguments as JSON data, in parameter order."""
    committed_transactions: int | None = _OMITTED_IF_NONE
    """How many independent transactions have committed side effects, in all runs, if any have."""
    is_transaction_pivot: bool | None = _OMITTED_IF_NONE
    """True if `pivoted` applies only until the open independent transaction ends."""
    locks: list[LockReport] | None = _OMITTED_IF_NONE
    """The locks that the saga has requested, if there are any."""

    @property
    def awaited_locks(self) -> list[LockReport]:
        """The locks that the open saga is waiting for."""
        locks = self.locks if self.locks and self.status.is_open else ()
        return [lock for lock in locks if lock.state is LockState.WAITING]

    @property
    def acknowledged(self) -> bool:
        """Whether an operator has acknowledged the closed saga as corrected manually."""
        return any(repair.action is ExitAction.ACKNOWLEDGE for repair in self.repairs)

    @property
    def needs_person(self) -> bool:
        """Whether the status needs an operator, and none has acknowledged the saga."""
        return self.status.needs_person and not self.acknowledged

    @property
    def owed(self) -> list[StepReport]:
        """The step calls whose compensation is pending, latest first."""
        return [step for step in reversed(self.steps) if step.owed]

    @property
    def undecided(self) -> bool:
        """Whether the pivot step is in flight or has an unknown outcome."""
        undecided_states = (StepState.RUNNING, StepState.IN_DOUBT)
        return any(step.decides and step.state in undecided_states for step in self.steps)


def has_passed_own_pivot(report: Report) -> bool:
    """Return whether the saga ignores a cancellation, as opposed to deferring it."""
    return report.pivoted and not report.is_transaction_pivot


def is_completed_by_cancellation(report: Report) -> bool:
    """Return whether a cancellation ended the saga after an independent transaction committed."""
    return report.status is Status.COMPLETED and report.cause is not None


def list_unconfirmed_steps(report: Report) -> list[StepReport]:
    """Return the applied step calls whose confirmation has not succeeded."""
    applied = [step for step in report.steps if step.state is StepState.DONE]
    confirmed = {step.confirms for step in applied}
    return [step for step in applied if step.confirmation and step.call not in confirmed]
