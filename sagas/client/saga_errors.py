"""The exceptions that a handle raises for the state of a saga, on either runtime."""

from sagas.definitions.errors import Failed, Refused, RolledBack, SagaError, Stuck
from sagas.definitions.report import Report, is_completed_by_cancellation
from sagas.definitions.status import Status


def build_saga_error(report: Report, cause: BaseException | None) -> SagaError:
    """Return the exception that `result()` raises for `report`."""
    error_type: type[SagaError] = RolledBack
    if report.status.needs_person:
        error_type = Stuck if report.status.is_open else Failed
    incident_reasons = [f"{incident.name}: {incident.reason}" for incident in report.incidents[:3]]
    reasons = "; ".join(dict.fromkeys(filter(None, [report.cause, *incident_reasons])))
    error = error_type(f"saga {report.id!r} is {report.status}: {reasons}", report)
    error.__cause__ = cause
    return error


def build_closed_error(report: Report, update_name: str) -> Refused:
    return Refused(f"update {update_name} was refused: saga {report.id!r} is {report.status}")


def build_final_saga_error(saga_id: str, reason: str) -> Refused:
    return Refused(f"saga {saga_id!r} cannot be compensated: {reason}")


def check_can_compensate(report: Report, open_parent_id: str | None) -> None:
    """Raise `Refused` unless the saga has completed, and has no parent that may depend on it."""
    if report.status is not Status.COMPLETED:
        fix = "; use cancel to roll it back" if report.status.is_open else ""
        raise Refused(
            f"compensate requires status COMPLETED; saga {report.id!r} is {report.status}{fix}"
        )
    if open_parent_id:
        raise Refused(
            f"saga {report.id!r} is a child of saga {open_parent_id!r}, which has not finished; "
            "cancel or recover the parent instead"
        )


def check_has_result(report: Report) -> None:
    """Raise `SagaError` if a cancellation ended the `COMPLETED` saga before its body returned."""
    if is_completed_by_cancellation(report) and report.committed_transactions:
        raise SagaError(
            f"saga {report.id!r} was cancelled after an independent transaction had committed, "
            "so it is COMPLETED without a result",
            report,
        )
