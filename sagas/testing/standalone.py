"""Context manager for calling a step or a compensation outside a saga."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sagas.definitions.context import StepContext, running_step
from sagas.definitions.resource import Resource, active_resources
from sagas.engine.keys import derive_compensation_key


@contextmanager
def step_context(
    key: str | None = None,
    *,
    undo_key: str | None = None,
    saga_id: str = "test",
    attempt: int = 1,
    checkpoint: object = None,
    resources: Mapping[Resource[Any], object] | None = None,
) -> Iterator[StepContext]:
    """Set the value of `current()` for a block, so that a test can call a step directly.

    Args:
        key: The idempotency key. Defaults to a random UUID.
        undo_key: The idempotency key for the compensation's own request. By default it is derived
            from `key`.
        saga_id: The value of `current().saga_id`.
        attempt: The value of `current().attempt`. The first attempt is 1.
        checkpoint: The initial value of `current().checkpoint`.
        resources: The value to use for each resource in the block, instead of opening it.

    Yields:
        The `StepContext` that `current()` returns in the block.
    """
    key = str(uuid.uuid4()) if key is None else key
    context = StepContext(key, undo_key or derive_compensation_key(key), saga_id, attempt)
    context.checkpoint_store.save_value(checkpoint)
    resource_values = {**(active_resources.get() or {}), **(resources or {})}
    with running_step.set(context), active_resources.set(resource_values):
        yield context
