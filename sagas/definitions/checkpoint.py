"""The checkpoint of a running attempt."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from sagas.definitions.errors import InvalidValue
from sagas.definitions.serialization import ValueType

MAX_CHECKPOINT_BYTES = 32_000


@dataclass(slots=True)
class Checkpoint:
    data: str | None = None
    """The JSON of the latest value."""
    on_save: Callable[[], None] | None = None
    """Called after each save, in the thread of the step."""

    def load_value(self) -> Any:
        return None if self.data is None else _get_value_type().deserialize(self.data.encode())

    def save_value(self, value: object) -> None:
        data = _get_value_type().serialize(value)
        if len(data) > MAX_CHECKPOINT_BYTES:
            raise InvalidValue(
                f"save_checkpoint: value has {len(data):,} bytes of JSON, above the limit of "
                f"{MAX_CHECKPOINT_BYTES:,}; save an offset or a cursor instead of the data"
            )
        self.data = data.decode()
        if self.on_save:
            self.on_save()


@cache
def _get_value_type() -> ValueType:
    return ValueType(Any, "save_checkpoint: value")
