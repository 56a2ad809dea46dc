"""The workload that both implementations run, and the record of its side effects."""

import time
from dataclasses import dataclass, field

from pydantic import BaseModel

CONCURRENCY = 50
ITEMS_PER_RUN = 500
"""Each workflow run processes this many items, and then continues as new."""


class Batch(BaseModel):
    """Applies one effect for each index below `size`, then calls a final step."""

    size: int
    uses_children: bool
    """Whether each effect is the only step of a child workflow."""
    is_local: bool = False
    """Whether the step of a child is a local activity."""
    should_reject: bool = False
    """Whether the final step is rejected, which compensates every effect."""

    def get_run_indexes(self, first_index: int) -> range:
        """Return the indexes of the workflow run that begins at `first_index`."""
        return range(first_index, min(first_index + ITEMS_PER_RUN, self.size))


@dataclass
class Effects:
    """The side effects of one batch, in the memory of the worker process."""

    applied: set[int] = field(default_factory=set)
    compensated: set[int] = field(default_factory=set)
    final_step_time: float = 0
    """The `time.perf_counter()` of the final step."""

    def clear_indexes(self) -> None:
        self.applied.clear()
        self.compensated.clear()

    def record_final_step(self) -> None:
        self.final_step_time = time.perf_counter()

    def check_batch(self, batch: Batch) -> None:
        """Raise `RuntimeError` unless the effects are exactly those that `batch` must have."""
        indexes = set(range(batch.size))
        expected_compensated = indexes if batch.should_reject else set()
        if (self.applied, self.compensated) != (indexes, expected_compensated):
            raise RuntimeError(
                f"{len(self.applied):,} effects were applied and {len(self.compensated):,} "
                f"compensated; expected {batch.size:,} and {len(expected_compensated):,}"
            )


effects = Effects()
