"""Execution traces of a saga, read from its history or recorded during a replay."""

from collections.abc import Collection
from typing import Any

from temporalio import worker
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter

from sagas.engine.divergence import ExecutionTrace
from sagas.runtimes.temporal.history.names import RECOVERY_WORKFLOW
from sagas.runtimes.temporal.history.reader import read_saved_history
from sagas.runtimes.temporal.history.snapshot import read_recovery_input
from sagas.runtimes.temporal.history.traces import read_trace
from sagas.runtimes.temporal.workflow.runtime import get_current_runtime


async def read_recorded_trace(
    workflow_history: WorkflowHistory,
    saga_names: Collection[str],
    data_converter: DataConverter,
    namespace: str,
) -> tuple[ExecutionTrace, str]:
    """Return the trace in `workflow_history`, and the name of the saga that it runs or recovers.

    The input is decoded too if the workflow is one of `saga_names`, so that a missing payload
    codec raises here and is not reported as a replay failure.
    """
    history = await read_saved_history(workflow_history, data_converter, namespace)
    assert history.input
    if history.workflow_type == RECOVERY_WORKFLOW:
        return ExecutionTrace(), (await read_recovery_input(history)).saga_name
    if history.workflow_type in saga_names:
        await history.input.decode_json()
    return await read_trace(history, history.args), history.workflow_type


class ReplayRecorder(worker.Interceptor):
    """An interceptor that stores the trace of the last replayed workflow in `trace`."""

    def __init__(self) -> None:
        self.trace = ExecutionTrace()

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        recorder = self

        class RecordingInterceptor(worker.WorkflowInboundInterceptor):
            async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
                try:
                    return await super().execute_workflow(input)
                finally:  # For an open workflow, this block runs on eviction.
                    if runtime := get_current_runtime():
                        recorder.trace = runtime.verifier.trace

        return RecordingInterceptor
