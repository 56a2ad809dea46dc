"""Compensation stacks that outlive their run: retention, listing, codecs and large values."""

import asyncio
from dataclasses import replace

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec, WithSerializationContext

import sagas
from sagas import Conflict, NotFound, Refused, RolledBack, Status, Stuck, pivot, saga, step
from sagas.client.dev_server import start_dev_server
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.workflow.task_budget import TaskBudget
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.converters import MergingCodec, create_storage_converter
from tests.support.ledger import Declined, define_sequence
from tests.temporal.test_children import (
    define_flaky_step,
    define_waiting_parent,
    wait_until_waiting,
)
from tests.temporal.test_recovery import (
    proceed_signal,
    terminate_workflow,
    wait_for_listed_statuses,
)

tenant = sagas.ContextVar[str]("saved_stack_tenant")


@pytest.fixture(scope="module")
async def deleting_client():
    """A server deletes a run only after it has checkpointed its close, by default every 30 s."""
    intervals = [
        f"history.{queue}ProcessorUpdateAckInterval" for queue in ("transfer", "visibility")
    ]
    server = await start_dev_server(settings=dict.fromkeys(intervals, '"200ms"'))
    yield await sagas.connect(server.client.service_client.config.target_host)
    await server.shutdown()


@pytest.fixture
async def temporal(deleting_client, queue):
    async with TemporalBackend(deleting_client, queue) as backend:
        yield backend


async def delete_run(temporal, workflow_id, run_id=""):
    """Delete a closed run, as retention does."""
    client = temporal.client
    execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
    await client.workflow_service.delete_workflow_execution(
        DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
    )

    async def is_deleted():
        return await describe_workflow(client, workflow_id, run_id or None) is None

    await wait_until(is_deleted)


async def test_stuck_child_without_history_is_repaired_under_its_id(temporal, ledger, child_id):
    child = define_sequence(*[define_flaky_step(ledger)] * 14)
    handle = await temporal.start_saga(define_waiting_parent(child, child_id))
    await wait_until_waiting(temporal, handle.id)
    await delete_run(temporal, child_id)
    await handle.cancel()
    await wait_for_error(Stuck, handle)
    child_handle = sagas.attach(temporal.client, child_id)
    await wait_for_listed_statuses(temporal, child_handle, [Status.STUCK], needs_person=True)
    await wait_for_report(child_handle, lambda report: report.incidents and report.owed)
    await child_handle.retry()
    await wait_for_error(RolledBack, handle)
    assert ledger.log.count("compensate A") == 14 and not ledger.effects


async def test_chain_is_recovered_after_its_first_run_was_deleted(temporal, ledger, monkeypatch):
    monkeypatch.setattr("sagas.engine.limits.MAX_CARRIED_STACK_BYTES", 1_500)
    apply_effect = ledger.define_step("A")

    @saga
    async def run_twice(is_first: bool) -> None:
        for item in range(5):
            await apply_effect(item)
        if is_first:
            await sagas.continue_as_new(False)
        await proceed_signal.wait()

    handle = await temporal.start_saga(run_twice, True)
    await wait_until_waiting(temporal, handle.id)
    description = await temporal.client.get_workflow_handle(handle.id).describe()
    await delete_run(temporal, handle.id, description.raw_info.first_run_id)
    await temporal.start_saga(run_twice, True, id=handle.id)
    with pytest.raises(Conflict):
        await temporal.start_saga(run_twice, False, id=handle.id)
    await terminate_workflow(temporal, handle.id)
    assert (await handle.recover()).status is Status.COMPENSATED
    assert ledger.get_keys("compensate A") == ledger.get_keys("A")[::-1] and not ledger.effects


async def test_compensation_outlives_history_but_cannot_start_without_it(temporal, ledger):
    temporal.replay_on_exit = False
    order_saga = define_sequence(define_flaky_step(ledger))
    stuck, expired = [await temporal.start_saga(order_saga) for _ in range(2)]
    await asyncio.gather(stuck.result(), expired.result())
    with pytest.raises(Stuck):
        await stuck.compensate()
    await asyncio.gather(*(delete_run(temporal, handle.id) for handle in (stuck, expired)))
    with pytest.raises(NotFound, match="retention"):
        await expired.compensate()
    await wait_for_listed_statuses(temporal, stuck, [Status.STUCK], needs_person=True)
    await stuck.retry()
    await ledger.wait_for_entry("compensate A")
    assert len(ledger.effects) == 1


async def test_page_closes_after_its_saga(temporal, ledger, child_id, monkeypatch):
    monkeypatch.setattr("sagas.runtimes.temporal.workflow.stack_page.FIRST_CHECK_DELAY", 0.1)
    monkeypatch.setattr("sagas.runtimes.temporal.workflow.stack_page._MAX_CHECK_DELAY", 0.5)
    monkeypatch.setattr("sagas.engine.limits.MAX_CHILD_STACK_BYTES", 700)
    child = define_sequence(*ledger.define_steps("ABC"))
    handle = await temporal.start_saga(define_waiting_parent(child, child_id))
    await wait_until_waiting(temporal, handle.id)
    (page_id,) = [
        event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id
        for event in (await temporal.fetch_history(child_id)).events
        if event.HasField("child_workflow_execution_started_event_attributes")
    ]

    async def has_checked_twice():
        events = (await temporal.fetch_history(page_id)).events
        return sum(event.HasField("timer_started_event_attributes") for event in events) > 2

    await wait_until(has_checked_twice)
    await handle.send(proceed_signal)
    await temporal.client.get_workflow_handle(page_id).result()
    assert (await handle.compensate()).status is Status.COMPENSATED and not ledger.effects


async def test_refused_saga_stays_completed_until_compensation_is_deployed(temporal, ledger):
    reserve, refund = ledger.define_step("A"), ledger.define_step("refund", compensation=False)

    @saga
    async def place_order() -> str:
        result = await reserve()
        await pivot()
        return result

    handle = await temporal.start_saga(place_order)
    await handle.result()
    with pytest.raises(Refused):
        await handle.compensate()
    await wait_for_listed_statuses(temporal, handle, [Status.COMPLETED])

    @place_order.compensation
    async def cancel_order(result: str) -> None:
        await refund()

    vars(place_order).pop("references")
    await temporal.start_worker(place_order)
    assert (await handle.compensate()).status is Status.COMPENSATED
    assert ledger.applied_entries == ["A", "refund"]
    await wait_for_listed_statuses(temporal, handle, [Status.COMPENSATED])
    await wait_for_listed_statuses(temporal, handle, [], status=Status.COMPLETED)
    await wait_for_error(RolledBack, await temporal.start_saga(place_order, id=handle.id))


class WorkflowKeyCodec(PayloadCodec, WithSerializationContext):
    """Decodes a payload only in the context of the workflow that it was encoded for."""

    def __init__(self, workflow_id=""):
        self._key = workflow_id.encode()

    def with_context(self, context):
        return WorkflowKeyCodec(context.workflow_id or "")

    async def encode(self, payloads):
        metadata = {"encoding": b"binary/keyed", "key": self._key}
        return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        assert {payload.metadata["key"] for payload in payloads} <= {self._key}
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


@pytest.mark.parametrize("variant", ["plain", "keyed", "merging", "storage"])
async def test_values_and_context_reach_compensations_of_child_chain(
    address, queue, child_id, tmp_path, variant
):
    converter = {
        "plain": pydantic_data_converter,
        "keyed": replace(pydantic_data_converter, payload_codec=WorkflowKeyCodec()),
        "merging": replace(pydantic_data_converter, payload_codec=MergingCodec()),
        "storage": create_storage_converter(tmp_path),
    }[variant]
    # Its JSON has 1.2 MB, which would double as a string in other JSON.
    text, compensated = '"\\' * 300_000, []

    @step(settle=0)
    async def store_text(is_large: bool) -> str:
        return text if is_large else "secret"

    @store_text.compensation(retry=sagas.Retry(attempts=1))
    async def delete_text(result: str | None, is_large: bool) -> None:
        compensated.append((result == (text if is_large else "secret"), tenant.get()))
        if len(compensated) == 1:
            raise OSError("secret")

    @saga
    async def store_twice(is_first: bool) -> str:
        await store_text(is_first)
        if is_first:
            await sagas.continue_as_new(False)
        await proceed_signal.wait()
        return text

    @saga
    async def run_parent() -> None:
        if await store_twice.run_child(child_id, True) == text:
            raise Declined

    client = await sagas.connect(address, data_converter=converter)
    async with TemporalBackend(client, queue) as temporal:
        with tenant.set("acme"):
            handle = await temporal.start_saga(run_parent)
        child_handle = await wait_until_waiting(temporal, child_id)
        # A resumed parent reads the result from the history of its child.
        await terminate_workflow(temporal, handle.id)
        await child_handle.send(proceed_signal)
        await child_handle.result()
        await handle.resume()
        await wait_for_error(Stuck, handle)
        await handle.retry()
        assert isinstance((await wait_for_error(RolledBack, handle)).__cause__, Declined)
        assert compensated == [(True, "acme")] * 3
        if converter.payload_codec:
            for saga_id in (handle.id, child_id):
                events = (await temporal.fetch_history(saga_id)).events
                assert not any(b"secret" in event.SerializeToString() for event in events)


async def test_continue_as_new_that_cannot_carry_its_input_rolls_back(backend, ledger):
    apply_effect = ledger.define_step("A")

    @saga
    async def import_text(text: str) -> None:
        await apply_effect()
        await sagas.continue_as_new("")

    @import_text.compensation
    async def delete_text(result: None, text: str) -> None: ...

    error = await backend.run_expecting_error(RolledBack, import_text, '"' * 600_000)
    assert "too large" in str(error) and not ledger.effects


async def test_report_has_values_of_steps_from_earlier_run(temporal, ledger):
    apply_effect = ledger.define_step("A")

    @saga
    async def count_down(count: int) -> None:
        await apply_effect(count)
        if count:
            await sagas.continue_as_new(count - 1)

    handle = await temporal.start_saga(count_down, 1)
    await handle.result()
    steps = (await handle.report(include_values=True)).steps
    assert [(step.args, step.result) for step in steps] == [([1], "A result"), ([0], "A result")]


async def test_cancel_between_close_and_next_run_rolls_back(temporal, ledger, monkeypatch):
    """A large input defers the next run to a later workflow task. Here a cancellation ends that."""
    apply_effect, waiting_runs = ledger.define_step("A"), []

    async def wait_after_close(self, values):
        if any(b"sagas.continued" in value for value in values):
            waiting_runs.append(workflow.info().run_id)
            await workflow.wait_condition(lambda: False)

    monkeypatch.setattr(TaskBudget, "reserve_closing_command", wait_after_close)

    @saga
    async def continue_once(is_first: bool) -> None:
        await apply_effect()
        if is_first:
            await sagas.continue_as_new(False)

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(continue_once, True)
    await wait_until(lambda: waiting_runs)
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "compensate A"]
