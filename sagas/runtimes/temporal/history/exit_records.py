"""Who acknowledged or resumed a closed run, and why. The run's own history is immutable.

An acknowledgement is the input of a workflow that no worker runs. A resumption is the reason of its
reset. A payload codec covers both.
"""

from base64 import b64decode, b64encode
from contextlib import suppress
from datetime import UTC, datetime
from operator import not_

from pydantic import BaseModel, Field
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.report import ExitAction, Repair
from sagas.runtimes.temporal.history.names import RESUME_REASON_PREFIX, get_acknowledgement_id
from sagas.runtimes.temporal.history.payloads import StoredPayloads, wrap_json


class ExitRecord(BaseModel, defer_build=True):
    repairs: list[Repair]
    """The repairs that a reset removes from the history, then the exit itself."""
    has_lost_task: bool = False
    """Whether the resumed run closed during a workflow task, which may have run local steps."""
    should_roll_back: bool = Field(default=False, exclude_if=not_)
    """Whether the new run is to roll back once it has repeated the steps of that task."""


def build_exit_repair(action: ExitAction, saga_name: str, operator: str, reason: str) -> Repair:
    now = datetime.now(UTC)
    return Repair(action=action, call=None, name=saga_name, by=operator, reason=reason, at=now)


async def encode_exit_record(client: Client, workflow_id: str, record: ExitRecord) -> Payload:
    converter = _get_converter(client, workflow_id)
    return (await converter.encode([wrap_json(record.model_dump_json().encode())]))[0]


async def format_reset_reason(client: Client, saga_id: str, record: ExitRecord) -> str:
    payload = await encode_exit_record(client, saga_id, record)
    return RESUME_REASON_PREFIX + b64encode(payload.SerializeToString()).decode()


async def parse_reset_reason(converter: DataConverter, reason: str) -> ExitRecord | None:
    """Return the record in `reason`, or `None` if `resume` did not request the reset."""
    if not reason.startswith(RESUME_REASON_PREFIX):
        return None
    payload = Payload.FromString(b64decode(reason.removeprefix(RESUME_REASON_PREFIX)))
    return await _decode_exit_record(converter, payload)


async def fetch_acknowledgement(client: Client, saga_id: str, run_id: str) -> Repair | None:
    workflow_id = get_acknowledgement_id(saga_id, run_id)
    try:
        event = await anext(client.get_workflow_handle(workflow_id).fetch_history_events())
    except RPCError as error:
        if error.status is RPCStatusCode.NOT_FOUND:
            return None
        raise
    payload = event.workflow_execution_started_event_attributes.input.payloads[0]
    return (await _decode_exit_record(_get_converter(client, workflow_id), payload)).repairs[-1]


async def _decode_exit_record(converter: DataConverter, payload: Payload) -> ExitRecord:
    # A client without the codec may acknowledge a saga, and a codec may refuse its plain payload.
    with suppress(ValueError):
        return ExitRecord.model_validate_json(payload.data)
    (data,) = await StoredPayloads(converter, [payload]).decode_json()
    return ExitRecord.model_validate_json(data)


def _get_converter(client: Client, workflow_id: str) -> DataConverter:
    context = WorkflowSerializationContext(client.namespace, workflow_id)
    return client.data_converter.with_context(context)
