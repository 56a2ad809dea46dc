"""The state that a run passes to the run that continues it."""

from dataclasses import dataclass, field, replace

from sagas.engine.events import EventPublished, SagaClosed, SavedStack
from sagas.engine.update_messages import UpdateReply


@dataclass(slots=True)
class CarriedState:
    """What `continue_as_new` stores in the new run. It is serializable.

    Attributes:
        run_id: The run that wrote this state.
        has_applied_effects: Whether an earlier run of the saga passed its pivot, or applied a step
            that it did not compensate.
        abandonment: The last close of a `transaction()` block that needs an operator.
        signals: The values that were not consumed, oldest first, by signal name. The bytes of each
            are decoded as Latin-1, which is lossless for any payload.
        signal_counts: Replaces `signals` if the values are too large to store: for each name, how
            many of the last values in the history of `run_id` were not consumed.
    """

    run_id: str = ""
    has_applied_effects: bool = False
    abandonment: SagaClosed | None = None
    signals: dict[str, list[str]] = field(default_factory=dict)
    signal_counts: dict[str, int] = field(default_factory=dict)

    def select_for_run(
        self, previous_run_id: str | None, *, attempt: int, is_cron: bool
    ) -> CarriedState:
        """Return the part that applies to a run, since retries and cron runs inherit this state.

        The signals were delivered to the first attempt, and a cron run is a new saga.
        """
        if previous_run_id == self.run_id:
            return self
        if is_cron and attempt == 1:
            return CarriedState()
        return replace(self, signals={}, signal_counts={})


@dataclass(slots=True)
class ContinuedState:
    """What `sagas.continue_as_new` passes to the new run. It is serializable.

    Attributes:
        stack: The pending compensations. Its `run_id` is the run that wrote this state.
        call_count: The step calls of the earlier runs.
        requested_at: When the first run was started, from which the deadline counts.
        digest: The hash of the first run's arguments, whose history may expire.
        args: Those arguments, unless they are large and the saga has no compensation to take them.
        is_pivoted: Whether the saga has passed its pivot.
        is_cancel_requested: Whether a cancellation arrived too late for the previous run.
        published_events: The latest value of each `Event`.
        update_replies: The replies of the latest updates, by idempotency key.
        committed_count: The independent transactions that have committed side effects.
    """

    stack: SavedStack
    call_count: int
    requested_at: float
    digest: str
    args: list[str] | None = None
    is_pivoted: bool = False
    is_cancel_requested: bool = False
    published_events: list[EventPublished] = field(default_factory=list)
    update_replies: dict[str, UpdateReply] = field(default_factory=dict)
    committed_count: int = 0
