"""Defers an attempt that a reset has inherited, until the new run holds the saga's locks."""

from collections.abc import Awaitable, Callable

from temporalio import activity

from sagas.definitions.retry_after import RetryAfter
from sagas.engine.call_policy import CallPolicy
from sagas.runtimes.temporal.history.lock_log import LockLog
from sagas.runtimes.temporal.throttling import get_retrying_client

_MIN_DELAY, _MAX_DELAY = 0.2, 60.0


async def build_deferral(
    policy: CallPolicy, run_id: str | None, queued_seconds: float
) -> Callable[..., Awaitable[None]] | None:
    """Return a function to call instead of the step, if run `run_id` lacks `policy.lock_id`."""
    assert policy.lock_id
    table = await LockLog(get_retrying_client(activity.client()), policy.lock_id).fetch_table()
    if any(entry.run_id == run_id and entry.is_claimed for entry in table.holders.values()):
        return None

    async def defer_attempt(*args: object, **kwargs: object) -> None:
        raise RetryAfter(min(max(queued_seconds / 10, _MIN_DELAY), _MAX_DELAY))

    return defer_attempt
