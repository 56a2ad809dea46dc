"""`now()` and `uuid4()`, which keep their values when `resume` executes a workflow task again."""

from datetime import datetime
from uuid import UUID

from temporalio import workflow

from sagas.engine.events import to_datetime
from sagas.engine.keys import derive_key
from sagas.runtimes.temporal.workflow.local_activity_tracker import get_workflow_task_id


class RepeatableValues:
    """A clock reading is a timestamp, keyed by the number of the last `now()` that returned it."""

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._uuid_count = self._now_count = self._task_id = 0
        self._new_readings: dict[float, int] = {}
        self._restored_readings: dict[int, float] = {}

    def generate_uuid(self) -> UUID:
        """Derive the value as an idempotency key is derived, because a reset reseeds the SDK."""
        self._uuid_count += 1
        return UUID(derive_key(self._seed, f"sagas.uuid4 {self._uuid_count}"))

    def get_current_time(self) -> datetime:
        self._discard_earlier_tasks()
        self._now_count += 1
        numbers = [number for number in self._restored_readings if number >= self._now_count]
        timestamp = self._restored_readings[min(numbers)] if numbers else workflow.time()
        self._new_readings[timestamp] = self._now_count
        return to_datetime(timestamp)

    def take_clock_readings(self) -> dict[int, float] | None:
        """Return the readings of this workflow task that no call has recorded yet."""
        if not self._new_readings:
            return None
        self._discard_earlier_tasks()
        readings, self._new_readings = self._new_readings, {}
        return {number: timestamp for timestamp, number in readings.items()} or None

    def restore_clock_readings(self, readings: dict[int, float]) -> None:
        """Make `now()` repeat the `readings` of the earlier run, in this workflow task."""
        self._discard_earlier_tasks()
        self._restored_readings = readings

    def _discard_earlier_tasks(self) -> None:
        if (task_id := get_workflow_task_id()) != self._task_id:
            self._task_id, self._new_readings, self._restored_readings = task_id, {}, {}
