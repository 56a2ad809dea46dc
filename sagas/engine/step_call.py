"""One step call: its outcome for the caller, and the compensation that it puts on the stack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sagas.definitions.errors import InvalidValue
from sagas.definitions.saga import SagaStep
from sagas.definitions.saga_options import SagaSettings
from sagas.definitions.serialization import Json
from sagas.definitions.step import Step, get_own_task_queue
from sagas.engine import limits
from sagas.engine.call_policy import DEFAULT_TIMEOUT
from sagas.engine.events import CompensationSpec
from sagas.engine.keys import PivotPosition
from sagas.engine.runtime import Outcome
from sagas.engine.scope import StepRecord
from sagas.engine.settling import get_default_settle


@dataclass(slots=True)
class StepCall:
    """A step call that its caller is awaiting. `value` or `error` is what the caller gets."""

    step: Step[..., Any]
    record: StepRecord
    position: PivotPosition
    get_stored_size: Callable[[Sequence[Json]], int]
    value: Any = None
    error: BaseException | None = None
    confirmed: StepRecord | None = None
    """For a confirmation, the call or the stored page that it confirms."""

    @property
    def is_committed(self) -> bool:
        """Whether the call is never compensated, because it is the pivot step or follows it."""
        return self.position is not PivotPosition.BEFORE

    @property
    def is_uncancellable(self) -> bool:
        """Whether cancelling could leave an unknown outcome that cannot be compensated."""
        if self.position is PivotPosition.AFTER:
            return not self.step.settings.read_only
        return self.position is PivotPosition.PIVOT_STEP

    def deserialize_result(self, result: Json) -> Any:
        record = self.record
        max_size = limits.MAX_PAYLOAD_BYTES - (record.args_size if record.has_follow_up else 0)
        size = self.get_stored_size([result])
        if message := limits.get_size_error(f"the result of {record.name}", size, max_size):
            raise InvalidValue(message)
        return self.step.signature.result_type.deserialize(result)

    def set_result(self, result: Json) -> None:
        self.value, self.error = self.deserialize_result(result), None
        self.record.result, self.record.is_outcome_unknown = result, False
        self.record.result_size = self.get_stored_size([result])
        self.record.has_side_effect = not self.step.settings.read_only

    def is_declared_rejection(self) -> bool:
        """Return whether `error` is a definite rejection that the `raises` option lists."""
        is_listed = isinstance(self.error, self.step.settings.raises)
        return is_listed and not self.record.is_outcome_unknown

    def needs_operator(self, outcome: Outcome) -> bool:
        """Return whether the failed `outcome` must open an incident."""
        settings = self.step.settings
        if self.record.cancel_requested.done() and settings.read_only:
            return False
        if self.position is PivotPosition.AFTER:
            return not self.is_declared_rejection()
        if not self.record.is_outcome_unknown:
            return False
        must_hold = settings.on_doubt == "hold" or outcome.may_be_running
        return self.position is PivotPosition.PIVOT_STEP or (must_hold and not settings.read_only)


def build_compensation_spec(
    step: Step[..., Any], saga_settings: SagaSettings, options: dict[str, Any] | None
) -> CompensationSpec | None:
    compensation, settings = step.compensation_definition, step.settings
    if isinstance(step, SagaStep):
        name = compensation.name if compensation else f"rollback of {step.name}"
        task_queue = settings.task_queue or saga_settings.nested_task_queue
        return CompensationSpec(name, task_queue, options=options, child_id=step.child_id)
    if compensation is None or settings.read_only:
        return None
    confirmation = step.confirmation_definition
    timeout = settings.timeout or saga_settings.timeout or DEFAULT_TIMEOUT
    return CompensationSpec(
        compensation.name,
        get_own_task_queue(step) or saga_settings.nested_task_queue,
        compensation.is_inline,
        settings.settle or 0,
        holds_unknown_outcome=settings.on_doubt == "hold",
        default_settle_seconds=get_default_settle(step, timeout),
        options=options,
        confirmation=confirmation.name if confirmation else None,
    )


def is_local_step(step: Step[..., Any], saga_settings: SagaSettings) -> bool:
    is_local = saga_settings.local if step.settings.local is None else step.settings.local
    return is_local and not (step.is_external or step.is_workflow)
