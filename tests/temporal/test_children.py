"""Child sagas across workers, and the exits of parents, children and their recoveries."""

import asyncio
import uuid
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.common import Priority

import sagas
from sagas import DefinitionError, RolledBack, Status, StepFailed, Stuck, saga
from sagas.definitions.registry import Registry
from sagas.engine.failures import Blocked
from sagas.runtimes.temporal.exits import sweep_schedule
from sagas.runtimes.temporal.history.names import get_sweep_id
from sagas.runtimes.temporal.local_detection import may_use_local_steps
from tests.rules.test_children import define_parent
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence
from tests.temporal.test_recovery import proceed_signal, terminate_workflow


def define_waiting_child(*steps, **options):
    @saga(**options)
    async def wait_in_child() -> list[str]:
        results = [await next_step() for next_step in steps]
        await proceed_signal.wait()
        return results

    return wait_in_child


def define_waiting_parent(child, child_id, **options):
    @saga(**options)
    async def wait_in_parent() -> None:
        await child.run_child(child_id)
        await proceed_signal.wait()

    return wait_in_parent


def define_flaky_step(ledger, name="A", successes=0):
    faults = [*[None] * successes, OSError("down")]
    return ledger.define_step(
        name, compensation=faults, compensation_options={"retry": ONE_ATTEMPT}
    )


async def wait_until_waiting(temporal, saga_id):
    """Return the handle of `saga_id`, once it exists and waits for a signal."""
    handle = sagas.attach(temporal.client, saga_id)

    async def is_waiting():
        try:
            return (await handle.report()).waiting_for
        except sagas.NotFound:
            return False

    await wait_until(is_waiting)
    return handle


async def test_stub_runs_and_compensates_on_workers_of_other_team(temporal, ledger, child_id):
    async with TemporalBackend(temporal.client, f"billing-{uuid.uuid4()}") as billing:
        await billing.start_worker(define_sequence(ledger.define_step("A"), name="charge"))

        @saga(name="charge", task_queue=billing.queue)
        async def charge_stub() -> list[str]: ...

        parent = define_parent(charge_stub, child_id, ledger.define_step("B", before=Declined()))
        assert sagas.Worker(temporal.client, parent).task_queues == [parent.settings.task_queue]
        await temporal.run_expecting_error(RolledBack, parent)
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_stub_is_never_served_or_run_as_nested_saga(temporal):
    @saga(task_queue="billing")
    async def charge_stub() -> None: ...

    @saga
    async def call_stub() -> None:
        await charge_stub()

    with pytest.raises(DefinitionError, match="stub"):
        sagas.Worker(temporal.client, charge_stub)
    with pytest.raises(DefinitionError, match="stub"):
        charge_stub.compensation(call_stub.fn)
    assert "run_child" in str(await temporal.run_expecting_error(RolledBack, call_stub))


def test_worker_serves_neither_steps_nor_resources_of_child_on_other_queue(ledger):
    child = define_sequence(*ledger.define_steps("AB"), task_queue="billing")
    registry = Registry([define_parent(child, "id", ledger.define_step("A"))])
    assert not registry.problems
    assert [item.name for item in registry.get_activities("any")] == ["A", "compensate A"]


def test_children_with_one_name_are_refused(ledger):
    first, second = (define_sequence(step) for step in ledger.define_steps("AB"))

    @saga
    async def run_both() -> None:
        await first.run_child("first")
        await second.run_child("second")

    with pytest.raises(DefinitionError, match="run_sequence"):
        sagas.Plugin(run_both)


async def test_report_of_parent_names_child_without_worker(temporal, ledger, child_id, monkeypatch):
    threshold = "sagas.runtimes.temporal.history.child_problems.UNSTARTED_THRESHOLD"
    monkeypatch.setattr(threshold, timedelta(0))
    async with TemporalBackend(temporal.client, f"billing-{uuid.uuid4()}") as billing:
        child = define_sequence(ledger.define_step("A"), task_queue=billing.queue)
        handle = await temporal.start_saga(define_parent(child, child_id))
        await wait_for_report(
            handle, lambda report: any(billing.queue in str(step.error) for step in report.steps)
        )
        await billing.start_worker(child)
        assert await handle.result() == ["A result"]


async def test_report_of_parent_names_blocked_grandchild(temporal, child_id):
    @saga
    async def raise_defect() -> list[str]:
        raise Blocked("a defect")

    child = define_parent(raise_defect, f"grand{child_id}", name="run_child")
    handle = await temporal.start_saga(define_parent(child, child_id))
    expected = f"child 'grand{child_id}' is BLOCKED: a defect"
    await wait_for_report(handle, lambda report: [s.error for s in report.steps] == [expected])
    await sagas.attach(temporal.client, f"grand{child_id}").cancel(force=True)
    await wait_for_error(RolledBack, handle)


async def test_report_of_parent_names_overdue_compensation(temporal, ledger, child_id, monkeypatch):
    monkeypatch.setattr("sagas.engine.dispatcher.OVERDUE_SECONDS", 0.5)
    options = {"retry": sagas.Retry(base=900)}
    child = define_sequence(
        ledger.define_step("A", compensation=[OSError()], compensation_options=options)
    )
    parent = define_parent(child, child_id, ledger.define_step("B", before=Declined()))
    handle = await temporal.start_saga(parent)
    await wait_for_report(
        handle, lambda report: any("overdue" in str(step.undo_error) for step in report.steps)
    )
    await sagas.attach(temporal.client, child_id).retry()
    await wait_for_error(RolledBack, handle)
    assert not ledger.effects


async def test_recovery_of_parent_compensates_completed_and_running_children(
    temporal, ledger, child_id
):
    completed = define_sequence(ledger.define_step("A"))
    running = define_waiting_child(define_flaky_step(ledger, "B"))

    @saga
    async def run_parent() -> None:
        await completed.run_child(f"completed-{child_id}")
        await running.run_child(child_id)

    handle = await temporal.start_saga(run_parent)
    await wait_until_waiting(temporal, child_id)
    await terminate_workflow(temporal, handle.id)
    with pytest.raises(Stuck, match=child_id):
        await handle.recover()
    await handle.retry()
    await wait_for_report(handle, Status.COMPENSATED)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


@pytest.mark.parametrize("is_child_completed_first", [False, True])
async def test_resumed_parent_reattaches_to_its_child(
    temporal, ledger, child_id, is_child_completed_first
):
    child = define_waiting_child(ledger.define_step("A"))
    parent = define_parent(child, child_id, ledger.define_step("B", before=Declined()))
    handle = await temporal.start_saga(parent)
    child_handle = await wait_until_waiting(temporal, child_id)
    await terminate_workflow(temporal, handle.id)
    if not is_child_completed_first:
        await handle.resume()
    await child_handle.send(proceed_signal)
    await child_handle.result()
    await handle.resume()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "compensate A"] and ">B" in ledger.log


async def test_parent_recovers_terminated_child_before_it_raises(temporal, ledger, child_id):
    child = define_waiting_child(ledger.define_step("A"))

    @saga
    async def run_parent() -> str:
        try:
            await child.run_child(child_id)
        except StepFailed as error:
            return str(error)
        return ""

    handle = await temporal.start_saga(run_parent)
    child_handle = await wait_until_waiting(temporal, child_id)
    await terminate_workflow(temporal, child_id)
    assert "INTERRUPTED" in await handle.result() and not ledger.effects
    assert (await child_handle.report()).status is Status.COMPENSATED


async def test_parent_does_not_recover_acknowledged_child(temporal, ledger, child_id):
    child = define_waiting_child(ledger.define_step("A"))
    handle = await temporal.start_saga(define_parent(child, child_id))
    child_handle = await wait_until_waiting(temporal, child_id)
    await terminate_workflow(temporal, handle.id)
    await terminate_workflow(temporal, child_id)
    await child_handle.acknowledge()
    with pytest.raises(Stuck):
        await handle.recover()
    await handle.resolve()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A"]


@pytest.mark.parametrize("step_count", [2, 14], ids=["inline", "page"])
@pytest.mark.parametrize("terminated", ["recovery", "parent"])
async def test_terminated_rollback_of_child_continues_where_it_stopped(
    temporal, ledger, child_id, terminated, step_count
):
    child = define_sequence(*[define_flaky_step(ledger, successes=1)] * step_count)
    parent = define_parent(child, child_id, ledger.define_step("B", before=Declined()))
    handle = await temporal.start_saga(parent)
    (incident,) = (await wait_for_error(Stuck, handle)).report.incidents
    if terminated == "recovery":
        await terminate_workflow(temporal, incident.child)
        await wait_for_report(
            handle, lambda report: any("INTERRUPTED" in item.reason for item in report.incidents)
        )
    else:
        await terminate_workflow(temporal, handle.id)
        with pytest.raises(Stuck):
            await handle.recover()
    await handle.retry()
    await wait_for_report(handle, Status.COMPENSATED)
    assert not ledger.effects and ledger.log.count("compensate A") == step_count
    report = await sagas.attach(temporal.client, child_id).report()
    assert (report.status, report.owed) == (Status.COMPENSATED, [])


async def test_parent_finishes_interrupted_compensation_of_paged_child(temporal, ledger, child_id):
    child = define_sequence(*[define_flaky_step(ledger, successes=1)] * 14)
    handle = await temporal.start_saga(define_parent(child, child_id))
    await handle.result()
    child_handle = child.handle(temporal.client, child_id)
    with pytest.raises(Stuck):
        await child_handle.compensate()
    await terminate_workflow(temporal, (await child_handle.fetch_snapshot()).latest.workflow_id)
    assert (await handle.compensate()).status is Status.COMPENSATED and not ledger.effects


async def test_child_stays_known_after_raw_continue_as_new_with_memo(temporal, ledger, child_id):
    apply_effect = ledger.define_step("A")

    @saga
    async def continue_with_memo(is_first: bool = True) -> list[str]:
        if is_first:
            workflow.continue_as_new(False, memo={"page": 2})
        return [await apply_effect()]

    rejected = ledger.define_step("B", before=Declined())
    await temporal.run_expecting_error(
        RolledBack, define_parent(continue_with_memo, child_id, rejected)
    )
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_start_options_of_child_apply_to_all_of_its_runs(temporal, child_id):
    @saga
    async def continue_once(is_first: bool = True) -> list[str]:
        if is_first:
            await sagas.continue_as_new(False)
        return []

    child = continue_once.options(memo={"team": "billing"}, priority=Priority(priority_key=2))
    await temporal.run_saga(define_parent(child, child_id))
    description = await temporal.client.get_workflow_handle(child_id).describe()
    assert await description.memo_value("team") == "billing"
    assert description.raw_info.priority.priority_key == 2
    assert description.search_attributes["Saga"] == ["continue_once"]


async def test_changed_child_arguments_block_replay(temporal, ledger, child_id):
    apply_effect = ledger.define_step("A")

    @saga
    async def pay_amount(amount: int) -> None:
        await apply_effect(amount)

    def define_version(amount):
        @saga
        async def run_parent() -> None:
            await pay_amount.run_child(child_id, amount)
            await proceed_signal.wait()
            raise Declined

        return run_parent

    handle = await temporal.start_saga(define_version(5))
    await wait_until_waiting(temporal, handle.id)
    await temporal.start_worker(define_version(6))
    await handle.send(proceed_signal)
    assert "amount" in (await wait_for_report(handle, Status.BLOCKED)).cause
    assert ledger.applied_entries == ["A"]


async def test_history_limit_refuses_child_with_room_to_roll_back(
    temporal, ledger, child_id, monkeypatch
):
    monkeypatch.setattr("sagas.engine.limits._MAX_HISTORY_EVENTS", 120)
    child = define_sequence(ledger.define_step("A"))

    @saga
    async def run_children() -> None:
        for index in range(100):
            await child.run_child(f"{child_id}-{index}")

    handle = await temporal.start_saga(run_children)
    assert "continue_as_new" in str(await wait_for_error(RolledBack, handle))
    assert ledger.log.count("compensate A") > 2 and not ledger.effects
    # The last child that is admitted, and a task that times out, use the margin above the limit.
    assert len((await temporal.fetch_history(handle.id)).events) <= 160


@pytest.mark.parametrize("task_index", [0, -1], ids=["before child", "after child"])
async def test_reset_parent_runs_its_child_once(temporal, ledger, child_id, task_index):
    child = define_sequence(ledger.define_step("A"))
    handle = await temporal.start_saga(define_waiting_parent(child, child_id))
    await wait_until_waiting(temporal, handle.id)
    task_ids = [
        event.event_id
        for event in (await temporal.fetch_history(handle.id)).events
        if event.HasField("workflow_task_completed_event_attributes")
    ]
    await temporal.client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=task_ids[task_index],
            request_id=str(uuid.uuid4()),
        )
    )
    await wait_until_waiting(temporal, handle.id)
    await terminate_workflow(temporal, handle.id)
    assert (await handle.recover()).status is Status.COMPENSATED
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_child_terminated_after_its_pivot_is_resumed_then_compensated(
    temporal, ledger, child_id
):
    reserve, refund = ledger.define_step("A"), ledger.define_step("refund", compensation=False)

    @saga
    async def pay_order() -> list[str]:
        await sagas.pivot(reserve())
        await proceed_signal.wait()
        return []

    @pay_order.compensation
    async def refund_order(result: list[str]) -> None:
        await refund()

    handle = await temporal.start_saga(define_parent(pay_order, child_id))
    child_handle = await wait_until_waiting(temporal, child_id)
    await terminate_workflow(temporal, child_id)
    assert "resume" in str(await wait_for_error(Stuck, handle))
    await child_handle.resume()
    await handle.retry()
    await child_handle.send(proceed_signal)
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "refund"]


async def test_abandoned_parent_is_resumed_and_compensates_its_child(temporal, ledger, child_id):
    child = define_sequence(define_flaky_step(ledger), when_stuck="fail")
    parent = define_parent(child, child_id, ledger.define_step("B", before=Declined()))
    handle = await temporal.start_saga(parent)
    await wait_for_report(handle, lambda report: any(not item.child for item in report.incidents))
    await handle.abandon()
    await wait_for_report(handle, Status.COMPENSATION_FAILED)
    await handle.resume()
    await wait_for_report(handle, Status.COMPENSATED)
    assert not ledger.effects


async def test_terminated_parent_and_child_are_recovered_automatically(
    temporal, ledger, child_id, monkeypatch
):
    monkeypatch.setattr(sweep_schedule, "SWEEP_INTERVAL", timedelta(seconds=1))
    child = define_waiting_child(ledger.define_step("A"), when_interrupted="recover")
    handle = await temporal.start_saga(define_parent(child, child_id, when_interrupted="recover"))
    temporal.push_async_callback(
        temporal.client.get_schedule_handle(get_sweep_id(temporal.queue)).delete
    )
    await wait_until_waiting(temporal, child_id)
    await temporal.stop_worker()
    await terminate_workflow(temporal, child_id)
    await terminate_workflow(temporal, handle.id)
    await temporal.start_worker(define_parent(child, child_id, when_interrupted="recover"))
    await wait_for_report(handle, Status.COMPENSATED)
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_composition_is_replayed_at_every_workflow_task(
    temporal, ledger, child_id, monkeypatch
):
    """Without a cache, each task rebuilds its workflow, as it does after a worker has crashed."""
    monkeypatch.setattr("sagas.engine.limits.MAX_CARRIED_STACK_BYTES", 1_500)
    child = define_sequence(ledger.define_step("A"))

    @saga
    async def run_batches(batch: int) -> None:
        await asyncio.gather(*(child.run_child(f"{child_id}-{batch}-{i % 2}") for i in range(3)))
        if batch:
            await sagas.continue_as_new(batch - 1)
        raise Declined

    await temporal.start_worker(run_batches, max_cached_workflows=0)
    await temporal.run_expecting_error(RolledBack, run_batches, 1)
    assert ledger.applied_entries == ["A"] * 4 + ["compensate A"] * 4


async def test_child_that_no_worker_has_started_is_cancelled_with_its_parent(
    temporal, ledger, child_id
):
    async with TemporalBackend(temporal.client, f"billing-{uuid.uuid4()}") as billing:
        child = define_sequence(ledger.define_step("A"), task_queue=billing.queue)
        handle = await temporal.start_saga(define_parent(child, child_id))
        await wait_for_report(handle, lambda report: report.steps)
        assert await handle.cancel()

        async def is_child_cancelled():
            events = (await temporal.fetch_history(handle.id)).events
            field = "external_workflow_execution_cancel_requested_event_attributes"
            return any(event.HasField(field) for event in events)

        await wait_until(is_child_cancelled)
        await billing.start_worker(child)
        await wait_for_error(RolledBack, handle)
    assert not ledger.log


async def test_child_with_id_of_its_parent_is_refused(temporal):
    @saga
    async def run_recursively() -> None:
        await run_recursively.run_child(workflow.info().workflow_id)

    assert "another id" in str(await temporal.run_expecting_error(RolledBack, run_recursively))


async def test_wait_that_follows_a_replayed_child_fails_no_workflow_task(
    temporal, ledger, child_id
):
    child = define_waiting_child(ledger.define_step("A"))
    parent = define_waiting_parent(child, child_id)
    handle = await temporal.start_saga(parent)
    child_handle = await wait_until_waiting(temporal, child_id)
    await temporal.start_worker(parent)
    await child_handle.send(proceed_signal, None)
    await wait_until_waiting(temporal, handle.id)
    await handle.send(proceed_signal, None)
    await handle.result(60, wait_for_repair=True)
    events = (await temporal.fetch_history(handle.id)).events
    messages = [event.workflow_task_failed_event_attributes.failure.message for event in events]
    assert not any("in this code" in message for message in messages)


def test_local_steps_of_child_are_not_those_of_its_parent(ledger):
    local_step = ledger.define_step("A", local=True)

    @saga
    async def run_locally() -> None:
        await local_step()

    @saga
    async def start_child() -> None:
        await run_locally.run_child("child")

    @saga
    async def start_child_and_step() -> None:
        await run_locally.run_child("child")
        await local_step()

    assert not may_use_local_steps(start_child)
    assert may_use_local_steps(start_child_and_step)


async def test_resume_retries_own_incident_beside_that_of_child(temporal, ledger, child_id):
    child = define_sequence(define_flaky_step(ledger), ledger.define_step("B", before=Declined()))
    is_child_stuck = asyncio.Event()
    own_step = ledger.define_step("C", before=[is_child_stuck.wait], after=[Declined()])

    @saga
    async def run_parent() -> None:
        await sagas.pivot()
        await asyncio.gather(child.run_child(child_id), own_step())

    handle = await temporal.start_saga(run_parent)
    await wait_for_report(handle, Status.STUCK)
    is_child_stuck.set()
    await wait_for_report(handle, lambda report: len(report.incidents) == 2)
    await temporal.client.get_workflow_handle(handle.id).signal("start a workflow task")
    await terminate_workflow(temporal, handle.id)
    await handle.resume()
    await ledger.wait_for_entry("C", 2)
