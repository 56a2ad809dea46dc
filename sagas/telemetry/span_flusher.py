"""Flushes a tracer provider on a background thread, for callers that wait a bounded time."""

import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from sagas.telemetry.log_messages import logger

FLUSH_TIMEOUT_SECONDS = 0.5
"""It must be much less than the 2 s after which the SDK reports a workflow as deadlocked."""


class SpanFlusher:
    """Requests that arrive during a flush of `provider` share the next one."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider
        self._lock, self._requested = threading.Lock(), threading.Event()
        self._next_flush = threading.Event()
        self._is_collector_slow = False
        threading.Thread(target=self._run_flush_loop, name="sagas-flush", daemon=True).start()

    def request_flush(self) -> Callable[[], None]:
        """Request a flush of the spans that have ended, and return a function that waits for it.

        After one timeout, no caller waits until a flush has finished within the timeout again.
        """
        with self._lock:
            flushed = self._next_flush
            self._requested.set()

        def wait_for_flush() -> None:
            if not self._is_collector_slow and not flushed.wait(FLUSH_TIMEOUT_SECONDS):
                self._is_collector_slow = True

        return wait_for_flush

    def _run_flush_loop(self) -> None:
        while self._requested.wait():
            with self._lock:
                flushed, self._next_flush = self._next_flush, threading.Event()
                self._requested.clear()
            started_at = time.monotonic()
            try:
                self._provider.force_flush()
            except Exception:
                logger.exception("failed to flush spans; the saga is not affected")
            self._is_collector_slow = time.monotonic() - started_at > FLUSH_TIMEOUT_SECONDS
            flushed.set()


get_span_flusher = cache(SpanFlusher)
