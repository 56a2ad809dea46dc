"""Detects, from another thread, that an event loop is blocked, and which task blocks it."""

import asyncio
import math
import sys
import threading
import time
from contextvars import ContextVar
from traceback import walk_stack
from types import FrameType

SAMPLE_INTERVAL = 0.05

_MAX_SAMPLE_SECONDS = 5 * SAMPLE_INTERVAL
"""The most that one sample counts for, because the whole process may have been suspended."""


class Stall[T]:
    """A period in which `owner` blocks the event loop. `None` is code that has no owner."""

    def __init__(self, owner: T | None, started_at: float) -> None:
        self.owner, self.started_at, self.seconds = owner, started_at, 0.0


class StallDetector[T]:
    """Samples the running event loop. The owner of a task is its value of `owner_variable`."""

    def __init__(self, owner_variable: ContextVar[T]) -> None:
        self._owner_variable = owner_variable
        self._loop, self._thread_id = asyncio.get_running_loop(), threading.get_ident()
        self._is_probe_pending = False
        self._sampled_at = time.monotonic()
        self._stall: Stall[T] | None = None
        self.last_stalled_at = -math.inf

    def take_sample(self) -> Stall[T] | None:
        """Return the current stall, if the loop has not run a callback since the last sample."""
        previous_sampled_at, self._sampled_at = self._sampled_at, time.monotonic()
        if not self._is_probe_pending:
            self._is_probe_pending, self._stall = True, None
            self._loop.call_soon_threadsafe(self._acknowledge_probe)
            return None
        task = asyncio.current_task(self._loop)
        owner = task.get_context().get(self._owner_variable) if task else None
        if self._stall is None or self._stall.owner is not owner:
            self._stall = Stall(owner, self._sampled_at)
        self._stall.seconds += min(self._sampled_at - previous_sampled_at, _MAX_SAMPLE_SECONDS)
        self.last_stalled_at = self._sampled_at
        return self._stall

    def get_stack(self) -> list[tuple[FrameType, int]]:
        """Return the frames and line numbers of the loop's thread, innermost first."""
        frame = sys._current_frames().get(self._thread_id)
        return list(walk_stack(frame)) if frame else []

    def _acknowledge_probe(self) -> None:
        self._is_probe_pending = False
