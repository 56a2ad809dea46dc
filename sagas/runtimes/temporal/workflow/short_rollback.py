"""Decides when a rollback may omit the search attribute update to `COMPENSATING`.

Each update is a billed Action, and a short rollback closes before visibility would show it. The
update is deferred for as long as each workflow task schedules another compensation on this task
queue, or ends the last one. An attempt that fails or is slow sends a signal, and the workflow task
for that signal does neither.
"""

from temporalio import workflow

from sagas.definitions.report import Phase
from sagas.engine.runtime import Outcome, Request
from sagas.runtimes.temporal.history.names import FORMAT_MEMO_KEY
from sagas.runtimes.temporal.workflow.local_activity_tracker import get_workflow_task_id

MAX_DEFERRAL_SECONDS = 2.0


class ShortRollback:
    """Tracks the requests of one run.

    A patch marker would cost more than it saves. So a run takes part only if neither its caller nor
    the build that scheduled its last call is of format 1, and this task runs on that same build.
    """

    def __init__(self) -> None:
        self._is_last_call_format_2 = False
        self._scheduling_build: object = None
        self._deferred_task_id = 0
        self._started_at: float | None = None

    @property
    def is_format_2(self) -> bool:
        return self._is_last_call_format_2 and FORMAT_MEMO_KEY in workflow.info().raw_memo

    @property
    def defers_status(self) -> bool:
        """Whether the current workflow task leaves the update to a later one."""
        return self._deferred_task_id == get_workflow_task_id()

    def record_request(self, request: Request, *, is_rolling_back: bool) -> None:
        """Call before `request` is scheduled. It marks a request that must report a delay."""
        is_own_activity = not (request.task_queue or request.is_external or request.is_workflow)
        if is_rolling_back and is_own_activity and request.event.phase is Phase.COMPENSATION:
            request.policy.reports_delay = self.defer_status()
        self._scheduling_build = workflow.info().get_current_deployment_version()

    def defer_status(self) -> bool:
        """Defer the update past the current workflow task if possible. Return whether it is."""
        self._started_at = self._started_at or workflow.time()
        if (
            self.is_format_2
            and self._scheduling_build == workflow.info().get_current_deployment_version()
            and workflow.time() - self._started_at < MAX_DEFERRAL_SECONDS
        ):
            self._deferred_task_id = get_workflow_task_id()
        return self.defers_status

    def record_outcome(self, outcome: Outcome) -> None:
        self._is_last_call_format_2 = outcome.digest is not None
