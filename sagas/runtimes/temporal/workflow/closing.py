"""The exceptions that close a workflow, or fail its task, according to the saga's result."""

import asyncio
from typing import NoReturn

from temporalio import workflow
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure
from temporalio.converter import FailureConverter, PayloadConverter
from temporalio.exceptions import ApplicationError

from sagas.definitions.serialization import Json
from sagas.definitions.status import Status
from sagas.engine.events import Event
from sagas.engine.failures import Blocked, serialize_exception
from sagas.engine.lifecycle import SagaResult
from sagas.runtimes.temporal.history.names import ROLLED_BACK_ERROR_TYPE
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.history.rollback_details import write_rollback_details
from sagas.runtimes.temporal.history.schema import ATTEMPT_FAILURE, AttemptFailure
from sagas.runtimes.temporal.ui.summaries import format_failure_message
from sagas.runtimes.temporal.worker_context import get_worker_context
from sagas.runtimes.temporal.workflow.run_chain import get_run_chain


def fail_workflow_task(error: Blocked) -> NoReturn:
    """Raise `error`, so that Temporal retries the workflow task until the code is fixed."""
    if get_worker_context().has_codec:
        # The message would bypass the codec, so it moves to the details of the cause.
        type_name = type(error.__cause__ or error).__name__
        details = ATTEMPT_FAILURE.to_payload(AttemptFailure(1, serialize_exception(error)))
        raise Blocked(f"{type_name} in the saga's code") from ApplicationError(type_name, details)
    raise error


def build_closing_error(result: SagaResult, log: list[Event] | None = None) -> BaseException:
    """Return the exception that closes the workflow as canceled or failed.

    `log` is the saga's events, if this is the first run of its id.
    """
    if result.is_cancelled and result.status is Status.COMPENSATED:
        return asyncio.CancelledError()
    message = format_failure_message(result, has_codec=get_worker_context().has_codec)
    error_type = "Failed" if result.status.needs_person else ROLLED_BACK_ERROR_TYPE
    # An error built from its protobuf has no stack trace, which would obscure the cause in the UI.
    info = ApplicationFailureInfo(type=error_type, non_retryable=True)
    if workflow.info().parent and result.cause:  # The parent raises the cause, with its class.
        info.details.payloads.append(
            ATTEMPT_FAILURE.to_payload(AttemptFailure(1, result.cause)).payload
        )
    elif log and (details := _write_details(log)):
        info.details.payloads.append(wrap_json(details).payload)
    failure = Failure(message=message, application_failure_info=info)
    return FailureConverter.default.from_failure(failure, PayloadConverter.default)


def _write_details(log: list[Event]) -> Json | None:
    # Only the history has an operator's retry of a workflow task. A custom payload converter may
    # be unable to read JSON.
    if get_run_chain().was_task_retried or get_worker_context().has_custom_converter:
        return None
    info = workflow.info()
    started_at = info.workflow_start_time.timestamp()
    return write_rollback_details(info.workflow_id, info.workflow_type, started_at, log)
