"""Prints `golden/format_1.toml`. It runs on the wheel of release 0.1.0.

The non-public `sagas` names in this module are those of the wheel, not of the current code.
"""

import json
import math
from datetime import UTC, datetime

from pydantic import TypeAdapter
from sagas.engine.report import Incident, Repair, Report, StepReport, StepState
from sagas.engine.run import Blocked
from sagas.engine.terms import Terms, derive_key
from sagas.engine.work import Names

import sagas
from sagas.definitions import errors
from sagas.definitions.status import Status
from sagas.engine import events
from sagas.engine.events import Action, Phase, Undo
from sagas.engine.failures import Failure, class_path
from sagas.engine.recovery import Debt
from sagas.engine.runtime import Findings, Outcome
from sagas.runtimes.temporal import (
    activities,
    handlers,
    overrides,
    record,
    recovery,
    runtime,
    story,
)
from tests.histories.release import assert_release_is_imported

SEED = "01a2e6e3-a46a-7ebb-b61c-372087613e90"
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
COMPENSATION = Undo(name="refund", task_queue="billing", inline=True, settle=2.5, hold=True)
POLICY = Terms(
    key="key-1",
    undo_key="key-2",
    timeout=11.5,
    attempts=12,
    base=13.5,
    cap=14.5,
    within=15.5,
    unless=("shop:Declined",),
    unless_declared=True,
    tried=16,
    room=17,
    once=True,
    recovers=("place_order", "order-1"),
)
EVENTS = {
    "saga_opened": events.Opened(at=1.5),
    "call_started_full": events.Called(
        at=1.5,
        call=2,
        name="charge",
        key="key-1",
        phase=Phase.UNDO,
        tried=3,
        undo=COMPENSATION,
        decides=True,
        linger=4.5,
    ),
    "call_started_minimal": events.Called(at=1.5, call=2, name="charge", key="key-1"),
    "compensation_minimal": events.Called(1.5, 2, "charge", "key-1", undo=Undo(name="refund")),
    "compensation_inline": events.Called(
        1.5, 2, "charge", "key-1", undo=Undo("refund", inline=True)
    ),
    "call_ended_full": events.Ended(
        at=1.5,
        call=2,
        name="charge",
        phase=Phase.ASIDE,
        attempts=3,
        error="declined",
        definite=True,
    ),
    "call_ended_minimal": events.Ended(at=1.5, call=2, name="charge"),
    "pivot_passed": events.Pivoted(at=1.5),
    "signal_wait_full": events.Waiting(at=1.5, signal="approval", over=True),
    "signal_wait_minimal": events.Waiting(at=1.5, signal="approval"),
    "rollback_started": events.RollingBack(at=1.5, cause=CAUSE),
    "incident_opened_full": events.GotStuck(
        at=1.5,
        incident="incident-1",
        call=2,
        name="charge",
        phase=Phase.UNDO,
        reason="timeout",
        actions=list(Action),
        in_doubt=True,
        cause=CAUSE,
    ),
    "incident_opened_minimal": events.GotStuck(
        at=1.5,
        incident="incident-1",
        call=None,
        name="charge",
        phase=Phase.STEP,
        reason="timeout",
        actions=[],
    ),
    "incident_repaired_full": events.Repaired(
        at=1.5, incident="incident-1", action=Action.RESOLVE, by="ann", reason="paid", result="[1]"
    ),
    "incident_repaired_minimal": events.Repaired(
        at=1.5, incident="incident-1", action=Action.RETRY
    ),
    "saga_closed_full": events.Closed(at=1.5, status=Status.COMPENSATED, cause=CAUSE),
    "saga_closed_minimal": events.Closed(at=1.5, status=Status.COMPLETED),
}
ENTRY = Debt(
    call=1,
    name="charge",
    key="key-1",
    undo=COMPENSATION,
    started=2,
    finished=3,
    args=["[4]"],
    succeeded=True,
    result="[5]",
    undo_key="key-2",
    attempts=6,
    linger=7.5,
)
MINIMAL_ENTRY = Debt(
    call=1, name="charge", key="key-1", undo=Undo("refund"), started=2, finished=3, args=[]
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
REPORT = Report(
    id="order-1",
    saga="place_order",
    status=Status.STUCK,
    cause="declined",
    pivoted=True,
    steps=[STEP_REPORT],
    incidents=[
        Incident(
            id="incident-1",
            call=4,
            name="refund",
            phase=Phase.UNDO,
            reason="refused",
            in_doubt=True,
            actions=[Action.RETRY],
            since=TIMES[4],
        )
    ],
    repairs=[
        Repair(action=Action.RESOLVE, call=5, name="ship", by="ann", reason="sent", at=TIMES[5])
    ],
    waiting_for=["approval"],
    started_at=TIMES[6],
    pivoted_at=TIMES[7],
    closed_at=TIMES[8],
)
MINIMAL_STEP_REPORT = StepReport(call=1, name="charge", key="key-1", started_at=TIMES[0])


@sagas.step
async def notify_operator(report: Report) -> None: ...


@sagas.saga
async def place_order() -> None: ...


def print_table(name, **values):
    print(f"\n[{name}]")
    for key, value in values.items():
        print(
            f"{key} = '{value.decode()}'"
            if isinstance(value, bytes)
            else f"{key} = {json.dumps(value)}"
        )


def print_value(name, stored, value):
    explicit = TypeAdapter(type(value)).dump_json(value)
    print_table(
        f"values.{name}", stored=stored, **({"explicit": explicit} if explicit != stored else {})
    )


def print_record(name, events=(), policy=None, status=None):
    stored = record.write_record(events, policy, status).payload.data
    print_value(name, stored, record.read_record(stored))


def print_records():
    for name, event in EVENTS.items():
        print_record(name, [event])
    print_record("record_full", [events.Opened(1.5), events.Pivoted(2.5)], POLICY, Status.STUCK)
    print_record("record_minimal")
    print_record("policy_minimal", policy=Terms(key="key-1", undo_key="key-2"))
    print_record(
        "policy_unlimited_single_attempt", policy=Terms("key-1", "key-2", attempts=None, once=True)
    )


def print_activity_results():
    for name, failure in {
        "attempt_failure_full": record.Failed(attempt=2, failure=FAILURE, final=True),
        "attempt_failure_minimal": record.Failed(attempt=2, failure=CAUSE),
    }.items():
        print_value(name, record.FAILED.dump_json(failure, exclude_defaults=True), failure)
    for name, (outcome, args) in {
        "local_result_full": (
            Outcome(result=b"[1]", failure=CAUSE, final=True),
            [b"2", b'"three"'],
        ),
        "local_result_minimal": (Outcome(), []),
    }.items():
        stored = activities._local_result(outcome, b'{"sagas":1}', args).payload.data
        print_value(name, stored, record.LOCAL_RESULT.validate_json(stored))
    for name, page in {
        "stack_page_full": recovery._Page(
            debts=[ENTRY], total=8, ended_at=9.5, lost_task=True, cause=CAUSE
        ),
        "stack_page_minimal": recovery._Page([MINIMAL_ENTRY], 8, 9.5, False, CAUSE),
    }.items():
        print_value(name, recovery._PAGE.dump_json(page, exclude_defaults=True), page)
    for name, findings in {
        "findings_full": Findings(
            lost_task=True, undone=["key-1"], standing=["key-2"], pivoted=True
        ),
        "findings_lost_task": Findings(lost_task=True),
        "findings_minimal": Findings(),
    }.items():
        print_value(name, runtime.FINDINGS.dump_json(findings), findings)


def print_inputs():
    for name, recovery_input in {
        "recovery_input_full": story.RecoveryInput(
            saga="place_order",
            id="order-1",
            run_id="run-1",
            earlier=["run-2"],
            by="ann",
            reason="outage",
        ),
        "recovery_input_minimal": story.RecoveryInput("place_order", "order-1", "run-1", []),
    }.items():
        print_value(name, story.RECOVERY_INPUT.dump_json(recovery_input), recovery_input)
    for variant in ("full", "minimal"):
        repair = EVENTS[f"incident_repaired_{variant}"]
        print_value(f"repair_update_{variant}", handlers.REPAIRED.dump_json(repair), repair)
    for name, report in {
        "report_full": REPORT,
        "report_minimal": Report(id="order-1", saga="place_order"),
        "step_report_minimal": Report(
            id="order-1", saga="place_order", steps=[MINIMAL_STEP_REPORT]
        ),
    }.items():
        print_value(name, notify_operator.signature.dump([report], {})[0], report)


def print_options():
    for name, options in {
        "full": {
            "deadline": 1.5,
            "timeout": 2.5,
            "retry": sagas.Retry(attempts=3, base=4.5, cap=5.5, within=6.5),
            "compensation_retry": sagas.Retry(attempts=math.inf),
            "roll_forward": sagas.Retry(within=7.5),
            "policy": "warn",
            "when_stuck": "fail",
            "keep_compensating": True,
            "local": True,
        },
        "minimal": {"retry": sagas.Retry()},
    }.items():
        memo = overrides.write_overrides(place_order.options(**options))
        print_table(f"options.{name}", stored=memo["sagas.options"].payload.data)


def print_keys():
    generator = Names(SEED)
    first_key = generator.next_call("charge", "before")[1]
    compensation_key = derive_key(first_key, "undo")
    print_table(
        "keys",
        seed=SEED,
        first_call=first_key,
        different_step=generator.next_call("réserve", "before")[1],
        second_call=generator.next_call("charge", "before")[1],
        pivot_step=generator.next_call("charge", "decides")[1],
        after_pivot=generator.next_call("charge", "past")[1],
        first_dead_letter=generator.next_key("sagas.dead_letter"),
        second_dead_letter=generator.next_key("sagas.dead_letter"),
        different_seed=Names("run-2").next_call("charge", "before")[1],
        compensation=compensation_key,
        retry=derive_key(first_key, "again"),
        inline_compensation_call=derive_key(compensation_key, "refund 1"),
    )


def print_class_paths():
    members = vars(errors).values()
    classes = [cls for cls in members if isinstance(cls, type) and issubclass(cls, BaseException)]
    print_table("class_paths", **{cls.__name__: class_path(cls) for cls in [*classes, Blocked]})


def print_enums():
    enums = {"Phase": Phase, "RepairAction": Action, "Status": Status, "StepState": StepState}
    print_table("enums", **{name: list(enum) for name, enum in enums.items()})


if __name__ == "__main__":
    assert_release_is_imported()
    print("# Written by release 0.1.0, with generate_format_1.py. Do not edit.")
    print_records()
    print_activity_results()
    print_inputs()
    print_options()
    print_keys()
    print_class_paths()
    print_enums()
