"""Counters and histograms. To bound cardinality, labels are names and outcomes, never ids."""

from functools import cache

from opentelemetry.metrics import MeterProvider

from sagas.definitions.report import Phase
from sagas.definitions.status import Status
from sagas.engine.events import Event, IncidentOpened, SagaClosed, SagaOpened
from sagas.telemetry.gauges import register_gauges

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 3600, 86400)
_SAGA_COUNTERS = {
    "started": "Sagas that a worker started",
    "completed": "Sagas that closed as COMPLETED",
    "compensated": "Sagas that closed as COMPENSATED",
    "expired": "Sagas that were rolled back because their deadline passed",
    "failed": "Sagas that closed as FAILED or COMPENSATION_FAILED, and need an operator",
    "stuck": "Incidents opened, each of which needs an operator",
    "recovered": "Interrupted sagas that a recovery compensated",
    "reverted": "Completed sagas that compensate() or a parent's rollback compensated",
}
_ATTEMPT_COUNTERS = {
    "steps.executed": "Step attempts",
    "steps.failed": "Step attempts that failed or were rejected",
    "steps.retried": "Step attempts after the first of a call",
    "compensations.run": "Compensation attempts",
    "compensations.failed": "Compensation attempts that failed",
}
_COUNTER_NAMES_BY_STATUS = {
    Status.COMPLETED: "completed",
    Status.COMPENSATED: "compensated",
    Status.EXPIRED: "expired",
}


class Metrics:
    """The library's instruments on one meter provider. Use `get_metrics` to share an instance."""

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("sagas")
        self._counters = {
            name: meter.create_counter(f"sagas.{name}", unit, description)
            for unit, descriptions in (("{saga}", _SAGA_COUNTERS), ("{attempt}", _ATTEMPT_COUNTERS))
            for name, description in descriptions.items()
        }
        self._saga_duration, self._attempt_duration, self._lock_wait = (
            meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
            )
            for name, description in (
                ("sagas.duration", "Time from the start request until the saga closed"),
                ("sagas.step.duration", "Duration of one attempt of a step or a compensation"),
                ("sagas.lock.wait", "Time from the request for a lock until the wait ended"),
            )
        )
        register_gauges(meter)

    def initialize_counters(self, saga_name: str) -> None:
        """Export 0 for `saga_name`: `rate()` misses the first increment of a series absent at 0."""
        for name in _SAGA_COUNTERS:
            self._counters[name].add(0, {"saga": saga_name})

    def record_event(
        self,
        saga_name: str,
        event: Event,
        started_at: float,
        *,
        is_recovery: bool,
        has_completed: bool,
    ) -> None:
        """Update the saga metrics for `event`. `started_at` is in seconds since the epoch."""
        labels = {"saga": saga_name}
        match event:
            case SagaOpened() if not is_recovery:
                self._counters["started"].add(1, labels)
            case IncidentOpened():
                self._counters["stuck"].add(1, labels)
            case SagaClosed(is_continued=True):
                pass
            case SagaClosed(status=Status.COMPENSATED) if is_recovery:
                self._counters["reverted" if has_completed else "recovered"].add(1, labels)
            case SagaClosed():
                self._counters[_COUNTER_NAMES_BY_STATUS.get(event.status, "failed")].add(1, labels)
                if not is_recovery:
                    outcome_labels = labels | {"outcome": event.status.lower()}
                    self._saga_duration.record(max(event.timestamp - started_at, 0), outcome_labels)

    def record_lock_wait(self, saga_name: str, seconds: float, *, is_acquired: bool) -> None:
        outcome = "acquired" if is_acquired else "withdrawn"
        self._lock_wait.record(max(seconds, 0), {"saga": saga_name, "outcome": outcome})

    def record_attempt(
        self,
        saga_name: str,
        step_name: str,
        phase: Phase,
        attempt: int,
        outcome: str,
        duration: float | None,
    ) -> None:
        """Update the metrics for one attempt. `duration` is in seconds, or `None` if unknown."""
        labels, counters = {"saga": saga_name, "step": step_name}, self._counters
        outcome_labels = labels | {"outcome": outcome}
        if duration is not None:
            self._attempt_duration.record(max(duration, 0), outcome_labels | {"phase": phase.value})
        is_failure = outcome in ("failed", "rejected")
        if phase is Phase.STEP:
            counters["steps.executed"].add(1, labels)
            if attempt > 1:
                counters["steps.retried"].add(1, labels)
            if is_failure:
                counters["steps.failed"].add(1, outcome_labels)
        elif phase is Phase.COMPENSATION:
            counters["compensations.run"].add(1, labels)
            if is_failure:
                counters["compensations.failed"].add(1, labels)


get_metrics = cache(Metrics)
