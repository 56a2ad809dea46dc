"""The states in which a released worker leaves a saga, and how the next worker finishes it."""

import math
from asyncio import CancelledError

from sagas import Refused, Rejected, Retry, StepFailed
from tests.histories.checkout import Checkout
from tests.histories.driver import Operation, Scenario, ScenarioRun, wait_until
from tests.histories.fulfillment import (
    Declined,
    Receipt,
    approval,
    fulfill_discounted_order,
    fulfill_labeled_order,
    fulfill_local_order,
    fulfill_monitored_order,
    fulfill_nested_order,
    fulfill_order,
    fulfill_order_with_defect,
    fulfill_parallel_order,
    fulfill_prepaid_order,
    fulfill_routed_order,
)
from tests.histories.ledger import Fault

MANUAL_RECEIPT = Receipt(reference="entered by the operator")


async def wait_for_approval_request(run: ScenarioRun) -> None:
    await wait_until(run.handle.report, lambda report: report.waiting_for == ["approval"])


async def wait_for_incident(run: ScenarioRun) -> None:
    await run.wait_for_status("STUCK")


async def wait_for_rollback(run: ScenarioRun) -> None:
    await run.wait_for_status("COMPENSATED")
    await wait_until(run.workflow_handle.describe, lambda workflow: workflow.close_time)


async def wait_for_idle_workflow(run: ScenarioRun) -> None:
    """Wait until the workflow has no pending activity and no pending workflow task."""
    await wait_until(
        run.workflow_handle.describe,
        lambda workflow: (
            not workflow.raw_description.pending_activities
            and not workflow.raw_description.HasField("pending_workflow_task")
        ),
    )


def wait_for_calls(name: str, count: int = 1) -> Operation:
    """Return an operation that waits until the activity `name` has started `count` attempts."""

    async def wait_for_call_count(run: ScenarioRun) -> None:
        async def get_calls():
            return run.ledger.get_calls(run.saga_id, name)

        await wait_until(get_calls, lambda calls: len(calls) >= count)

    return wait_for_call_count


async def approve_order(run: ScenarioRun) -> None:
    await wait_for_approval_request(run)
    await run.handle.send(approval, True)


async def cancel_saga(run: ScenarioRun) -> None:
    await wait_for_approval_request(run)
    assert await run.handle.cancel(reason="cancelled by the customer")


async def terminate_saga(run: ScenarioRun) -> None:
    await run.workflow_handle.terminate(reason="by mistake")


async def terminate_recovery(run: ScenarioRun) -> None:
    recovery = run.client.get_workflow_handle(await run.get_recovery_id())
    await recovery.terminate(reason="by mistake again")


async def start_recovery(run: ScenarioRun) -> None:
    await run.handle.recover(reason="terminated by mistake", wait=False)


async def assert_recovery_is_refused(run: ScenarioRun) -> None:
    try:
        await start_recovery(run)
    except Refused:
        return
    raise AssertionError("recover() did not raise Refused")


async def retry_incident(run: ScenarioRun) -> None:
    await run.handle.retry(reason="the service is available")


async def resolve_incident(run: ScenarioRun) -> None:
    await run.handle.resolve(reason="done manually")


async def resolve_with_receipt(run: ScenarioRun) -> None:
    await run.handle.resolve(MANUAL_RECEIPT, reason="done manually")


async def reject_incident(run: ScenarioRun) -> None:
    await run.handle.reject(reason="the bank has no such transfer")


async def abandon_saga(run: ScenarioRun) -> None:
    await run.handle.abandon(reason="written off")


async def remove_faults(run: ScenarioRun) -> None:
    run.ledger.set_faults(run.saga_id, {})


async def reset_to_first_task(run: ScenarioRun) -> None:
    await run.reset_workflow(task_index=0)


async def reset_to_second_task(run: ScenarioRun) -> None:
    await run.reset_workflow(task_index=1)


ROLLBACK = ["void_authorization", "release_stock"]
BEFORE_PIVOT = ["reserve_stock", "authorize_payment"]
FROM_PIVOT = ["capture_payment", "ship_order"]
PIVOT_REJECTED = {"capture_payment": Fault.REJECTION}
PIVOT_REJECTION = Declined("capture_payment")

WAITING = {"setup": [wait_for_approval_request], "handover_status": "RUNNING"}
TERMINATED = {
    "setup": [wait_for_approval_request, terminate_saga],
    "handover_status": "INTERRUPTED",
}
STUCK_IN_ROLLBACK = {
    "faults": PIVOT_REJECTED | {"void_authorization": Fault.ERROR},
    "setup": [approve_order],
    "handover_status": "STUCK",
}
STUCK_AFTER_PIVOT = {
    "faults": {"ship_order": Fault.REJECTION},
    "setup": [approve_order],
    "handover_status": "STUCK",
}
CANCELLED = {
    "continuation": [cancel_saga],
    "final_status": "COMPENSATED",
    "expected_cause": CancelledError,
}
RECOVERED = {
    "continuation": [start_recovery],
    "final_status": "COMPENSATED",
    "expected_cause": InterruptedError,
}
APPROVED = {
    "continuation": [approve_order],
    "final_status": "COMPLETED",
    "expected_calls": FROM_PIVOT,
}

SCENARIOS = [
    # Sagas that are running or compensating.
    Scenario(
        name="pending",
        starts_without_worker=True,
        handover_status="PENDING",
        continuation=[approve_order],
        final_status="COMPLETED",
        expected_calls=BEFORE_PIVOT + FROM_PIVOT,
        expected_effects=BEFORE_PIVOT + FROM_PIVOT,
    ),
    Scenario(
        name="waiting-approved", **WAITING, **APPROVED, expected_effects=BEFORE_PIVOT + FROM_PIVOT
    ),
    Scenario(name="waiting-cancelled", **WAITING, **CANCELLED, expected_calls=ROLLBACK),
    Scenario(
        name="waiting-rejected",
        **WAITING,
        later_faults=PIVOT_REJECTED,
        continuation=[approve_order],
        final_status="COMPENSATED",
        expected_calls=["capture_payment", *ROLLBACK],
        expected_cause=PIVOT_REJECTION,
    ),
    Scenario(
        name="step-in-flight",
        faults={"authorize_payment": Fault.HANG},
        setup=[wait_for_calls("authorize_payment")],
        has_pending_activity=True,
        handover_status="RUNNING",
        **CANCELLED,
        expected_calls=["authorize_payment", *ROLLBACK],
    ),
    Scenario(
        name="compensating",
        faults=PIVOT_REJECTED | {"release_stock": Fault.ERROR},
        setup=[approve_order, wait_for_calls("release_stock", 2)],
        has_pending_activity=True,
        handover_status="COMPENSATING",
        final_status="COMPENSATED",
        expected_calls=["release_stock"],
        expected_cause=PIVOT_REJECTION,
    ),
    Scenario(
        name="blocked",
        saga=fulfill_order_with_defect,
        handover_status="BLOCKED",
        final_status="COMPLETED",
        expected_calls=["ship_order"],
        expected_effects=["reserve_stock", *FROM_PIVOT],
    ),
    # Incidents before the pivot.
    Scenario(
        name="stuck-compensation-retried",
        **STUCK_IN_ROLLBACK,
        continuation=[retry_incident],
        final_status="COMPENSATED",
        expected_calls=ROLLBACK,
        expected_cause=PIVOT_REJECTION,
    ),
    Scenario(
        name="stuck-compensation-abandoned",
        **STUCK_IN_ROLLBACK,
        continuation=[abandon_saga],
        final_status="COMPENSATION_FAILED",
        expected_effects=BEFORE_PIVOT,
        expected_cause=PIVOT_REJECTION,
    ),
    Scenario(
        name="rejected-compensation-retried",
        faults=PIVOT_REJECTED | {"void_authorization": Fault.REJECTION},
        setup=[approve_order],
        handover_status="STUCK",
        continuation=[retry_incident],
        final_status="COMPENSATED",
        expected_calls=ROLLBACK,
        expected_cause=PIVOT_REJECTION,
        renewed_keys=["void_authorization"],
    ),
    Scenario(
        name="task-queue-and-exception-group",
        saga=fulfill_routed_order,
        faults={"void_authorization": Fault.ERROR},
        handover_status="STUCK",
        continuation=[retry_incident],
        final_status="COMPENSATED",
        expected_calls=ROLLBACK,
        expected_cause=ExceptionGroup,
    ),
    Scenario(
        name="dead-letter",
        saga=fulfill_monitored_order,
        faults=STUCK_IN_ROLLBACK["faults"],
        setup=[approve_order, wait_for_calls("notify_operator"), wait_for_idle_workflow],
        handover_status="STUCK",
        later_faults={"void_authorization": Fault.ERROR},
        continuation=[
            retry_incident,
            wait_for_calls("notify_operator", 2),
            wait_for_idle_workflow,
            resolve_incident,
        ],
        final_status="COMPENSATED",
        expected_calls=["void_authorization", "notify_operator", "release_stock"],
        expected_effects=["authorize_payment"],
        expected_cause=PIVOT_REJECTION,
        renewed_keys=["notify_operator"],
    ),
    Scenario(
        name="unknown-outcome-resolved",
        saga=fulfill_prepaid_order,
        faults={"transfer_funds": Fault.LOST_RESPONSE},
        handover_status="STUCK",
        continuation=[resolve_with_receipt, cancel_saga],
        final_status="COMPENSATED",
        expected_calls=["return_funds", "release_stock"],
        expected_cause=CancelledError,
        compensation_results={"return_funds": MANUAL_RECEIPT},
    ),
    Scenario(
        name="unknown-outcome-rejected",
        saga=fulfill_prepaid_order,
        faults={"transfer_funds": Fault.ERROR},
        handover_status="STUCK",
        continuation=[reject_incident],
        final_status="COMPENSATED",
        expected_calls=["release_stock"],
        expected_cause=Rejected,
    ),
    # Incidents at and after the pivot.
    Scenario(
        name="stuck-pivot-retried",
        saga=fulfill_order.options(roll_forward=Retry(attempts=2, base=0.05)),
        faults={"capture_payment": Fault.LOST_RESPONSE},
        setup=[approve_order],
        handover_status="STUCK",
        continuation=[retry_incident],
        final_status="COMPLETED",
        expected_calls=FROM_PIVOT,
        expected_effects=BEFORE_PIVOT + FROM_PIVOT,
    ),
    Scenario(
        name="stuck-after-pivot-retried",
        **STUCK_AFTER_PIVOT,
        continuation=[retry_incident],
        final_status="COMPLETED",
        expected_calls=["ship_order"],
        expected_effects=BEFORE_PIVOT + FROM_PIVOT,
        renewed_keys=["ship_order"],
    ),
    Scenario(
        name="stuck-after-pivot-abandoned",
        **STUCK_AFTER_PIVOT,
        continuation=[abandon_saga],
        final_status="FAILED",
        expected_effects=[*BEFORE_PIVOT, "capture_payment"],
        expected_cause=Declined("ship_order"),
    ),
    # Local steps.
    Scenario(
        name="local-approved",
        saga=fulfill_local_order,
        **WAITING,
        **APPROVED,
        expected_effects=BEFORE_PIVOT + FROM_PIVOT,
    ),
    Scenario(
        name="local-cancelled",
        saga=fulfill_local_order,
        **WAITING,
        **CANCELLED,
        expected_calls=ROLLBACK,
    ),
    Scenario(
        name="local-compensating",
        saga=fulfill_local_order,
        faults={"authorize_payment": Fault.REJECTION, "release_stock": Fault.ERROR},
        setup=[wait_for_calls("release_stock", 2)],
        has_pending_activity=True,
        handover_status="COMPENSATING",
        final_status="COMPENSATED",
        expected_calls=["release_stock"],
        expected_cause=Declined("authorize_payment"),
    ),
    Scenario(
        name="local-terminated",
        saga=fulfill_local_order,
        **TERMINATED,
        **RECOVERED,
        expected_calls=ROLLBACK,
    ),
    # The termination discards the workflow task, and with it the record of both local steps.
    Scenario(
        name="local-lost-task",
        saga=fulfill_local_order,
        faults={"authorize_payment": Fault.HANG},
        setup=[wait_for_calls("authorize_payment"), terminate_saga, remove_faults, start_recovery],
        is_timing_dependent=True,
        handover_status="STUCK",
        continuation=[resolve_incident],
        final_status="COMPENSATED",
    ),
    # Terminations and recoveries.
    Scenario(name="terminated-waiting", **TERMINATED, **RECOVERED, expected_calls=ROLLBACK),
    Scenario(
        name="terminated-in-flight",
        faults={"authorize_payment": Fault.HANG},
        setup=[wait_for_calls("authorize_payment"), terminate_saga],
        handover_status="INTERRUPTED",
        **RECOVERED,
        expected_calls=ROLLBACK,
    ),
    Scenario(
        name="terminated-unknown-outcome",
        saga=fulfill_prepaid_order,
        faults={"transfer_funds": Fault.LOST_RESPONSE},
        setup=[wait_for_incident, terminate_saga, start_recovery],
        handover_status="STUCK",
        continuation=[resolve_with_receipt],
        final_status="COMPENSATED",
        expected_calls=["return_funds", "release_stock"],
        expected_cause=InterruptedError,
        compensation_results={"return_funds": MANUAL_RECEIPT},
    ),
    Scenario(
        name="terminated-after-resolve",
        saga=fulfill_prepaid_order,
        faults={"transfer_funds": Fault.LOST_RESPONSE},
        setup=[wait_for_incident, resolve_with_receipt, wait_for_approval_request, terminate_saga],
        handover_status="INTERRUPTED",
        **RECOVERED,
        expected_calls=["return_funds", "release_stock"],
        compensation_results={"return_funds": MANUAL_RECEIPT},
    ),
    Scenario(
        name="terminated-after-pivot",
        faults=STUCK_AFTER_PIVOT["faults"],
        setup=[approve_order, wait_for_incident, terminate_saga],
        handover_status="INTERRUPTED",
        continuation=[assert_recovery_is_refused],
        final_status="INTERRUPTED",
        expected_effects=[*BEFORE_PIVOT, "capture_payment"],
        expected_cause=InterruptedError,
    ),
    Scenario(
        name="recovery-stuck",
        faults={"void_authorization": Fault.ERROR},
        setup=[*TERMINATED["setup"], start_recovery],
        handover_status="STUCK",
        continuation=[retry_incident],
        final_status="COMPENSATED",
        expected_calls=ROLLBACK,
        expected_cause=InterruptedError,
    ),
    Scenario(
        name="recovery-terminated",
        faults={"void_authorization": Fault.ERROR},
        setup=[*TERMINATED["setup"], start_recovery, wait_for_incident, terminate_recovery],
        handover_status="INTERRUPTED",
        **RECOVERED,
        expected_calls=ROLLBACK,
    ),
    # An open `transaction()` that has called an external activity.
    Scenario(
        name="transaction-approved",
        saga=Checkout,
        **WAITING,
        **APPROVED,
        expected_effects=["reserve_stock", "book_dock", *FROM_PIVOT],
    ),
    Scenario(
        name="transaction-cancelled",
        saga=Checkout,
        **WAITING,
        **CANCELLED,
        expected_calls=["release_dock", "release_stock"],
    ),
    Scenario(
        name="transaction-terminated",
        saga=Checkout,
        **TERMINATED,
        **RECOVERED,
        expected_calls=["release_dock", "release_stock"],
    ),
    Scenario(
        name="transaction-compensating",
        saga=Checkout,
        faults={"book_dock": Fault.REJECTION, "release_stock": Fault.ERROR},
        setup=[wait_for_calls("release_stock", 2)],
        has_pending_activity=True,
        handover_status="COMPENSATING",
        final_status="COMPENSATED",
        expected_calls=["release_stock"],
        expected_cause=Rejected,
    ),
    # Inline compensations, savepoints, nested sagas and parallel steps.
    Scenario(
        name="inline-compensation-retried",
        saga=fulfill_discounted_order,
        faults=PIVOT_REJECTED | {"revoke_coupon": Fault.REJECTION},
        setup=[approve_order],
        handover_status="STUCK",
        continuation=[retry_incident],
        final_status="COMPENSATED",
        expected_calls=["revoke_coupon", "release_stock"],
        expected_cause=PIVOT_REJECTION,
        renewed_keys=["revoke_coupon"],
    ),
    Scenario(
        name="inline-compensation-recovered",
        saga=fulfill_discounted_order,
        **TERMINATED,
        **RECOVERED,
        expected_calls=["revoke_coupon", "release_stock"],
    ),
    Scenario(
        name="savepoint-and-nested-saga",
        saga=fulfill_nested_order,
        faults={"authorize_payment": Fault.REJECTION},
        **WAITING,
        **CANCELLED,
        expected_calls=["discard_label", "release_stock"],
    ),
    Scenario(
        name="parallel-cancelled",
        saga=fulfill_parallel_order,
        **WAITING,
        **CANCELLED,
        expected_calls=[{"void_authorization", "return_funds"}, "release_stock"],
    ),
    Scenario(
        name="parallel-recovered",
        saga=fulfill_parallel_order,
        **TERMINATED,
        **RECOVERED,
        expected_calls=[{"void_authorization", "return_funds"}, "release_stock"],
    ),
    # The second worker takes `unless=ValueError` from the activity that the first one scheduled.
    Scenario(
        name="retry-policy",
        saga=fulfill_labeled_order,
        faults={
            "check_address": Fault.FIRST_ATTEMPT_ERROR,
            "reserve_stock": Fault.FIRST_ATTEMPT_ERROR,
            "print_label": Fault.LOST_RESPONSE,
        },
        setup=[wait_for_calls("print_label", 2)],
        has_pending_activity=True,
        handover_status="RUNNING",
        later_faults={"print_label": Fault.NON_RETRYABLE_ERROR},
        final_status="COMPENSATED",
        expected_calls=["print_label", "discard_label", "release_stock"],
        expected_cause=StepFailed,
    ),
    # Without the overrides, this saga would stay STUCK and would not call `release_stock`.
    Scenario(
        name="option-overrides",
        saga=fulfill_order.options(
            deadline=7_200,
            timeout=40,
            retry=Retry(attempts=math.inf, base=0.25, cap=2, within=600),
            compensation_retry=Retry(attempts=5),
            policy="warn",
            when_stuck="fail",
            keep_compensating=True,
        ),
        **WAITING,
        later_faults={"void_authorization": Fault.ERROR},
        continuation=[cancel_saga],
        final_status="COMPENSATION_FAILED",
        expected_calls=ROLLBACK,
        expected_effects=["authorize_payment"],
        expected_cause=CancelledError,
    ),
    Scenario(
        name="deadline-expired",
        saga=fulfill_order.options(deadline=10),
        faults={"void_authorization": Fault.ERROR},
        is_timing_dependent=True,
        handover_status="STUCK",
        continuation=[retry_incident],
        final_status="EXPIRED",
    ),
    # Resets.
    Scenario(
        name="reset-waiting",
        setup=[wait_for_approval_request, reset_to_first_task, wait_for_approval_request],
        handover_status="RUNNING",
        **APPROVED,
        expected_effects=BEFORE_PIVOT + FROM_PIVOT,
    ),
    Scenario(
        name="reset-after-rollback",
        faults={"authorize_payment": Fault.REJECTION},
        setup=[wait_for_rollback],
        handover_status="COMPENSATED",
        continuation=[reset_to_second_task],
        final_status="COMPENSATED",
        expected_calls=["release_stock"],
        expected_cause=RuntimeError,
    ),
]

REPEATABLE_SCENARIOS = [scenario for scenario in SCENARIOS if not scenario.is_timing_dependent]
