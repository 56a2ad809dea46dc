"""Saga statuses and the transitions between them."""

from enum import StrEnum


class Status(StrEnum):
    """The status of a saga. Lookup by value ignores letter case: `Status("stuck")`."""

    PENDING = "PENDING"
    """No worker has completed a workflow task yet."""
    RUNNING = "RUNNING"
    """The saga body is running."""
    COMPENSATING = "COMPENSATING"
    """The saga is rolling back."""
    STUCK = "STUCK"
    """The saga is open, with an incident that needs an operator."""
    BLOCKED = "BLOCKED"
    """The workflow task is failing. The saga continues when fixed code is deployed."""
    COMPLETED = "COMPLETED"
    """Every step was applied."""
    COMPENSATED = "COMPENSATED"
    """Every step was compensated."""
    EXPIRED = "EXPIRED"
    """The deadline passed, and every step was compensated."""
    FAILED = "FAILED"
    """The saga closed unfinished, at or after its pivot or with the effects of an earlier run."""
    COMPENSATION_FAILED = "COMPENSATION_FAILED"
    """The saga was abandoned before its pivot, and compensations may be pending."""
    INTERRUPTED = "INTERRUPTED"
    """The workflow was terminated or timed out, and compensations may be pending."""

    @classmethod
    def _missing_(cls, value: object) -> Status:
        name = str(value).strip().upper().replace("-", "_").replace(" ", "_")
        if name not in cls.__members__:
            raise ValueError(f"{value!r} is not a status; use one of {', '.join(cls)}")
        return cls[name]

    @property
    def needs_person(self) -> bool:
        """Whether the saga needs an operator to make progress."""
        return self in _NEEDS_OPERATOR

    @property
    def is_open(self) -> bool:
        """Whether the saga has not closed."""
        return self in _OPEN


def validate_transition(source: Status, target: Status) -> Status:
    """Return `target`, or raise `ValueError` if a saga may not change to it from `source`."""
    if target is not source and target not in _TRANSITIONS[source]:
        raise ValueError(f"a saga cannot go from {source} to {target}")
    return target


ROLLED_BACK = {Status.COMPENSATED, Status.EXPIRED}
_ABANDONED = {Status.FAILED, Status.COMPENSATION_FAILED}
_EXTERNALLY_CAUSED = {Status.BLOCKED, Status.INTERRUPTED}
_NEEDS_OPERATOR = {Status.STUCK, *_ABANDONED, *_EXTERNALLY_CAUSED}
_ACTIVE = {Status.RUNNING, Status.COMPENSATING}
_OPEN = {Status.PENDING, Status.STUCK, Status.BLOCKED, *_ACTIVE}
_TRANSITIONS: dict[Status, set[Status]] = {
    Status.PENDING: {Status.RUNNING, *_EXTERNALLY_CAUSED},
    Status.RUNNING: {Status.COMPENSATING, Status.COMPLETED, *_NEEDS_OPERATOR},
    # A saga that is cancelled after an independent transaction has committed is COMPLETED.
    Status.COMPENSATING: {Status.COMPLETED, *ROLLED_BACK, *_NEEDS_OPERATOR},
    Status.STUCK: {*_ACTIVE, *_ABANDONED, *_EXTERNALLY_CAUSED},
    Status.BLOCKED: {*_ACTIVE, Status.STUCK, Status.INTERRUPTED},
    Status.INTERRUPTED: {Status.COMPENSATING, Status.BLOCKED},
    Status.COMPLETED: set(),
    Status.COMPENSATED: set(),
    Status.EXPIRED: set(),
    Status.FAILED: set(),
    Status.COMPENSATION_FAILED: set(),
}
