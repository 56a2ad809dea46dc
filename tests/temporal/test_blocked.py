"""The exits of a `BLOCKED` saga, and repairs without a worker."""

import asyncio
import uuid
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest

from sagas import Refused, RolledBack, Status, Stuck, Unreachable, attach, pivot, saga
from sagas.client.start import start_listed_workflow
from sagas.engine.failures import Blocked
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence

STARTED = PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED


def define_order_saga(ledger, *, is_fixed, is_pivoted=False):
    reserve = ledger.define_step("reserve")
    charge = ledger.define_step("charge", compensation=False)

    @saga
    async def place_order() -> None:
        await reserve()
        if is_pivoted:
            await pivot(charge())
        if not is_fixed:
            raise Blocked("a defect")

    return place_order


async def start_with_task_timeout(temporal, seconds):
    saga_id, timeout = f"saga-{uuid.uuid4()}", timedelta(seconds=seconds)
    options = {"id": saga_id, "task_queue": temporal.queue, "task_timeout": timeout}
    await start_listed_workflow(temporal.client, "place_order", "place_order", **options)
    return attach(temporal.client, saga_id)


async def start_blocked_saga(temporal, ledger, **options):
    """Return a saga whose failing workflow task Temporal retries only after two minutes."""
    await temporal.start_worker(define_order_saga(ledger, is_fixed=False, **options))
    handle = await start_with_task_timeout(temporal, 120)

    async def has_dropped_task():
        description = await temporal.client.get_workflow_handle(handle.id).describe()
        task = description.raw_description.pending_workflow_task
        return task.attempt > 1 and task.state == STARTED

    await wait_until(has_dropped_task)
    return handle


async def test_retry_continues_blocked_saga_without_waiting_for_task_timeout(temporal, ledger):
    handle = await start_blocked_saga(temporal, ledger)
    await temporal.start_worker(define_order_saga(ledger, is_fixed=True))

    await handle.retry(reason="deployed the fix")

    await handle.result(timeout=60, wait_for_repair=True)
    assert ledger.applied_entries == ["reserve"]
    (repair,) = (await handle.report()).repairs
    assert (repair.action, repair.call, repair.reason) == ("retry", None, "deployed the fix")


async def test_forced_cancel_rolls_blocked_saga_back_once(temporal, ledger):
    handle = await start_blocked_saga(temporal, ledger)
    with pytest.raises(Refused, match="cancel --force"):
        await handle.abandon()
    assert await handle.cancel() and ledger.remaining_effects == ["reserve"]

    results = await asyncio.gather(*(handle.cancel(force=True, reason="no fix") for _ in "ab"))

    assert results == [True, True]
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["reserve", "compensate reserve"]


async def test_blocked_saga_after_pivot_is_abandoned_instead_of_rolled_back(temporal, ledger):
    handle = await start_blocked_saga(temporal, ledger, is_pivoted=True)

    with pytest.raises(Refused, match=r"past its pivot.*abandon"):
        await handle.cancel(force=True)
    assert (await handle.report()).status is Status.BLOCKED
    await handle.abandon(reason="finished manually")

    report = await handle.report()
    assert report.status is Status.INTERRUPTED and "finished manually" in report.cause
    assert ledger.remaining_effects == ["charge", "reserve"]


async def test_forced_cancel_does_not_terminate_running_saga(temporal, ledger):
    reserve = ledger.define_step("reserve", before=asyncio.Event().wait, timeout=120)
    handle = await temporal.start_saga(define_sequence(reserve))
    await ledger.wait_for_entry(">reserve")

    with pytest.raises(Refused, match="requires status BLOCKED"):
        await handle.cancel(force=True)

    assert (await handle.report()).status is Status.RUNNING


async def test_saga_whose_first_failed_task_timed_out_is_blocked(temporal, ledger):
    handle, client = await start_with_task_timeout(temporal, 1), temporal.client
    request = PollWorkflowTaskQueueRequest(
        namespace=client.namespace, task_queue=TaskQueue(name=temporal.queue)
    )
    await client.workflow_service.poll_workflow_task_queue(request)  # This task times out.

    @saga
    async def place_order() -> None:
        raise Blocked("a defect")

    await temporal.start_worker(place_order)

    error = await wait_for_error(Stuck, handle)
    assert error.report.status is Status.BLOCKED and "only a timeout" in error.report.cause


async def test_repair_is_not_sent_when_worker_has_just_stopped(temporal, ledger, monkeypatch):
    options = {"compensation": ConnectionError(), "compensation_options": {"retry": ONE_ATTEMPT}}
    steps = ledger.define_step("reserve", **options), ledger.define_step("pay", before=Declined())
    handle = await temporal.start_saga(define_sequence(*steps))
    await wait_for_report(handle, Status.STUCK)
    await temporal.stop_worker()
    monkeypatch.setattr("sagas.client.pollers._CHECK_COUNT", 2)

    with pytest.raises(Unreachable, match=r"no worker polls .* nothing was changed"):
        await handle.abandon()
