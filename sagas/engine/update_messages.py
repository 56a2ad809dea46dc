"""The request and the reply of an update."""

from dataclasses import dataclass

from sagas.engine.failures import Failure


@dataclass(slots=True)
class UpdateRequest:
    """One update. `key` is its idempotency key, and `value` is JSON text."""

    name: str
    key: str
    value: str


@dataclass(slots=True)
class UpdateReply:
    """The outcome of an update. With neither `result` nor `failure`, it must be sent again."""

    result: str | None = None
    failure: Failure | None = None
    digest: str | None = None
    """The hash of the value that the handler received, if it was called."""

    @property
    def is_final(self) -> bool:
        return self.result is not None or self.failure is not None
