"""The in-memory state of step calls, and the scopes that group them for a rollback."""

import asyncio
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.serialization import NULL, Json
from sagas.definitions.step import Compensation, Step
from sagas.engine.cancellation import set_result_if_pending
from sagas.engine.events import CompensationSpec, SavedStack
from sagas.engine.keys import derive_compensation_key, derive_retry_key
from sagas.engine.limits import MAX_CHILD_STACK_BYTES


@dataclass(slots=True, eq=False)
class StepRecord:
    """The values and tasks of one step call."""

    settings: SagaSettings
    """The settings of the scope that made the call."""
    call_number: int
    name: str
    key: str
    args: list[Json]
    """Serialized at the time of the call, so later mutations by the saga body have no effect."""
    compensation_spec: CompensationSpec | None
    """`None` if the call is never compensated: read-only, at or after the pivot, or undeclared."""
    compensation: Compensation | None
    cancel_requested: asyncio.Future[None]
    start_order: int
    finish_order: int = 0
    """`start_order` and `finish_order` are positions in one sequence of all starts and finishes."""
    finished_at: float = 0
    result: Json | None = None
    has_side_effect: bool = False
    """Whether the step succeeded and is not read-only."""
    is_outcome_unknown: bool = False
    was_interrupted: bool = False
    """Whether an attempt timed out, was cancelled or was lost with its worker."""
    attempts: int = 0
    compensation_key: str = ""
    args_size: int = 0
    result_size: int = 0
    """`args_size` and `result_size` are stored sizes."""
    context: Context = field(default_factory=copy_context)
    """The caller's context variables. The compensation runs with them, whatever triggers it."""
    saved_stack: SavedStack | None = None
    confirmation: Step[..., None] | None = None
    """The step's confirmation, with the timeout and the task queue of this call."""
    step_task: asyncio.Task[Any] | None = None
    compensation_task: asyncio.Task[None] | None = None
    dependents_unblocked: asyncio.Future[None] | None = None
    """Done once the compensations that must follow this one may start."""
    inline_call_keys: dict[str, str] = field(default_factory=dict)
    """Replacement keys for the rejected steps of an inline compensation."""
    used_inline_keys: set[str] = field(default_factory=set)
    """The keys under which a step of an inline compensation may have had a side effect."""

    def __post_init__(self) -> None:
        self.compensation_key = derive_compensation_key(self.key)

    @property
    def is_workflow_compensation(self) -> bool:
        """Whether the compensation is the recovery of a child saga or of a stored page."""
        spec = self.compensation_spec
        return bool(self.saved_stack or (spec and spec.child_id))

    @property
    def has_follow_up(self) -> bool:
        """Whether one payload must hold the result and the arguments, for a later request."""
        return bool(self.compensation_spec or self.confirmation)

    @property
    def compensation_args(self) -> list[Json]:
        return [self.result or NULL, *self.args]

    @property
    def payload_size(self) -> int:
        stack_size = MAX_CHILD_STACK_BYTES if self.is_workflow_compensation else 0
        return self.args_size + self.result_size + stack_size

    @property
    def is_applied(self) -> bool:
        """Whether the call has a side effect, and its compensation has not started."""
        return self.has_side_effect and not self.compensation_task

    def renew_keys(self) -> None:
        """Replace both idempotency keys, to retry the step after a definite rejection."""
        self.key = derive_retry_key(self.key)
        self.compensation_key = derive_compensation_key(self.key)


class Scope:
    """A saga, savepoint or nested saga, with the tasks that it starts. It rolls back as a unit."""

    def __init__(self, settings: SagaSettings, parent: Scope | None = None) -> None:
        self.settings, self.parent = settings, parent
        self.scope_chain: list[Scope] = [self, *parent.scope_chain] if parent else [self]
        self.records: list[StepRecord] = []
        """The calls of this scope and of the scopes nested in it, in start order."""
        self.is_pivot_argument = False
        """Whether this scope is evaluating the argument of `pivot()`."""
        self.pivot_error: str | None = None
        """Why this scope must remain able to roll back, if it must."""
        self.transaction: Scope | None = parent.transaction if parent else None
        """The scope of the independent transaction that this scope is, or is nested in."""
        self._is_unwinding = False

    @property
    def is_unwinding(self) -> bool:
        """Whether no further step may start, because this scope or an enclosing one is closing."""
        return self._is_unwinding or (self.parent is not None and self.parent.is_unwinding)

    def add_record(self, record: StepRecord) -> None:
        for scope in self.scope_chain:
            scope.records.append(record)

    def start_unwinding(self, *, cancel_calls: bool = True) -> None:
        """Prevent further steps from starting, and cancel those in flight if `cancel_calls`."""
        self._is_unwinding = True
        for record in self.records if cancel_calls else ():
            if not record.finish_order:
                set_result_if_pending(record.cancel_requested)
