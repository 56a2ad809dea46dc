"""Passes the Temporal update that carries every `Update` to the engine."""

from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from sagas.definitions.saga import SagaDefinition
from sagas.definitions.signal_discovery import get_declared_signals
from sagas.engine.failures import Blocked
from sagas.engine.update_messages import UpdateReply
from sagas.engine.updates import check_declaration
from sagas.runtimes.temporal.history.names import (
    FIRST_TASK_PATCH,
    LATE_REFUSAL_ERROR_TYPE,
    UPDATE_REPLY_ERROR_TYPE,
)
from sagas.runtimes.temporal.history.payloads import extract_json
from sagas.runtimes.temporal.history.schema import UPDATE_REPLY, UPDATE_REQUEST
from sagas.runtimes.temporal.worker_context import get_worker_context, record_flag
from sagas.runtimes.temporal.workflow.closing import fail_workflow_task
from sagas.runtimes.temporal.workflow.runtime import get_current_execution, get_current_runtime


def record_first_task(saga: SagaDefinition[..., Any]) -> None:
    """Give the first workflow task of a continued run a command, if it may receive updates.

    The server delays that task. If an update triggers it earlier, and the task only rejects the
    update, the server discards the task and does not schedule it again.
    """
    if workflow.info().continued_run_id:
        declared = get_declared_signals(saga)
        record_flag(bool(declared.updates) or not declared.has_all_updates, FIRST_TASK_PATCH)


def validate_update(payload: RawValue) -> None:
    """Raise the reply of an update that must not enter the history."""
    execution, request = get_current_execution(), UPDATE_REQUEST.deserialize(extract_json(payload))
    # The first workflow task delivers its updates before the body can set a validator.
    if execution is None or not execution.events or execution.closed.done():
        saga = get_worker_context().sagas.get(workflow.info().workflow_type)
        raise _build_reply_error(check_declaration(saga, request) or UpdateReply())
    if reply := execution.updates.check_update(request):
        raise _build_reply_error(reply)


async def execute_update(payload: RawValue) -> RawValue:
    request = UPDATE_REQUEST.deserialize(extract_json(payload))
    # A reset applies old updates again without validation, possibly before the body has started.
    if is_early := not _has_saga_opened():
        await workflow.wait_condition(_has_saga_opened)
    runtime = get_current_runtime()
    assert runtime
    assert runtime.execution
    runtime.record_message(f"update {request.name}")
    try:
        is_validated = not (is_early or runtime.children.was_reset)
        reply = await runtime.execution.updates.execute_update(request, is_validated=is_validated)
    except Blocked as error:
        fail_workflow_task(error)
    if reply.failure and not reply.digest:
        raise _build_reply_error(reply, LATE_REFUSAL_ERROR_TYPE)
    if reply.result is None:
        raise _build_reply_error(reply)
    return UPDATE_REPLY.to_payload(reply)


def _has_saga_opened() -> bool:
    execution = get_current_execution()
    return bool(execution and execution.events)


def _build_reply_error(
    reply: UpdateReply, error_type: str = UPDATE_REPLY_ERROR_TYPE
) -> ApplicationError:
    # A failure's message bypasses the codec, and its details do not.
    message = reply.failure.type if reply.failure else "the update was not handled; send it again"
    details = UPDATE_REPLY.to_payload(reply)
    return ApplicationError(message, details, type=error_type, non_retryable=True)
