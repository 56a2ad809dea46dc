"""The internal activity that reads the signal values that were too large to carry in a memo."""

from collections import defaultdict
from collections.abc import AsyncIterator

from pydantic_core import from_json
from temporalio import activity
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.serialization import NULL, Json
from sagas.runtimes.temporal.history.names import READ_SIGNALS_ACTIVITY
from sagas.runtimes.temporal.history.payloads import decode_payloads, extract_json
from sagas.runtimes.temporal.history.reader import get_workflow_converter, read_carried_state
from sagas.runtimes.temporal.history.schema import CARRIED_STATE
from sagas.runtimes.temporal.payload_sizes import measure_payload_sizes
from sagas.runtimes.temporal.throttling import get_retrying_client

_MAX_PAGE_BYTES = 1_000_000


@activity.defn(name=READ_SIGNALS_ACTIVITY)
async def read_unconsumed_signals(carried_state: RawValue, offset: int) -> RawValue:
    """Return a page of the values that `signal_counts` refers to, from index `offset`."""
    state = CARRIED_STATE.deserialize(extract_json(carried_state))
    received: defaultdict[str, list[Json]] = defaultdict(list)
    try:
        async for name, data in _iterate_received_signals(state.run_id):
            received[name].append(data)
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
    if any(len(received[name]) < count for name, count in state.signal_counts.items()):
        raise ApplicationError("the history does not have the signals", non_retryable=True)
    entries = [
        Payload(metadata={"signal": name.encode()}, data=data)
        for name, count in state.signal_counts.items()
        for data in received[name][-count:]
    ]
    # A page is binary, because escaping a value as a JSON string could exceed the payload limit.
    page, page_bytes = Payloads(), 0
    sizes = await measure_payload_sizes(activity.client().data_converter)
    for entry in entries[offset:]:
        page_bytes += entry.ByteSize()
        if page_bytes * sizes.expansion > _MAX_PAGE_BYTES and page.payloads:
            break
        page.payloads.append(entry)
    return RawValue(Payload(metadata={"encoding": b"binary/plain"}, data=page.SerializeToString()))


def parse_signal_page(page: RawValue) -> list[tuple[str, Json]]:
    """Return the signal name and the JSON of each value in `page`."""
    entries = Payloads.FromString(page.payload.data).payloads
    return [(entry.metadata["signal"].decode(), entry.data) for entry in entries]


async def _iterate_received_signals(run_id: str) -> AsyncIterator[tuple[str, Json]]:
    """Yield the values that were carried into the run `run_id`, then those sent to it."""
    client, info = get_retrying_client(activity.client()), activity.info()
    assert info.workflow_id
    converter = get_workflow_converter(client, info.workflow_id)
    handle = client.get_workflow_handle(info.workflow_id, run_id=run_id)
    first_event, *events = (await handle.fetch_history()).events
    started = first_event.workflow_execution_started_event_attributes
    for name, texts in (await read_carried_state(converter, started)).signals.items():
        for text in texts:
            yield name, text.encode("latin-1")
    for event in events:
        details = event.marker_recorded_event_attributes.details
        marker = from_json(details["data"].payloads[0].data) if "result" in details else {}
        if marker.get("activity_type") == READ_SIGNALS_ACTIVITY:
            context = ActivitySerializationContext(
                namespace=client.namespace,
                activity_id=marker["activity_id"],
                activity_type=READ_SIGNALS_ACTIVITY,
                activity_task_queue=started.task_queue.name,
                workflow_id=info.workflow_id,
                workflow_type=started.workflow_type.name,
                is_local=True,
            )
            page_converter = client.data_converter.with_context(context)
            (page,) = await decode_payloads(page_converter, details["result"].payloads)
            for entry in parse_signal_page(RawValue(page)):
                yield entry
    for event in events:
        if event.HasField("workflow_execution_signaled_event_attributes"):
            signaled = event.workflow_execution_signaled_event_attributes
            payloads = await decode_payloads(converter, signaled.input.payloads)
            yield signaled.signal_name, extract_json(RawValue(payloads[0])) if payloads else NULL
