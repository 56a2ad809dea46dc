"""Temporal commands that a saga issues through the SDK, without a step."""

import asyncio
import uuid
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError
from temporalio.worker import UnsandboxedWorkflowRunner

from sagas import Rejected, RolledBack, Signal, UsageError, pivot, saga, transaction
from tests.support.backends import wait_for_error, wait_for_report

TIMEOUT = timedelta(seconds=30)
proceed = Signal[None]("proceed")


@pytest.fixture
def raw_effects():
    return []


@pytest.fixture
def start_worker(temporal, raw_effects):
    """Starts a worker whose activity `apply_raw_effect` appends to `raw_effects`."""

    @activity.defn
    async def apply_raw_effect(name: str) -> None:
        raw_effects.append(name)

    async def start(*definitions, **options):
        await temporal.start_worker(*definitions, activities=[apply_raw_effect], **options)

    return start


async def execute_raw_activity(name="raw"):
    await workflow.execute_activity("apply_raw_effect", name, start_to_close_timeout=TIMEOUT)


async def issue_command(command):
    match command:
        case "activity":
            await execute_raw_activity()
        case "local activity":
            workflow.start_local_activity("apply_raw_effect", "raw", start_to_close_timeout=TIMEOUT)
        case "child workflow":
            await workflow.execute_child_workflow("Child")
        case "Nexus operation":
            nexus_client = workflow.create_nexus_client(service="billing", endpoint="billing")
            await nexus_client.execute_operation("charge", None)
        case "signal ping":
            await workflow.get_external_workflow_handle("other").signal("ping")
        case "cancellation":
            await workflow.get_external_workflow_handle("other").cancel()
        case "signal-with-start":
            await workflow.signal_with_start_workflow(
                "Child", id="other", task_queue="other", signal="ping"
            )


@pytest.mark.parametrize(
    "command",
    [
        "activity",
        "local activity",
        "child workflow",
        "Nexus operation",
        "signal ping",
        "cancellation",
        "signal-with-start",
    ],
)
async def test_raw_command_before_pivot_is_refused(
    temporal, ledger, start_worker, raw_effects, command
):
    step_a = ledger.define_step("A")

    @saga
    async def issue_before_pivot() -> None:
        await step_a()
        await issue_command(command)

    await start_worker(issue_before_pivot)
    handle = await temporal.start_saga(issue_before_pivot)
    error = await wait_for_error(RolledBack, handle)
    assert isinstance(error.__cause__, UsageError)
    assert command in str(error.__cause__)
    assert (raw_effects, ledger.applied_entries) == ([], ["A", "compensate A"])
    history = (await temporal.fetch_history(handle.id)).to_json()
    assert "_INITIATED" not in history
    assert "NEXUS_OPERATION_SCHEDULED" not in history


async def test_raw_command_after_pivot_runs_without_marker(temporal, start_worker, raw_effects):
    @saga
    async def issue_after_pivot() -> None:
        await pivot()
        await execute_raw_activity()

    await start_worker(issue_after_pivot)
    handle = await temporal.start_saga(issue_after_pivot)
    await handle.result()
    assert raw_effects == ["raw"]
    assert "MARKER_RECORDED" not in (await temporal.fetch_history(handle.id)).to_json()


async def test_each_scope_applies_its_own_policy(temporal, start_worker, raw_effects, caplog):
    @saga
    async def issue_under_each_policy() -> None:
        for policy in ("warn", "enforce", "off", "enforce"):
            with suppress(UsageError):
                async with transaction(policy=policy):
                    await execute_raw_activity(policy)

    await start_worker(issue_under_each_policy, max_cached_workflows=0)
    await temporal.run_saga(issue_under_each_policy)
    assert raw_effects == ["warn", "off"]
    assert sum("raw Temporal command" in record.getMessage() for record in caplog.records) == 1


@pytest.mark.parametrize(
    ("old_policy", "new_policy", "expected"),
    [("warn", "enforce", ["first", "second"]), ("enforce", "off", ["second"])],
)
async def test_changed_policy_does_not_change_replayed_path(
    temporal, start_worker, raw_effects, old_policy, new_policy, expected
):
    async def issue_around_wait() -> None:
        with suppress(UsageError):
            await execute_raw_activity("first")
        await proceed.wait()
        await execute_raw_activity("second")

    old_saga = saga(policy=old_policy)(issue_around_wait)
    await start_worker(old_saga)
    handle = await temporal.start_saga(old_saga)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await start_worker(saga(policy=new_policy)(issue_around_wait))
    await handle.send(proceed)
    await handle.result(timeout=30)
    assert raw_effects == expected


async def test_raw_command_is_refused_in_rollback_and_allowed_in_undo_with(
    temporal, ledger, start_worker, raw_effects
):
    step_a = ledger.define_step("A", compensation=False)

    @step_a.undo_with
    async def compensate_a(result: str | None, item: int = 0) -> None:
        await execute_raw_activity("compensation")
        workflow.start_activity("apply_raw_effect", "unawaited", start_to_close_timeout=TIMEOUT)

    @saga
    async def issue_in_finally() -> None:
        await step_a()
        try:
            await proceed.wait()
        finally:
            await execute_raw_activity("finally")

    await start_worker(issue_in_finally)
    handle = await temporal.start_saga(issue_in_finally)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert raw_effects == ["compensation", "unawaited"]


async def test_raw_command_is_refused_while_pivot_step_is_in_flight(
    temporal, ledger, start_worker, raw_effects
):
    release = asyncio.Event()
    pivot_step = ledger.define_step("P", before=release.wait, compensation=False)

    @saga
    async def issue_in_handler() -> None:
        workflow.set_update_handler("issue", execute_raw_activity)
        await pivot(pivot_step())

    await start_worker(issue_in_handler)
    handle = await temporal.start_saga(issue_in_handler)
    await ledger.wait_for_entry(">P")
    with pytest.raises(Exception, match="update failed") as exc_info:
        await temporal.client.get_workflow_handle(handle.id).execute_update("issue", "raw")
    assert exc_info.value.cause.type == "UsageError"
    release.set()
    await handle.result()
    assert raw_effects == []


async def test_signal_to_child_that_started_under_other_policy_is_refused(temporal, start_worker):
    @saga
    async def signal_child() -> None:
        async with transaction(policy="off"):
            child = await workflow.start_child_workflow("Child", task_queue="unpolled")
        await child.signal("ping")

    await start_worker(signal_child)
    error = await temporal.run_expecting_error(RolledBack, signal_child)
    assert "signal ping to a child workflow" in str(error)


@workflow.defn
class TransactionWorkflow:
    @workflow.run
    async def run(self) -> None:
        await execute_raw_activity("before")
        outside_task = asyncio.create_task(execute_raw_activity("concurrent"))
        with suppress(UsageError):
            async with transaction():
                await outside_task
                await execute_raw_activity("inside")
        await execute_raw_activity("after")
        async with transaction():
            raise Rejected("declined")


async def test_raw_command_outside_transaction_is_unaffected(
    temporal, ledger, start_worker, raw_effects
):
    await start_worker(
        ledger.define_step("A"),
        workflows=[TransactionWorkflow],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    with pytest.raises(WorkflowFailureError):
        await temporal.client.execute_workflow(
            TransactionWorkflow.run, id=str(uuid.uuid4()), task_queue=temporal.queue
        )
    assert raw_effects == ["before", "concurrent", "after"]
