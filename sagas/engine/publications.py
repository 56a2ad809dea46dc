"""The latest value of each `Event` that a saga has published."""

import asyncio

from sagas.definitions.errors import InvalidValue
from sagas.definitions.serialization import Json
from sagas.engine.event_log import EventLog
from sagas.engine.events import EventPublished
from sagas.engine.limits import get_size_error
from sagas.engine.runtime import Runtime

MAX_EVENT_BYTES = 32_000
"""One value. It may pass through the memo, which has a lower limit than other payloads."""
MAX_TOTAL_EVENT_BYTES = 128_000
"""The latest values of all events, which reports and the input of the next run contain."""


def publish_event(runtime: Runtime, log: EventLog, name: str, data: Json) -> None:
    """Record `data` as the value of the event `name`, or raise `InvalidValue` for its size."""
    # A `finally` block of the saga body may run after the close, or during an eviction.
    if runtime.is_evicting() or not log.state.status.is_open:
        return
    others = [event for event in log.state.published_events.values() if event.name != name]
    total_size = len(data) + sum(len(event.name) + len(event.value.encode()) for event in others)
    message = get_size_error(f"event {name}", len(data), MAX_EVENT_BYTES) or get_size_error(
        f"the total of event {name} and the saga's other events", total_size, MAX_TOTAL_EVENT_BYTES
    )
    if message:
        raise InvalidValue(message)
    log.emit_event(EventPublished(asyncio.get_running_loop().time(), name, data.decode()))
