"""What the history of one workflow run records."""

from dataclasses import dataclass, field

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
)

from sagas.definitions.report import Report
from sagas.definitions.serialization import NULL, Json
from sagas.engine.active_calls import RetryingCall
from sagas.engine.carried_state import CarriedState, ContinuedState
from sagas.engine.events import (
    CallStarted,
    Event,
    IncidentRepaired,
    SavedStack,
)
from sagas.engine.failures import Failure
from sagas.runtimes.temporal.history.composition import read_child_result
from sagas.runtimes.temporal.history.exit_records import ExitRecord
from sagas.runtimes.temporal.history.lost_tasks import LostTask, LostTasks
from sagas.runtimes.temporal.history.payloads import StoredPayloads
from sagas.runtimes.temporal.history.schema import (
    FORMAT_VERSION,
)


@dataclass(slots=True)
class RunHistory:
    """What the history of one workflow run records."""

    workflow_id: str
    run_id: str
    workflow_type: str = ""
    task_queue: str = ""
    seed: str = ""
    """The original run id, which a reset preserves."""
    format_version: int = FORMAT_VERSION
    """The lowest format version of its records."""
    is_first_run: bool = False
    """Whether the run has no predecessor, and was started by a request that refuses a used id."""
    input: StoredPayloads | None = None
    overrides: StoredPayloads | None = None
    """The options of `a_saga.options()`."""
    context: StoredPayloads | None = None
    """The values of the context variables at the start."""
    headers: dict[str, Payload] = field(default_factory=dict)
    """The headers of the start request."""
    events: list[Event] = field(default_factory=list)
    requested_at: float = 0
    closed_at: float | None = None
    close_failure: Failure | None = None
    """Why the workflow closed, if it did not complete."""
    rollback_report: Report | None = None
    """The report in the failure that closed the workflow, if there is one."""
    task_failure: Failure | None = None
    """Why the latest workflow task failed, if it did."""
    is_cancel_requested: bool = False
    is_task_in_flight: bool = False
    """Whether a worker is running a workflow task, and so possibly local steps."""
    lost_task_event_id: int = 0
    """The event that ended the last workflow task whose commands were discarded, or 0."""
    is_last_task_lost: bool = False
    """Whether no workflow task completed after that one."""
    lost_tasks: LostTasks = field(default_factory=LostTasks)
    reset_base_run_ids: list[str] = field(default_factory=list)
    resumptions: dict[int, ExitRecord] = field(default_factory=dict)
    """The resets that `resume` requested, by event id."""
    resumed_at: float = 0
    """The time of the last reset, if `resume` requested it."""
    task_offsets: dict[int, int] = field(default_factory=dict)
    """By the id of each WorkflowTaskCompleted event, the number of `events` before it."""
    outcomes: dict[str, StoredPayloads | Failure] = field(default_factory=dict)
    """The last result or failure of each request, by idempotency key."""
    pending_activities: dict[str, tuple[CallStarted, DataConverter]] = field(default_factory=dict)
    """The calls whose activities have not ended, by activity id."""
    failed_calls: dict[str, RetryingCall] = field(default_factory=dict)
    """By idempotency key: the calls with a failed activity that the engine has not ended."""
    task_retries: list[IncidentRepaired] = field(default_factory=list)
    """The operators' retries of a failing workflow task."""
    signal_count: int = 0
    pending_timers: dict[str, tuple[float, StoredPayloads]] = field(default_factory=dict)
    """The fire time and the summary of each timer that has a summary, by timer id."""
    args: dict[int, StoredPayloads] = field(default_factory=dict)
    results: dict[int, StoredPayloads] = field(default_factory=dict)
    """`args` and `results` are keyed by call number."""
    carried_state: CarriedState = field(default_factory=CarriedState)
    has_continued_as_new: bool = False
    continued_state: ContinuedState | None = None
    """What `sagas.continue_as_new` passed to this run."""
    result: StoredPayloads | None = None
    parent_id: str = ""
    parent_call: CallStarted | None = None
    """The call of the parent that started this workflow, if the parent is a saga."""

    def add_lost_task(self, task: LostTask) -> None:
        self.lost_task_event_id, self.is_last_task_lost = task.event_id, True
        self.lost_tasks.add_task(task, self.events, self.format_version)

    def get_lost_tasks(self, checkpoint_event_id: int = 0) -> list[LostTask]:
        """Return the tasks lost after `checkpoint_event_id` that may have run unrecorded steps."""
        return self.lost_tasks.select_tasks(self.events, checkpoint_event_id)

    @property
    def may_lack_last_steps(self) -> bool:
        """Whether the last workflow task was lost, and may have run steps."""
        return self.is_last_task_lost and bool(self.get_lost_tasks(self.lost_task_event_id - 1))

    async def decode_first_args(self) -> list[Json] | None:
        """Return the arguments that the saga was started with, unless they were not carried."""
        if state := self.continued_state:
            return None if state.args is None else [arg.encode() for arg in state.args]
        assert self.input
        return await self.input.decode_json()

    async def decode_result(self) -> tuple[Json, SavedStack | None]:
        """Return the result of the completed run, and the stack that it returned to its parent."""
        assert self.result
        data = next(iter(await self.result.decode_json()), NULL)
        has_stack = self.parent_call and self.parent_call.compensation
        return read_child_result(data) if has_stack else (data, None)

    @property
    def has_earlier_effects(self) -> bool:
        """Whether a run that this one continues left side effects that no rollback removes."""
        state = self.carried_state
        return state.has_applied_effects or state.abandonment is not None
