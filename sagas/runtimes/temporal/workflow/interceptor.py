"""Connects a workflow's handlers, commands and failure to its open saga or transaction."""

import asyncio
from typing import Any

from temporalio import worker
from temporalio.exceptions import ApplicationError, FailureError

from sagas.definitions.context import running_body
from sagas.definitions.errors import StepError, UsageError
from sagas.runtimes.temporal.worker_context import (
    EXTERN_FUNCTION_NAME,
    WorkerContext,
    get_worker_context,
)
from sagas.runtimes.temporal.workflow.closing import build_closing_error
from sagas.runtimes.temporal.workflow.continuation import ContinuationInterceptor
from sagas.runtimes.temporal.workflow.raw_commands import RawCommandInterceptor
from sagas.runtimes.temporal.workflow.runtime import TemporalRuntime, get_current_runtime
from sagas.runtimes.temporal.workflow.transaction import RESULT_ATTRIBUTE


class SagaInterceptor(worker.Interceptor):
    """It has no effect on a workflow that has not begun a saga or a transaction."""

    def __init__(self, context: WorkerContext) -> None:
        self.context = context

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        input.unsafe_extern_functions[EXTERN_FUNCTION_NAME] = lambda: self.context
        return _SagaInboundInterceptor


class _SagaInboundInterceptor(ContinuationInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        super().init(RawCommandInterceptor(outbound))

    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        try:
            return await super().execute_workflow(input)
        except BaseException as error:
            # After a rollback, an ordinary exception would fail the workflow task indefinitely.
            result = vars(error).get(RESULT_ATTRIBUTE)
            closes_workflow = isinstance(error, FailureError | asyncio.CancelledError)
            if result and not closes_workflow and get_current_runtime():
                raise build_closing_error(result) from None
            raise

    async def handle_signal(self, input: worker.HandleSignalInput) -> None:
        runtime = _join_open_saga(input.signal)
        execution = runtime.execution if runtime else None
        try:
            await super().handle_signal(input)
        except (Exception, asyncio.CancelledError) as error:
            if runtime is None or execution is None or runtime.is_evicting():
                raise
            # Otherwise Temporal would close the workflow immediately, without compensating.
            await execution.fail_saga(error)

    async def handle_update_handler(self, input: worker.HandleUpdateInput) -> Any:
        _join_open_saga(input.update)
        try:
            return await super().handle_update_handler(input)
        except Exception as error:
            if not (isinstance(error, StepError | UsageError) or RESULT_ATTRIBUTE in vars(error)):
                raise
            type_name = type(error).__name__
            message = type_name if get_worker_context().has_codec else str(error)
            raise ApplicationError(message, type=type_name, non_retryable=True) from None


def _join_open_saga(message_name: str) -> TemporalRuntime | None:
    """Put the steps of the current handler on the open compensation stack, if there is one."""
    runtime = get_current_runtime()
    # A buffered signal is handled in the context of the task that registered its handler.
    running_body.set(None)
    if runtime is None or runtime.execution is None or runtime.execution.closed.done():
        return None
    runtime.record_message(message_name)
    running_body.set(runtime.execution.root_context)
    return runtime
