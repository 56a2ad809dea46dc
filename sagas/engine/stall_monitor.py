"""Lists a saga as overdue while a wait that has no timeout is stalled. The wait continues."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from sagas.definitions.report import Phase
from sagas.engine import dispatcher
from sagas.engine.cancellation import (
    sleep_unless_cancelled,
    wait_deferring_cancellation,
    wait_for_first,
)
from sagas.engine.event_log import EventLog
from sagas.engine.events import CallOverdue
from sagas.engine.failures import Failure
from sagas.engine.runtime import Runtime

_MAX_CHECK_INTERVAL = 86_400.0
_MAX_FULL_RATE_MONITORS = 10
_SUMMARY = "check for a stall"

type StallCheck = Callable[[], Awaitable[Failure | None]]


class StallMonitor:
    """It is disabled in process, where nothing is listed and timers would advance virtual time."""

    def __init__(self, runtime: Runtime, log: EventLog, *, is_enabled: bool) -> None:
        self._runtime, self._log, self._is_enabled = runtime, log, is_enabled
        self._loop = asyncio.get_running_loop()
        self._shared_timer: asyncio.Task[None] | None = None
        self._monitor_count = 0

    @asynccontextmanager
    async def monitor_wait(
        self, call_number: int, name: str, find_stall: StallCheck
    ) -> AsyncIterator[None]:
        """Call `find_stall` periodically during the block. It returns the cause of a stall."""
        if not self._is_enabled:
            yield
            return
        ended: asyncio.Future[None] = self._loop.create_future()
        task = self._loop.create_task(self._run_checks(call_number, name, find_stall, ended))
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            if not self._runtime.is_evicting():
                ended.set_result(None)
            raise
        ended.set_result(None)
        # A check may be a local activity, which must not overlap that of the next step.
        if await wait_deferring_cancellation(self._runtime, task):
            raise asyncio.CancelledError

    async def _run_checks(
        self, call_number: int, name: str, find_stall: StallCheck, ended: asyncio.Future[None]
    ) -> None:
        started_at, min_interval = self._loop.time(), dispatcher.OVERDUE_SECONDS
        is_overdue = False

        def set_cause(cause: Failure | None) -> None:
            nonlocal is_overdue
            if is_overdue != (cause is not None):
                is_overdue = not is_overdue
                event = CallOverdue(self._loop.time(), call_number, name, Phase.STEP, cause)
                self._log.emit_event(event)

        await self._sleep_on_shared_timer(started_at + min_interval, ended)
        self._monitor_count += 1
        while not ended.done():
            set_cause(await find_stall())
            # An interval in proportion to the wait keeps the history short.
            interval = min((self._loop.time() - started_at) / 4, _MAX_CHECK_INTERVAL)
            scale = max(self._monitor_count / _MAX_FULL_RATE_MONITORS, 1)
            await sleep_unless_cancelled(
                self._runtime, max(interval, min_interval) * scale, _SUMMARY, ended
            )
        self._monitor_count -= 1
        set_cause(None)

    async def _sleep_on_shared_timer(self, due_at: float, ended: asyncio.Future[None]) -> None:
        """Short waits add no history events of their own. `due_at` increases with each call."""
        while not ended.done() and (delay := due_at - self._loop.time()) > 0:
            if self._shared_timer is None or self._shared_timer.done():
                self._shared_timer = self._loop.create_task(self._runtime.sleep(delay, _SUMMARY))
            await wait_for_first(self._shared_timer, ended)
