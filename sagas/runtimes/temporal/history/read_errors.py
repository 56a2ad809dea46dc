"""Describes, for an operator, why an internal activity could not read a history."""

from collections.abc import Sequence

from temporalio import activity
from temporalio.service import RPCError

from sagas.definitions.errors import NotFound, Unreachable

_MAX_READ_ATTEMPTS = 5


def describe_read_error(error: Exception) -> str:
    """Describe `error` for an operator. Raise it instead while a retry of the activity may help.

    An activity that is retried without a limit would leave its saga open and unlisted.
    """
    if isinstance(error, RPCError | Unreachable) and activity.info().attempt < _MAX_READ_ATTEMPTS:
        raise error
    # The messages of other errors may contain decoded payloads.
    has_safe_message = isinstance(error, RPCError) or type(error).__module__ == NotFound.__module__
    return str(error) if has_safe_message else type(error).__name__


def describe_deleted_runs(run_ids: Sequence[str]) -> str:
    return f"the history of run {', '.join(run_ids)} was deleted" if run_ids else ""
