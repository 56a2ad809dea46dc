"""The update and query handlers through which clients repair a saga and validate signals."""

from pydantic_core import from_json
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from sagas.definitions.errors import Refused
from sagas.definitions.signal_discovery import get_signal_error, get_value_error
from sagas.engine.execution import SagaExecution
from sagas.runtimes.temporal.history.composition import CHILD_INCIDENT
from sagas.runtimes.temporal.history.names import (
    APPLICATION_UPDATE,
    CHECK_SIGNAL_QUERY,
    CHECK_TYPED_SIGNAL_QUERY,
    CHILD_INCIDENT_SIGNAL,
    DELAY_SIGNAL,
    REPAIR_CALL_UPDATE,
    REPAIR_UPDATE,
    RETRY_TASK_SIGNAL,
    VERIFY_SIGNAL,
    WAKE_SIGNAL,
)
from sagas.runtimes.temporal.history.payloads import extract_json
from sagas.runtimes.temporal.history.schema import CALL_REPAIR, REPAIR
from sagas.runtimes.temporal.workflow import updates
from sagas.runtimes.temporal.workflow.run_chain import get_run_chain
from sagas.runtimes.temporal.workflow.runtime import get_current_execution, get_current_runtime


class Handlers:
    """The base class of the library's workflow classes."""

    @workflow.update(name=REPAIR_UPDATE, description="Repairs an incident. Use the sagas command.")
    def apply_repair(self, value: RawValue) -> None:
        try:
            _require_execution().apply_repair(REPAIR.deserialize(extract_json(value)))
        except Refused as error:
            # A reset reapplies old updates without calling the validator.
            raise ApplicationError("the incident is not open", type="Refused") from error

    @apply_repair.validator
    def validate_repair(self, value: RawValue) -> None:
        try:
            _require_execution().validate_repair(REPAIR.deserialize(extract_json(value)))
        except Refused as error:
            raise ApplicationError(str(error), type="Refused") from None

    @workflow.update(
        name=REPAIR_CALL_UPDATE, description="Repairs a retrying call. Use the sagas command."
    )
    async def apply_call_repair(self, value: RawValue) -> None:
        request = CALL_REPAIR.deserialize(extract_json(value))
        try:
            refusal = await _require_execution().apply_call_repair(request)
        except Refused:
            refusal = "the call is no longer retrying, or another repair of it is in progress"
        if refusal:
            raise ApplicationError(refusal, type="Refused")

    @apply_call_repair.validator
    def validate_call_repair(self, value: RawValue) -> None:
        try:
            _require_execution().validate_call_repair(CALL_REPAIR.deserialize(extract_json(value)))
        except Refused as error:
            raise ApplicationError(str(error), type="Refused") from None

    @workflow.signal(name=RETRY_TASK_SIGNAL, description="Retries a blocked saga. Use sagas retry.")
    def ignore_task_retry(self, repair: RawValue) -> None:
        """The signal has its effect in the server, which schedules a new workflow task."""
        get_run_chain().was_task_retried = True

    @workflow.signal(name=DELAY_SIGNAL, description="Publishes a status that was delayed.")
    def publish_status(self) -> None:
        """A long rollback needs only the workflow task that the signal causes."""
        if runtime := get_current_runtime():
            runtime.event_writer.add_missing_attributes()

    @workflow.update(name=APPLICATION_UPDATE, description="Carries handle.execute_update().")
    async def execute_update(self, request: RawValue) -> RawValue:
        return await updates.execute_update(request)

    @execute_update.validator
    def validate_update(self, request: RawValue) -> None:
        updates.validate_update(request)

    @workflow.query(name=CHECK_SIGNAL_QUERY, description="Validates a signal's name and value.")
    def check_signal(self, name: str, value: RawValue) -> str:
        """Return an error message, or `""` if the signal is valid or cannot be checked."""
        return _get_signal_error(name, value, is_typed=False)

    @workflow.query(name=CHECK_TYPED_SIGNAL_QUERY, description="Validates a typed signal.")
    def check_typed_signal(self, name: str, value: RawValue) -> dict[str, str]:
        """Like `check_signal`, but accept any name that the saga may define at run time."""
        return {"signal_error": _get_signal_error(name, value, is_typed=True)}

    @workflow.signal(name=VERIFY_SIGNAL, description="Precedes a signal that was not validated.")
    async def verify_signal_name(self, name: RawValue) -> None:
        """Block the saga if this code renamed the signal, because it would then wait forever."""
        if runtime := get_current_runtime():
            await runtime.verifier.verify_signal_name(from_json(extract_json(name)))

    @workflow.signal(name=CHILD_INCIDENT_SIGNAL, description="Mirrors the incident of a child.")
    def update_child_incident(self, value: RawValue) -> None:
        if execution := get_current_execution():
            message = CHILD_INCIDENT.deserialize(extract_json(value))
            execution.update_child_incident(message.workflow_id, message.incident)

    @workflow.signal(name=WAKE_SIGNAL, description="Tells a waiter that its lock has changed.")
    def wake_lock_waits(self) -> None:
        if execution := get_current_execution():
            execution.locks.wake_waits()

    def register_handlers(self) -> None:
        """Register the handlers in a workflow whose class does not inherit them."""
        workflow.set_update_handler(
            REPAIR_UPDATE, self.apply_repair, validator=self.validate_repair
        )
        workflow.set_update_handler(
            REPAIR_CALL_UPDATE, self.apply_call_repair, validator=self.validate_call_repair
        )
        workflow.set_update_handler(
            APPLICATION_UPDATE, self.execute_update, validator=self.validate_update
        )
        workflow.set_signal_handler(RETRY_TASK_SIGNAL, self.ignore_task_retry)
        workflow.set_signal_handler(VERIFY_SIGNAL, self.verify_signal_name)
        workflow.set_signal_handler(CHILD_INCIDENT_SIGNAL, self.update_child_incident)
        workflow.set_signal_handler(WAKE_SIGNAL, self.wake_lock_waits)
        workflow.set_query_handler(CHECK_SIGNAL_QUERY, self.check_signal)
        workflow.set_query_handler(CHECK_TYPED_SIGNAL_QUERY, self.check_typed_signal)


def _get_signal_error(name: str, value: RawValue, *, is_typed: bool) -> str:
    runtime = get_current_runtime()
    if runtime is None:
        return ""
    awaited, data = runtime.awaited_signals, extract_json(value)
    if name in awaited:
        return get_value_error(awaited[name], data)
    # An application's workflow may wait for any signal in a later transaction.
    saga = runtime.worker.sagas.get(runtime.saga_name)
    if saga is None or workflow.get_signal_handler(name) or workflow.get_dynamic_signal_handler():
        return ""
    return get_signal_error(saga, awaited, name, data, accepts_dynamic_name=is_typed)


def _require_execution() -> SagaExecution:
    execution = get_current_execution()
    if execution is None:
        raise Refused("the saga has no open incident")
    return execution
