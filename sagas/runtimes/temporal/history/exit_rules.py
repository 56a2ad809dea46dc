"""Which exits the recorded state of a saga allows."""

from sagas.engine.failures import AFTER_PIVOT_SUFFIX
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot


def get_recovery_error(snapshot: SagaSnapshot) -> str | None:
    """Return why the interrupted saga cannot be recovered, or `None` if it can."""
    if snapshot.report.acknowledged:
        return "an operator has acknowledged it as corrected manually"
    if snapshot.has_completed:
        return None  # Its worker decides, because the saga may have `@a_saga.compensation`.
    if snapshot.report.pivoted:
        return "it passed its pivot, so it cannot be compensated; use resume"
    if snapshot.report.undecided:
        return "the outcome of its pivot step is unknown; use resume to retry the pivot step"
    return None


def may_have_pivoted(snapshot: SagaSnapshot) -> bool:
    """A pivot in the failing workflow task is not recorded, but the task's error mentions it."""
    report = snapshot.report
    return report.pivoted or report.undecided or (report.cause or "").endswith(AFTER_PIVOT_SUFFIX)
