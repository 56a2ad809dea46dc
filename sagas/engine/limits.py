"""Size limits, chosen so that a saga's history always has capacity for its rollback."""

from collections.abc import Callable

MAX_PAYLOAD_BYTES = 1_500_000
"""The JSON size of a call's arguments plus its result. Temporal allows 2 MiB after the codec."""
MAX_IN_FLIGHT = 1_000
"""Concurrent step calls. Temporal allows 2,000 pending activities."""
MAX_STEPS = 3_000
"""Step calls before the pivot, in one run."""
SUGGESTED_STEPS_PER_RUN = 1_000
MAX_CHILD_STACK_BYTES = 4_000
"""The part of its stack that a child saga returns to its parent. The rest is stored in pages."""
MAX_CARRIED_STACK_BYTES = 64_000
"""The part of its stack that a run passes to the next one. The rest is stored in pages."""
CHILD_WORKFLOW_COST = 1.5
"""The history events of a child workflow, in units of an activity's."""

# Temporal terminates a workflow at 51,200 events or 50 MiB. The margin is for repairs and codecs.
_MAX_HISTORY_EVENTS = 48_000
_MAX_HISTORY_BYTES = 36_000_000
_EVENTS_PER_CALL = 7
_OVERHEAD_BYTES_PER_CALL = 2_000

HISTORY_LIMIT_MESSAGE = (
    "the saga's history is nearing Temporal's limit; "
    "call sagas.continue_as_new() when sagas.should_continue_as_new() is true, "
    "or pass references instead of large values"
)


class HistoryBudget:
    """Reserves history capacity for the calls in flight and the pending compensations.

    Args:
        get_history_size: Returns the current number of events and bytes.
    """

    def __init__(self, get_history_size: Callable[[], tuple[int, int]]) -> None:
        self._get_history_size = get_history_size
        self._reservations: dict[int, tuple[float, int]] = {}
        self._reserved_activities = 0.0
        self._reserved_bytes = 0

    def set_reservation(self, call_number: int, activity_count: float, payload_size: int) -> None:
        """Replace a call's reservation by `activity_count` activities of `payload_size` bytes."""
        old_count, old_size = self._reservations.pop(call_number, (0, 0))
        size = int(activity_count) * (payload_size + _OVERHEAD_BYTES_PER_CALL)
        if activity_count:
            self._reservations[call_number] = activity_count, size
        self._reserved_activities += activity_count - old_count
        self._reserved_bytes += size - old_size

    def release_reservation(self, call_number: int) -> None:
        self.set_reservation(call_number, 0, 0)

    def get_remaining_bytes(self) -> int:
        """Return the unreserved capacity. It is negative if the event or byte limit is exceeded."""
        event_count, byte_count = self._get_history_size()
        if event_count + self._reserved_activities * _EVENTS_PER_CALL > _MAX_HISTORY_EVENTS:
            return -1
        return _MAX_HISTORY_BYTES - byte_count - self._reserved_bytes


def get_size_error(label: str, size: int, max_size: int = MAX_PAYLOAD_BYTES) -> str | None:
    """Return an error message for the value `label` if `size` exceeds `max_size`, in bytes."""
    if size <= max_size:
        return None
    return (
        f"{label} is too large: {size:,} bytes ({size / 1e6:.1f} MB), and the limit is "
        f"{max_size:,}; store it elsewhere and pass a reference"
    )


def get_limit_error(
    args_size: int, in_flight_count: int, call_count: int, remaining_bytes: int
) -> str | None:
    """Return an error message if one more step call would exceed a limit."""
    if in_flight_count >= MAX_IN_FLIGHT:
        return f"{MAX_IN_FLIGHT:,} steps are in flight, the limit; use an asyncio.Semaphore"
    if call_count >= MAX_STEPS:
        return (
            f"this run has made {MAX_STEPS:,} step calls, the limit; "
            "call sagas.continue_as_new() when sagas.should_continue_as_new() is true"
        )
    # The history stores the arguments twice: for the step and for its compensation.
    is_history_full = remaining_bytes < 2 * args_size
    return get_size_error("its input", args_size) or (
        HISTORY_LIMIT_MESSAGE if is_history_full else None
    )
