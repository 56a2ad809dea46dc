"""Decides when a step may run as a local activity, and when a lost task may have hidden some.

Temporal records local activities only when the workflow task completes. The unrecorded steps must
therefore be a sequence of successes, which a retry of the task repeats under the same idempotency
keys. After the saga body observes something that a retry could observe differently, the next step
runs as a regular activity, which completes the workflow task before the step runs.
"""

from collections.abc import Callable

from temporalio import workflow

from sagas.runtimes.temporal.history.names import RECONCILE_PATCH
from sagas.runtimes.temporal.worker_context import record_flag

_FIRST_WORKFLOW_TASK_ID = 3


class LocalActivityTracker:
    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._disabled_task_id = 0
        self._check_count = 0
        self._has_open_sequence = self._is_checkpoint_held = False
        self.on_checkpoint: Callable[[bool], None] = lambda is_regular_step: None
        self.should_hold_checkpoint: Callable[[], bool] = lambda: False
        """Returns whether a local step has yet to succeed, which a lost task may have passed."""
        self.running_count = 0
        """The number of steps and compensations that are running locally."""
        self.checkpoint_event_id = 0
        """Only a workflow task lost after this event may have run steps that are not recorded."""
        self.has_unchecked_message = False

    @property
    def is_enabled(self) -> bool:
        return self._is_enabled

    def can_run_locally(self) -> bool:
        is_allowed = self._is_enabled and self._disabled_task_id != get_workflow_task_id()
        self._has_open_sequence |= is_allowed
        return is_allowed

    @property
    def sequence_end_task_id(self) -> int:
        """The last workflow task that stopped running local steps."""
        return max(self.checkpoint_event_id, self._disabled_task_id)

    def may_have_lost_task(self) -> bool:
        """Return whether the history has room for a lost task after the checkpoint."""
        return get_workflow_task_id() > max(self.checkpoint_event_id, _FIRST_WORKFLOW_TASK_ID)

    def disable_for_task(self) -> None:
        """Call when the saga observes something that may differ in a retry of this task."""
        self._disabled_task_id = get_workflow_task_id()

    def set_checkpoint(self) -> None:
        """Call when every attempt of this task schedules a regular activity at this point."""
        self._advance_checkpoint(is_regular_step=True)

    def set_checkpoint_and_disable(self) -> None:
        """Call when every attempt of this task stops running local steps at this point."""
        self.disable_for_task()
        self._advance_checkpoint(is_regular_step=False)

    def mark_reconciled(self) -> None:
        """Call when the side effects of all lost tasks so far are accounted for."""
        self._has_open_sequence = self._is_checkpoint_held = False
        self.set_checkpoint_and_disable()

    def record_message(self) -> None:
        """Call for a raw signal or update, which a lost task may not have received."""
        self.disable_for_task()
        self.has_unchecked_message = self._is_enabled

    def should_check_for_lost_task(self) -> bool:
        self.has_unchecked_message = self._is_checkpoint_held = False
        if not self.may_have_lost_task():
            return False
        self._check_count += 1
        return record_flag(self._is_enabled, RECONCILE_PATCH.format(self._check_count))

    def _advance_checkpoint(self, *, is_regular_step: bool) -> None:
        if self._is_checkpoint_held or (
            self._has_open_sequence and self.may_have_lost_task() and self.should_hold_checkpoint()
        ):
            self._is_checkpoint_held = True
            self.record_message()
        else:
            self.checkpoint_event_id, self._has_open_sequence = get_workflow_task_id(), False
        self.on_checkpoint(is_regular_step)


def get_workflow_task_id() -> int:
    """Return the id of the current WorkflowTaskStarted event, which is the same in a replay."""
    return workflow.info().get_current_history_length()
