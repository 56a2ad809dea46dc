"""Typed events, by which a running saga returns a value early or reports its progress."""

from typing import Protocol

from sagas.definitions.context import require_saga_body
from sagas.definitions.serialization import Json
from sagas.definitions.signal import Message


class EventPublisher(Protocol):
    """The engine's interface for publishing an event."""

    def publish_event(self, name: str, data: Json) -> None: ...


class Event[T](Message):
    """A typed value that a saga publishes: `authorized = Event[Authorization]("authorized")`.

    Callers read the latest value with `Handle.wait_for_event`, or from `Report.events`.

    Args:
        name: Identifies the event within a saga.

    Raises:
        DefinitionError: `name` is empty, too long or reserved.
    """

    _kind = "event"

    def publish(self, value: T) -> None:
        """Replace the event's value, in a saga body. Callers see it once it is recorded.

        Args:
            value: The new value, of at most 32 kB of JSON.

        Raises:
            InvalidValue: `value` does not match the event's type, or is too large.
            UsageError: The caller is not in a saga.
        """
        body: EventPublisher = require_saga_body("Event.publish()")
        body.publish_event(self.name, self.value_type.serialize(value))

    def deserialize(self, data: Json) -> T:
        """Deserialize a value of this event.

        Args:
            data: The JSON of a published value.

        Returns:
            The value.

        Raises:
            InvalidValue: `data` does not match the event's type.
        """
        value: T = self.value_type.deserialize(data)
        return value
