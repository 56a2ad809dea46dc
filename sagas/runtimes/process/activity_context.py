"""Provides `temporalio.activity` to code that runs in this process, as a worker would.

The SDK is slow to import, so it is imported only for code that refers to it.
"""

from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from sagas.definitions.context import HOST_MODULES, StepContext
from sagas.definitions.references import find_references
from sagas.definitions.step import ActivityDefinition, Step
from sagas.engine.call_policy import Progress
from sagas.engine.runtime import Outcome

type _AttemptResult = tuple[Outcome, BaseException | None]

_MODULE_NAME = "temporalio.activity"

_uses_by_definition: WeakKeyDictionary[ActivityDefinition, bool] = WeakKeyDictionary()


def uses_activity_api(definition: ActivityDefinition) -> bool:
    """Return whether the function of `definition` refers to a member of `temporalio.activity`."""
    if (module := HOST_MODULES.get(_MODULE_NAME)) is None:
        return False
    key = definition.original if isinstance(definition, Step) else definition
    if key not in _uses_by_definition:
        member_ids = {id(module.heartbeat), id(module.info), id(module)}
        _uses_by_definition[key] = not member_ids.isdisjoint(map(id, find_references(key.fn)))
    return _uses_by_definition[key]


def create_environment(context: StepContext) -> Any:
    """Return the SDK's `ActivityEnvironment`, with the idempotency key as the activity id."""
    from temporalio.testing import ActivityEnvironment

    environment = ActivityEnvironment()
    environment.info = replace(
        environment.info,
        activity_id=context.undo_key if context.undoing else context.key,
        activity_type=context.step,
        attempt=context.attempt,
        workflow_id=context.saga_id,
    )
    return environment


async def run_in_activity_context(
    run_attempt: Callable[[], Awaitable[_AttemptResult]],
    context: StepContext,
    progress: Progress | None,
) -> _AttemptResult:
    """Run an attempt with the heartbeat details of `progress`, and pass on its own if it fails."""
    from temporalio.api.common.v1 import Payloads
    from temporalio.contrib.pydantic import pydantic_data_converter

    converter, environment = pydantic_data_converter.payload_converter, create_environment(context)
    data = b64decode(progress.heartbeat_details) if progress else b""
    details = converter.from_payloads(Payloads.FromString(data).payloads)

    def record_heartbeat(*details: object) -> None:
        nonlocal data
        data = Payloads(payloads=converter.to_payloads(details)).SerializeToString()

    environment.info = replace(environment.info, heartbeat_details=details)
    environment.on_heartbeat = record_heartbeat
    outcome, error = await environment.run(run_attempt)
    if outcome.failure and data:
        text = b64encode(data).decode()
        outcome.progress = replace(outcome.progress or Progress(), heartbeat_details=text)
    return outcome, error
