"""The object that each table under `values` in the golden files represents.

To add a stored field, add a case that sets it, and a table of the same name to the golden file of
the new format version. Existing cases and tables do not change.
"""

from dataclasses import replace
from datetime import UTC, datetime

from pydantic_core import to_json

import sagas
from sagas.definitions.report import (
    Incident,
    LockReport,
    LockState,
    Phase,
    Repair,
    RepairAction,
    Report,
    StepReport,
    StepState,
)
from sagas.definitions.status import Status
from sagas.engine import events
from sagas.engine.active_calls import CallRepair, RetryingCall
from sagas.engine.call_policy import CallPolicy, Progress
from sagas.engine.carried_state import CarriedState, ContinuedState
from sagas.engine.dead_letter import serialize_truncated_report
from sagas.engine.events import CompensationSpec, SavedStack, StackEntry
from sagas.engine.failures import Failure
from sagas.engine.lock_coordinator import LockReply
from sagas.engine.lock_table import LockAction, LockEntry, LockOperation
from sagas.engine.runtime import ChildState, EarlierCall, Findings
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.runtimes.temporal.history import composition, lock_log, lock_records, schema
from sagas.runtimes.temporal.history.local_batch import add_timestamp
from sagas.runtimes.temporal.history.rollback_details import ROLLBACK_DETAILS, RollbackDetails
from sagas.runtimes.temporal.history.schema import (
    AttemptFailure,
    AttemptSummary,
    LocalResult,
    Record,
    RecoveryInput,
    StackPage,
)


@sagas.step
async def notify_operator(report: Report) -> None: ...


class DeadLetterSerializer:
    """Serializes a `Report` as the argument of a dead letter step."""

    def serialize(self, report):
        return serialize_truncated_report(notify_operator, report)[0]

    def deserialize(self, data):
        return notify_operator.signature.parameter_types[0].deserialize(data)


class LocalResultSerializer:
    """Serializes with `write_local_result`, as a local step does."""

    deserialize = staticmethod(schema.LOCAL_RESULT.deserialize)

    def serialize(self, value):
        result = None if value.result is None else to_json(value.result)
        record, args = schema.RECORD.serialize(value.record), list(map(to_json, value.args))
        failure, digest = value.attempt_failure, value.digest
        data = schema.write_local_result(record, result, args, failure, digest).payload.data
        return add_timestamp(data, value.timestamp) if value.timestamp else data


SERIALIZERS = {
    Record: schema.RECORD,
    AttemptFailure: schema.ATTEMPT_FAILURE,
    LocalResult: LocalResultSerializer(),
    AttemptSummary: schema.ATTEMPT_SUMMARY,
    StackPage: schema.STACK_PAGE,
    Findings: schema.FINDINGS,
    CarriedState: schema.CARRIED_STATE,
    RecoveryInput: schema.RECOVERY_INPUT,
    events.IncidentRepaired: schema.REPAIR,
    CallRepair: schema.CALL_REPAIR,
    UpdateRequest: schema.UPDATE_REQUEST,
    UpdateReply: schema.UPDATE_REPLY,
    LockOperation: lock_log.LOCK_OPERATION,
    lock_log.LockSnapshot: lock_log.LOCK_SNAPSHOT,
    LockReply: lock_records.LOCK_REPLY,
    Report: DeadLetterSerializer(),
    RollbackDetails: ROLLBACK_DETAILS,
    SavedStack: composition.SAVED_STACK,
    ContinuedState: composition.CONTINUED_STATE,
    ChildState: composition.CHILD_STATE,
    composition.ChildIncident: composition.CHILD_INCIDENT,
    composition.ChildQuery: composition.CHILD_QUERY,
}

TIMES = [datetime(2027, 1, day, tzinfo=UTC) for day in range(1, 10)]
CAUSE = Failure(type="KeyError")
FAILURE = Failure(
    type="Declined",
    message='no "funds" é',
    classes=["shop:Declined", "builtins:Exception"],
    args=["argument", 7],
    fields={"code": 51},
    cause=CAUSE,
    members=[Failure(type="OSError")],
)
COMPENSATION = CompensationSpec(
    name="refund",
    task_queue="billing",
    is_inline=True,
    settle_seconds=2.5,
    holds_unknown_outcome=True,
)
MINIMAL_COMPENSATION = CompensationSpec(name="refund")
MINIMAL_CALL = events.CallStarted(timestamp=1.5, call_number=2, name="charge", key="key-1")
POLICY = CallPolicy(
    key="key-1",
    compensation_key="key-2",
    timeout=11.5,
    max_attempts=12,
    initial_delay=13.5,
    max_delay=14.5,
    remaining_seconds=15.5,
    non_retryable_classes=("shop:Declined",),
    uses_declared_predicate=True,
    previous_attempts=16,
    max_result_bytes=17,
    is_single_attempt=True,
    recovered_saga=("place_order", "order-1"),
)
MINIMAL_POLICY = CallPolicy(key="key-1", compensation_key="key-2")
REPAIR = events.IncidentRepaired(
    timestamp=1.5,
    incident_id="incident-1",
    action=RepairAction.RESOLVE,
    operator="ann",
    reason="paid",
    result="[1]",
)
MINIMAL_REPAIR = events.IncidentRepaired(
    timestamp=1.5, incident_id="incident-1", action=RepairAction.RETRY
)
ENTRY = StackEntry(
    call_number=1,
    name="charge",
    key="key-1",
    compensation=COMPENSATION,
    start_order=2,
    finish_order=3,
    args=["[4]"],
    has_succeeded=True,
    result="[5]",
    compensation_key="key-2",
    attempts=6,
    orphan_timeout=7.5,
)
MINIMAL_ENTRY = StackEntry(
    call_number=1,
    name="charge",
    key="key-1",
    compensation=MINIMAL_COMPENSATION,
    start_order=2,
    finish_order=3,
    args=[],
)
STEP_REPORT = StepReport(
    call=1,
    name="charge",
    key="key-1",
    state=StepState.UNDO_FAILED,
    attempts=2,
    started_at=TIMES[0],
    finished_at=TIMES[1],
    error="timeout",
    decides=True,
    past_pivot=True,
    undo="refund",
    undo_attempts=3,
    undo_started_at=TIMES[2],
    undo_finished_at=TIMES[3],
    undo_error="refused",
    owed=True,
)
INCIDENT = Incident(
    id="incident-1",
    call=4,
    name="refund",
    phase=Phase.COMPENSATION,
    reason="refused",
    in_doubt=True,
    actions=[RepairAction.RETRY],
    since=TIMES[4],
)


def build_record(**events_by_tag):
    return Record(
        min_reader_version=1, events=[{tag: event} for tag, event in events_by_tag.items()]
    )


CASES = {
    "saga_opened": build_record(opened=events.SagaOpened(timestamp=1.5)),
    "call_started_full": build_record(
        called=replace(
            MINIMAL_CALL,
            phase=Phase.COMPENSATION,
            previous_attempts=3,
            compensation=COMPENSATION,
            is_pivot_step=True,
            orphan_timeout=4.5,
        )
    ),
    "call_started_minimal": build_record(called=MINIMAL_CALL),
    "compensation_minimal": build_record(
        called=replace(MINIMAL_CALL, compensation=MINIMAL_COMPENSATION)
    ),
    "compensation_inline": build_record(
        called=replace(MINIMAL_CALL, compensation=replace(MINIMAL_COMPENSATION, is_inline=True))
    ),
    "call_ended_full": build_record(
        ended=events.CallEnded(
            timestamp=1.5,
            call_number=2,
            name="charge",
            phase=Phase.AUXILIARY,
            attempts=3,
            error="declined",
            is_definite=True,
        )
    ),
    "call_ended_minimal": build_record(
        ended=events.CallEnded(timestamp=1.5, call_number=2, name="charge")
    ),
    "pivot_passed": build_record(pivoted=events.PivotPassed(timestamp=1.5)),
    "signal_wait_full": build_record(
        waiting=events.SignalWait(timestamp=1.5, signal="approval", is_finished=True)
    ),
    "signal_wait_minimal": build_record(
        waiting=events.SignalWait(timestamp=1.5, signal="approval")
    ),
    "rollback_started": build_record(
        rolling_back=events.RollbackStarted(timestamp=1.5, cause=CAUSE)
    ),
    "incident_opened_full": build_record(
        got_stuck=events.IncidentOpened(
            timestamp=1.5,
            incident_id="incident-1",
            call_number=2,
            name="charge",
            phase=Phase.COMPENSATION,
            reason="timeout",
            actions=[
                RepairAction.RETRY,
                RepairAction.RESOLVE,
                RepairAction.REJECT,
                RepairAction.ABANDON,
            ],
            is_outcome_unknown=True,
            cause=CAUSE,
        )
    ),
    "incident_opened_minimal": build_record(
        got_stuck=events.IncidentOpened(
            timestamp=1.5,
            incident_id="incident-1",
            call_number=None,
            name="charge",
            phase=Phase.STEP,
            reason="timeout",
            actions=[],
        )
    ),
    "incident_repaired_full": build_record(repaired=REPAIR),
    "incident_repaired_minimal": build_record(repaired=MINIMAL_REPAIR),
    "saga_closed_full": build_record(
        closed=events.SagaClosed(timestamp=1.5, status=Status.COMPENSATED, cause=CAUSE)
    ),
    "saga_closed_minimal": build_record(
        closed=events.SagaClosed(timestamp=1.5, status=Status.COMPLETED)
    ),
    "record_full": Record(
        min_reader_version=1,
        events=[{"opened": events.SagaOpened(1.5)}, {"pivoted": events.PivotPassed(2.5)}],
        policy=POLICY,
        status=Status.STUCK,
    ),
    "record_minimal": Record(min_reader_version=1),
    "policy_minimal": Record(min_reader_version=1, policy=MINIMAL_POLICY),
    "policy_unlimited_single_attempt": Record(
        min_reader_version=1,
        policy=replace(MINIMAL_POLICY, max_attempts=None, is_single_attempt=True),
    ),
    "attempt_failure_full": AttemptFailure(attempt=2, failure=FAILURE, is_last_attempt=True),
    "attempt_failure_minimal": AttemptFailure(attempt=2, failure=CAUSE),
    "local_result_full": LocalResult(
        record=Record(min_reader_version=1),
        result=[1],
        args=[2, "three"],
        attempt_failure=AttemptFailure(attempt=1, failure=CAUSE, is_last_attempt=True),
    ),
    "local_result_minimal": LocalResult(record=Record(min_reader_version=1)),
    "stack_page_full": StackPage(
        entries=[ENTRY], entry_count=8, interrupted_at=9.5, has_lost_task=True, cause=CAUSE
    ),
    "stack_page_minimal": StackPage(
        entries=[MINIMAL_ENTRY], entry_count=8, interrupted_at=9.5, has_lost_task=False, cause=CAUSE
    ),
    "findings_full": Findings(
        has_lost_task=True,
        compensated_keys=["key-1"],
        uncompensated_keys=["key-2"],
        may_have_pivoted=True,
    ),
    "findings_lost_task": Findings(has_lost_task=True),
    "findings_minimal": Findings(),
    "recovery_input_full": RecoveryInput(
        saga_name="place_order",
        saga_id="order-1",
        run_id="run-1",
        earlier_run_ids=["run-2"],
        operator="ann",
        reason="outage",
    ),
    "recovery_input_minimal": RecoveryInput(
        saga_name="place_order", saga_id="order-1", run_id="run-1", earlier_run_ids=[]
    ),
    "repair_update_full": REPAIR,
    "repair_update_minimal": MINIMAL_REPAIR,
    "report_full": Report(
        id="order-1",
        saga="place_order",
        status=Status.STUCK,
        cause="declined",
        pivoted=True,
        steps=[STEP_REPORT],
        incidents=[INCIDENT],
        repairs=[
            Repair(
                action=RepairAction.RESOLVE,
                call=5,
                name="ship",
                by="ann",
                reason="sent",
                at=TIMES[5],
            )
        ],
        waiting_for=["approval"],
        started_at=TIMES[6],
        pivoted_at=TIMES[7],
        closed_at=TIMES[8],
    ),
    "report_minimal": Report(id="order-1", saga="place_order"),
    "step_report_minimal": Report(
        id="order-1",
        saga="place_order",
        steps=[StepReport(call=1, name="charge", key="key-1", started_at=TIMES[0])],
    ),
}

OPTIONS = {"timeout": 7.5, "when_stuck": "fail"}
PROGRESS = Progress(checkpoint="[1]", deferred_attempts=2, heartbeat_details="Cg==")
MINIMAL_INCIDENT = CASES["incident_opened_minimal"].get_events()[0]
(INCIDENT_REPORT,) = CASES["report_full"].incidents
OWNERS = [events.LockOwner("run-1.1", "order-1")]
LOCK_ENTRY = LockEntry("0a1b", OWNERS, "order-1", "run-1", 1.5, True, True, True, "run-2.1", True)
LOCK_CHANGE = events.LockChanged(1.5, "0a1b", "account:7", LockState.WAITING, OWNERS)
SAVED_LOCKS = events.SavedLocks(OWNERS, {"0a1b": "account:7"}, ["2c3d"], ["4e5f"])
LOCK_REPORT = LockReport(id="0a1b", key="account:7", state=LockState.WAITING, since=TIMES[0])
FORMAT_2_CASES = {
    "lock_operation": LockOperation(LockAction.ACQUIRE, LockEntry("0a1b", OWNERS), "run-1.1"),
    "lock_snapshot": lock_log.LockSnapshot("run-1", "run-2", [LOCK_ENTRY]),
    "lock_reply_full": LockReply(1, "order-2", ["order-1", "order-2"], True, "0a1b"),
    "lock_reply_minimal": LockReply(),
    "lock_changed_full": build_record(lock_changed=replace(LOCK_CHANGE, holder="order-2")),
    "lock_changed_minimal": build_record(lock_changed=LOCK_CHANGE),
    "locks_retained": build_record(locks_retained=events.LocksRetained(1.5, ["0a1b"], OWNERS)),
    "lock_owners": Record(1, policy=replace(MINIMAL_POLICY, lock_owners=OWNERS)),
    "locks_of_interrupted_saga": StackPage([], 0, 9.5, False, CAUSE, locks=SAVED_LOCKS),
    "locks_of_saved_stack": RecoveryInput(
        "place_order",
        "order-1",
        "run-1",
        [],
        saved_stack=events.SavedStack("pay", "pay-1", "run-1", locks=events.SavedLocks(OWNERS)),
    ),
    "locks_report": Report(
        id="order-1",
        saga="place_order",
        locks=[LOCK_REPORT, LOCK_REPORT.model_copy(update={"holder": "order-2"})],
    ),
    "format_2_progress": Record(1, policy=replace(MINIMAL_POLICY, progress=PROGRESS)),
    "format_2_policy_minimal": Record(1, policy=MINIMAL_POLICY),
    "format_2_deferral": AttemptFailure(1, replace(CAUSE, retry_delay=2.5), progress=PROGRESS),
    "format_2_attempt_summary": AttemptSummary(1, 2, PROGRESS, True, True),
    "format_2_attempt_summary_minimal": AttemptSummary(1, 2, Progress()),
    "format_2_incident_opened": build_record(
        got_stuck=replace(MINIMAL_INCIDENT, result_type="int")
    ),
    "format_2_incident_opened_minimal": build_record(got_stuck=MINIMAL_INCIDENT),
    "format_2_report": CASES["report_minimal"].model_copy(
        update={
            "events": {"progress": 1},
            "input": ["order-1"],
            "steps": [STEP_REPORT.model_copy(update={"args": [1], "result": 2})],
            "incidents": [INCIDENT_REPORT.model_copy(update={"result_type": "int"})],
        }
    ),
    "format_2_confirmation": build_record(
        called=replace(
            MINIMAL_CALL,
            compensation=replace(MINIMAL_COMPENSATION, confirmation="confirm"),
            confirmation="confirm",
            confirms=1,
        )
    ),
    "format_2_confirmed_page": StackPage(
        entries=[],
        entry_count=0,
        interrupted_at=9.5,
        has_lost_task=False,
        cause=CAUSE,
        saved_stack=events.SavedStack("order", "order-1", "page-1", should_confirm=True),
    ),
    "format_2_transaction_opened": build_record(transaction_opened=events.TransactionOpened(1.5)),
    "format_2_transaction_closed": build_record(
        transaction_closed=events.TransactionClosed(1.5, has_effect=True)
    ),
    "format_2_transaction_closed_minimal": build_record(
        transaction_closed=events.TransactionClosed(1.5)
    ),
    "format_2_committed_report": CASES["report_minimal"].model_copy(
        update={
            "committed_transactions": 2,
            "is_transaction_pivot": True,
            "steps": [STEP_REPORT.model_copy(update={"confirmation": "confirm", "confirms": 1})],
        }
    ),
    "format_2_record": Record(min_reader_version=1, version=2),
    "format_2_saga_opened": build_record(opened=events.SagaOpened(timestamp=1.5, options=OPTIONS)),
    "format_2_call_started": build_record(
        called=replace(
            MINIMAL_CALL,
            compensation=replace(MINIMAL_COMPENSATION, default_settle_seconds=3.5, options=OPTIONS),
            is_external=True,
            args=['"order-1"'],
            context={"tenant": '"acme"'},
        )
    ),
    "format_2_signal_wait": build_record(
        waiting=events.SignalWait(timestamp=1.5, signal="approval", is_after_pivot=False)
    ),
    "call_overdue": build_record(overdue=events.CallOverdue(1.5, 1, "ship", Phase.STEP, CAUSE)),
    "call_overdue_minimal": build_record(overdue=events.CallOverdue(1.5, 1, "ship", Phase.STEP)),
    "lock_policy": Record(1, policy=CallPolicy("key-1", "key-2", lock_id="lock-1", run_id="run-1")),
    "call_retried": build_record(retried=events.CallRetried(1.5, 1, "ship", "ops@host", "fixed")),
    "call_retried_minimal": build_record(retried=events.CallRetried(1.5, 1, "ship")),
    "overdue_policy": Record(1, policy=CallPolicy("key-1", "key-2", overdue_after=180.5)),
    "overdue_policy_minimal": Record(1, policy=CallPolicy("key-1", "key-2")),
    "call_repair": CallRepair(
        events.IncidentRepaired(0.5, "step-1", RepairAction.RETRY),
        RetryingCall("key-1", 1, 2, CAUSE, is_attempt_running=True),
    ),
    "call_repair_minimal": CallRepair(
        events.IncidentRepaired(0.5, "step-1", RepairAction.RETRY),
        RetryingCall("key-1", 1, 2, CAUSE),
    ),
    "format_2_attempt_failure": AttemptFailure(2, CAUSE, was_interrupted=True, digest="0a1b"),
    "format_2_local_result": LocalResult(
        record=Record(min_reader_version=1), digest="0a1b", timestamp=9.5
    ),
    "format_2_stack_page": StackPage(
        entries=[replace(MINIMAL_ENTRY, context={"tenant": '"acme"'}), MINIMAL_ENTRY],
        entry_count=0,
        interrupted_at=9.5,
        has_lost_task=False,
        cause=CAUSE,
        has_earlier_effects=True,
        overrides='{"timeout":7.5}',
        options=OPTIONS,
        read_error="deleted",
        committed_count=2,
    ),
    "format_2_findings": Findings(
        earlier_calls={
            "key-1": EarlierCall("0a1b", has_effect=True, may_be_running=True),
            "key-2": EarlierCall("2c3d", has_effect=False),
        },
        read_error="deleted",
    ),
    "format_2_saga_opened_minimal": build_record(opened=events.SagaOpened(timestamp=1.5)),
    "format_2_clock_readings": build_record(called=replace(MINIMAL_CALL, clock_readings={1: 1.25})),
    "format_2_call_started_minimal": build_record(
        called=replace(MINIMAL_CALL, compensation=MINIMAL_COMPENSATION)
    ),
    "format_2_signal_wait_minimal": build_record(
        waiting=events.SignalWait(timestamp=1.5, signal="approval")
    ),
    "format_2_attempt_failure_minimal": AttemptFailure(2, CAUSE),
    "format_2_result_type": AttemptFailure(1, replace(CAUSE, result_type="int")),
    "format_2_no_effect": AttemptFailure(1, replace(CAUSE, has_no_effect=True)),
    "format_2_local_result_minimal": LocalResult(record=Record(min_reader_version=1)),
    "format_2_stack_page_minimal": StackPage(
        entries=[], entry_count=0, interrupted_at=9.5, has_lost_task=False, cause=CAUSE
    ),
    "format_2_findings_minimal": Findings(),
    "format_2_findings_resumed": Findings(
        resumed_at=9.5,
        finished_calls={"key-1": "run-1"},
        clock_readings={2: 8.5},
        has_later_transaction=True,
        should_roll_back=True,
        has_lost_rollback_task=True,
        is_task_repeatable=True,
        was_task_interrupted=True,
    ),
    "format_2_repair_resumed": replace(MINIMAL_REPAIR, is_resumption=True),
    "format_2_repair_minimal": MINIMAL_REPAIR,
    "format_2_recovery_input_resumed": RecoveryInput(
        "place_order", "order-1", "run-1", ["run-2"], is_resumption=True
    ),
    "format_2_recovery_input_minimal": RecoveryInput("place_order", "order-1", "run-1", []),
    "event_rollback_with_running_step": build_record(
        rolling_back=events.RollbackStarted(1.5, CAUSE, has_running_step=True)
    ),
    "event_rollback_without_running_step": build_record(
        rolling_back=events.RollbackStarted(1.5, CAUSE)
    ),
    "event_published": build_record(published=events.EventPublished(1.5, "progress", "1")),
    "update_request": UpdateRequest("add", "key-1", "2"),
    "update_reply_full": UpdateReply("3", CAUSE, "0a1b"),
    "update_reply_minimal": UpdateReply(),
    "carried_state_full": CarriedState(
        run_id="run-1",
        has_applied_effects=True,
        abandonment=events.SagaClosed(timestamp=1.5, status=Status.FAILED),
        signals={"approval": ["true"]},
        signal_counts={"review": 2},
    ),
    "carried_state_minimal": CarriedState(),
}
MINIMAL_STACK = SavedStack("pay", "pay-1", "run-1")
CHILD_COMPENSATION = replace(MINIMAL_COMPENSATION, child_id="pay-1")
CHILD_ENTRY = replace(MINIMAL_ENTRY, compensation=CHILD_COMPENSATION, saved_stack=MINIMAL_STACK)
CHILD_INCIDENT = replace(MINIMAL_INCIDENT, child_id="pay-1")
FORMAT_2_CASES |= {
    "saved_stack_full": SavedStack("pay", "pay-1", "run-1", [CHILD_ENTRY], 1.5, True, "{}"),
    "saved_stack_minimal": MINIMAL_STACK,
    "continued_state_full": ContinuedState(
        MINIMAL_STACK,
        2,
        1.5,
        "digest-1",
        ["1"],
        True,
        True,
        [events.EventPublished(1.5, "progress", "1")],
        {"key-1": UpdateReply("3")},
        committed_count=2,
    ),
    "continued_state_minimal": ContinuedState(MINIMAL_STACK, 2, 1.5, "digest-1"),
    "child_state_full": ChildState(
        status=Status.FAILED,
        result="[1]",
        cause=CAUSE,
        saved_stack=MINIMAL_STACK,
        key="key-1",
        parent_id="payroll-1",
        saga_name="pay",
        args=["1"],
        earlier_run_ids=["run-2"],
        is_non_retryable=True,
        incident=CHILD_INCIDENT,
        is_superseded=True,
    ),
    "child_state_minimal": ChildState(None),
    "child_incident_full": composition.ChildIncident("pay-1", CHILD_INCIDENT),
    "child_incident_minimal": composition.ChildIncident("pay-1"),
    "child_query_full": composition.ChildQuery("pay-1", "key-1", True, "pay", "digest-1"),
    "child_query_minimal": composition.ChildQuery("pay-1"),
    "child_call": Record(
        1,
        [{"called": replace(MINIMAL_CALL, child_id="pay-1")}],
        replace(MINIMAL_POLICY, root_id="payroll-1", reports_delay=True),
    ),
    "child_report": CASES["report_minimal"].model_copy(
        update={
            "steps": [STEP_REPORT.model_copy(update={"child": "pay-1"})],
            "incidents": [INCIDENT_REPORT.model_copy(update={"child": "pay-1"})],
        }
    ),
    "rollback_details": RollbackDetails(CASES["step_report_minimal"], CAUSE),
    "commit_reverted": build_record(reverted=events.CommitReverted(1.5)),
    "saga_continued": build_record(closed=events.SagaClosed(1.5, Status.COMPLETED, None, True)),
    "child_recovery_input": RecoveryInput("pay", "pay-1", "run-1", [], saved_stack=MINIMAL_STACK),
    "saved_stack_page": StackPage(
        [MINIMAL_ENTRY], 1, 9.5, False, CAUSE, saved_stack=MINIMAL_STACK, refusal="final"
    ),
}
CASES |= FORMAT_2_CASES
