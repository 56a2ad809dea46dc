"""Termination and deployment of sagas that have confirmations or independent transactions."""

from contextlib import suppress

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

import sagas
from sagas import Refused, Status, pivot, saga, transaction
from tests.support.backends import wait_for_report
from tests.support.ledger import Declined, define_sequence

proceed = sagas.Signal[None]("proceed")


async def terminate_saga(temporal, handle):
    await temporal.client.get_workflow_handle(handle.id).terminate()


async def test_terminated_confirmations_are_resumed_and_never_rolled_back(temporal, ledger):
    first, last = ledger.define_steps("AC", confirmation=True)
    rejected = ledger.define_step("B", confirmation=[Declined()])
    handle = await temporal.start_saga(define_sequence(first, rejected, last, local=True))
    await wait_for_report(handle, Status.STUCK)
    await terminate_saga(temporal, handle)
    with pytest.raises(Refused, match="pivot"):
        await handle.recover()
    await handle.resume()
    await handle.result(wait_for_repair=True)
    assert ledger.applied_entries == ["A", "B", "C", "confirm A", "confirm B", "confirm C"]
    assert len(set(ledger.get_keys("confirm B"))) == 1


@pytest.mark.parametrize("is_added", [True, False])
@pytest.mark.parametrize("continues", [False, True])
async def test_deploy_never_drops_pending_confirmation(temporal, ledger, is_added, continues):
    def define_version(has_confirmation):
        reserve = ledger.define_step("A", confirmation=has_confirmation)

        @saga
        async def place_order(is_first_run: bool) -> None:
            if is_first_run:
                await reserve()
            if is_first_run and continues:
                await sagas.continue_as_new(False)
            await proceed.wait()

        return place_order

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(define_version(not is_added), True)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.start_worker(define_version(is_added))
    await handle.send(proceed, None)
    if is_added and continues:
        await handle.result()  # The earlier run recorded no confirmation for the call.
    else:
        assert "has confirmation" in (await wait_for_report(handle, Status.BLOCKED)).cause
    assert ledger.applied_entries == ["A"]


def define_subscription(ledger, *, waits_after_pivot):
    reserve = ledger.define_step("A", confirmation=True)
    charge = ledger.define_step("B", before=[None, None, Declined()])

    @saga
    async def bill_months() -> None:
        for month in range(3):
            with suppress(Declined):
                async with transaction(independent=True):
                    await reserve()
                    if month == 1 and not waits_after_pivot:
                        await proceed.wait()
                    await pivot(charge())
                    if month == 1:
                        await proceed.wait()

    return bill_months


async def test_recovery_compensates_only_open_transaction(temporal, ledger):
    handle = await temporal.start_saga(define_subscription(ledger, waits_after_pivot=False))
    await wait_for_report(handle, lambda report: report.waiting_for)
    await terminate_saga(temporal, handle)
    await handle.recover(wait=False)
    report = await wait_for_report(handle, Status.FAILED)
    assert "independent transactions" in report.cause and not report.owed
    assert ledger.applied_entries == ["A", "B", "confirm A", "A", "compensate A"]


async def test_resumed_saga_still_compensates_later_transaction(temporal, ledger):
    handle = await temporal.start_saga(define_subscription(ledger, waits_after_pivot=True))
    await wait_for_report(handle, lambda report: report.waiting_for)
    await terminate_saga(temporal, handle)
    with pytest.raises(Refused, match="pivot"):
        await handle.recover()
    await handle.resume()
    await handle.send(proceed, None)
    await handle.result()
    assert ledger.applied_entries == [*["A", "B", "confirm A"] * 2, "A", "compensate A"]


async def test_reset_does_not_compensate_confirmed_transaction(temporal, ledger):
    reserve = ledger.define_step("A", confirmation=True)
    check = ledger.define_step("check", read_only=True, before=[None, Declined()])

    @saga
    async def bill_month() -> None:
        with suppress(Declined):
            async with transaction(independent=True):
                await reserve()
                await check()
        await proceed.wait()

    handle = await temporal.start_saga(bill_month)
    await wait_for_report(handle, lambda report: report.waiting_for)
    events = (await temporal.fetch_history(handle.id)).events
    task_ids = [
        event.event_id
        for event in events
        if event.HasField("workflow_task_completed_event_attributes")
    ]
    await temporal.client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=task_ids[1],
            request_id=handle.id,
        )
    )
    assert "may have passed the pivot" in (await wait_for_report(handle, Status.STUCK)).cause
    assert ledger.applied_entries == ["A", "check", "confirm A"]
