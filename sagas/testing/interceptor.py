"""The worker interceptor that applies a test's mocks and injected failures on Temporal."""

import asyncio
import copy
import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any

from temporalio import activity, worker, workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from sagas.definitions.context import StepContext, running_step
from sagas.definitions.errors import Rejected
from sagas.definitions.registry import Registry
from sagas.definitions.resource import ResourceValues, active_resources
from sagas.definitions.step import ActivityDefinition, Step, get_activity_name
from sagas.engine.keys import derive_compensation_key
from sagas.runtimes.temporal.activities import create_activity
from sagas.runtimes.temporal.heartbeats import heartbeats_per_timeout
from sagas.runtimes.temporal.history.payloads import (
    declare_raw_parameters,
    extract_external_json,
    wrap_external_json,
)
from sagas.runtimes.temporal.worker_context import WorkerContext
from sagas.testing.child_router import ChildRouter
from sagas.testing.mocks import MockRegistry


class MockInterceptor(worker.Interceptor):
    """Runs every step and compensation of a saga through a `MockRegistry`.

    One worker runs them all, regardless of the task queues that they declare.
    """

    def __init__(
        self,
        registry: Registry,
        mock_registry: MockRegistry,
        resource_values: ResourceValues,
        router: ChildRouter,
    ) -> None:
        self._registry, self._mock_registry = registry, mock_registry
        self._resource_values, self._router = resource_values, router
        self._actions_by_name: dict[str, ActivityDefinition] = {}
        for step in registry.steps.values():
            self._actions_by_name[step.name] = step
            if step.compensation_definition and not step.compensation_definition.is_inline:
                self._actions_by_name[step.compensation_definition.name] = (
                    step.compensation_definition
                )

    def build_activities(
        self, task_queue: str, user_activities: Iterable[Callable[..., Any]]
    ) -> list[Any]:
        """Return the `activities` option for the worker on `task_queue`.

        The list has `user_activities`, a wrapper for each external step, and an activity for each
        action that the plugin does not register because it declares another task queue.
        """
        activities_by_name = {get_activity_name(function): function for function in user_activities}
        plugin_actions = self._registry.get_activities(task_queue)
        for name, action in self._actions_by_name.items():
            if isinstance(action, Step) and action.is_external:
                activities_by_name[name] = self._build_external_activity(
                    action, activities_by_name.get(name)
                )
            elif action not in plugin_actions:
                activities_by_name[name] = create_activity(action, WorkerContext())
        return list(activities_by_name.values())

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        interceptor, loop = self, asyncio.get_running_loop()
        loop_thread_id = threading.get_ident()

        class Outbound(worker.ActivityOutboundInterceptor):
            def heartbeat(self, *details: Any) -> None:
                # The SDK treats every activity of this worker as async, but a synchronous function
                # heartbeats from another thread.
                if threading.get_ident() == loop_thread_id:
                    super().heartbeat(*details)
                else:
                    loop.call_soon_threadsafe(super().heartbeat, *details)

        class Inbound(worker.ActivityInboundInterceptor):
            def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

            async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
                action = interceptor._actions_by_name.get(activity.info().activity_type)
                if action and not (isinstance(action, Step) and action.is_external):
                    input.fn = interceptor._build_managed_activity(action)
                # Heartbeats are free on a dev server, and they deliver cancellations.
                heartbeats_per_timeout.set(16)
                with active_resources.set(interceptor._resource_values):
                    return await super().execute_activity(input)

        return Inbound(next)

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        action_names = self._actions_by_name.keys()
        router, steps = self._router, self._registry.steps

        class Outbound(worker.WorkflowOutboundInterceptor):
            def start_activity(self, input: worker.StartActivityInput) -> Any:
                if input.activity in action_names:
                    input.task_queue = None  # Selects the workflow's own task queue.
                return super().start_activity(input)

            async def start_child_workflow(self, input: worker.StartChildWorkflowInput) -> Any:
                step = steps.get(input.workflow)
                with workflow.unsafe.sandbox_unrestricted():
                    router.route_child(input, step if step and step.is_workflow else None)
                return await super().start_child_workflow(input)

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

        return Inbound

    def _build_managed_activity(self, action: ActivityDefinition) -> Callable[..., Any]:
        """Build the activity for a managed step or a compensation, with its function wrapped."""
        wrapper = self._mock_registry.wrap_action(action)
        if isinstance(action, Step):
            action = copy.copy(action)
            action.fn = wrapper
            return create_activity(action, WorkerContext())
        return create_activity(dataclasses.replace(action, fn=wrapper), WorkerContext())

    def _build_external_activity(
        self, step: Step[..., Any], implementation: Callable[..., Any] | None
    ) -> Callable[..., Any]:
        """Build the activity for the external step `step`.

        `implementation` is the activity of the same name that the test passed to `serve()`, if
        any, such as a bound method.
        """

        async def run_external_step(*raw_args: object) -> RawValue:
            info = activity.info()
            args, kwargs = step.signature.deserialize_arguments(
                [extract_external_json(raw_arg) for raw_arg in raw_args]
            )
            key, saga_id = info.activity_id, info.workflow_id or ""
            saga_id = self._router.parent_ids.get(saga_id, saga_id)
            # The engine schedules the first attempt as a separate activity, so `info.attempt`
            # restarts at 1 for the retries and cannot be used.
            previous_attempts = sum(
                call.key == key and not call.is_undo for call in self._mock_registry.calls
            )
            context = StepContext(
                key, derive_compensation_key(key), saga_id, previous_attempts + 1, step.name
            )
            try:
                with running_step.set(context):
                    wrapper = self._mock_registry.wrap_action(step, implementation=implementation)
                    result = await wrapper(*args, **kwargs)
            except Rejected as error:
                error_type = _get_application_error_type(step, error)
                raise ApplicationError(str(error), type=error_type, non_retryable=True) from error
            return wrap_external_json(step.signature.result_type.serialize(result))

        declare_raw_parameters(run_external_step, len(step.signature.parameters))
        return activity.defn(name=step.name)(run_external_step)


def _get_application_error_type(step: Step[..., Any], rejection: Rejected) -> str:
    """Return the error type that `rejects=` maps to the class of `rejection`, or the class name."""
    for error_type, rejection_class in step.settings.rejects.items():
        if type(rejection) is rejection_class:
            return error_type
    return type(rejection).__name__
