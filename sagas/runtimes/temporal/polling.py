"""Backoff for callers that poll for a change for which the server has no long poll.

Under a rate limit these requests have priority over workers' polls. At a fixed interval, enough
waiting callers would exhaust the limit, and starve the workers of the sagas that they wait for.
"""

import asyncio
import math
import time

MAX_POLLS_PER_SECOND = 5
"""The combined target rate of a process's backoffs. `result()` callers are counted separately."""
_MAX_INTERVAL = 1.0
"""The maximum interval in seconds, unless `MAX_POLLS_PER_SECOND` requires a longer one."""

_sleeping: set[PollBackoff] = set()


class PollBackoff:
    """One caller's backoff: half of the elapsed time, at least `min_interval`, and capped."""

    def __init__(self, min_interval: float = 0.02) -> None:
        self._min_interval = min_interval
        self._started_at: float | None = None

    async def sleep(self, timeout: float = math.inf) -> None:
        """Sleep until the next poll is due, or for `timeout` seconds if that is sooner."""
        self._started_at = self._started_at or time.monotonic()
        interval = max((time.monotonic() - self._started_at) / 2, self._min_interval)
        _sleeping.add(self)
        try:
            max_interval = max(len(_sleeping) / MAX_POLLS_PER_SECOND, _MAX_INTERVAL)
            await asyncio.sleep(min(interval, max_interval, timeout))
        finally:
            _sleeping.remove(self)
