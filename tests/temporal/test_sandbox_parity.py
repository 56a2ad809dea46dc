"""A saga is blocked by the calls that the SDK's sandbox refuses, wherever its code makes them."""

import asyncio
import dataclasses
import importlib
import logging
import uuid
from contextlib import suppress
from datetime import datetime

import pytest
from pydantic import BaseModel, Field
from temporalio import workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from temporalio.worker.workflow_sandbox import (
    SandboxedWorkflowRunner,
    SandboxMatcher,
    SandboxRestrictions,
)

from sagas import Plugin, Rejected, Signal, Status, saga, step
from sagas.definitions.references import find_references
from sagas.runtimes.temporal.workflow.runtime import get_current_runtime
from sagas.runtimes.temporal.workflow.sandbox.restricted_members import RestrictedMembers
from tests.support.backends import wait_for_report, wait_until
from tests.temporal.sandbox_app import calls, settings, state, steps, transactions, workflows
from tests.temporal.sandbox_app.calls import Booking, Invoice, Order, Receipt

DEFAULT_MATCHER = SandboxRestrictions.invalid_module_members_default
CUSTOM_RUNNER = SandboxedWorkflowRunner(
    dataclasses.replace(
        SandboxRestrictions.default,
        invalid_module_members=DEFAULT_MATCHER.with_child_unrestricted("time", "process_time")
        | SandboxMatcher.nested_child(
            settings.__name__.split("."), SandboxMatcher(use={"get_rate"}, access={"REGION"})
        ),
    )
)


class Shipment(BaseModel):
    """The SDK's sandbox refuses to import a module with this model."""

    sent_at: datetime = Field(default_factory=datetime.now)


async def wait_for_task_failure(client, workflow_id):
    """Return the message of the first failed workflow task, or None if the workflow completes."""
    handle = client.get_workflow_handle(workflow_id)
    async for event in handle.fetch_history_events(wait_new_event=True):
        if event.HasField("workflow_task_failed_event_attributes"):
            await handle.terminate()
            return event.workflow_task_failed_event_attributes.failure.message
    assert event.HasField("workflow_execution_completed_event_attributes"), event
    return None


async def run_until_blocked(temporal, saga, *args):
    temporal.replay_on_exit = False
    handle = await temporal.start_saga(saga, *args)
    return await wait_for_task_failure(temporal.client, handle.id)


@pytest.fixture
def timestamp_log_filter():
    def add_timestamp(record):
        record.timestamp, record.booking = datetime.now(), Booking()
        return True

    calls.logger.addFilter(add_timestamp)
    yield
    calls.logger.removeFilter(add_timestamp)


@pytest.mark.usefixtures("timestamp_log_filter")
async def test_saga_and_sdk_sandbox_refuse_the_same_calls(temporal, client, queue, ledger, caplog):
    caplog.set_level(logging.ERROR, "temporalio.worker")
    names = [*calls.RESTRICTED_CALLS, *calls.ALLOWED_CALLS]
    step_a = ledger.define_step("A")

    @saga
    async def run_case_in_saga(name: str) -> None:
        await calls.run_case(name)
        await step_a()

    await temporal.start_worker(run_case_in_saga, workflow_runner=CUSTOM_RUNNER)
    saga_errors = {
        name: await run_until_blocked(temporal, run_case_in_saga, name) for name in names
    }
    sdk_errors, sdk_queue = {}, f"{queue}-sdk"
    async with Worker(
        client,
        task_queue=sdk_queue,
        workflows=[workflows.CaseWorkflow],
        workflow_runner=CUSTOM_RUNNER,
    ):
        for name in names:
            handle = await client.start_workflow(
                "CaseWorkflow", name, id=f"{queue}-{name}", task_queue=sdk_queue
            )
            sdk_errors[name] = await wait_for_task_failure(client, handle.id)

    refused_by_sdk = {name for name in names if sdk_errors[name]}
    # The SDK's proxy of `os.environ` does not check the `in` operator.
    assert refused_by_sdk == set(calls.RESTRICTED_CALLS) - {"environ membership"}
    assert {name for name in names if saga_errors[name]} == set(calls.RESTRICTED_CALLS)
    for name, (member, _) in calls.RESTRICTED_CALLS.items():
        assert name not in refused_by_sdk or member in sdk_errors[name], name
        assert f"{member} in " in saga_errors[name], name
        assert "move the call into a step" in saga_errors[name], name
    assert ledger.applied_entries == ["A"] * len(calls.ALLOWED_CALLS)


def test_every_function_that_the_sdk_names_is_indexed():
    named_members = {
        (module, name): getattr(importlib.import_module(module), name, None)
        for module, matcher in DEFAULT_MATCHER.children.items()
        for name in matcher.use - {"*"}
        if module != "__builtins__"
    }
    members = RestrictedMembers()
    members.add_matcher(DEFAULT_MATCHER)
    members.index_modules()
    assert [path for path, fn in named_members.items() if fn and not members.find_call(fn)] == []


@pytest.mark.parametrize("is_local", [False, True])
async def test_suppressed_error_blocks_saga_before_next_effect(temporal, ledger, is_local):
    step_a = ledger.define_step("A", local=is_local)

    @saga
    async def place_order() -> None:
        with suppress(Exception):
            Order().generate_id()
        await step_a()

    temporal.replay_on_exit = False
    report = await wait_for_report(await temporal.start_saga(place_order), Status.BLOCKED)
    assert "uuid.uuid4 in tests.temporal.sandbox_app.calls.Order.generate_id" in report.cause
    assert "use sagas.uuid4()" in report.cause
    assert ledger.log == []


@pytest.mark.parametrize("is_direct", [False, True])
async def test_restricted_call_in_undo_with_blocks_saga(temporal, ledger, is_direct):
    step_a, step_b = ledger.define_step("A", compensation=False), ledger.define_step("B")

    @step_a.undo_with
    async def release_item(result: str | None, item: int = 0) -> None:
        _ = uuid.uuid4() if is_direct else Order().generate_id()
        await step_b()

    @saga
    async def place_order() -> None:
        await step_a()
        raise Rejected("sold out")

    assert "uuid.uuid4" in await run_until_blocked(temporal, place_order)
    assert ledger.applied_entries == ["A"]


async def test_restricted_call_in_nested_saga_blocks_saga(temporal, ledger):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def issue_receipt() -> None:
        await step_a()
        Shipment()

    @saga
    async def place_order() -> None:
        await issue_receipt()
        await step_b()

    error = await run_until_blocked(temporal, place_order)
    assert "datetime.datetime.now in the default_factory of Shipment.sent_at" in error
    assert ledger.applied_entries == ["A"]


async def test_restricted_call_in_signal_handler_blocks_saga(temporal, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def place_order() -> None:
        workflow.set_signal_handler("refresh", Order().generate_id)
        await step_a()
        await asyncio.sleep(3600)

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(place_order)
    await ledger.wait_for_entry("A")
    await temporal.client.get_workflow_handle(handle.id).signal("refresh")
    assert "uuid.uuid4" in await wait_for_task_failure(temporal.client, handle.id)


async def test_restricted_call_in_cleanup_does_not_prevent_eviction(temporal, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def place_order() -> None:
        try:
            await step_a()
        except asyncio.CancelledError:
            Order().generate_id()
            raise

    await temporal.start_worker(place_order, max_cached_workflows=0)
    await temporal.run_saga(place_order)
    assert ledger.remaining_effects == ["A"]


async def test_restricted_call_in_step_module_blocks_transaction(client, queue):
    async with Worker(
        client,
        task_queue=queue,
        workflows=[transactions.BookingWorkflow],
        plugins=[Plugin(steps)],
    ):
        await client.start_workflow("BookingWorkflow", id=queue, task_queue=queue)
        assert "uuid.uuid4" in await wait_for_task_failure(client, queue)
    assert steps.checked_ids == []


async def test_input_that_omits_generated_field_blocks_saga(temporal, queue, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def book_room(booking: Booking) -> None:
        await step_a()

    await temporal.start_worker(book_room)
    await temporal.client.start_workflow("book_room", {"room": 2}, id=queue, task_queue=queue)
    assert "an argument or a result omits" in await wait_for_task_failure(temporal.client, queue)
    assert ledger.log == []


@pytest.mark.parametrize("is_local", [False, True])
async def test_steps_and_callers_may_generate_values(temporal, is_local):
    @step(read_only=True, local=is_local)
    async def create_booking() -> Booking:
        return Booking(id=Order().generate_id())

    @step(read_only=True, local=is_local)
    def create_receipt() -> Receipt:
        return Receipt()

    @saga
    async def book_room(booking: Booking, receipt: Receipt) -> int:
        await create_booking()
        return len(Invoice(receipts=[receipt, await create_receipt()]).receipts)

    assert await temporal.run_saga(book_room, Booking(), Receipt()) == 2


@pytest.mark.parametrize(
    "runner",
    [
        UnsandboxedWorkflowRunner(),
        SandboxedWorkflowRunner(
            SandboxRestrictions.default.with_passthrough_modules(calls.__name__)
        ),
    ],
    ids=["unsandboxed", "passthrough"],
)
async def test_history_recorded_without_checks_continues(temporal, ledger, runner):
    step_a, step_b = ledger.define_steps("AB")
    approval = Signal[None]("approval")

    @saga
    async def place_order() -> None:
        Order().generate_id(), Receipt()
        await step_a()
        await approval.wait()
        await step_b()

    await temporal.start_worker(place_order, workflow_runner=runner, max_cached_workflows=0)
    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.steps and report.steps[0].finished_at)
    await temporal.start_worker(place_order)
    await temporal.client.get_workflow_handle(handle.id).signal("approval")
    await wait_until(lambda: ledger.applied_entries == ["A", "B"])


async def test_format_1_run_is_not_checked(temporal):
    @saga
    async def place_order() -> None:
        get_current_runtime().is_format_1 = True
        Order().generate_id()

    await temporal.run_saga(place_order)


async def test_each_run_has_its_own_module_state(temporal, client, queue):
    @step(read_only=True)
    async def mutate_in_step() -> None:
        state.Cart().load_rates()
        await workflows.mutate_state()

    @saga
    async def mutate_in_saga() -> list[int]:
        await mutate_in_step()
        assert state.Cart().get_rate() == 2
        return await workflows.mutate_state()

    async with Worker(client, task_queue=f"{queue}-sdk", workflows=[workflows.StateWorkflow]):
        expected = await client.execute_workflow(
            "StateWorkflow", id=queue, task_queue=f"{queue}-sdk"
        )
    assert expected == [11, 12, 13, 13, 4]
    assert [await temporal.run_saga(mutate_in_saga) for _ in range(2)] == [expected] * 2
    assert (state.line_count, len(state.labels)) == (26, 6)


def test_find_references_finds_signals_in_containers():
    signals = [Signal[int](name) for name in "abcd"]
    containers = {"a": signals[0], "b": [(signals[1],)], signals[2]: 1}, [signals[3]]
    references = find_references(lambda: containers)
    assert {value for value in references if isinstance(value, Signal)} == set(signals)
