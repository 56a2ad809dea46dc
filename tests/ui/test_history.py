"""The summaries, details and history events that the Temporal UI displays, read via the client."""

from base64 import b64decode, b64encode

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.converter import PayloadCodec

import sagas
from sagas import RolledBack, Signal, Stuck, pivot, saga
from sagas.engine.events import CallEnded, CallStarted, SagaOpened
from sagas.engine.report_builder import build_report
from sagas.runtimes.temporal.ui.details import render_details
from sagas.runtimes.temporal.workflow.details_interceptor import METADATA_QUERY
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report
from tests.support.ledger import ONE_ATTEMPT, Declined

approval_signal = Signal[bool]("approval")


class Base64Codec(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(
                metadata={"encoding": b"binary/base64"}, data=b64encode(payload.SerializeToString())
            )
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(b64decode(payload.data)) for payload in payloads]


async def query_current_details(backend, handle):
    workflow_handle = backend.client.get_workflow_handle(handle.id)
    return (
        await workflow_handle.query(METADATA_QUERY, result_type=WorkflowMetadata)
    ).current_details


async def fetch_event_types(backend, handle):
    events = (await backend.fetch_history(handle.id)).events
    return [event.WhichOneof("attributes").removesuffix("_event_attributes") for event in events]


async def test_details_name_child_and_do_not_call_continued_run_completed(temporal, ledger):
    step_a = ledger.define_step("A")
    child_id = f"{temporal.queue}-child"

    @saga
    async def reserve_stock() -> None:
        await step_a()

    @saga
    async def place_order(is_first_run: bool) -> None:
        if is_first_run:
            await reserve_stock.run_child(child_id)
            await sagas.continue_as_new(False)
        await approval_signal.wait()

    handle = await temporal.start_saga(place_order, True)
    await wait_for_report(handle, lambda report: report.waiting_for)
    assert f"child `{child_id}`: done" in await query_current_details(temporal, handle)
    started = (await temporal.fetch_history(handle.id)).events[0]
    run_id = started.workflow_execution_started_event_attributes.continued_execution_run_id
    first_run = temporal.client.get_workflow_handle(handle.id, run_id=run_id)
    metadata = await first_run.query(METADATA_QUERY, result_type=WorkflowMetadata)
    assert metadata.current_details.startswith("### Continued as new")


async def test_completed_saga_has_static_summary_and_only_task_and_activity_events(
    temporal, ledger
):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def place_order() -> None:
        """Takes *one* order_id.

        Only the first line is used as the static summary.
        """
        await step_a()
        await pivot(step_b())

    handle = await temporal.start_saga(place_order)
    await handle.result()

    event_types = await fetch_event_types(temporal, handle)
    assert all(
        event_type.startswith(("workflow_task", "activity_task"))
        for event_type in event_types[1:-1]
    )
    description = await temporal.client.get_workflow_handle(handle.id).describe()
    assert await description.static_summary() == r"Takes \*one\* order\_id."


async def test_details_show_awaited_signal_and_preserve_user_details(temporal):
    @saga
    async def place_order() -> None:
        workflow.set_current_details("Ask *finance*")
        await approval_signal.wait()

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)

    assert (await query_current_details(temporal, handle)).split("\n\n") == [
        "### Running: a failure would roll it back",
        "**Waiting for** signal `approval`",
        "Ask *finance*",
    ]


async def test_repair_cancels_stuck_timer_and_adds_reason_to_details(temporal, ledger):
    step_a = ledger.define_step(
        "A" * 180, compensation=[OSError("down")], compensation_options={"retry": ONE_ATTEMPT}
    )

    @saga
    async def place_order() -> None:
        await step_a()
        raise Declined

    handle = await temporal.start_saga(place_order)
    await wait_for_error(Stuck, handle)
    assert "**not compensated**" in await query_current_details(temporal, handle)
    await handle.retry(reason="it is back")
    await wait_for_error(RolledBack, handle, wait_for_repair=True)

    timer_events = [
        event_type
        for event_type in await fetch_event_types(temporal, handle)
        if event_type.startswith("timer")
    ]
    assert timer_events == ["timer_started", "timer_canceled"]
    assert (await query_current_details(temporal, handle)).endswith(": `it is back`")


async def test_history_has_no_plaintext_summary_or_message_with_payload_codec(
    address, queue, ledger
):
    step_a = ledger.define_step(
        "A", compensation=OSError("card 4111"), compensation_options={"retry": ONE_ATTEMPT}
    )

    @saga
    async def place_order() -> None:
        """A secret plan."""
        await step_a()
        raise Declined("card 4111")

    async with TemporalBackend(await sagas.connect(address, codec=Base64Codec()), queue) as backend:
        handle = await backend.start_saga(place_order)
        await wait_for_error(Stuck, handle)
        assert "OSError: card 4111" in await query_current_details(backend, handle)
        await handle.resolve()
        await wait_for_error(RolledBack, handle, wait_for_repair=True)
        history_bytes = b"".join(
            event.SerializeToString() for event in (await backend.fetch_history(handle.id)).events
        )

    for text in (b"card 4111", b"secret plan", b"compensates step", b"STUCK at", b"Rollback after"):
        assert text not in history_bytes


def test_details_of_long_saga_show_only_failures_and_latest_steps():
    events = [SagaOpened(0)]
    for call_number in range(1, 1_001):
        error = "Declined: no" if call_number == 7 else None
        events += [
            CallStarted(0, call_number, "A", ""),
            CallEnded(0, call_number, "A", error=error, is_definite=True),
        ]

    lines = render_details(build_report("id", "order", events)).splitlines()

    assert lines[2] == "- Step 7 `A`: **rejected** `Declined: no`"
    assert lines[-2:] == [
        "- Step 1000 `A`: done",
        "- 970 more are omitted; `sagas show` lists them all",
    ]
