"""Validates a start request, on either runtime. A saga id is an idempotency key."""

from collections.abc import Sequence
from typing import Any

from sagas.definitions.errors import Conflict, InvalidValue
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_ids import validate_saga_id
from sagas.definitions.serialization import Json
from sagas.engine.divergence import find_changed_parameters
from sagas.engine.limits import get_size_error


def validate_start(
    saga: SagaDefinition[..., Any],
    saga_id: object,
    args: Sequence[Json],
    stored_size: int | None = None,
) -> None:
    """Raise `InvalidValue` if `saga_id` is invalid or `args`, by `stored_size`, is too large."""
    validate_saga_id(saga_id, f'{saga.fn.__name__}.run(client, "order-42", ...)')
    if message := get_size_error(f"the input of {saga.name}", stored_size or sum(map(len, args))):
        raise InvalidValue(message)


def check_same_saga(saga: SagaDefinition[..., Any], saga_id: str, existing_name: str) -> None:
    """Raise `Conflict` unless the existing workflow `saga_id` is a run of `saga`."""
    if existing_name != saga.name:
        raise Conflict(f"the id {saga_id!r} belongs to {existing_name}; use a new id")


def check_same_input(
    saga: SagaDefinition[..., Any],
    saga_id: str,
    args: Sequence[Json],
    existing_args: Sequence[Json],
) -> None:
    """Raise `Conflict` unless `args` equal `existing_args`, which may omit trailing defaults."""
    for parameter in find_changed_parameters(saga.signature, existing_args[: len(args)], args):
        raise Conflict(
            f"saga {saga_id!r} was started with a different value for {parameter}; "
            "use a new id, or repeat the first request exactly"
        )
