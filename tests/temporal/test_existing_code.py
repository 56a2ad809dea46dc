"""`Plugin` and `transaction()` with an existing Temporal client, worker and workflows."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from temporalio.client import Client, WorkflowFailureError, WorkflowUpdateFailedError
from temporalio.converter import DataConverter
from temporalio.worker import Interceptor, Replayer, Worker

import sagas
from sagas import Plugin, RolledBack, Status, Stuck
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.temporal import existing_workflows

WORKFLOWS = [
    existing_workflows.BookingWorkflow,
    existing_workflows.ContinueAfterFailureWorkflow,
    existing_workflows.GreetingWorkflow,
    existing_workflows.BlockingWorkflow,
]


class CountingInterceptor(Interceptor):
    activity_count = 0

    def intercept_activity(self, next):
        self.activity_count += 1
        return next


@pytest.fixture
async def existing_client(address, queue):
    """A Temporal SDK client with `Plugin`, for which an SDK worker polls `queue`."""
    existing_workflows.log.clear()
    client = await Client.connect(
        address,
        plugins=[Plugin(existing_workflows.book_seat_step, existing_workflows.send_email_step)],
    )
    client.counting_interceptor = CountingInterceptor()
    with ThreadPoolExecutor(100) as executor:
        async with Worker(
            client,
            task_queue=queue,
            workflows=WORKFLOWS,
            activities=[existing_workflows.book_seat, existing_workflows.Mailer().send_email],
            activity_executor=executor,
            interceptors=[client.counting_interceptor],
        ):
            yield client


@pytest.fixture
async def start_booking(existing_client, queue):
    """A function that starts a `BookingWorkflow` and waits for its booking steps to finish.

    It returns the SDK's workflow handle and the saga handle. Each history is replayed at teardown.
    """
    workflow_handles = []

    async def start_and_wait_for_steps(*seats, should_pivot=False):
        workflow_id = str(uuid.uuid4())
        workflow_handle = await existing_client.start_workflow(
            existing_workflows.BookingWorkflow.run,
            args=[seats, should_pivot],
            id=workflow_id,
            task_queue=queue,
        )
        workflow_handles.append(workflow_handle)
        handle = sagas.attach(existing_client, workflow_id)
        await wait_for_report(
            handle,
            lambda report: (
                len([step_report for step_report in report.steps if step_report.finished_at])
                > len(seats)
            ),
        )
        return workflow_handle, handle

    yield start_and_wait_for_steps
    replayer = Replayer(
        workflows=WORKFLOWS,
        plugins=[Plugin(existing_workflows.book_seat_step, existing_workflows.send_email_step)],
    )
    for workflow_handle in workflow_handles:
        await replayer.replay_workflow(await workflow_handle.fetch_history())


async def test_plugin_preserves_existing_converter_interceptors_and_workflows(
    existing_client, queue, start_booking
):
    assert existing_client.data_converter is DataConverter.default
    workflow_handle = await existing_client.start_workflow(
        existing_workflows.GreetingWorkflow.run, "you", id=queue, task_queue=queue
    )
    assert await workflow_handle.result() == "hello you"
    assert len((await workflow_handle.fetch_history()).events) == 5
    await start_booking("a")
    assert existing_client.counting_interceptor.activity_count == 2


async def test_transaction_completes(start_booking):
    workflow_handle, handle = await start_booking("a", should_pivot=True)
    await workflow_handle.signal("finish_booking", "succeed")
    assert await workflow_handle.result() == "booked"
    assert existing_workflows.log == ["book first 5", "book a 5", "send tickets"]
    assert (await handle.report()).status is Status.COMPLETED


async def test_rejection_rolls_back_only_open_transaction(start_booking):
    _, handle = await start_booking("a", "taken")
    assert isinstance(
        (await wait_for_error(RolledBack, handle)).__cause__, existing_workflows.SeatUnavailable
    )
    assert existing_workflows.log == ["book first 5", "book a 5", "book taken 5", "release a"]


@pytest.mark.parametrize("trigger", ["body fails", "handler fails", "cancel"])
async def test_steps_called_from_handlers_are_compensated(start_booking, trigger):
    workflow_handle, handle = await start_booking("a")
    await workflow_handle.execute_update("add_seat", "b")
    with pytest.raises(WorkflowUpdateFailedError):
        await workflow_handle.execute_update("add_seat", "taken")
    await (
        workflow_handle.cancel()
        if trigger == "cancel"
        else workflow_handle.signal("finish_booking", trigger)
    )
    with pytest.raises(WorkflowFailureError):
        await workflow_handle.result()
    assert existing_workflows.log[-2:] == ["release b", "release a"]
    assert (await handle.report()).status is Status.COMPENSATED


async def test_cancel_does_not_roll_back_transaction_after_pivot(start_booking):
    workflow_handle, handle = await start_booking("a", should_pivot=True)
    await wait_for_report(handle, lambda report: report.pivoted)
    await workflow_handle.cancel()
    await workflow_handle.signal("finish_booking", "succeed")
    await wait_for_report(handle, Status.COMPLETED)
    assert existing_workflows.log[-1] == "send tickets"


async def test_stuck_transaction_is_listed_and_repaired(existing_client, start_booking):
    _, handle = await start_booking("unreleasable", "taken")
    await wait_for_error(Stuck, handle)

    async def is_listed():
        return handle.id in [
            summary.id async for summary in sagas.find(existing_client, needs_person=True)
        ]

    await wait_until(is_listed)
    existing_workflows.log.append("repaired")
    await handle.retry()
    await wait_for_error(RolledBack, handle)
    assert existing_workflows.log[-1] == "release unreleasable"


async def test_later_transaction_does_not_overwrite_compensation_failed_status(
    existing_client, queue
):
    await existing_client.execute_workflow(
        existing_workflows.ContinueAfterFailureWorkflow.run, id=queue, task_queue=queue
    )
    report = await sagas.attach(existing_client, queue).report()
    assert (report.status, [step_report.call for step_report in report.owed]) == (
        Status.COMPENSATION_FAILED,
        [1],
    )

    async def is_listed():
        return queue in [
            summary.id async for summary in sagas.find(existing_client, needs_person=True)
        ]

    await wait_until(is_listed)


async def test_recover_compensates_terminated_transaction(start_booking):
    workflow_handle, handle = await start_booking("a", "b")
    await workflow_handle.terminate()
    await handle.recover()
    assert existing_workflows.log[3:] == ["release b", "release a"]


async def test_step_call_outside_transaction_fails_without_running(existing_client, queue):
    workflow_handle = await existing_client.start_workflow(
        existing_workflows.BlockingWorkflow.run, "you", id=queue, task_queue=queue
    )
    with pytest.raises(WorkflowUpdateFailedError) as exc_info:
        await workflow_handle.execute_update("book_without_transaction")
    assert "async with transaction()" in str(exc_info.value.cause)
    assert existing_workflows.log == []


async def test_plugin_does_not_add_pollers_to_workflow_only_or_activity_only_worker(address, queue):
    client = await Client.connect(address, plugins=[Plugin()])
    workflow_worker = Worker(
        client, task_queue=queue, workflows=[existing_workflows.GreetingWorkflow]
    )
    activity_worker = Worker(
        client, task_queue=f"{queue}-2", activities=[existing_workflows.Mailer().send_email]
    )
    assert workflow_worker.config(active_config=True)["no_remote_activities"]
    assert not activity_worker.config(active_config=True)["workflows"]
    async with workflow_worker, activity_worker:
        execution = client.execute_workflow(
            existing_workflows.GreetingWorkflow.run, "you", id=queue, task_queue=queue
        )
        assert await execution == "hello you"
