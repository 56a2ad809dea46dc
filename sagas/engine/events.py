"""The engine's events. Status, reports, recovery, logs, spans and metrics are derived from them.

Histories store events under the keys in `runtimes.temporal.history.schema`, and omit fields that
equal their default, so defaults must not change. `timestamp` is in seconds since the epoch, and
`call_number` counts the step calls of a workflow from 1.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from sagas.definitions.report import LockState, Phase, RepairAction
from sagas.definitions.status import Status
from sagas.engine.failures import Failure

DEADLINE_SUMMARY = "deadline"
"""The summary of the deadline's timer, by which a reader recognizes it."""


@dataclass(slots=True)
class CompensationSpec:
    """What is needed to schedule a call's compensation without the saga's code."""

    name: str
    task_queue: str | None = None
    is_inline: bool = False
    settle_seconds: float = 0
    holds_unknown_outcome: bool = False
    """Whether the step has `on_doubt="hold"`."""
    default_settle_seconds: float = 0
    """Without `settle`, the delay after an attempt that timed out, was cancelled or was lost."""
    options: dict[str, Any] | None = None
    """The options of the call's scope that differ from the saga's."""
    child_id: str | None = None
    """The id of the child saga, which a recovery on `task_queue` compensates."""
    confirmation: str | None = None
    """The name of the confirmation that is pending for as long as the compensation is."""


@dataclass(slots=True)
class StackEntry:
    """A step call that has a compensation. It is serializable; `args` and `result` are JSON text.

    Events contain no arguments or results. Whoever serializes an entry fills them in.
    """

    call_number: int
    name: str
    key: str
    compensation: CompensationSpec
    start_order: int
    finish_order: int
    """`start_order` and `finish_order` are positions in one sequence of all starts and finishes."""
    args: list[str]
    has_succeeded: bool = False
    result: str | None = None
    compensation_key: str | None = None
    """Set once the compensation has been scheduled."""
    attempts: int = 1
    orphan_timeout: float | None = None
    """Set while an attempt of the step or of its compensation is in flight."""
    context: dict[str, str] | None = None
    """The context variables of the step."""
    saved_stack: SavedStack | None = None
    """What a recovery must compensate for this entry: a completed child saga, or a stored page."""


@dataclass(slots=True)
class LockOwner:
    """A saga or a `transaction()` block. Its later runs and its recoveries keep its `token`."""

    token: str
    saga_id: str


@dataclass(slots=True)
class SavedLocks:
    """The locks of the saga that is last in `owners`, after its ancestors."""

    owners: list[LockOwner]
    acquired: dict[str, str] = field(default_factory=dict)
    """The displayed keys, by lock id."""
    retained: list[str] = field(default_factory=list)
    """The ids of the locks of its completed children."""
    requested: list[str] = field(default_factory=list)
    """The ids of the locks that it was waiting for."""


@dataclass(slots=True)
class SavedStack:
    """A compensation stack that outlives its workflow run. A recovery compensates it."""

    saga_name: str
    saga_id: str
    run_id: str
    """The run that saved it, or the id of a stored page. The recovery's id derives from it."""
    entries: list[StackEntry] | None = None
    """`None` if they are in the history of the run, or in the stored page."""
    timestamp: float = 0
    is_page: bool = False
    overrides: str = ""
    """The JSON of the saga's `options()`, if it was started with any."""
    locks: SavedLocks | None = None
    should_confirm: bool = False
    """Whether the recovery runs the confirmations of this page instead of its compensations."""


@dataclass(slots=True)
class SagaOpened:
    """A saga, a `transaction()` block or a recovery began."""

    timestamp: float
    options: dict[str, Any] | None = None
    """The options that a recovery needs, if any differs from its default."""


@dataclass(slots=True)
class CallStarted:
    """A step or a compensation was scheduled. `key` is the idempotency key of that request."""

    timestamp: float
    call_number: int
    name: str
    key: str
    phase: Phase = Phase.STEP
    previous_attempts: int = 0
    compensation: CompensationSpec | None = None
    is_pivot_step: bool = False
    orphan_timeout: float = 0
    """How long an attempt may run after its workflow closes."""
    is_external: bool = False
    args: list[str] | None = None
    """The JSON of the arguments, only if the call has no activity event or marker to hold them."""
    context: dict[str, str] | None = None
    """The JSON of each `ContextVar` that is set, by name."""
    child_id: str | None = None
    """The workflow id, if the step is a child saga or a child workflow."""
    confirmation: str | None = None
    """The name of the step's confirmation, if it has one."""
    confirms: int | None = None
    """For a confirmation, the number of the call that it confirms."""
    clock_readings: dict[int, float] | None = None
    """The values of `now()` that preceded the call in its workflow task, by their last number."""


@dataclass(slots=True)
class CallEnded:
    """A step or a compensation succeeded or stopped retrying. `attempts` is the call's total."""

    timestamp: float
    call_number: int
    name: str
    phase: Phase = Phase.STEP
    attempts: int = 1
    error: str | None = None
    is_definite: bool = False
    """Whether the call is known to have left no side effect for this saga to compensate."""


@dataclass(slots=True)
class StackRestored:
    """The run took over the pending `entries` of the run that it continues. It is never stored."""

    timestamp: float
    entries: list[StackEntry]
    committed_count: int = 0
    """The independent transactions of the earlier runs that have committed side effects."""


@dataclass(slots=True)
class TransactionOpened:
    """An independent transaction began."""

    timestamp: float


@dataclass(slots=True)
class TransactionClosed:
    """An independent transaction committed or rolled back, and the saga continues."""

    timestamp: float
    has_effect: bool = False
    """Whether it committed side effects."""


@dataclass(slots=True)
class CommitReverted:
    """The steps of a completed saga are pending again, because it is being compensated."""

    timestamp: float


@dataclass(slots=True)
class CallOverdue:
    """A call has been failing or stalled for minutes, and continues. No `cause` ends the stall."""

    timestamp: float
    call_number: int
    name: str
    phase: Phase
    cause: Failure | None = None


@dataclass(slots=True)
class CallRetried:
    """An operator ended the backoff of a call that was still retrying."""

    timestamp: float
    call_number: int
    name: str
    operator: str = ""
    reason: str = ""


@dataclass(slots=True)
class PivotPassed:
    timestamp: float


@dataclass(slots=True)
class SignalWait:
    """The saga body started or finished waiting for `signal`."""

    timestamp: float
    signal: str
    is_finished: bool = False
    is_after_pivot: bool | None = None
    """`None` in format 1."""


@dataclass(slots=True)
class EventPublished:
    """The saga body published the JSON text `value` as the application's `Event` `name`."""

    timestamp: float
    name: str
    value: str


@dataclass(slots=True)
class UpdateHandled:
    """The handler of the update `name` returned, or raised `error_type`. It is never stored."""

    timestamp: float
    name: str
    error_type: str | None


@dataclass(slots=True)
class LockChanged:
    """The saga requested a lock, had to wait for `holder`, acquired the lock or stopped waiting."""

    timestamp: float
    lock_id: str
    lock_key: str
    state: LockState
    owners: list[LockOwner]
    holder: str | None = None


@dataclass(slots=True)
class LocksRetained:
    """A completed child passed its locks to the saga."""

    timestamp: float
    lock_ids: list[str]
    owners: list[LockOwner]


@dataclass(slots=True)
class RollbackStarted:
    timestamp: float
    cause: Failure
    has_running_step: bool = False
    """Whether a step was in flight. A local one is not in the history yet."""


@dataclass(slots=True)
class IncidentOpened:
    """The saga needs a repair. `call_number` is `None` if the incident concerns the whole saga."""

    timestamp: float
    incident_id: str
    call_number: int | None
    name: str
    phase: Phase
    reason: str
    actions: list[RepairAction]
    is_outcome_unknown: bool = False
    cause: Failure | None = None
    result_type: str | None = None
    child_id: str | None = None
    """The descendant workflow whose incident this one mirrors."""


@dataclass(slots=True)
class IncidentRepaired:
    """An operator repaired an incident. `result` is JSON text."""

    timestamp: float
    incident_id: str
    action: RepairAction
    operator: str = ""
    reason: str = ""
    result: str = "null"
    is_resumption: bool = False
    """Whether this is the retry that `resume` implies, which keeps the idempotency key."""


@dataclass(slots=True)
class SagaClosed:
    timestamp: float
    status: Status
    cause: Failure | None = None
    is_continued: bool = False
    """Whether only the run closed, and the saga continues in a new one."""


type Event = (
    SagaOpened
    | CallStarted
    | CallEnded
    | CallOverdue
    | CallRetried
    | StackRestored
    | TransactionOpened
    | TransactionClosed
    | CommitReverted
    | PivotPassed
    | SignalWait
    | EventPublished
    | UpdateHandled
    | LockChanged
    | LocksRetained
    | RollbackStarted
    | IncidentOpened
    | IncidentRepaired
    | SagaClosed
)


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
