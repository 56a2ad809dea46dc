"""The interface between the engine and the runtime that executes it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol
from uuid import UUID

from sagas.definitions.retry import Predicate
from sagas.definitions.serialization import Json
from sagas.definitions.status import Status
from sagas.engine.call_policy import CallPolicy, Progress
from sagas.engine.events import (
    CallStarted,
    Event,
    IncidentOpened,
    LockOwner,
    SavedStack,
    StackEntry,
)
from sagas.engine.failures import Failure

if TYPE_CHECKING:
    from sagas.definitions.saga import SagaDefinition
    from sagas.definitions.signal import Signal
    from sagas.definitions.step import ActivityDefinition, Step
    from sagas.engine.lock_coordinator import LockReply
    from sagas.engine.lock_table import LockEntry


@dataclass(slots=True)
class Request:
    """A step or a compensation to run on a worker."""

    event: CallStarted
    definition: ActivityDefinition | None
    """`None` in a recovery whose worker does not have the compensation's code."""
    args: list[Json]
    policy: CallPolicy
    retry_predicate: Predicate | None = None
    """An `unless` predicate that the engine evaluates, because the worker does not have it."""
    task_queue: str | None = None
    is_external: bool = False
    is_read_only: bool = False
    prefers_local: bool = False
    """Whether this is the first attempt of a local step, or of a local step's compensation."""
    is_only_call: bool = False
    """Whether nothing else was in flight when the step was called."""
    stop_requested: asyncio.Future[None] | None = None
    """Done when an operator repairs the call. The runtime then starts no further attempt."""
    is_workflow: bool = False
    """Whether it runs as a child workflow, through `ChildExecutor`."""
    saved_stack: SavedStack | None = None
    """For the compensation of a child saga or a stored page: what to compensate, if known."""


@dataclass(slots=True)
class Outcome:
    """The result or the failure of a request."""

    result: Json | None = None
    failure: Failure | None = None
    attempts: int = 1
    """The attempts made for the request: 0 if it was cancelled before it was scheduled."""
    is_non_retryable: bool = False
    may_be_running: bool = False
    """Whether an attempt may still be running."""
    was_interrupted: bool = False
    """Whether an attempt timed out, was cancelled or was lost with its worker."""
    digest: str | None = None
    """The digest of the call as the worker received it, if the worker returned one."""
    progress: Progress | None = None
    attempts_before_queue_timeout: int | None = None
    """If no worker started an attempt in time: how many attempts had run before that one."""
    was_attempt_cancelled: bool = False
    """Whether a cancellation ended a running attempt, as opposed to a backoff."""
    is_repaired: bool = False
    """Whether an operator's repair ended the retries. `open_incident` returns that repair."""
    saved_stack: SavedStack | None = None
    """The compensation stack that a child saga returned."""
    is_attached: bool = False
    """Whether the child workflow existed already, so no runtime event implies the outcome."""
    is_foreign: bool = False
    """Whether another caller started the child saga, so this saga must not compensate it."""
    is_local: bool = False
    """Whether it ran as a local activity, so a lost workflow task may have run it too."""
    should_repeat: bool = False
    """Whether the attempt's result could not be recorded, whatever the retry policy allows."""

    @property
    def is_definite_failure(self) -> bool:
        """Whether there was no side effect: no attempt ran, or each is known to have had none."""
        failure = self.failure
        has_no_effect = failure is not None and (failure.is_rejection or failure.has_no_effect)
        known_count = self.progress.deferred_attempts if self.progress else 0
        known_count += bool(has_no_effect and failure and not failure.is_deferral)
        return self.attempts == 0 or (failure is not None and self.attempts == known_count)


@dataclass(slots=True)
class EarlierCall:
    """A step call that another run of this saga made. `digest` is a hash of its arguments."""

    digest: str
    has_effect: bool
    may_be_running: bool = False


@dataclass(slots=True)
class Findings:
    """Side effects under this saga's idempotency keys that its own history may not record."""

    has_lost_task: bool = False
    """Whether a workflow task was lost, with the record of any local steps that it ran."""
    compensated_keys: list[str] = field(default_factory=list)
    """The keys of the calls that another run of this saga began to compensate."""
    uncompensated_keys: list[str] = field(default_factory=list)
    """The keys of the calls whose side effects another run left in place."""
    may_have_pivoted: bool = False
    """Whether another run passed its pivot, or may have."""
    earlier_calls: dict[str, EarlierCall] | None = None
    """The calls of the other runs, by idempotency key. Format 1 does not record them."""
    read_error: str = ""
    """Why the other findings may be incomplete."""
    resumed_at: float = 0.0
    """When `resume` created this run, or 0 if it did not."""
    finished_calls: dict[str, str] = field(default_factory=dict)
    """After `resume`: by idempotency key, the run that has the outcome of a call to repeat."""
    clock_readings: dict[int, float] = field(default_factory=dict)
    """After `resume`: the `clock_readings` of the calls that this run repeats."""
    has_later_transaction: bool = False
    """After `resume`: whether the earlier run opened another `transaction()` block."""
    should_roll_back: bool = False
    """After `resume`: whether the saga is to roll back, once it has repeated its calls."""
    has_lost_rollback_task: bool = False
    """Whether a workflow task was lost that can have run only local compensations."""
    is_task_repeatable: bool = False
    """Whether the retry of the lost task takes the same code path while its steps succeed."""
    was_task_interrupted: bool = False
    """Whether the lost task may have left an attempt in flight."""


@dataclass(slots=True)
class ChildState:
    """What a parent knows about a child workflow. It is serializable; `result` is JSON text."""

    status: Status | None
    """`None` if the workflow does not exist. A workflow that is not a saga never rolls back."""
    result: str | None = None
    cause: Failure | None = None
    """If it is `COMPLETED`, the cancellation that ended it. If it is `RUNNING`, why it stalls."""
    saved_stack: SavedStack | None = None
    """Set if a recovery can compensate it."""
    key: str = ""
    """The idempotency key of the call that started it, if a saga did."""
    parent_id: str = ""
    saga_name: str | None = None
    args: list[str] | None = None
    """`saga_name` and `args` are `None` if they are known to be those of the inspecting call."""
    earlier_run_ids: list[str] = field(default_factory=list)
    """For a recovery that did not succeed: all of its runs."""
    is_non_retryable: bool = False
    incident: IncidentOpened | None = None
    """The first open incident of a child that is being polled."""
    is_superseded: bool = False
    """Whether it has rolled back, and an earlier saga with the caller's id started it."""


@dataclass(slots=True)
class ChildHandle:
    """A child workflow that this run has started."""

    workflow_id: str
    closed: asyncio.Future[ChildState | None]
    """`None` if the runtime will not report the close, so that the child must be polled."""
    cancel: Callable[[], object]


class ChildRuntime(Protocol):
    """Starts and inspects child workflows. A start returns `None` if the id is in use."""

    def check_child(self, saga: SagaDefinition[..., Any]) -> None:
        """Raise `UsageError` if `saga` cannot be started with its options."""

    async def start_child(self, request: Request, *, replaces_run: bool) -> ChildHandle | None:
        """Start the step of `request`. If `replaces_run`, the id may have a run that failed
        or, for a saga, one that was compensated after its completion.
        """

    async def start_recovery(self, request: Request, stack: SavedStack) -> ChildHandle | None:
        """Start the recovery of `stack`, unless it is running or has succeeded."""

    async def inspect_child(self, request: Request, *, should_cancel: bool) -> ChildState:
        """Return the state of the child. `should_cancel` applies only if this call started it."""

    async def inspect_recovery(self, stack: SavedStack) -> ChildState: ...

    async def save_stack(self, entries: list[StackEntry], *, is_page: bool) -> SavedStack:
        """Return a stack of `entries`. If `is_page`, store them until the saga has closed."""

    def notify_parent(self, incident: IncidentOpened | None) -> None:
        """Send the first open incident, or `None`, to the parent saga if there is one."""

    def get_steps(self) -> Mapping[str, Step[..., Any]]:
        """Return the steps whose code this process has, by the name of their stack entries."""


class LockRuntime(Protocol):
    """Calls a `LockCoordinator`, after it has added the current run to each entry."""

    parent_owners: list[LockOwner]
    monitor_delay: float
    """The seconds after which a wait needs `start_monitor`."""

    async def request_locks(self, entries: Sequence[LockEntry]) -> LockReply: ...

    async def end_wait(self, entry: LockEntry, is_monitored: bool) -> None: ...

    async def release_locks(self, entries: Sequence[LockEntry], passes_to_parent: bool) -> None: ...

    async def start_monitor(self, entry: LockEntry) -> None:
        """Call `check_wait` periodically, outside the saga's history."""

    async def record_close(self, lock_id: str) -> None:
        """Make the decision to close durable, so that no retry rolls back after the release."""


class Runtime(Protocol):
    """Executes a saga on a deterministic event loop whose `time()` is seconds since the epoch."""

    saga_name: str
    saga_id: str
    seed: str
    """Unique to this saga, and the same in every replay and reset of it."""

    @property
    def children(self) -> ChildRuntime: ...

    @property
    def locks(self) -> LockRuntime: ...

    async def execute_request(
        self, request: Request, cancel_requested: asyncio.Future[None]
    ) -> Outcome:
        """Run one or more attempts. On `cancel_requested`, cancel and wait for the running one."""

    def record_event(self, event: Event, is_implied: bool) -> None:
        """Store and publish `event`. If `is_implied`, the runtime's own records imply it."""

    def get_stored_size(self, values: Sequence[Json]) -> int:
        """Return the size that `values` count towards the limits, given a codec or a storage."""

    def get_max_json_size(self, stored_size: int) -> int:
        """Return the size of the largest value that counts at most `stored_size`."""

    def log_warning(self, message: str) -> None: ...

    def bind_to_sandbox[F: Callable[..., Any]](self, fn: F) -> F:
        """Return the version of the user's function `fn` to call as workflow code."""

    async def sleep(self, seconds: float, summary: str) -> None: ...

    async def wait_until_idle(self) -> None:
        """Return when every other task is blocked."""

    def subscribe_to_signal(self, signal: Signal[Any], deliver: Callable[[Json], None]) -> None:
        """Call `deliver` with each value of `signal`, starting with those already received."""

    def get_current_time(self) -> datetime: ...

    def generate_uuid(self) -> UUID: ...

    def is_patched(self, patch_id: str) -> bool: ...

    def uses_rule(self, rule: str) -> bool:
        """Return whether this saga follows `rule`, which format 1 did not have.

        Call it only where the rule changes the commands, since True may add a history marker.
        """

    def is_cancel_requested(self) -> bool: ...

    def is_evicting(self) -> bool:
        """Return whether this instance of the saga is being discarded, which is not a failure."""

    def should_fail_task(self, error: BaseException) -> bool:
        """Return whether `error` is a code defect, which blocks the saga instead of failing it."""


class DurableRuntime(Protocol):
    """The additional interface of a runtime that has a history, resets and workflow tasks."""

    def get_history_size(self) -> tuple[int, int]:
        """Return the number of events and bytes in the history."""

    def is_new_run_suggested(self) -> bool:
        """Return whether the history has grown enough to continue as new."""

    async def verify_replay(self, *, is_rolling_back: bool) -> None:
        """Return if the calls replayed so far match the history. Otherwise block the saga."""

    async def apply_pending_cancellation(self) -> None:
        """Return once a cancellation that arrived together with a signal has been applied."""

    async def restore_clock(self) -> None:
        """If `resume` created this run, make `get_current_time` repeat the earlier values."""

    def needs_reconciliation(self) -> bool:
        """Return whether `fetch_findings` must be called before the saga continues."""

    def may_be_resumed(self) -> bool:
        """Return whether the current workflow task follows a reset, which may be a resumption."""

    async def fetch_findings(self, *, follows_regular_failure: bool = False) -> Findings:
        """If `follows_regular_failure`, omit the tasks lost while the failed call was waiting."""

    def begin_repetition(self, *, is_required: bool) -> bool:
        """Return whether a lost task may have run local steps, so that an interrupt must wait."""

    async def fetch_lost_task(self) -> Findings:
        """Return the findings about the tasks that were lost before `begin_repetition`."""

    def record_divergence(self) -> None:
        """Note that the saga observed something that a lost attempt of this task may not have."""

    def get_task_id(self) -> int:
        """Return the id of the current workflow task."""

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """Return when every task is blocked and `condition` is true, or raise `TimeoutError`."""

    def get_earlier_call(self, key: str) -> EarlierCall | None:
        """Return the call that another run made with `key`, according to `fetch_findings`."""

    async def fetch_other_arguments(self, key: str, args: list[Json]) -> list[Json] | None:
        """Return the arguments of the earlier call with `key`, or `None` if they equal `args`."""

    def mark_reconciled(self) -> None:
        """Record that an operator has dealt with the side effects of any lost workflow task."""
