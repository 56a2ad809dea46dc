"""Keeps the commands of one workflow task within gRPC's message limit of 4 MiB."""

import asyncio
from collections.abc import Callable, Iterable

from temporalio import workflow

from sagas.definitions.serialization import Json, RuleCheck
from sagas.engine.limits import MAX_PAYLOAD_BYTES
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.payload_sizes import (
    EXPANSION_LEVELS,
    INLINE_LIMIT_LEVELS,
    PayloadSizes,
)
from sagas.runtimes.temporal.worker_context import record_flag
from sagas.runtimes.temporal.workflow.local_activity_tracker import get_workflow_task_id

# Both are stored sizes, which a codec may expand by 38%.
_MAX_BYTES_PER_TASK = 2_900_000
_MAX_SCHEDULED_BYTES_PER_TASK = 2_000_000
_MAX_UNSCALED_BYTES = 2_000


class TaskBudget:
    """Measures payloads, and counts those of the current workflow task.

    Args:
        worker_sizes: The properties of this worker's data converter.
        uses_rule: The runtime's `uses_rule`.
        is_format_1: Returns whether the run began in format 1, which counts the size of the JSON.
    """

    def __init__(
        self, worker_sizes: PayloadSizes, uses_rule: RuleCheck, is_format_1: Callable[[], bool]
    ) -> None:
        self._worker_sizes, self._uses_rule, self._is_format_1 = (
            worker_sizes,
            uses_rule,
            is_format_1,
        )
        self._expansion: float | None = None
        self._recorded_sizes: PayloadSizes | None = None
        self._task_id = 0
        self._sent_bytes = 0
        self._next_task_lock = asyncio.Lock()

    def get_stored_size(self, values: Iterable[Json]) -> int:
        """Return an upper bound for the payloads of `values`, which is the same in a replay."""
        sizes = list(map(len, values))
        if (total := sum(sizes)) <= _MAX_UNSCALED_BYTES or self._is_format_1():
            return total
        return self._record_sizes(max(sizes)).get_stored_size(sizes)

    def get_max_json_size(self, stored_size: int) -> int:
        """Return the largest result that a worker may send. No command depends on it."""
        sizes = (
            PayloadSizes() if self._is_format_1() else self._recorded_sizes or self._worker_sizes
        )
        return sizes.get_max_json_size(stored_size)

    def try_reserve_local_call(self, size: int) -> bool:
        """Reserve `size` bytes for a local step's input, if any result would fit in this task."""
        fits = self.add_sent_bytes(0) + MAX_PAYLOAD_BYTES <= _MAX_BYTES_PER_TASK
        return (fits or not self._uses_rule("task-budget")) and self._try_reserve_bytes(size)

    async def reserve_bytes(self, size: int) -> None:
        """Reserve `size` bytes, in a later workflow task if they do not fit in this one."""
        if not self._try_reserve_bytes(size):
            async with self._next_task_lock:
                while not self._try_reserve_bytes(size):
                    await workflow.sleep(0.001, summary="start a workflow task for a large call")

    async def reserve_closing_command(self, values: Iterable[Json]) -> None:
        """Return in a workflow task that has capacity for the result or the next run's input."""
        size = self.get_stored_size(values)
        if self.add_sent_bytes(0) + size > _MAX_BYTES_PER_TASK and self._uses_rule("task-budget"):
            await self.reserve_bytes(size)

    def count_internal_result(self, data: Json) -> None:
        """Count the result of an internal activity, if the calls after it might not fit."""
        size = self.get_stored_size([data])
        if size + _MAX_SCHEDULED_BYTES_PER_TASK > _MAX_BYTES_PER_TASK and self._uses_rule(
            "task-budget"
        ):
            self.add_sent_bytes(size)

    def add_sent_bytes(self, size: int) -> int:
        """Count `size` bytes unconditionally, and return the total of this workflow task."""
        if (task_id := get_workflow_task_id()) != self._task_id:
            self._task_id, self._sent_bytes = task_id, 0
        self._sent_bytes += size
        return self._sent_bytes

    def _try_reserve_bytes(self, size: int) -> bool:
        sent_bytes = self.add_sent_bytes(0)
        if sent_bytes and sent_bytes + size > _MAX_SCHEDULED_BYTES_PER_TASK:
            return False
        self._sent_bytes += size
        return True

    def _record_sizes(self, largest_size: int) -> PayloadSizes:
        """Record the worker's properties on their first use. The defaults add no marker."""
        worker = self._worker_sizes
        if self._recorded_sizes or workflow.unsafe.is_read_only():
            return self._recorded_sizes or worker
        if self._expansion is None:
            self._expansion = (
                _record_level(worker.expansion, EXPANSION_LEVELS, names.CODEC_PATCH) or 1
            )
        if largest_size * self._expansion <= INLINE_LIMIT_LEVELS[0]:
            return PayloadSizes(self._expansion)
        inline_limit = _record_level(worker.inline_limit, INLINE_LIMIT_LEVELS, names.STORAGE_PATCH)
        self._recorded_sizes = PayloadSizes(self._expansion, inline_limit)
        return self._recorded_sizes


def _record_level[T](value: T | None, levels: Iterable[T], patch_format: str) -> T | None:
    """Return the worker-specific `value` deterministically, or `None` if it is not in `levels`."""
    flagged = (level for level in levels if record_flag(level == value, patch_format.format(level)))
    return next(flagged, None)
