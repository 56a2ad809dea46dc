"""Locks and what only Temporal has: terminations, resets, task queues and histories."""

import asyncio
import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    ResetWorkflowExecutionRequest,
)
from temporalio.client import WorkflowFailureError

from sagas import Status, acquire_lock, attach, connect, saga
from sagas.analysis.run_diagram import render_run_diagram
from sagas.cli.connection import ConnectionOptions
from sagas.cli.diagnosis import diagnose_saga
from sagas.engine.events import LockOwner
from sagas.engine.lock_table import LockAction, LockEntry, LockOperation
from sagas.engine.locks import get_lock_id
from sagas.runtimes.temporal.history.lock_log import LockLog
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.ui.details import render_details
from tests.rules.test_locks import (
    define_holder,
    finish_saga,
    start_holder,
    start_waiter,
    wait_until_queued,
)
from tests.support.backends import TemporalBackend, wait_for_report, wait_until
from tests.temporal.test_codec import XorCodec


@pytest.fixture
def key():
    return f"{uuid.uuid4()}" * 100


@pytest.fixture
def hold_lock(key, ledger):
    return define_holder(key, ledger.define_step("A"))


async def terminate_saga(client, handle):
    await client.get_workflow_handle(handle.id).terminate()


async def reset_saga(client, handle, event_id):
    await client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=event_id,
            request_id=str(uuid.uuid4()),
        )
    )


async def assert_lock_is_idle(client, key):
    lock_id = f"sagas.lock:{get_lock_id(key)}"
    assert (await describe_workflow(client, lock_id)).close_time
    carrier = await describe_workflow(client, f"{lock_id}:carrier")
    assert carrier is None or carrier.close_time


async def test_terminated_holder_is_recovered_before_the_next_open_waiter(
    temporal, client, ledger, hold_lock, key
):
    holder = await start_holder(temporal, hold_lock)
    terminated = await start_waiter(temporal, hold_lock, holder)
    await terminate_saga(client, holder)
    await terminate_saga(client, terminated)
    waiter = await start_waiter(temporal, hold_lock, holder)
    await holder.recover()
    await finish_saga(waiter)
    assert (await terminated.recover()).status is Status.COMPENSATED
    assert ledger.applied_entries == ["A", "compensate A", "A"]
    await assert_lock_is_idle(client, key)


async def test_resumed_holder_keeps_the_lock_and_resumed_waiter_requests_it_again(
    temporal, client, ledger, hold_lock, key
):
    holder = await start_holder(temporal, hold_lock)
    waiter = await start_waiter(temporal, hold_lock, holder)
    await terminate_saga(client, holder)
    await terminate_saga(client, waiter)
    await holder.resume(reason="test")
    await finish_saga(holder)
    await waiter.resume(reason="test")
    await finish_saga(waiter)
    assert ledger.applied_entries == ["A", "A"]
    await assert_lock_is_idle(client, key)


async def test_lock_needs_no_worker_on_the_task_queue_of_its_holder(
    temporal, client, ledger, hold_lock
):
    async with TemporalBackend(client, f"other-{uuid.uuid4()}") as other:
        holder = await start_holder(other, hold_lock)
    waiter = await start_waiter(temporal, hold_lock, holder)
    await terminate_saga(client, holder)
    await holder.acknowledge(reason="corrected")
    await finish_saga(waiter)


async def test_monitor_releases_a_lock_that_was_acknowledged_without_the_codec(
    address, client, queue, hold_lock, key, monkeypatch
):
    monkeypatch.setattr("sagas.runtimes.temporal.workflow.locks.MONITOR_DELAY", 0.1)
    async with TemporalBackend(await connect(address, codec=XorCodec()), queue) as backend:
        holder = await start_holder(backend, hold_lock)
        waiter = await start_waiter(backend, hold_lock, holder)
        for workflow_id in (waiter.id, f"sagas.lock:{get_lock_id(key)}"):
            events = (await backend.fetch_history(workflow_id)).events
            assert not any(key[:36].encode() in event.SerializeToString() for event in events)
        await terminate_saga(client, holder)
        await attach(client, holder.id).acknowledge(reason="corrected")
        await finish_saga(waiter)


async def test_holder_that_has_no_history_is_removed(temporal, client, hold_lock, key):
    deleted_id, lock_id = f"deleted-{uuid.uuid4()}", get_lock_id(key)
    entry = LockEntry(lock_id, [LockOwner("token", deleted_id)], deleted_id, str(uuid.uuid4()))
    await LockLog(client, lock_id).apply_operation(
        LockOperation(LockAction.ACQUIRE, entry, "token")
    )
    await finish_saga(await temporal.start_saga(hold_lock, 0))
    await assert_lock_is_idle(client, key)


async def test_recovery_of_a_parent_releases_the_lock_that_it_retained(
    temporal, client, ledger, hold_lock, key
):
    child_id = f"child-{uuid.uuid4()}"

    @saga
    async def run_parent() -> None:
        await hold_lock.run_child(child_id)

    await temporal.start_worker(run_parent, hold_lock)
    parent = await temporal.start_saga(run_parent)
    await ledger.wait_for_entry("A")
    waiter = await start_waiter(
        temporal, hold_lock, child := temporal.get_handle(hold_lock, child_id)
    )
    await terminate_saga(client, parent)
    await finish_saga(child)
    await wait_until_queued(waiter, parent)
    await parent.recover()
    await finish_saga(waiter)
    assert ledger.applied_entries == ["A", "compensate A", "A"]
    await assert_lock_is_idle(client, key)


async def test_show_and_diagrams_name_the_lock(temporal, client, hold_lock):
    holder = await start_holder(temporal, hold_lock)
    waiter = await start_waiter(temporal, hold_lock, holder)
    diagnosis = await diagnose_saga(client, ConnectionOptions(), waiter.id)
    assert any(holder.id in blocker for blocker in diagnosis.blockers)
    assert diagnosis.suggestions[-1].command == f"sagas show {holder.id}"
    assert holder.id in render_details(diagnosis.report)
    assert holder.id in render_run_diagram(diagnosis.report)
    await finish_saga(holder)
    await finish_saga(waiter)


async def test_reset_saga_waits_for_the_lock_that_it_had_released(
    temporal, client, ledger, hold_lock
):
    await finish_saga(first := await start_holder(temporal, hold_lock))
    holder = await start_holder(temporal, hold_lock)
    events = (await temporal.fetch_history(first.id)).events
    completed = next(e for e in events if e.HasField("activity_task_completed_event_attributes"))
    task = next(
        event
        for event in events[completed.event_id :]
        if event.HasField("workflow_task_completed_event_attributes")
    )
    await reset_saga(client, first, task.event_id)
    await wait_until_queued(first, holder)
    await finish_saga(holder)
    await wait_for_report(first, Status.COMPLETED)


async def test_step_in_flight_at_a_reset_point_waits_for_the_lock(temporal, client, ledger, key):
    is_released = asyncio.Event()
    apply_effect = ledger.define_step("A", before=[is_released.wait])
    hold_lock = define_holder(key, apply_effect)
    first = await temporal.start_saga(hold_lock)
    await ledger.wait_for_entry(">A")
    await client.get_workflow_handle(first.id).signal("start a workflow task")

    async def find_task_during_step():
        events = (await temporal.fetch_history(first.id)).events
        signal = next(
            e for e in events if e.HasField("workflow_execution_signaled_event_attributes")
        )
        tasks = events[signal.event_id :]
        return next(
            (e for e in tasks if e.HasField("workflow_task_completed_event_attributes")), None
        )

    task = await wait_until(find_task_during_step)
    is_released.set()
    await finish_saga(first)
    holder = await start_holder(temporal, hold_lock)
    await reset_saga(client, first, task.event_id)
    await wait_until_queued(first, holder)

    async def was_attempted():
        pending = (await describe_workflow(client, first.id)).raw_description.pending_activities
        return not pending or pending[0].attempt > 1

    await wait_until(was_attempted)
    assert ledger.log.count(">A") == 2
    await finish_saga(holder)
    await wait_for_report(first, Status.COMPLETED)
    assert ledger.log.count(">A") == 3


async def test_reused_id_waits_for_the_lock_of_its_terminated_run(temporal, client, hold_lock):
    first = await start_holder(temporal, hold_lock)
    await terminate_saga(client, first)
    await client.start_workflow("hold_lock", 0.1, id=first.id, task_queue=temporal.queue)
    with pytest.raises(WorkflowFailureError) as error:
        await client.get_workflow_handle(first.id).result()
    assert "was not acquired" in str(error.value.cause)
    await first.recover()
    await finish_saga(await temporal.start_saga(hold_lock, 0))


async def test_contenders_never_overlap_while_the_history_of_the_lock_is_replaced(
    temporal, client, ledger, key, monkeypatch
):
    monkeypatch.setattr("sagas.runtimes.temporal.history.lock_log.MAX_OPERATIONS_PER_RUN", 4)
    first, second = ledger.define_steps("AB")

    @saga(local=True)
    async def use_lock() -> None:
        await acquire_lock(key)
        await first()
        await second()

    await temporal.start_worker(use_lock)
    handles = await asyncio.gather(*(temporal.start_saga(use_lock) for _ in range(12)))
    await asyncio.gather(*(handle.result() for handle in handles))
    assert ledger.applied_entries == [*"AB"] * 12
    await assert_lock_is_idle(client, key)


async def test_changed_key_fails_the_replay(temporal, ledger, key):
    apply = ledger.define_step("A")
    holder = await start_holder(temporal, define_holder(key, apply))
    with pytest.raises(Exception, match="another key"):
        await temporal.replay_history(define_holder("changed", apply), holder.id)
    await finish_saga(holder)
