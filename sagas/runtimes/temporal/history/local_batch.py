"""The stored result of a local activity that ran one or more local steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from sagas.definitions.serialization import Json
from sagas.engine.events import CallStarted
from sagas.runtimes.temporal.history.schema import (
    LOCAL_RESULT_SEPARATOR,
    LocalResult,
    read_local_result,
    read_record,
)

_PREFIX = b'{"steps":['
# A format 1 reader would skip a value that has no record. It refuses this one.
_SUFFIX = b'],"record":{"sagas":2,"format":2}}'


@dataclass(slots=True)
class BatchEntry:
    """One step of a batch. `data` is the JSON of `result`."""

    data: Json
    result: LocalResult

    @property
    def call(self) -> CallStarted:
        call = self.result.record.get_events()[-1]
        assert isinstance(call, CallStarted)
        return call


def add_timestamp(result: Json, timestamp: float) -> Json:
    """Return the serialized `LocalResult` in `result` with its `timestamp` set."""
    head, separator, record = result.rpartition(LOCAL_RESULT_SEPARATOR)
    return b'%b,"at":%r%b%b' % (head, timestamp, separator, record)


def remove_record(result: Json) -> Json:
    """Return the serialized `LocalResult` with an empty record, which is faster to deserialize."""
    head, separator, _ = result.rpartition(LOCAL_RESULT_SEPARATOR)
    return head + separator + b"1}}" if separator else result


def write_local_batch(results: Sequence[Json]) -> Json:
    """Join serialized `LocalResult` values. A single one is stored as it is."""
    return results[0] if len(results) == 1 else _PREFIX + b",".join(results) + _SUFFIX


def read_local_batch(data: Json) -> list[BatchEntry]:
    """Return the steps in `data`, or none if it is the result of another local activity.

    Raises:
        UnreadableRecord: A record is corrupt, or is in a later format version.
    """
    parts = [data]
    if data.startswith(_PREFIX) and LOCAL_RESULT_SEPARATOR in data:
        batch = from_json(data)
        read_record(to_json(batch.get("record")), is_required=True)
        parts = list(map(to_json, batch["steps"]))
    return [BatchEntry(part, result) for part in parts if (result := read_local_result(part))]
