"""The JSON that histories store, in format version 2, which adds optional fields to version 1.

A `Record` is the last argument of each managed step and compensation, which costs no history event.
It is written to the memo instead if no managed activity follows in the same workflow task. A
payload codec covers both.

`STORED_KEYS` separates the format from attribute names. A stored key never changes, and an
attribute that is not listed fails at worker start. Fields that equal their default are omitted,
so defaults never change either.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypedDict

from pydantic import ConfigDict, TypeAdapter, ValidationError
from temporalio.common import RawValue

from sagas.definitions.errors import UnreadableRecord
from sagas.definitions.serialization import NULL, Json, build_type_adapter
from sagas.definitions.status import Status
from sagas.engine import events
from sagas.engine.active_calls import CallRepair
from sagas.engine.call_policy import CallPolicy, Progress
from sagas.engine.carried_state import CarriedState
from sagas.engine.events import Event, IncidentRepaired, SavedLocks, SavedStack, StackEntry
from sagas.engine.failures import Failure
from sagas.engine.runtime import Findings
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.runtimes.temporal.history.payloads import wrap_json

FORMAT_VERSION = 2
# Format 2 only adds optional fields, so a format 1 reader may read it during a rolling deploy.
_MIN_READER_VERSION = 1
RECORD_PREFIX = b'{"sagas":'
LOCAL_RESULT_SEPARATOR = b',"record":' + RECORD_PREFIX
_CORRUPT_MESSAGE = (
    "a record in the saga's history is corrupt, so its pending compensations are unknown; check "
    "the payload codec, or read the history with `temporal workflow show`"
)

_KEYS_NAMED_AS_ATTRIBUTES = """
    abandonment action actions args attempt attempts call_count called cause child_id classes closed
    digest earlier_calls ended error events failure fields got_stuck has_applied_effects
    has_earlier_effects has_effect incident is_cancel_requested is_continued is_non_retryable
    is_page is_pivoted key may_be_running members message name opened options overrides parent_id
    phase pivoted read_error reason record refusal repaired requested_at result reverted
    rolling_back root_id run_id saved_stack should_cancel signal signal_counts signals stack status
    task_queue timeout type waiting workflow_id
    published published_events update_replies value
    acquired carrier_run_id cycle entry granted_by granted_count holder is_claimed is_refused
    is_superseded
    is_required is_retained is_tracked lock_entries lock_id lock_ids lock_key lock_owners locks
    locks_retained lock_changed owners requested retained sender state token
"""
STORED_KEYS = {name: name for name in _KEYS_NAMED_AS_ATTRIBUTES.split()} | {
    "attempt_failure": "failed",
    "attempt_number": "sagas_attempt",
    "call": "target",
    "call_number": "call",
    "checkpoint": "checkpoint",
    "clock_readings": "clock",
    "committed_count": "committed",
    "compensated_keys": "undone",
    "compensation": "undo",
    "compensation_key": "undo_key",
    "confirmation": "confirmation",
    "confirms": "confirms",
    "context": "context",
    "default_settle_seconds": "default_settle",
    "deferred_attempts": "deferred",
    "earlier_run_ids": "earlier",
    "entries": "debts",
    "entry_count": "total",
    "finish_order": "finished",
    "finished_calls": "finished_calls",
    "has_later_transaction": "has_later_transaction",
    "has_lost_rollback_task": "lost_rollback_task",
    "has_lost_task": "lost_task",
    "has_no_effect": "no_effect",
    "has_running_step": "running_step",
    "has_succeeded": "succeeded",
    "heartbeat_details": "heartbeat",
    "holds_unknown_outcome": "hold",
    "incident_id": "incident",
    "initial_delay": "base",
    "interrupted_at": "ended_at",
    "is_after_pivot": "after_pivot",
    "is_attempt_running": "running",
    "is_definite": "definite",
    "is_external": "external",
    "is_finished": "over",
    "is_inline": "inline",
    "is_last_attempt": "final",
    "is_outcome_unknown": "in_doubt",
    "is_pivot_step": "decides",
    "is_resumption": "is_resumption",
    "is_single_attempt": "once",
    "is_task_repeatable": "task_repeatable",
    "max_attempts": "attempts",
    "max_delay": "cap",
    "max_result_bytes": "room",
    "may_have_pivoted": "pivoted",
    "min_reader_version": "sagas",
    "non_retryable_classes": "unless",
    "operator": "by",
    "orphan_timeout": "linger",
    "overdue": "overdue",
    "overdue_after": "overdue_after",
    "policy": "terms",
    "previous_attempts": "tried",
    "progress": "progress",
    "recovered_saga": "recovers",
    "remaining_seconds": "within",
    "retry_delay": "retry_delay",
    "retried": "retried",
    "result_type": "returns",
    "report": "report",
    "reports_delay": "reports_delay",
    "resumed_at": "resumed_at",
    "saga_id": "id",
    "saga_name": "saga",
    "settle_seconds": "settle",
    "should_confirm": "should_confirm",
    "should_roll_back": "should_roll_back",
    "start_order": "started",
    "timestamp": "at",
    "transaction_closed": "transaction_closed",
    "transaction_opened": "transaction_opened",
    "uncompensated_keys": "standing",
    "uses_declared_predicate": "unless_declared",
    "version": "format",
    "was_interrupted": "interrupted",
    "was_task_interrupted": "task_interrupted",
}
"""The JSON key of each attribute of a stored class."""


class StoredType[T]:
    """Serializes the class `cls` with the keys of `STORED_KEYS`.

    Its schema takes milliseconds to build, and a client needs few, so it is built on first use.
    """

    _instances: ClassVar[list[StoredType[Any]]] = []

    def __init__(self, cls: type[T], *, omit_defaults: bool = True) -> None:
        self._class, self._omit_defaults = cls, omit_defaults
        self._instances.append(self)

    @classmethod
    def build_schemas(cls) -> None:
        """Build every schema now. A worker calls this, so that no workflow task has to."""
        for stored_type in cls._instances:
            _ = stored_type._adapter

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return build_type_adapter(self._class, ConfigDict(alias_generator=STORED_KEYS.__getitem__))

    def serialize(self, value: T) -> Json:
        serializer = self._adapter.serializer
        return serializer.to_json(value, by_alias=True, exclude_defaults=self._omit_defaults)

    def to_payload(self, value: T) -> RawValue:
        return wrap_json(self.serialize(value))

    def deserialize(self, data: Json) -> T:
        value: T = self._adapter.validator.validate_json(data)
        return value


class _TaggedEvent(TypedDict, total=False):
    opened: events.SagaOpened
    called: events.CallStarted
    ended: events.CallEnded
    overdue: events.CallOverdue
    retried: events.CallRetried
    pivoted: events.PivotPassed
    reverted: events.CommitReverted
    waiting: events.SignalWait
    published: events.EventPublished
    lock_changed: events.LockChanged
    locks_retained: events.LocksRetained
    rolling_back: events.RollbackStarted
    got_stuck: events.IncidentOpened
    repaired: events.IncidentRepaired
    closed: events.SagaClosed
    transaction_opened: events.TransactionOpened
    transaction_closed: events.TransactionClosed


_EVENT_TAGS = {event_type: tag for tag, event_type in _TaggedEvent.__annotations__.items()}


@dataclass(slots=True)
class Record:
    """A batch of engine events."""

    min_reader_version: int
    events: list[_TaggedEvent] = field(default_factory=list)
    policy: CallPolicy | None = None
    """In an activity's input: how to run it."""
    status: Status | None = None
    """In the memo: lets a client see that the saga is stuck without reading its history."""
    version: int = 1

    def get_events(self) -> list[Event]:
        return [event for tagged in self.events for event in tagged.values()]  # type: ignore[misc]


@dataclass(slots=True)
class AttemptFailure:
    """The details of a managed activity's `ApplicationError`."""

    attempt: int
    failure: Failure
    is_last_attempt: bool = False
    was_interrupted: bool = False
    """Whether an earlier attempt timed out, was cancelled or was lost."""
    digest: str | None = None
    progress: Progress | None = None


@dataclass(slots=True)
class AttemptSummary:
    """The last heartbeat detail of a managed activity. It describes the attempts so far."""

    attempt_number: int
    """Temporal's number of the attempt that wrote it, which restarts after a reset."""
    attempts: int
    progress: Progress
    is_finished: bool = False
    was_interrupted: bool = False


@dataclass(slots=True)
class LocalResult:
    """The result of a local step. It repeats the input, which a local activity's marker omits."""

    record: Record
    result: Any = None
    args: list[Any] = field(default_factory=list)
    attempt_failure: AttemptFailure | None = None
    digest: str | None = None
    timestamp: float | None = None
    """The time of the activation that delivered it, unless that was the marker's own."""


@dataclass(slots=True)
class RecoveryInput:
    """The input of a recovery workflow. `run_id` is the interrupted run of the saga."""

    saga_name: str
    saga_id: str
    run_id: str
    earlier_run_ids: list[str]
    """The runs of this recovery that were themselves interrupted."""
    operator: str = ""
    reason: str = ""
    is_resumption: bool = False
    """Whether `resume` started this run, after an earlier one did not finish."""
    saved_stack: SavedStack | None = None
    """The stack that a child saga returned or a page stores, in place of the run's history."""


@dataclass(slots=True)
class StackPage:
    """As many of an interrupted saga's `entry_count` pending entries as fit in one payload."""

    entries: list[StackEntry]
    entry_count: int
    interrupted_at: float
    has_lost_task: bool
    cause: Failure
    has_earlier_effects: bool = False
    overrides: str = ""
    """The JSON of the saga's `options()`, if it was started with any."""
    options: dict[str, Any] | None = None
    """The options of the interrupted `transaction()` block."""
    read_error: str = ""
    """Why `entries` may be incomplete."""
    saved_stack: SavedStack | None = None
    """Set, without entries, if they are those of a completed saga or of a stored page."""
    refusal: str = ""
    """Why the completed saga cannot be compensated."""
    locks: SavedLocks | None = None
    """The locks of the interrupted saga."""
    committed_count: int = 0
    """The independent transactions that have committed side effects."""


RECORD = StoredType(Record)
ATTEMPT_FAILURE = StoredType(AttemptFailure)
ATTEMPT_SUMMARY = StoredType(AttemptSummary)
LOCAL_RESULT = StoredType(LocalResult)
STACK_PAGE = StoredType(StackPage)
CARRIED_STATE = StoredType(CarriedState)
RECOVERY_INPUT = StoredType(RecoveryInput, omit_defaults=False)
FINDINGS = StoredType(Findings, omit_defaults=False)
CALL_REPAIR = StoredType(CallRepair)
UPDATE_REQUEST = StoredType(UpdateRequest)
UPDATE_REPLY = StoredType(UpdateReply)
REPAIR = StoredType(IncidentRepaired, omit_defaults=False)


def write_record(
    events: Iterable[Event], policy: CallPolicy | None = None, status: Status | None = None
) -> RawValue:
    tagged: list[Any] = [{_EVENT_TAGS[type(event)]: event} for event in events]
    return RECORD.to_payload(Record(_MIN_READER_VERSION, tagged, policy, status, FORMAT_VERSION))


def read_record(data: Json, *, is_required: bool = False) -> Record | None:
    """Return the record in `data`, or `None` if `data` is some other value and not `is_required`.

    Raises:
        UnreadableRecord: The record is corrupt, or is in a later format version.
    """
    if not (is_required or data.startswith(RECORD_PREFIX)):
        return None
    version = data[len(RECORD_PREFIX) :].partition(b",")[0]
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise UnreadableRecord(
            f"this saga is stored in format {int(version)}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade temporal-sagas"
        )
    with suppress(ValidationError):
        record = RECORD.deserialize(data)
        # An event with an unknown tag is deserialized as an empty dict.
        if 0 < record.min_reader_version <= FORMAT_VERSION and all(record.events):
            return record
    raise UnreadableRecord(_CORRUPT_MESSAGE)


def read_local_result(data: Json) -> LocalResult | None:
    """Return the `LocalResult` in `data`, or `None` for another value. Raise as `read_record`."""
    _, separator, record = data.rpartition(LOCAL_RESULT_SEPARATOR)
    if not (separator and data.startswith(b'{"result":')):
        return None
    read_record(RECORD_PREFIX + record[:-1])
    try:
        return LOCAL_RESULT.deserialize(data)
    except ValidationError:
        raise UnreadableRecord(_CORRUPT_MESSAGE) from None


def write_local_result(
    record: Json,
    result: Json | None,
    args: Sequence[Json],
    failure: AttemptFailure | None,
    digest: str | None,
) -> RawValue:
    """Serialize a `LocalResult` from parts that are already JSON, without parsing them."""
    failure_data = ATTEMPT_FAILURE.serialize(failure) if failure else NULL
    digest_field = b'"digest":"%b",' % digest.encode() if digest else b""
    parts = (result or NULL, failure_data, b",".join(args), digest_field, record)
    return wrap_json(b'{"result":%b,"failed":%b,"args":[%b],%b"record":%b}' % parts)
