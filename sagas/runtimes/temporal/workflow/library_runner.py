"""Runs the library's workflow classes in the SDK's sandbox, and frees each run at its eviction.

The importer and its restrictions are the SDK's. Its own instance also compiles a script for every
activation and imports the workflow class for every run, which a passed-through class does not need.
"""

import asyncio
import threading
from collections.abc import Callable
from itertools import product
from typing import Any

from temporalio import workflow
from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import (
    UnsandboxedWorkflowRunner,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowRunner,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions
from temporalio.worker.workflow_sandbox._in_sandbox import InSandbox

from sagas.engine.reference_cycles import clear_tracebacks, get_task_error
from sagas.runtimes.temporal.workflow.runtime import TemporalRuntime
from sagas.runtimes.temporal.workflow.sandbox.importer import RunImporter
from sagas.runtimes.temporal.workflow.sandbox.run_sandbox import RunSandbox

_HANDLE_ATTRIBUTES = ("_input", "_start_fut", "_result_fut")
"""The handle of an activity or a child is a task, and its futures refer to it."""


def specialize_runner(runner: WorkflowRunner) -> WorkflowRunner:
    """Return a `LibraryRunner` for the SDK's sandbox. An application's own class is unchanged."""
    if type(runner) is SandboxedWorkflowRunner and runner.runner_class is UnsandboxedWorkflowRunner:
        return LibraryRunner(runner.restrictions)
    return runner


class LibraryRunner(SandboxedWorkflowRunner):
    """The application's workflow classes get the SDK's instance."""

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        # A later plugin may have replaced either option.
        if (
            det.defn.cls.__module__.startswith("sagas.")
            and "sagas" in self.restrictions.passthrough_modules
            and self.runner_class is UnsandboxedWorkflowRunner
        ):
            return _LibraryInstance(det, self.restrictions)
        return super().create_instance(det)


class _LibraryInstance(WorkflowInstance):
    def __init__(self, details: WorkflowInstanceDetails, restrictions: SandboxRestrictions) -> None:
        self._info = details.info
        self._importer = RunImporter(restrictions)
        self._thread_id: int | None = None
        self._instance = self._call_in_sandbox(
            InSandbox, details, UnsandboxedWorkflowRunner, details.defn.cls
        ).instance
        self._importer.restriction_context.in_activation = True

    def activate(self, act: WorkflowActivation) -> WorkflowActivationCompletion:
        if not any(job.HasField("remove_from_cache") for job in act.jobs):
            return self._call_in_sandbox(self._instance.activate, act)
        attributes = vars(self._instance)
        tasks, timers = list(attributes["_tasks"]), list(attributes["_pending_timers"].values())
        # The SDK's instance raises unless the eviction has finished every task.
        completion = self._call_in_sandbox(self._instance.activate, act)
        self._break_reference_cycles(tasks, timers)
        return completion

    def get_serialization_context(self, command_info: Any) -> Any:
        return self._instance.get_serialization_context(command_info)

    def get_external_store_context(self, command_info: Any) -> Any:
        return self._instance.get_external_store_context(command_info)

    def get_info(self) -> workflow.Info:
        return self._info

    def get_thread_id(self) -> int | None:
        return self._thread_id

    def _call_in_sandbox[T](self, fn: Callable[..., T], *args: object) -> T:
        self._thread_id = threading.get_ident()
        try:
            return self._importer.call_in_sandbox(fn, *args)
        finally:
            self._thread_id = None

    def _break_reference_cycles(
        self, tasks: list[asyncio.Task[object]], timers: list[asyncio.Handle]
    ) -> None:
        """Free the run now. A cached run is in the oldest generation, which is rarely collected."""
        clear_tracebacks(map(get_task_error, tasks))
        for timer in timers:
            asyncio.Handle.cancel(timer)  # It drops the callback, and sends no command.
        for task, name in product(tasks, _HANDLE_ATTRIBUTES):
            if hasattr(task, name):
                delattr(task, name)
        for value in getattr(vars(self._instance)["_object"], "__dict__", {}).values():
            if type(value) is RunSandbox:
                value.module_copies.break_reference_cycles()
            elif type(value) is TemporalRuntime:
                if value.execution:
                    value.execution.break_reference_cycles()
                vars(value).clear()
        # The instance is the event loop of the run's futures, whose finalizers read `_deleting`.
        self._instance.__dict__ = {"_deleting": True}
        vars(self._importer).clear()
