"""Saga ids, and the workflow ids that derive from them. Histories store the latter."""

from sagas.definitions.errors import InvalidValue

# Temporal's SQL stores allow 255 bytes, and a recovery's id is 45 bytes longer than its saga's.
MAX_ID_BYTES = 210


def validate_saga_id(saga_id: object, example: str) -> None:
    """Raise `InvalidValue`, with the correct call `example`, if `saga_id` is invalid."""
    if not isinstance(saga_id, str) or not saga_id.strip() or len(saga_id.encode()) > MAX_ID_BYTES:
        raise InvalidValue(
            f"the saga's id is {saga_id!r:.80}, but must be a string of 1 to {MAX_ID_BYTES} "
            f"bytes: {example}"
        )


def get_recovery_id(saga_id: str, run_id: str) -> str:
    """Return the workflow id of the recovery of one run, or of one stored page, of a saga."""
    return f"recover:{run_id}:{saga_id}"


def get_recovered_saga_id(recovery_id: str) -> str:
    return recovery_id.split(":", 2)[2]


def get_recovered_run_id(recovery_id: str) -> str:
    return recovery_id.split(":", 2)[1]
