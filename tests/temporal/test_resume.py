"""`resume` continues a closed saga, under the same keys, and repeats no finished step."""

import asyncio
import uuid
from datetime import datetime, timedelta

import pytest
from temporalio import workflow
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest
from temporalio.worker import UnsandboxedWorkflowRunner

import sagas
from sagas import Failed, Refused, RolledBack, Status, Stuck, pivot, saga, savepoint
from sagas.client.start import start_listed_workflow
from sagas.runtimes.temporal.exits import resume
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever, define_sequence
from tests.temporal.test_recovery import (
    define_waiting_saga,
    proceed_signal,
    start_and_terminate_saga,
    terminate_workflow,
    wait_for_listed_statuses,
)


@pytest.fixture(autouse=True)
def skip_orphan_wait(monkeypatch):
    """The orphaned attempts of these tests block forever, with no further side effect."""
    monkeypatch.setattr(resume, "MIN_ORPHAN_TIMEOUT", 0)


def get_actions(report):
    return [repair.action for repair in report.repairs]


async def terminate_at(temporal, handle, ledger, entry):
    await ledger.wait_for_entry(entry)
    await terminate_workflow(temporal, handle.id)


@pytest.mark.parametrize("is_local", [False, True])
async def test_resumed_saga_repeats_no_step_and_receives_signals(temporal, ledger, is_local):
    order_saga = define_waiting_saga(*ledger.define_steps("AB"), local=is_local)
    handle = await start_and_terminate_saga(temporal, order_saga)
    reports = await asyncio.gather(*(handle.resume(reason="a mistake") for _ in range(3)))
    assert all(report.status.is_open for report in reports)
    await wait_for_listed_statuses(temporal, handle, [], needs_person=True)
    await handle.send(proceed_signal)
    await handle.result()
    assert ledger.log == [">A", "A", ">B", "B"]
    report = await handle.resume()
    (repair,) = report.repairs
    assert (repair.action, repair.reason, "@" in repair.by) == ("resume", "a mistake", True)
    assert [step.state for step in report.steps] == ["DONE", "DONE"]


async def test_local_steps_after_a_signal_are_not_repeated_and_can_be_recovered(temporal, ledger):
    step_a, step_b = ledger.define_steps("AB")

    @saga(local=True)
    async def place_order() -> None:
        await proceed_signal.wait()
        await step_a()
        await step_b()
        await proceed_signal.wait()

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await handle.send(proceed_signal)
    for _ in range(2):
        await wait_for_report(handle, lambda report: len(report.steps) == 2 and report.waiting_for)
        await terminate_workflow(temporal, handle.id)
        await handle.resume()
    await wait_for_report(handle, lambda report: len(report.steps) == 2 and report.waiting_for)
    await terminate_workflow(temporal, handle.id)
    assert get_actions(await handle.recover()) == ["resume", "resume", "recover"]
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.compensation_results == {"A": "A result", "B": "B result"}


async def test_step_in_flight_after_a_signal_keeps_its_unknown_outcome(temporal, ledger):
    step_a = ledger.define_step("A", after=[block_forever], before=[None, Declined()])

    @saga
    async def place_order() -> None:
        await proceed_signal.wait()
        await step_a()

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await handle.send(proceed_signal)
    await terminate_at(temporal, handle, ledger, "A")
    await handle.resume()
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_resume_waits_for_the_orphaned_attempt_of_the_pivot_step(
    temporal, ledger, monkeypatch
):
    monkeypatch.setattr(resume, "MIN_ORPHAN_TIMEOUT", 1)
    step_a, step_b = ledger.define_steps("AB")
    pivot_step = ledger.define_step("P", after=[block_forever])

    @saga
    async def place_order() -> None:
        await step_a()
        await pivot(pivot_step())
        await step_b()

    handle = await temporal.start_saga(place_order)
    await terminate_at(temporal, handle, ledger, "P")
    closed_at = (await handle.report()).closed_at
    with monkeypatch.context() as patch, pytest.raises(Refused, match="may be running until"):
        patch.setattr(resume, "MIN_ORPHAN_TIMEOUT", 3600)
        await handle.resume()
    await handle.resume()
    await handle.result()
    assert (await handle.report()).repairs[0].at - closed_at >= timedelta(seconds=0.99)
    assert ledger.applied_entries == ["A", "P", "P", "B"]
    assert len(set(ledger.get_keys("P"))) == 1


async def test_step_that_completed_during_a_workflow_task_is_not_repeated(temporal, ledger):
    """The server buffers the completion, so no workflow task follows it in the history."""
    released = asyncio.Event()
    step_a, step_b = ledger.define_step("A", after=released.wait), ledger.define_step("B")
    handle = await temporal.start_saga(define_sequence(step_a, step_b), serve=False)
    activities = sagas.Worker(temporal.client, step_a, task_queue=temporal.queue)
    await temporal.start_worker(define_sequence(step_a, step_b), no_remote_activities=True)
    await wait_for_report(handle, lambda report: report.steps)
    await temporal.stop_worker()
    raw_handle = temporal.client.get_workflow_handle(handle.id)
    async with activities:
        await raw_handle.signal("wake")
        await poll_workflow_task(temporal)
        released.set()

        async def has_no_pending_activity():
            return not (await raw_handle.describe()).raw_description.pending_activities

        await wait_until(has_no_pending_activity)
    await terminate_workflow(temporal, handle.id)
    await handle.resume()
    await temporal.start_worker(define_sequence(step_a, step_b))
    assert await handle.result() == ["A result", "B result"]
    assert ledger.log == [">A", "A", ">B", "B"]


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("previous", ["start", "step", "signal"])
async def test_step_in_flight_keeps_its_time_and_uuid(
    temporal, ledger, previous, is_local, monkeypatch
):
    monkeypatch.setattr(resume, "_wait_for_orphans", lambda *_: asyncio.sleep(0))
    step_a, received = ledger.define_step("A"), []

    @sagas.step
    async def create_shipment(shipment_id: uuid.UUID, created_at: datetime) -> None:
        received.append((shipment_id, created_at, sagas.current().key))
        if len(received) < 3:
            await block_forever()

    @saga(local=is_local)
    async def place_order() -> tuple[uuid.UUID, datetime]:
        if previous == "step":
            await step_a()
        elif previous == "signal":
            await proceed_signal.wait()
        values = sagas.uuid4(), sagas.now()
        await pivot(create_shipment(*values))
        assert sagas.uuid4() != values[0] and sagas.now() > values[1]
        return values

    handle = await temporal.start_saga(place_order)
    if previous == "signal":
        await wait_for_report(handle, lambda report: report.waiting_for)
        await handle.send(proceed_signal)
    for count in (1, 2):
        await wait_until(lambda count=count: len(received) >= count)
        await terminate_workflow(temporal, handle.id)
        await handle.resume()
    assert await handle.result() == received[0][:2]
    assert len(set(received)) == 1


async def poll_workflow_task(temporal):
    """Start the next workflow task as a worker that never completes it. Return its token."""
    request = PollWorkflowTaskQueueRequest(
        namespace=temporal.client.namespace, task_queue={"name": temporal.queue}
    )
    while True:
        task = await temporal.client.workflow_service.poll_workflow_task_queue(request)
        if task.task_token:
            return task.task_token


@pytest.mark.parametrize("when_stuck", ["wait", "fail"])
@pytest.mark.parametrize("error", [OSError(), Declined()], ids=["failure", "rejection"])
async def test_failed_saga_retries_its_step_under_the_same_key(temporal, ledger, when_stuck, error):
    step_a, step_c = ledger.define_steps("AC")
    step_b = ledger.define_step("B", before=[error, error])

    @saga(when_stuck=when_stuck, roll_forward=ONE_ATTEMPT)
    async def place_order() -> None:
        await pivot(step_a())
        await step_b()
        await step_c()

    handle = await temporal.start_saga(place_order)
    for _ in range(2):
        if when_stuck == "wait":
            await wait_for_error(Stuck, handle)
            await handle.abandon()
        assert (await wait_for_error(Failed, handle)).report.status is Status.FAILED
        assert not (await handle.resume()).incidents or ledger.log.count(">B") == 2
    await handle.result()
    assert ledger.log == [">A", "A", ">B", ">B", ">B", "B", ">C", "C"]
    assert len(set(ledger.get_keys("B"))) == 1
    expected = ["abandon", "resume"] if when_stuck == "wait" else ["resume"]
    assert get_actions(await handle.report()) == expected * 2
    await wait_for_listed_statuses(temporal, handle, [Status.COMPLETED])


@pytest.mark.parametrize(
    "options",
    [{}, {"when_stuck": "fail"}, {"when_stuck": "fail", "keep_compensating": True}],
    ids=["abandon", "fail", "keep_compensating"],
)
async def test_failed_rollback_continues(temporal, ledger, options):
    step_b = ledger.define_step(
        "B", compensation=[OSError()], compensation_options={"retry": ONE_ATTEMPT}
    )
    step_a, step_c = ledger.define_steps("AC")
    steps = step_a, step_b, step_c, ledger.define_step("D", before=[Declined()])
    handle = await temporal.start_saga(define_sequence(*steps, **options))
    if not options:
        await wait_for_error(Stuck, handle)
        await handle.abandon()
    await wait_for_error(Failed, handle)
    await handle.resume()
    error = await wait_for_error(RolledBack, handle)
    assert isinstance(error.__cause__, Declined)
    assert sorted(ledger.applied_entries[3:]) == ["compensate A", "compensate B", "compensate C"]
    assert [step.state for step in error.report.steps] == [*["UNDONE"] * 3, "REJECTED"]


async def test_parallel_incidents_of_a_terminated_saga_are_retried(temporal, ledger):
    steps = [ledger.define_step(name, before=[OSError()]) for name in "ABC"]

    @saga(roll_forward=ONE_ATTEMPT)
    async def place_order() -> list[str]:
        await pivot()
        return await asyncio.gather(*(next_step() for next_step in steps))

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: len(report.incidents) == 3)
    await handle.resolve("manual", call="A")
    await terminate_workflow(temporal, handle.id)
    await handle.resume()
    assert await handle.result() == ["manual", "B result", "C result"]
    assert sorted(ledger.applied_entries) == ["B", "C"]
    assert sorted(get_actions(await handle.report())) == ["resolve", "resume"]


async def test_rejection_of_the_pivot_step_before_the_termination_rolls_back(temporal, ledger):
    """No workflow task has seen the rejection, so the closed run's outcome is unknown."""
    pivot_step = ledger.define_step("P", before=Declined())

    @saga
    async def place_order() -> None:
        await pivot(pivot_step())

    await temporal.start_worker(place_order, no_remote_activities=True)
    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.undecided)
    await temporal.stop_worker()
    async with sagas.Worker(temporal.client, pivot_step, task_queue=temporal.queue):
        await wait_for_report(handle, lambda report: report.steps[0].error)
    await terminate_workflow(temporal, handle.id)
    await handle.resume()
    await temporal.start_worker(place_order)
    await wait_for_error(RolledBack, handle)
    assert ledger.log == [">P"]


async def test_failed_recovery_continues(temporal, ledger):
    step_b = ledger.define_step(
        "B", compensation=[OSError()], compensation_options={"retry": ONE_ATTEMPT}
    )
    step_a, step_c = ledger.define_steps("AC")
    order_saga = define_waiting_saga(step_a, step_b, step_c, when_stuck="fail")
    handle = await start_and_terminate_saga(temporal, order_saga)
    with pytest.raises(Failed):
        await handle.recover()
    await handle.resume()
    assert get_actions((await wait_for_error(RolledBack, handle)).report) == ["recover", "resume"]
    assert ledger.applied_entries[3:] == ["compensate C", "compensate B", "compensate A"]
    await wait_for_listed_statuses(temporal, handle, [Status.COMPENSATED])


async def test_savepoint_compensation_does_not_roll_back_resumed_saga(temporal, ledger):
    step_a, step_d = ledger.define_steps("AD")
    step_b = ledger.define_step("B", compensation=[block_forever])
    step_c = ledger.define_step("C", before=[Declined()])

    @saga(local=True)
    async def place_order() -> None:
        await step_a()
        try:
            async with savepoint():
                await step_b()
                await step_c()
        except Declined:
            await step_d()

    handle = await temporal.start_saga(place_order)
    await terminate_at(temporal, handle, ledger, ">compensate B")
    await handle.resume()
    await handle.result()
    assert (ledger.applied_entries, ledger.log.count(">C")) == (["A", "B", "compensate B", "D"], 1)


async def test_body_that_rejects_after_its_pivot_fails_again_until_it_is_fixed(temporal, ledger):
    step_a, step_b = ledger.define_steps("AB")

    def define_saga(is_fixed):
        @saga
        async def place_order() -> None:
            await pivot(step_a())
            if not is_fixed:
                raise Declined
            await step_b()

        return place_order

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(define_saga(is_fixed=False))
    await wait_for_error(Failed, handle)
    await handle.resume()
    await wait_for_error(Failed, handle)
    await temporal.start_worker(define_saga(is_fixed=True))
    await handle.resume()
    await handle.result()
    assert ledger.applied_entries == ["A", "B"]


@pytest.mark.parametrize("is_pivot_step", [False, True])
async def test_expired_deadline_accounts_for_the_step_in_flight(temporal, ledger, is_pivot_step):
    step_a, step_b = ledger.define_step("A", after=[block_forever]), ledger.define_step("B")

    def define_saga(deadline):
        @saga(deadline=deadline)
        async def place_order() -> None:
            await (pivot(step_a()) if is_pivot_step else step_a())
            await step_b()

        return place_order

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(define_saga(deadline=3600))
    await terminate_at(temporal, handle, ledger, "A")
    await temporal.start_worker(define_saga(deadline=0.001))
    await handle.resume()
    if is_pivot_step:
        await handle.result()
    else:
        assert (await wait_for_error(RolledBack, handle)).report.status is Status.EXPIRED
    assert ledger.remaining_effects == (["A", "B"] if is_pivot_step else [])


async def test_lost_local_steps_run_again_without_an_incident(temporal, ledger):
    steps = ledger.define_step("A"), ledger.define_step("B")
    handle = await temporal.start_saga(define_sequence(*steps, local=True), serve=False)
    await poll_workflow_task(temporal)
    await terminate_workflow(temporal, handle.id)
    await handle.resume()
    await temporal.start_worker(define_sequence(*steps, local=True))
    await handle.result()
    assert ledger.remaining_effects == ["A", "B"]


async def test_rejection_after_lost_local_steps_is_not_reported_as_a_rollback(temporal, ledger):
    steps = ledger.define_step("A"), ledger.define_step("B", before=Declined())
    handle = await temporal.start_saga(define_sequence(*steps, local=True), serve=False)
    await poll_workflow_task(temporal)
    await terminate_workflow(temporal, handle.id)
    await handle.resume()
    await temporal.start_worker(define_sequence(*steps, local=True))
    assert "lost" in str(await wait_for_error(Stuck, handle))


async def test_workflow_that_timed_out_gets_its_timeout_again(temporal, ledger):
    order_saga, saga_id = define_sequence(*ledger.define_steps("AB")), f"saga-{uuid.uuid4()}"
    options = {"id": saga_id, "task_queue": temporal.queue, "run_timeout": timedelta(seconds=2)}
    await start_listed_workflow(temporal.client, order_saga.name, order_saga.name, **options)
    handle = order_saga.handle(temporal.client, saga_id)
    await wait_for_report(handle, Status.INTERRUPTED)
    await temporal.start_worker(order_saga)

    async def has_completed():
        """The new run also times out if the machine pauses."""
        report = await handle.report()
        if report.status is Status.INTERRUPTED:
            await handle.resume()
        return report.status is Status.COMPLETED

    await wait_until(has_completed)
    assert ledger.remaining_effects == ["A", "B"]


transaction_steps = []


@workflow.defn
class TwoTransactions:
    @workflow.run
    async def run(self) -> None:
        for next_step in transaction_steps:
            async with sagas.transaction(when_stuck="fail", roll_forward=ONE_ATTEMPT):
                await pivot()
                await next_step()


@pytest.mark.parametrize("fault", [block_forever, OSError()], ids=["terminated", "failed"])
async def test_second_transaction_continues(temporal, ledger, fault):
    transaction_steps[:] = ledger.define_step("A"), ledger.define_step("B", after=[fault])
    await temporal.start_worker(
        *transaction_steps, workflows=[TwoTransactions], workflow_runner=UnsandboxedWorkflowRunner()
    )
    raw_handle = await temporal.client.start_workflow(
        TwoTransactions.run, id=f"saga-{uuid.uuid4()}", task_queue=temporal.queue
    )
    handle = sagas.attach(temporal.client, raw_handle.id)
    if fault is block_forever:
        await terminate_at(temporal, handle, ledger, "B")
    await wait_for_error(Failed, handle)
    await handle.resume()
    await handle.result()
    assert (ledger.applied_entries, ledger.remaining_effects) == (["A", "B", "B"], ["A", "B"])


async def test_resume_is_refused_for_other_statuses(backend, ledger):
    handle = await backend.start_saga(define_sequence(ledger.define_step("A")))
    await handle.result()
    with pytest.raises(Refused, match="resume requires"):
        await handle.resume()
