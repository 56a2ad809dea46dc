"""Sends the heartbeats of running attempts from a thread, because a step may block the event loop.

A blocked loop has three other consequences, which are handled here too:

- Activity and workflow tasks wait in SDK Core, where they time out: see `wait_until_admitted`.
- The timeouts of other attempts would expire: see `create_timer`.
- The developer needs to know which step to fix: see `StallLogger`.
"""

import asyncio
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.bridge.proto import ActivityHeartbeat
from temporalio.client import AsyncActivityCancelledError
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from sagas.definitions.step import ActivityDefinition
from sagas.runtimes.temporal.stall_detector import SAMPLE_INTERVAL, Stall, StallDetector
from sagas.runtimes.temporal.stall_logger import StallLogger

heartbeats_per_timeout: ContextVar[float] = ContextVar("sagas.heartbeats_per_timeout", default=2)
"""Heartbeats are billed. A test raises this, so that a cancellation reaches its step sooner."""

_ADMISSION_INTERVAL = 0.01
_IDLE_INTERVAL = 0.25
_RECENT_STALL_SECONDS = 8.0

_current_watchdog: ContextVar[_Watchdog] = ContextVar("sagas.watchdog")
_current_attempt: ContextVar[RunningAttempt] = ContextVar("sagas.running_attempt")


@contextmanager
def run_watchdog(worker: Worker) -> Iterator[None]:
    """Run the thread that heartbeats the attempts of `worker`, which must run inside the block."""
    watchdog = _Watchdog(worker)
    threading.Thread(target=watchdog.run, name="sagas-watchdog", daemon=True).start()
    try:
        with _current_watchdog.set(watchdog):
            yield
    finally:
        watchdog.stop_requested.set()


@contextmanager
def send_heartbeats(
    definition: ActivityDefinition, info: activity.Info, timeout: float, remaining_seconds: float
) -> Iterator[RunningAttempt]:
    """Heartbeat for the current attempt of `definition` while the block runs.

    Args:
        definition: The step or compensation.
        info: The attempt's activity.
        timeout: The attempt's timeout. After it, heartbeats are sent only while the loop runs.
        remaining_seconds: What is left of `Retry.within`. The timeout is never extended beyond it.
    """
    watchdog = _current_watchdog.get()
    attempt = RunningAttempt(watchdog, definition, info, timeout, remaining_seconds)
    with watchdog.lock:
        watchdog.attempts.add(attempt)
    try:
        with _current_attempt.set(attempt):
            yield attempt
    finally:
        if attempt.timeout_check:
            attempt.timeout_check.cancel()
        with watchdog.lock:
            watchdog.attempts.remove(attempt)


def get_serialization_context(info: activity.Info) -> ActivitySerializationContext:
    """Return the context in which the SDK decodes the heartbeat details of the activity `info`."""
    return ActivitySerializationContext(
        namespace=info.namespace,
        workflow_id=info.workflow_id,
        workflow_type=info.workflow_type,
        activity_type=info.activity_type,
        activity_id=info.activity_id,
        activity_task_queue=info.task_queue,
        is_local=info.is_local,
    )


class RunningAttempt:
    """An attempt that the watchdog heartbeats. All times are `time.monotonic()` values."""

    def __init__(
        self,
        watchdog: _Watchdog,
        definition: ActivityDefinition,
        info: activity.Info,
        timeout: float,
        remaining_seconds: float,
    ) -> None:
        self._watchdog, self.definition, self.info = watchdog, definition, info
        self.started_at = time.monotonic()
        self._max_deadline = self.started_at + remaining_seconds
        self.deadline = min(self.started_at + timeout, self._max_deadline)
        timeout_delta = None if info.is_local else info.heartbeat_timeout
        self.heartbeat_timeout = timeout_delta.total_seconds() if timeout_delta else math.inf
        self.heartbeat_interval = self.heartbeat_timeout / heartbeats_per_timeout.get()
        self.next_heartbeat_at = self.started_at + self.heartbeat_interval
        self.has_sent_heartbeat = False
        self.encoded_details: Sequence[Payload] = ()
        self._details: Sequence[RawValue] = ()
        self.timeout_check: asyncio.TimerHandle | None = None

    def set_details(
        self, details: Sequence[RawValue], encoded: Sequence[Payload], *, is_new: bool
    ) -> None:
        """Set the details of later heartbeats. New details trigger the first heartbeat."""
        with self._watchdog.lock:
            self._details, self.encoded_details = details, encoded
            if is_new and not self.has_sent_heartbeat:
                self._watchdog.send_heartbeat(self)

    async def wait_until_admitted(self) -> float:
        """Delay the attempt if its task is late or its step blocks, and return the seconds waited.

        The tasks behind it in Core would time out if it blocked the loop now. So the worker
        receives all of them first, and then starts the delayed attempts one at a time.
        """
        watchdog = self._watchdog
        is_late = not self.info.is_local and watchdog.is_task_late(self)
        if not (is_late or watchdog.has_blocked_recently(self.definition)):
            return 0
        watchdog.delayed_attempt_count += 1
        if is_late and not await self._send_first_heartbeat():
            # Core gets the same response, and then cancels this task with the reason.
            self.next_heartbeat_at = 0
            await asyncio.Future()
        async with watchdog.admission_lock:
            previous_count = None
            while previous_count != watchdog.delayed_attempt_count:
                previous_count = watchdog.delayed_attempt_count
                await asyncio.sleep(_ADMISSION_INTERVAL)
        return time.monotonic() - self.started_at

    def create_timer(self, timeout: float) -> asyncio.Timeout:
        """Return an `asyncio.timeout` that excludes the time for which other steps block."""
        timer, loop = asyncio.timeout(None), asyncio.get_running_loop()
        self.started_at = time.monotonic()
        self.deadline = self.started_at + timeout
        self.timeout_check = loop.call_later(timeout, self._check_deadline, timer)
        return timer

    def _check_deadline(self, timer: asyncio.Timeout) -> None:
        self._watchdog.end_stall()
        loop = asyncio.get_running_loop()
        if (remaining_seconds := self.deadline - time.monotonic()) > 0:
            self.timeout_check = loop.call_later(remaining_seconds, self._check_deadline, timer)
        else:
            with suppress(RuntimeError):  # The timer's block has exited.
                timer.reschedule(loop.time())

    def extend_deadline(self, seconds: float) -> None:
        self.deadline = min(self.deadline + seconds, self._max_deadline)

    async def _send_first_heartbeat(self) -> bool:
        """Return False if the server has timed out or cancelled the attempt."""
        handle = activity.client().get_async_activity_handle(task_token=self.info.task_token)
        try:
            await handle.with_context(get_serialization_context(self.info)).heartbeat(
                *self._details, rpc_timeout=self.info.heartbeat_timeout
            )
        except AsyncActivityCancelledError:
            return False
        except RPCError as error:
            return error.status != RPCStatusCode.NOT_FOUND
        return True


class _Watchdog:
    """The thread of one worker. `lock` guards `attempts`, their deadlines and the current stall."""

    def __init__(self, worker: Worker) -> None:
        # `activity.heartbeat()` needs the event loop. A heartbeat through the client is not
        # enough, because Core also enforces the heartbeat timeout, and cancels the attempt.
        self._record_heartbeat = worker._bridge_worker.record_activity_heartbeat
        self._detector = StallDetector(_current_attempt)
        self._stall: Stall[RunningAttempt] | None = None
        self._ended_stall: Stall[RunningAttempt] | None = None
        self._min_clock_offset = math.inf
        self._stall_logger = StallLogger()
        self._last_blocked_times: dict[str, float] = {}
        self.attempts: set[RunningAttempt] = set()
        self.lock, self.stop_requested = threading.RLock(), threading.Event()
        self.admission_lock, self.delayed_attempt_count = asyncio.Lock(), 0

    def run(self) -> None:
        while not self.stop_requested.wait(SAMPLE_INTERVAL if self.attempts else _IDLE_INTERVAL):
            with self.lock:
                try:
                    stall = self._detector.take_sample()
                except RuntimeError:  # The loop was closed while the worker was running.
                    return
                if stall is not self._stall:
                    self.end_stall()
                    self._stall = stall
                self._send_due_heartbeats(is_stalled=stall is not None)
            # The watchdog of another worker on this loop logs the attempts of that worker.
            if stall and (stall.owner is None or stall.owner in self.attempts):
                self._record_stall(stall)

    def send_heartbeat(self, attempt: RunningAttempt) -> None:
        attempt.next_heartbeat_at = time.monotonic() + attempt.heartbeat_interval
        attempt.has_sent_heartbeat = True
        self._record_heartbeat(
            ActivityHeartbeat(task_token=attempt.info.task_token, details=attempt.encoded_details)
        )

    def has_blocked_recently(self, definition: ActivityDefinition) -> bool:
        blocked_at = self._last_blocked_times.get(definition.name, -math.inf)
        return time.monotonic() - blocked_at < _RECENT_STALL_SECONDS

    def is_task_late(self, attempt: RunningAttempt) -> bool:
        """Return whether a blocked loop delayed the task of `attempt`, which has just arrived."""
        # The smallest offset is the difference between the clocks of the worker and the server.
        clock_offset = attempt.started_at - attempt.info.started_time.timestamp()
        self._min_clock_offset = min(self._min_clock_offset, clock_offset)
        delay = clock_offset - self._min_clock_offset
        seconds_since_stall = attempt.started_at - self._detector.last_stalled_at
        return delay > attempt.heartbeat_timeout / 8 and seconds_since_stall < _RECENT_STALL_SECONDS

    def end_stall(self) -> None:
        """Extend the deadlines of the attempts that the current stall delayed.

        This happens only at the end of a stall, so that one that never ends extends nothing.
        """
        with self.lock:
            stall = self._stall
            if stall is None or stall.owner is None or stall is self._ended_stall:
                return
            self._ended_stall = stall
            for attempt in self.attempts:
                if attempt is not stall.owner and attempt.started_at < stall.started_at:
                    attempt.extend_deadline(stall.seconds)

    def _record_stall(self, stall: Stall[RunningAttempt]) -> None:
        definition = stall.owner.definition if stall.owner else None
        self._stall_logger.record_sample(definition, stall.seconds, self._detector.get_stack())
        # Admission limits a step's throughput, so a single pause of the process must not cause it.
        if (
            definition
            and definition.name in self._stall_logger.logged_names
            and stall.seconds > 1.5 * SAMPLE_INTERVAL
        ):
            self._last_blocked_times[definition.name] = time.monotonic()

    def _send_due_heartbeats(self, *, is_stalled: bool) -> None:
        now = time.monotonic()
        for attempt in self.attempts:
            # A blocked loop cannot cancel an attempt at its deadline, so the server times it out.
            if now >= attempt.next_heartbeat_at and not (is_stalled and now > attempt.deadline):
                self.send_heartbeat(attempt)
