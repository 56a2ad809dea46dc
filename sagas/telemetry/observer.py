"""The interface for runtimes: one `SagaObserver` per saga, and one `AttemptObserver` per attempt.

If no provider is set, the observers only log, and OpenTelemetry is not imported.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Self

from sagas.definitions.context import StepContext, is_in_workflow
from sagas.definitions.report import LockState
from sagas.engine.child_incidents import get_original_incident_id
from sagas.engine.events import (
    CallEnded,
    CallStarted,
    CommitReverted,
    Event,
    IncidentOpened,
    IncidentRepaired,
    LockChanged,
    LocksRetained,
    PivotPassed,
    RollbackStarted,
    SagaClosed,
    SagaOpened,
    SignalWait,
    StackRestored,
)
from sagas.engine.runtime import Outcome
from sagas.telemetry.log_messages import (
    Fields,
    attempt_saga_name,
    get_log_level,
    log_attempt,
    log_event,
    logger,
    saga_body_fields,
)
from sagas.telemetry.providers import get_meter_provider, get_tracer_provider
from sagas.telemetry.task_completion import call_on_task_completion

if TYPE_CHECKING:
    from sagas.telemetry.recording import AttemptRecorder, SagaRecorder

_NON_LIFECYCLE_EVENTS = (
    CallStarted,
    CallEnded,
    SignalWait,
    StackRestored,
    CommitReverted,
    LockChanged,
    LocksRetained,
)


class SagaObserver:
    """Emits the logs, spans and metrics for the events of one saga.

    Args:
        saga_name: The name of the saga definition.
        saga_id: The id of the saga.
        seed: A string that is unique to the saga and equal in every replay.
        requested_at: The time of the start request, in seconds since the epoch.
        is_recovery: Whether the events come from the recovery of an interrupted saga.
        is_transaction: Whether the events come from the `transaction()` blocks of a workflow.

    Attributes:
        parent: In process, the observer of the saga that started this one.
        is_page_recovery: Whether the events come from one part of another saga's rollback.
    """

    def __init__(
        self,
        saga_name: str,
        saga_id: str,
        seed: str,
        requested_at: float,
        *,
        is_recovery: bool = False,
        is_transaction: bool = False,
    ) -> None:
        self._saga_name, self._saga_id, self._seed = saga_name, saga_id, seed
        self._requested_at, self._is_recovery = requested_at, is_recovery
        self._log_fields: Fields = {"saga": saga_name, "saga_id": saga_id}
        self._recorder: SagaRecorder | None = None
        self._lock_requests: dict[str, float] = {}
        self._event_count, self._is_transaction = 0, is_transaction
        self.parent: SagaObserver | None = None
        self.is_page_recovery = self._is_continued = self._was_pivoted = False

    def begin_continued_run(self, requested_at: float, *, is_pivoted: bool) -> None:
        """Call this before the first event of a run that follows `sagas.continue_as_new`."""
        self._requested_at, self._is_continued, self._was_pivoted = requested_at, True, is_pivoted

    def record_event(self, event: Event, *, is_replaying: bool) -> None:
        """Process the saga's next `event`. If `is_replaying`, update state but export nothing."""
        self._event_count += 1
        if isinstance(event, _NON_LIFECYCLE_EVENTS):
            if type(event) is LockChanged:
                self._record_lock_change(event, is_replaying)
            if self._recorder and (called := self._recorder.track_uninstrumented_call(event)):
                assert isinstance(event, CallEnded)
                with isolate_telemetry():
                    should_export = self._claim_export(event, is_replaying)
                    self._recorder.record_call(called, event, should_export=should_export)
                    count_call = partial(self._recorder.count_call, called, event)
                    self._count_once(event, is_replaying, count_call)
            return
        if isinstance(event, SagaOpened):
            self._start_recording(event)
        if not (self._recorder or logger.isEnabledFor(get_log_level(event))):
            return
        with isolate_telemetry():
            is_repeat = self._is_duplicate_event(event)
            should_export = self._claim_export(event, is_replaying)
            if self._recorder:
                is_exported = should_export and (not is_repeat or isinstance(event, SagaOpened))
                self._recorder.record_event(event, should_export=is_exported)
                self._log_fields |= self._recorder.trace_fields
                if not is_repeat:
                    count_event = partial(self._recorder.count_event, event)
                    self._count_once(event, is_replaying, count_event)
            if should_export and not is_repeat:
                log_event(event, self._log_fields)

    def _is_duplicate_event(self, event: Event) -> bool:
        """Return whether an earlier run, a descendant or the owner of a page reports `event`."""
        match event:
            case IncidentOpened() | IncidentRepaired():
                return get_original_incident_id(event.incident_id) != event.incident_id
            case SagaOpened():
                return self._is_continued or self.is_page_recovery
            case PivotPassed():
                return self._was_pivoted
        return self.is_page_recovery and isinstance(event, RollbackStarted | SagaClosed)

    def log_warning(self, message: str) -> None:
        """Log `message` at WARNING level, with the saga's fields."""
        with isolate_telemetry():
            logger.warning("%s", message, extra=self._log_fields)

    def _record_lock_change(self, event: LockChanged, is_replaying: bool) -> None:
        with isolate_telemetry():
            if event.holder and self._claim_export(event, is_replaying):
                logger.info(
                    "saga waits for a lock of saga %r", event.holder, extra=self._log_fields
                )
            if event.state is LockState.WAITING:
                self._lock_requests.setdefault(event.lock_id, event.timestamp)
            elif (requested_at := self._lock_requests.pop(event.lock_id, None)) and self._recorder:
                count_wait = partial(self._recorder.count_lock_wait, event, requested_at)
                self._count_once(event, is_replaying, count_wait)

    def _start_recording(self, event: SagaOpened) -> None:
        saga_body_fields.set(self._log_fields)
        if get_tracer_provider() or get_meter_provider():
            from sagas.telemetry.recording import SagaRecorder

            # Only a workflow's first `transaction()` block is timed from the start request.
            is_first = self._event_count == 1 or self._is_continued
            started_at = self._requested_at if is_first else event.timestamp
            seed = f"{self._seed} {self._event_count}" if is_in_workflow() else None
            # In process, there are no headers to carry the trace of an earlier run or a parent.
            earlier = self._recorder if self._is_continued else None
            self._recorder = SagaRecorder(
                self._saga_name,
                self._saga_id,
                seed,
                started_at,
                is_recovery=self._is_recovery,
                is_page_recovery=self.is_page_recovery,
                predecessor=earlier or (self.parent._recorder if self.parent else None),
            )

    def _claim_export(self, event: Event, is_replaying: bool) -> bool:
        """Return True at most once per process for `event`, and never during replay.

        Temporal does not report the retry of a failed workflow task as a replay, so
        `is_replaying` alone would export that task's events on every retry.
        """
        if is_replaying or not is_in_workflow():
            return not is_replaying
        return next(self._get_token(event, "export"), False)

    def _count_once(self, event: Event, is_replaying: bool, count: Callable[[], None]) -> None:
        """Call `count` if the workflow task of `event` succeeds, and `event` is not a repeat."""
        if is_replaying or get_meter_provider() is None:
            return
        if not is_in_workflow():
            count()
            return
        if isinstance(event, SagaOpened) and self._was_started_by_earlier_run():
            return
        token = self._get_token(event, "count")
        is_close = isinstance(event, SagaClosed) and not self._is_transaction

        def count_unless_continued(continues_as_new: bool) -> None:
            if not (is_close and continues_as_new) and next(token, False):
                count()

        call_on_task_completion(count_unless_continued)

    def _was_started_by_earlier_run(self) -> bool:
        """Return whether this run is a reset or a continuation of a saga that was counted."""
        from temporalio import workflow

        info = workflow.info()
        is_reset = info.run_id != info.original_execution_run_id
        # A workflow retry or a cron run follows a run that closed, and is a new saga.
        is_continued = bool(info.continued_run_id) and info.attempt == 1 and not info.cron_schedule
        return not self._is_transaction and (is_reset or is_continued)

    def _get_token(self, event: Event, purpose: str) -> Iterator[bool]:
        from temporalio import workflow

        event_type = event.status if isinstance(event, SagaClosed) else type(event).__name__
        return _get_export_token(workflow.info().run_id, self._event_count, event_type, purpose)


@lru_cache(maxsize=20_000)
def _get_export_token(
    run_id: str, event_number: int, event_type: str, purpose: str
) -> Iterator[bool]:
    """Return a cached iterator that yields True once for each combination of arguments."""
    return iter([True])


@contextmanager
def isolate_telemetry() -> Iterator[None]:
    """Lift the sandbox restrictions for the block, and log any exception instead of raising it.

    An application's exporter or log handler may open files and import modules, and its failure
    must not fail the saga.
    """
    with ExitStack() as stack:
        if is_in_workflow():
            from temporalio import workflow

            stack.enter_context(workflow.unsafe.sandbox_unrestricted())
            stack.enter_context(workflow.unsafe.imports_passed_through())
        try:
            yield
        except Exception:
            logger.exception("failed to record telemetry; the saga is not affected")


class AttemptObserver:
    """A context manager that emits the log record, span and metrics of one attempt.

    Call `record_outcome` inside the block. An attempt without an outcome is recorded as cancelled.
    """

    __slots__ = ("_called", "_context", "_outcome", "_recorder", "_saga_name")

    def __init__(self, saga_name: str, called: CallStarted, context: StepContext) -> None:
        self._saga_name, self._called, self._context = saga_name, called, context
        self._outcome: Outcome | None = None
        self._recorder: AttemptRecorder | None = None

    def __enter__(self) -> Self:
        attempt_saga_name.set(self._saga_name)
        if get_tracer_provider() or get_meter_provider():
            from sagas.telemetry.recording import AttemptRecorder

            with isolate_telemetry():
                self._recorder = AttemptRecorder(self._saga_name, self._called, self._context)
        return self

    def __exit__(self, *_: object) -> None:
        if self._recorder:
            with isolate_telemetry():
                self._recorder.end_attempt(self._outcome)

    def record_outcome(self, outcome: Outcome, error: BaseException | None) -> None:
        """Log `outcome`, and keep it for the span. `error` is the exception that was raised."""
        self._outcome, context = outcome, self._context
        if outcome.failure or logger.isEnabledFor(logging.INFO):
            fields: Fields = self._recorder.trace_fields if self._recorder else {}
            fields |= {"saga": self._saga_name, "saga_id": context.saga_id}
            fields |= {"step": context.step, "attempt": context.attempt}
            log_attempt(context, outcome, error, fields)
