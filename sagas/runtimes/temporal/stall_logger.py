"""Logs the step, or the other code, that blocks a worker's event loop."""

import logging
import time
from collections import Counter
from types import FrameType

from sagas.definitions.step import ActivityDefinition
from sagas.runtimes.temporal.stall_detector import SAMPLE_INTERVAL

_LOG_INTERVAL = 60.0
_MIN_STALL_SECONDS = 2.0
_MIN_SAMPLE_COUNT = round(1 / SAMPLE_INTERVAL)

logger = logging.getLogger("sagas")


class StallLogger:
    """Logs a stall of 2 s, or a step whose stalls total 1 s, once a minute for each step."""

    def __init__(self) -> None:
        self._interval_ends_at = 0.0
        self._sample_counts: Counter[str | None] = Counter()
        self.logged_names: set[str | None] = set()

    def record_sample(
        self,
        definition: ActivityDefinition | None,
        stall_seconds: float,
        stack: list[tuple[FrameType, int]],
    ) -> None:
        """Count one sample of a stall in `definition`, or outside any step if it is `None`."""
        if (now := time.monotonic()) >= self._interval_ends_at:
            self._interval_ends_at = now + _LOG_INTERVAL
            self._sample_counts.clear()
            self.logged_names.clear()
        name = definition.name if definition else None
        step_stack = [
            (frame, line_number)
            for frame, line_number in stack
            if definition and frame.f_globals.get("__name__") == definition.fn.__module__
        ]
        # A busy worker also has short stalls, in the library's code around a step.
        self._sample_counts[name] += bool(step_stack)
        is_significant = (
            stall_seconds >= _MIN_STALL_SECONDS or self._sample_counts[name] >= _MIN_SAMPLE_COUNT
        )
        if not (is_significant and stack) or name in self.logged_names:
            return
        self.logged_names.add(name)
        frame, line_number = (step_stack or stack)[0]
        logger.warning(
            "%s is blocking the event loop at %s:%s, which delays every saga on this worker; "
            "move the blocking call to a synchronous step or to asyncio.to_thread",
            name or "code outside a step",
            frame.f_code.co_filename,
            line_number,
            extra={"step": name} if name else None,
        )
