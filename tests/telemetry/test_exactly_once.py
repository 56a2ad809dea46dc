"""Each saga is counted once, and has its root span, whatever happens to its workflow tasks."""

import asyncio
import threading

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from sagas import Signal, Status, pivot, saga
from sagas.telemetry import observer, span_flusher
from tests.support.backends import wait_for_report, wait_until

proceed = Signal[int]("proceed")


async def collect_saga_counts(telemetry):
    totals = await telemetry.collect_totals()
    return {name.removeprefix("sagas."): n for name, n in totals.items() if "step" not in name}


@pytest.mark.parametrize("local", [False, True])
async def test_failed_workflow_task_is_not_counted_by_two_workers(
    telemetry, temporal, ledger, local
):
    step_a = ledger.define_step("A")

    @saga(local=local)
    async def place_order() -> None:
        if local:
            await step_a()
        await pivot()
        raise KeyError("a bug")

    @saga(name="place_order", local=local)
    async def place_order_fixed() -> None:
        if local:
            await step_a()
        await pivot()

    temporal.replay_on_exit = False
    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, Status.BLOCKED)
    await temporal.stop_worker()
    observer._get_export_token.cache_clear()  # As in another process.
    await temporal.start_worker(place_order_fixed)
    await handle.result(wait_for_repair=True)

    assert await collect_saga_counts(telemetry) == {"started": 1, "completed": 1, "duration": 1}


async def test_saga_that_continues_as_new_is_counted_once(telemetry, temporal):
    @saga
    async def bill_monthly(month: int) -> None:
        if month < 3:
            workflow.continue_as_new(month + 1)

    await temporal.run_saga(bill_monthly, 1)

    assert await collect_saga_counts(telemetry) == {"started": 1, "completed": 1, "duration": 1}


async def test_reset_to_first_task_is_not_counted_as_a_start(telemetry, temporal):
    @saga
    async def place_order() -> None:
        await proceed.wait()

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)
    events = (await temporal.fetch_history(handle.id)).events
    completed = next(e for e in events if e.HasField("workflow_task_completed_event_attributes"))
    await temporal.client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=completed.event_id,
            request_id=handle.id,
        )
    )
    await handle.send(proceed, 1)
    await handle.result()

    assert await collect_saga_counts(telemetry) == {"started": 1, "completed": 1, "duration": 1}


async def test_first_workflow_task_completes_after_root_span_is_exported(
    telemetry_factory, temporal, ledger
):
    """The waiter releases the flush, so a task that does not wait runs step A before it."""
    step_a, entries_at_flush = ledger.define_step("A"), []

    class RecordingProcessor(SpanProcessor):
        def force_flush(self, timeout_millis=0):
            is_waiting.wait()
            entries_at_flush.append(list(ledger.applied_entries))
            return True

    class ObservedEvent(threading.Event):
        def wait(self, timeout=None):
            is_waiting.set()
            return super().wait()

    @saga
    async def place_order() -> None:
        await step_a()

    is_waiting, provider = threading.Event(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(RecordingProcessor())
    span_flusher.get_span_flusher(provider)._next_flush = ObservedEvent()
    handle = await temporal.start_saga(place_order, serve=False)  # The caller is not traced.
    telemetry = telemetry_factory(provider)
    await temporal.start_worker(place_order)
    await handle.result()

    assert entries_at_flush == [[]]
    assert len(telemetry.find_spans("saga place_order")) == 1


async def test_only_one_caller_waits_for_a_slow_collector(monkeypatch):
    release = threading.Event()

    class SlowProvider:
        def force_flush(self):
            release.wait()

    flusher = span_flusher.SpanFlusher(SlowProvider())
    monkeypatch.setattr(span_flusher, "FLUSH_TIMEOUT_SECONDS", 0.01)
    flusher.request_flush()()
    monkeypatch.setattr(span_flusher, "FLUSH_TIMEOUT_SECONDS", 600)
    wait_task = asyncio.create_task(asyncio.to_thread(flusher.request_flush()))
    try:
        await wait_until(wait_task.done)
    finally:
        release.set()
