"""Keeps user values out of the memo, which anyone who can list workflows reads.

The memo has a redacted copy of each record. The same upsert also deletes a second key, with a null
payload whose metadata is the full record. The server stores that payload in the history and not in
the memo, so the full record costs no further command or billed Action.

With a payload codec, the memo has the full record, encoded. A codec may leave metadata unencoded,
and the server does not recognize an encoded null.
"""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass, replace
from enum import Enum
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from sagas.definitions.serialization import Json
from sagas.definitions.status import Status
from sagas.engine.carried_state import CarriedState
from sagas.engine.events import Event
from sagas.runtimes.temporal.history.names import (
    CARRIED_STATE_HEADER,
    FULL_RECORD_MEMO_KEY,
    RECORD_MEMO_KEY,
)
from sagas.runtimes.temporal.history.payloads import StoredPayloads, decode_payloads
from sagas.runtimes.temporal.history.schema import CARRIED_STATE, write_record

_RECORD_METADATA_KEY = "sagas-record"
_PUBLIC_FIELDS = {
    "actions",
    "classes",
    "incident_id",
    "key",
    "name",
    "options",
    "signal",
    "task_queue",
    "type",
}
"""The text and container fields that come from code. Any other is redacted, including a new one."""


def build_record_memo(
    events: Sequence[Event], status: Status, has_codec: bool
) -> dict[str, RawValue]:
    """Return the memo update that stores `events` in the history."""
    public_events = [event if has_codec else _redact_fields(event) for event in events]
    memo = {RECORD_MEMO_KEY: write_record(public_events, status=status)}
    if public_events != list(events):
        record = write_record(events, status=status)
        metadata = {"encoding": b"binary/null", _RECORD_METADATA_KEY: record.payload.data}
        memo[FULL_RECORD_MEMO_KEY] = RawValue(Payload(metadata=metadata))
    return memo


async def decode_record_memo(converter: DataConverter, memo: Mapping[str, Payload]) -> Json:
    """Return the JSON of the full record in `memo`, the fields of an upsert event."""
    if FULL_RECORD_MEMO_KEY in memo:
        payload = memo[FULL_RECORD_MEMO_KEY]
        if _RECORD_METADATA_KEY not in payload.metadata:  # It is in external storage.
            (payload,) = await decode_payloads(converter, [payload])
        return payload.metadata.get(_RECORD_METADATA_KEY, b"")
    return (await StoredPayloads(converter, [memo[RECORD_MEMO_KEY]]).decode_json())[0]


def split_carried_state(
    state: CarriedState, headers: Mapping[str, Payload], has_codec: bool
) -> tuple[RawValue, dict[str, Payload]]:
    """Return the memo value and the headers that pass `state` to the next run.

    Headers are only in the history, but bypass a payload codec.
    """
    headers = {name: value for name, value in headers.items() if name != CARRIED_STATE_HEADER}
    counts = state.signal_counts or {name: len(values) for name, values in state.signals.items()}
    abandonment = state.abandonment and _redact_fields(state.abandonment)
    public_state = replace(state, abandonment=abandonment, signals={}, signal_counts=counts)
    if has_codec or public_state == state:
        return CARRIED_STATE.to_payload(state), headers
    headers[CARRIED_STATE_HEADER] = CARRIED_STATE.to_payload(state).payload
    return CARRIED_STATE.to_payload(public_state), headers


def _redact_fields[T](instance: T) -> T:
    """Return a copy of the dataclass `instance` with only numbers, enums and public fields."""
    original: Any = instance
    changes: dict[str, Any] = {}
    for field in fields(original):
        value = getattr(original, field.name)
        if field.name in _PUBLIC_FIELDS or isinstance(value, int | float | Enum | None):
            continue
        if is_dataclass(value):
            changes[field.name] = _redact_fields(value)
        # A `CallEnded` whose `error` is the default is a success.
        elif field.default is not MISSING and field.name != "error":
            changes[field.name] = field.default
        else:
            changes[field.name] = "redacted" if isinstance(value, str) else type(value)()
    redacted: T = replace(original, **changes)
    return redacted
