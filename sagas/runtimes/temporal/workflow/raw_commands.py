"""Applies a saga's `policy` to raw commands: Temporal commands with a side effect and no step."""

import asyncio
from typing import Any

from temporalio import worker, workflow

from sagas.definitions.context import running_body
from sagas.definitions.errors import UsageError
from sagas.definitions.step_policy import get_raw_command_error
from sagas.engine.inline_compensation import InlineCompensation
from sagas.engine.saga_context import SagaContext
from sagas.runtimes.temporal.history.names import RESERVED_PREFIX


class RawCommandInterceptor(worker.WorkflowOutboundInterceptor):
    """Checks each raw command of one workflow before it is scheduled."""

    def __init__(self, next: worker.WorkflowOutboundInterceptor) -> None:
        super().__init__(next)
        self._command_count = 0
        self._is_exempt = False
        self._intercept_external_cancellation()

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        self.check_command(f"activity {input.activity}")
        return _track_handle(super().start_activity(input))

    def start_local_activity(
        self, input: worker.StartLocalActivityInput
    ) -> workflow.ActivityHandle[Any]:
        if input.activity.startswith(RESERVED_PREFIX):
            return super().start_local_activity(input)
        self.check_command(f"local activity {input.activity}")
        return _track_handle(super().start_local_activity(input))

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        self.check_command(f"child workflow {input.workflow}")
        handle = await super().start_child_workflow(input)
        outlives_saga = input.parent_close_policy is workflow.ParentClosePolicy.ABANDON
        return handle if outlives_saga else _track_handle(handle)

    async def start_nexus_operation[I, R](
        self, input: worker.StartNexusOperationInput[I, R]
    ) -> workflow.NexusOperationHandle[R]:
        self.check_command(f"Nexus operation {input.operation_name}")
        return await super().start_nexus_operation(input)

    async def signal_child_workflow(self, input: worker.SignalChildWorkflowInput) -> None:
        self.check_command(f"signal {input.signal} to a child workflow")
        await super().signal_child_workflow(input)

    async def signal_external_workflow(self, input: worker.SignalExternalWorkflowInput) -> None:
        self.check_command(f"signal {input.signal} to another workflow")
        await super().signal_external_workflow(input)

    async def start_signal_with_start_workflow(self, request: Any) -> Any:
        self.check_command("signal-with-start of another workflow")
        return await super().start_signal_with_start_workflow(request)

    def check_command(self, description: str) -> None:
        """Raise `UsageError` or log a warning if a rollback would not compensate the command."""
        # An inline compensation has another `SagaBody`. Its commands are the compensation.
        context = running_body.get()
        if not isinstance(context, SagaContext) or context.is_committed:
            return
        self._command_count += 1
        message, runtime = get_raw_command_error(description), context.runtime
        should_refuse = context.policy == "enforce" and not self._is_exempt
        # Each refusal has its own marker, so a replay follows the history whatever `policy` is.
        may_refuse = should_refuse or workflow.unsafe.is_replaying()
        if may_refuse and runtime.uses_rule(f"raw-command-{self._command_count}"):
            raise UsageError(message)
        # This run began under another policy. A refusal would roll it back without this command.
        self._is_exempt |= should_refuse
        if context.policy != "off":
            runtime.log_warning(message)

    def _intercept_external_cancellation(self) -> None:
        """Wrap `cancel` of each external handle, because the SDK has no interceptor for it."""
        instance: Any = workflow._Runtime.current()
        get_handle = instance.workflow_get_external_workflow_handle

        def get_checked_handle(*args: Any, **kwargs: Any) -> Any:
            handle = get_handle(*args, **kwargs)
            cancel_workflow = handle.cancel

            async def check_and_cancel(**options: Any) -> None:
                self.check_command("the cancellation of another workflow")
                await cancel_workflow(**options)

            handle.cancel = check_and_cancel
            return handle

        instance.workflow_get_external_workflow_handle = get_checked_handle


def _track_handle[H: asyncio.Future[Any]](handle: H) -> H:
    """Make the current inline compensation, if there is one, wait for `handle`."""
    if isinstance(context := running_body.get(), InlineCompensation):
        context.command_handles.append(handle)
    return handle
