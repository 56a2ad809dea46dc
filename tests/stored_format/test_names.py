"""The names and enum values that histories store."""

import re
from pathlib import Path

import pytest
from temporalio.common import SearchAttributeKey

import sagas
from sagas.definitions import errors
from sagas.definitions.report import Phase, RepairAction, StepState
from sagas.definitions.saga_ids import get_recovered_saga_id, get_recovery_id
from sagas.definitions.status import Status
from sagas.engine.failures import Blocked, Failure, get_class_path
from sagas.runtimes.temporal import tracing
from sagas.runtimes.temporal.history import names, search_attributes
from tests.stored_format.golden_files import load_section

CLASS_PATHS = load_section("class_paths")
ENUM_VALUES = load_section("enums")
EXCEPTION_CLASSES = [
    value
    for value in [*vars(errors).values(), Blocked]
    if isinstance(value, type) and issubclass(value, BaseException)
]


def test_every_name_constant_has_stored_value():
    assert {name: value for name, value in vars(names).items() if name.isupper()} == {
        "RECOVERY_WORKFLOW": "sagas.recover",
        "RECONCILE_ACTIVITY": "sagas.audit",
        "NO_OP_ACTIVITY": "sagas.catch_up",
        "READ_STACK_ACTIVITY": "sagas.read_debts",
        "RESERVED_PREFIX": "sagas.",
        "REPAIR_UPDATE": "sagas.repair",
        "CHECK_SIGNAL_QUERY": "sagas.check_signal",
        "RECORD_MEMO_KEY": "sagas",
        "FULL_RECORD_MEMO_KEY": "sagas.record",
        "CARRIED_STATE_HEADER": "sagas-carried",
        "OPTIONS_MEMO_KEY": "sagas.options",
        "ATTEMPT_METADATA_KEY": "sagas-attempt",
        "RESET_PATCH": "sagas-reset",
        "LOST_TASK_PATCH": "sagas-lost-task",
        "RECONCILE_PATCH": "sagas-audit-{}",
        "SEARCH_ATTRIBUTES_PATCH": "sagas-listed-{}",
        "NOT_REGISTERED_ERROR_TYPE": "NotFoundError",
        # Format 2
        "LOCK_WORKFLOW": "sagas.lock",
        "LOCK_MONITOR_WORKFLOW": "sagas.lock_monitor",
        "REQUEST_LOCKS_ACTIVITY": "sagas.request_locks",
        "END_LOCK_WAIT_ACTIVITY": "sagas.end_lock_wait",
        "RELEASE_LOCKS_ACTIVITY": "sagas.release_locks",
        "START_LOCK_MONITOR_ACTIVITY": "sagas.start_lock_monitor",
        "CHECK_LOCK_WAIT_ACTIVITY": "sagas.check_lock_wait",
        "WAKE_SIGNAL": "sagas.lock_changed",
        "READ_TRACE_ACTIVITY": "sagas.read_trace",
        "READ_SIGNALS_ACTIVITY": "sagas.read_signals",
        "READ_LOST_TASK_ACTIVITY": "sagas.read_lost_task",
        "ROLLBACK_REQUEST_PATCH": "sagas-rollback-request-{}",
        "READ_ARGUMENTS_ACTIVITY": "sagas.read_arguments",
        "REPAIR_CALL_UPDATE": "sagas.repair_call",
        "RETRY_TASK_SIGNAL": "sagas.retry_task",
        "ACKNOWLEDGEMENT_WORKFLOW": "sagas.acknowledge",
        "EXIT_LOCK_WORKFLOW": "sagas.exit_lock",
        "RECOVERY_REQUEST_WORKFLOW": "sagas.request_recovery",
        "SWEEP_WORKFLOW": "sagas.sweep",
        "UNPOLLED_TASK_QUEUE": "sagas.unpolled",
        "AUTOMATIC_OPERATOR": "when_interrupted",
        "RESUME_REASON_PREFIX": "sagas.resume:",
        "READ_OUTCOME_ACTIVITY": "sagas.read_outcome",
        "START_RECOVERY_ACTIVITY": "sagas.start_recovery",
        "SWEEP_ACTIVITY": "sagas.sweep_task_queue",
        "CATCH_UP_PATCH": "sagas-catch-up-{}",
        "RESUME_PATCH": "sagas-resume-{}",
        "APPLICATION_UPDATE": "sagas.update",
        "UPDATE_REPLY_ERROR_TYPE": "UpdateReply",
        "FIRST_TASK_PATCH": "sagas-first-task",
        "VERIFY_SIGNAL": "sagas.verify",
        "CHECK_TYPED_SIGNAL_QUERY": "sagas.check_typed_signal",
        "FORMAT_MEMO_KEY": "sagas.format",
        "CARRIED_STATE_MEMO_KEY": "sagas.carried",
        "BATCH_HEADER": "sagas-batch",
        "BATCHED_METADATA_KEY": "sagas-batched",
        "UNRECORDED_RESULT_ERROR_TYPE": "ResultNotRecorded",
        "DIGEST_METADATA_KEY": "sagas-call",
        "INTERRUPTED_METADATA_KEY": "sagas-interrupted",
        "FIRST_RUN_METADATA_KEY": "sagas-first-run",
        "CANCELLED_METADATA_KEY": "sagas-cancelled",
        "VERIFY_PATCH": "sagas-verify-{}",
        "RULE_PATCH": "sagas-rule-{}",
        "ARGUMENTS_PATCH": "sagas-arguments-{}",
        "CODEC_PATCH": "sagas-codec-{}",
        "STORAGE_PATCH": "sagas-storage-{}",
        "PAGE_WORKFLOW": "sagas.page",
        "INSPECT_CHILD_ACTIVITY": "sagas.inspect_child",
        "CHECK_OWNER_ACTIVITY": "sagas.check_owner",
        "CHILD_INCIDENT_SIGNAL": "sagas.child_incident",
        "ROLLED_BACK_ERROR_TYPE": "RolledBack",
        "NOT_COMPENSABLE_ERROR_TYPE": "NotCompensable",
        "DELAY_SIGNAL": "sagas.delayed",
        "PARENT_MEMO_KEY": "sagas.parent",
        "CONTEXT_MEMO_KEY": "sagas.context",
        "CONTEXT_HEADER": "sagas-context",
        "LATE_REFUSAL_ERROR_TYPE": "UpdateRefusedAfterAcceptance",
        "HEARTBEAT_HEADER": "sagas-heartbeat",
        "HEARTBEAT_DETAILS_KEY": "sagas_heartbeat",
        "LATE_ATTRIBUTES_PATCH": "sagas-listed-late-{}",
        "RECORDED_CONTEXT_HEADER": "sagas-context-recorded",
    }


def test_every_rule_has_stored_name():
    """The name of a rule is part of its patch id."""
    source = "".join(path.read_text() for path in Path(sagas.__path__[0]).rglob("*.py"))
    assert set(re.findall(r'uses_rule\(\s*f?"([^"]+)"', source)) == set(
        load_section("rules")["names"]
    )


def test_trace_headers_have_stored_names():
    assert (tracing.SAGA_HEADER, tracing.TEMPORAL_HEADER) == ("sagas-trace", "_tracer-data")


def test_search_attributes_have_stored_names_and_types():
    assert SearchAttributeKey.for_keyword("Saga") == search_attributes.SAGA_ATTRIBUTE
    assert SearchAttributeKey.for_keyword("SagaStatus") == search_attributes.STATUS_ATTRIBUTE


def test_recovery_id_contains_run_id_then_saga_id():
    assert get_recovery_id("order:1", "run-1") == "recover:run-1:order:1"
    assert get_recovered_saga_id("recover:run-1:order:1") == "order:1"


@pytest.mark.parametrize("enum", [Phase, RepairAction, Status, StepState])
def test_enum_has_stored_values(enum):
    assert [member.value for member in enum] == ENUM_VALUES[enum.__name__]


@pytest.mark.parametrize("enum", [RepairAction, Status, StepState])
def test_enum_value_matches_member_name(enum):
    assert [member.value.upper() for member in enum] == list(enum.__members__)


def test_every_library_exception_has_stored_class_path():
    assert {cls.__name__: get_class_path(cls) for cls in EXCEPTION_CLASSES} == CLASS_PATHS


# A `DefinitionError` deserializes as its base class: its message needs `problems`, which is a list
# and is therefore not stored.
@pytest.mark.parametrize(
    "cls", [cls for cls in EXCEPTION_CLASSES if cls is not errors.DefinitionError]
)
def test_stored_class_path_deserializes_to_library_exception(cls):
    failure = Failure(cls.__name__, "message", [CLASS_PATHS[cls.__name__]], ["message"])

    assert type(failure.to_exception()) is cls
    assert failure.is_rejection is (cls is errors.Rejected)
