"""A deterministic event loop for saga bodies, driven by the caller's loop (the host).

A separate loop gives saga bodies a clock that can be virtual while steps do real I/O on the host,
and lets the engine detect exactly when every task is blocked.
"""

import asyncio
import heapq
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from itertools import count
from typing import Any

from sagas.definitions.errors import UsageError
from sagas.engine.cancellation import set_result_if_pending

# The real seconds that `advance_clock` waits for a running attempt before it advances regardless.
_ATTEMPT_WAIT_TIMEOUT = 3.0
# Keeps a saga that sleeps in a loop from starving the host's own timers and tasks.
_MAX_ITERATIONS_PER_CALLBACK = 200


class Evicted(BaseException):
    """Stops a saga body that suppresses the cancellation by which it is evicted."""


class _Handle:
    """Replaces `asyncio.Handle`, whose debugging support costs a tenth of a short saga's time."""

    __slots__ = ("args", "callback", "context")

    callback: Callable[..., object] | None
    args: tuple[object, ...]
    context: Context

    def cancel(self) -> None:
        self.callback = None

    def cancelled(self) -> bool:
        return self.callback is None


class _TimerHandle(_Handle):
    __slots__ = ("due_at",)

    due_at: float

    def when(self) -> float:
        return self.due_at


# Type checkers treat its methods as abstract, but saga bodies do not need the I/O methods.
_AbstractEventLoop: Any = asyncio.AbstractEventLoop


class SagaLoop(_AbstractEventLoop):  # type: ignore[misc]
    """If `is_virtual`, the clock changes only when a timer fires or time is skipped."""

    def __init__(self, *, is_virtual: bool) -> None:
        self.host = asyncio.get_running_loop()
        self.is_evicting = False
        self.running_attempt_count = 0
        """The attempts running on the host. Time is not skipped while there are any."""
        self.before_skip: Callable[[], object] | None = None
        """Called before time is skipped. Callbacks that it schedules run first."""
        self.resolve_saga: Callable[[Any], Any] | None = None
        """For the test kit: returns the saga to run in place of a child saga."""
        self.workflows: dict[str, Any] = {}
        """The `ProcessRuntime` of each saga and recovery on this loop, by workflow id."""
        self.is_virtual = is_virtual
        self.lock_store: Any = None
        """On a virtual clock: the locks of the sagas on this loop."""
        self._started_attempt_count = self._ignored_attempt_count = 0
        self._now = round(time.time(), 3) if is_virtual else time.time()
        self._ready: deque[_Handle] = deque()
        self._idle_futures: list[asyncio.Future[None]] = []
        self._host_callbacks: deque[Callable[[], object]] = deque()
        self._timers: list[tuple[float, int, _TimerHandle]] = []
        self._timer_sequence = count()
        self._tasks: list[asyncio.Task[Any]] = []
        self._prune_threshold = 64
        self._skip_limits: list[Callable[[], float]] = []
        self._host_waiters: list[tuple[Callable[[], bool], asyncio.Future[None]]] = []
        self._host_timer: asyncio.TimerHandle | None = None
        self._is_scheduled = False

    def call_on_host(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the host once every task of this loop is blocked."""
        self._host_callbacks.append(callback)
        self._schedule_iterations()

    def create_idle_future(self) -> asyncio.Future[None]:
        """Return a future that completes when every task of this loop is blocked."""
        self._idle_futures.append(future := self.create_future())
        return future

    async def run_until(self, condition: Callable[[], bool], skip_until: float = -1) -> None:
        """Wait on the host for `condition`, skipping to any timer that is due by `skip_until`."""
        if asyncio.get_running_loop() is not self.host:
            raise UsageError(
                "this saga was started on another event loop; create a Harness in each test"
            )
        waiter = (condition, self.host.create_future())
        self._host_waiters.append(waiter)
        self._skip_limits.append(get_limit := lambda: -1 if condition() else skip_until)
        self._schedule_iterations()
        try:
            await waiter[1]
        finally:
            self._host_waiters.remove(waiter)
            self._skip_limits.remove(get_limit)

    async def call_from_host(self, callback: Callable[[], object]) -> None:
        """Run `callback` on this loop, and wait on the host until the loop is idle again."""

        async def run_callback() -> None:
            callback()

        task = self.create_task(run_callback())
        await self.run_until(task.done)
        task.result()

    async def advance_clock(self, seconds: float) -> None:
        """Advance the virtual clock by `seconds`, firing every timer that becomes due."""
        fired: list[None] = []
        end_timer = self.call_later(seconds, fired.append, None)
        try:
            while True:
                started_count = self._started_attempt_count
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ATTEMPT_WAIT_TIMEOUT):
                        return await self.run_until(
                            lambda: bool(fired) and not self._is_skip_blocked, end_timer.when()
                        )
                # The test may be blocking a step on purpose, to let a deadline pass during it.
                is_stalled = started_count == self._started_attempt_count
                self._ignored_attempt_count = self.running_attempt_count if is_stalled else 0
        finally:
            self._ignored_attempt_count = 0
            end_timer.cancel()

    async def sleep_virtual(self, seconds: float) -> None:
        """Sleep in an attempt, on this loop's clock. Time may be skipped meanwhile."""
        resumed: asyncio.Future[None] = self.host.create_future()
        is_sleeping = True

        def resume_attempt() -> None:
            nonlocal is_sleeping
            if is_sleeping:
                is_sleeping = False
                self.begin_attempt()
                self.call_on_host(lambda: set_result_if_pending(resumed))

        timer = self.call_later(seconds, resume_attempt)
        self.end_attempt()
        try:
            await resumed
        finally:
            timer.cancel()
            resume_attempt()

    async def yield_to_host(self) -> None:
        """Suspend the current task until the host has run, as it would during an attempt."""
        resumed = self.create_future()

        def resume_task() -> None:
            self.end_attempt()
            set_result_if_pending(resumed)

        self.begin_attempt()
        self.call_on_host(lambda: self.host.call_soon(resume_task))
        await resumed

    def begin_attempt(self) -> None:
        self.running_attempt_count += 1
        self._started_attempt_count += 1

    def end_attempt(self) -> None:
        self.running_attempt_count -= 1
        self._ignored_attempt_count = min(self._ignored_attempt_count, self.running_attempt_count)
        self._schedule_iterations()

    @property
    def is_idle(self) -> bool:
        """Whether there is no attempt, callback or timer, so that only the host can cause work."""
        has_work = self.running_attempt_count or self._ready or self._host_callbacks
        return not has_work and self._get_next_due_time() is None

    @property
    def _is_skip_blocked(self) -> bool:
        return self.running_attempt_count > self._ignored_attempt_count

    async def evict_sagas(self) -> None:
        """Discard the open sagas without compensating them, as a process crash would."""
        self.is_evicting = True
        self._timers.clear()
        self._set_host_timer()
        tasks, self._tasks = self._tasks, []
        # On a finished task, `cancel()` would suppress the log of an unretrieved exception.
        if [task.cancel() for task in tasks if not task.done()] or self.running_attempt_count:
            await self.run_until(lambda: not self.running_attempt_count)

    def _schedule_iterations(self) -> None:
        if not self._is_scheduled and not self.host.is_closed():
            self._is_scheduled = True
            self.host.call_soon(self._run_iterations)

    def _run_iterations(self) -> None:
        iteration_count = 0
        while self._ready or self._host_callbacks or self._fire_next_timer():
            if (iteration_count := iteration_count + 1) > _MAX_ITERATIONS_PER_CALLBACK:
                self.host.call_soon(self._run_iterations)
                return
            if not self.is_virtual:
                self._now = max(self._now, time.time())
                if self._timers:
                    self._fire_timers(self._now)
            asyncio._set_running_loop(self)
            try:
                self._run_ready_callbacks()
            finally:
                asyncio._set_running_loop(self.host)
            while self._host_callbacks:
                self._host_callbacks.popleft()()
        self._is_scheduled = False
        for condition, future in self._host_waiters:
            if not future.done() and condition():
                future.set_result(None)
        self._set_host_timer()

    def _run_ready_callbacks(self) -> None:
        ready = self._ready
        while ready:
            while ready:
                handle = ready.popleft()
                try:
                    if handle.callback:
                        handle.context.run(handle.callback, *handle.args)
                except (Exception, asyncio.CancelledError) as error:
                    message = f"Exception in callback {handle.callback!r}"
                    self.call_exception_handler({"message": message, "exception": error})
            if not self._idle_futures:
                return
            futures, self._idle_futures = self._idle_futures, []
            for future in futures:
                set_result_if_pending(future)

    def _get_next_due_time(self) -> float | None:
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def _fire_next_timer(self) -> bool:
        """Fire the next timer if it is due or may be skipped to. Return whether work is ready."""
        due_at = self._get_next_due_time()
        if due_at is None:
            return False
        if due_at <= (self._now if self.is_virtual else time.time()):
            self._fire_timers(due_at)
        elif (
            self.is_virtual
            and not self._is_skip_blocked
            and any(due_at <= get_limit() for get_limit in self._skip_limits)
        ):
            if self.before_skip:
                self.before_skip()
            if not self._ready:
                self._fire_timers(due_at)
        return bool(self._ready)

    def _fire_timers(self, due_at: float) -> None:
        self._now = max(self._now, due_at)
        while self._timers and self._timers[0][0] <= due_at:
            self._ready.append(heapq.heappop(self._timers)[2])
        self._schedule_iterations()

    def _set_host_timer(self) -> None:
        """Timers fire in real time on a real clock, and on a virtual one while an attempt runs."""
        if self._host_timer:
            self._host_timer.cancel()
        due_at = self._get_next_due_time()
        if due_at is not None and (self.running_attempt_count or not self.is_virtual):
            self._host_timer = self.host.call_later(due_at - self._now, self._fire_timers, due_at)

    def time(self) -> float:
        return self._now

    def call_soon(
        self, callback: Callable[..., object], *args: object, context: Context | None = None
    ) -> _Handle:
        self._ready.append(handle := _Handle())
        handle.callback, handle.args = callback, args
        handle.context = copy_context() if context is None else context
        if not self._is_scheduled:
            self._schedule_iterations()
        return handle

    def call_at(
        self,
        when: float,
        callback: Callable[..., object],
        *args: object,
        context: Context | None = None,
    ) -> _TimerHandle:
        if self.is_evicting:
            raise Evicted
        if self.is_virtual:
            when = round(when, 4)  # Ten sleeps of 0.1 s then reach a timer of 1 s exactly.
        timer = _TimerHandle()
        timer.callback, timer.args, timer.due_at = callback, args, when
        timer.context = copy_context() if context is None else context
        heapq.heappush(self._timers, (when, next(self._timer_sequence), timer))
        self._schedule_iterations()
        return timer

    def call_later(
        self,
        delay: float,
        callback: Callable[..., object],
        *args: object,
        context: Context | None = None,
    ) -> _TimerHandle:
        return self.call_at(self._now + delay, callback, *args, context=context)

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task[T](
        self,
        coro: Coroutine[Any, Any, T],
        *,
        name: str | None = None,
        context: Context | None = None,
        eager_start: bool | None = None,
    ) -> asyncio.Task[T]:
        task = asyncio.Task(coro, loop=self, name=name, context=context)
        # Pruning finished tasks in batches is cheaper than a done callback on each task.
        if len(self._tasks) >= self._prune_threshold:
            self._tasks = [existing for existing in self._tasks if not existing.done()]
            self._prune_threshold = 2 * len(self._tasks) + 64
        self._tasks.append(task)
        if self.is_evicting:
            task.cancel()
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.is_evicting:
            self.host.call_exception_handler(context)

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False
