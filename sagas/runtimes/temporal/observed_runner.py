"""A workflow runner that batches local steps, and calls the `task_completion` callbacks.

An interceptor can do neither, because it does not see where an activation or a workflow task ends.
"""

from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from sagas.runtimes.temporal.local_batches.instance import BatchingInstance
from sagas.telemetry.observer import isolate_telemetry
from sagas.telemetry.task_completion import CompletionCallback, current_activation

_CONTINUE_AS_NEW = "continue_as_new_workflow_execution"
_CLOSING_COMMANDS = {
    "complete_workflow_execution",
    "fail_workflow_execution",
    "cancel_workflow_execution",
    _CONTINUE_AS_NEW,
}


def observe_runner(runner: WorkflowRunner) -> WorkflowRunner:
    """Return a runner that is equivalent to `runner`, and wraps its instances."""
    if isinstance(runner, _ObservedSandboxedRunner | _ObservedRunner):
        return runner
    if not isinstance(runner, SandboxedWorkflowRunner):
        return _ObservedRunner(runner)
    # Plugins configure the sandbox only if the runner is an instance of its class.
    observed = copy(runner)
    object.__setattr__(observed, "__class__", _derive_observed_class(type(runner)))
    return observed


@cache
def _derive_observed_class(cls: type) -> type:
    is_base = cls is SandboxedWorkflowRunner
    return (
        _ObservedSandboxedRunner
        if is_base
        else type(cls.__name__, (_ObservedSandboxedRunner, cls), {})
    )


def _wrap_instance(instance: WorkflowInstance, det: WorkflowInstanceDetails) -> WorkflowInstance:
    observed = cast(WorkflowInstance, _ObservedInstance(instance))
    return cast(WorkflowInstance, BatchingInstance(observed, det.info))


class _ObservedSandboxedRunner(SandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        return _wrap_instance(super().create_instance(det), det)


@dataclass(frozen=True)
class _ObservedRunner(WorkflowRunner):
    runner: WorkflowRunner

    def prepare_workflow(self, defn: Any) -> None:
        self.runner.prepare_workflow(defn)

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        return _wrap_instance(self.runner.create_instance(det), det)

    def set_worker_level_failure_exception_types(self, types: Any) -> None:
        self.runner.set_worker_level_failure_exception_types(types)


class _ObservedInstance:
    """A workflow task has one activation, and one more for each local activity that it awaits."""

    def __init__(self, instance: WorkflowInstance) -> None:
        self._instance = instance
        self._callbacks: list[CompletionCallback] = []
        self._local_activities: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def activate(self, activation: WorkflowActivation) -> WorkflowActivationCompletion:
        current_activation.callbacks = callbacks = self._callbacks
        try:
            completion = self._instance.activate(activation)
        finally:
            current_activation.callbacks = None
        # After a failed activation, the SDK evicts this instance with its callbacks.
        if callbacks and completion.HasField("successful"):
            commands = {command.WhichOneof("variant") for command in completion.successful.commands}
            self._track_local_activities(activation, completion)
            is_eviction = any(job.HasField("remove_from_cache") for job in activation.jobs)
            if not is_eviction and (commands & _CLOSING_COMMANDS or not self._local_activities):
                self._callbacks = []
                self._local_activities.clear()
                for callback in callbacks:
                    with isolate_telemetry():
                        callback(_CONTINUE_AS_NEW in commands)
        return completion

    def _track_local_activities(
        self, activation: WorkflowActivation, completion: WorkflowActivationCompletion
    ) -> None:
        self._local_activities -= {job.resolve_activity.seq for job in activation.jobs}
        self._local_activities |= {
            command.schedule_local_activity.seq
            for command in completion.successful.commands
            if command.HasField("schedule_local_activity")
        }
