"""Runs an external activity in this process, in the context that a worker would provide."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from sagas.definitions.context import current
from sagas.definitions.errors import Rejected
from sagas.definitions.external_values import build_envelope, parse_envelope
from sagas.definitions.invocation import invoke_function
from sagas.definitions.serialization import NULL, Json
from sagas.definitions.step import Step
from sagas.runtimes.process.activity_context import create_environment, uses_activity_api


class CopyingConverter:
    """The `ValueConverter` of a saga in this process, which has no client. It copies values."""

    is_custom = False

    def __init__(self) -> None:
        self._values: list[object] = []

    def serialize_value(self, value: object) -> Json:
        if value is None:
            return NULL
        self._values.append(deepcopy(value))
        return build_envelope({"encoding": b"python/index"}, b"%d" % (len(self._values) - 1))

    def deserialize_value(self, data: Json, annotation: Any) -> Any:
        if data == NULL:
            return None
        envelope = parse_envelope(data)
        if envelope is None:
            raise TypeError("only a data converter can restore this type from JSON")
        return deepcopy(self._values[int(envelope[1])])


def wrap_in_activity_context(step: Step[..., Any]) -> Callable[..., Any]:
    """Wrap `step.fn` so that `activity.info()` works, with the idempotency key as activity id."""
    # The SDK is slow to import. A program that has an external step has already imported it.
    from temporalio.exceptions import ApplicationError

    async def run_activity(*args: Any, **kwargs: Any) -> Any:
        try:
            if uses_activity_api(step):  # The runtime has set a context with heartbeat details.
                return await invoke_function(step.fn, args, kwargs)
            return await create_environment(current()).run(invoke_function, step.fn, args, kwargs)
        except Rejected as error:
            # Temporal transmits only the class name, which `rejects=` maps back to a rejection.
            raise ApplicationError(str(error), type=type(error).__name__) from error

    return run_activity
