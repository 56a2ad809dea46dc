"""The Temporal plugin that adds sagas to a client, a worker or a replayer."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from temporalio.client import ClientConfig
from temporalio.plugin import SimplePlugin
from temporalio.worker import ReplayerConfig, Worker, WorkerConfig
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from sagas.analysis import find_missing_compensations
from sagas.definitions.errors import DefinitionError
from sagas.definitions.registry import Registry, Servable
from sagas.definitions.resource import Resource, active_resources, open_resources
from sagas.definitions.step import Step, get_activity_name
from sagas.runtimes.temporal.activities import create_activity
from sagas.runtimes.temporal.child_inspection import inspect_child, is_page_needed
from sagas.runtimes.temporal.context_propagation import WorkerContextInterceptor
from sagas.runtimes.temporal.exits.lock_store import LOCK_ACTIVITIES
from sagas.runtimes.temporal.exits.recovery_request import (
    RecoveryRequestWorkflow,
    start_requested_recovery,
)
from sagas.runtimes.temporal.exits.sweep import SweepWorkflow, sweep_task_queue
from sagas.runtimes.temporal.exits.sweep_schedule import maintain_sweep_schedule
from sagas.runtimes.temporal.heartbeats import run_watchdog
from sagas.runtimes.temporal.history.payloads import (
    has_custom_payload_converter,
    is_metadata_encoded,
)
from sagas.runtimes.temporal.history.schema import StoredType
from sagas.runtimes.temporal.instrumentation import (
    instrument_client,
    instrument_running_worker,
    instrument_worker,
)
from sagas.runtimes.temporal.local_batches.executor import serve_batches
from sagas.runtimes.temporal.observed_runner import observe_runner
from sagas.runtimes.temporal.payload_sizes import measure_payload_sizes
from sagas.runtimes.temporal.reconciliation import (
    collect_findings,
    do_nothing,
    read_earlier_arguments,
    read_earlier_outcome,
    read_lost_task,
)
from sagas.runtimes.temporal.signal_reader import read_unconsumed_signals
from sagas.runtimes.temporal.stack_reader import read_pending_compensations
from sagas.runtimes.temporal.step_interceptor import install_step_interceptor
from sagas.runtimes.temporal.throttling import add_throttling_retries
from sagas.runtimes.temporal.worker_context import WorkerContext
from sagas.runtimes.temporal.workflow.definition import get_workflow_class
from sagas.runtimes.temporal.workflow.interceptor import SagaInterceptor
from sagas.runtimes.temporal.workflow.locks import LockMonitorWorkflow
from sagas.runtimes.temporal.workflow.recovery import RecoveryWorkflow
from sagas.runtimes.temporal.workflow.replay_verifier import load_recorded_trace
from sagas.runtimes.temporal.workflow.sandbox.monitor import start_monitoring
from sagas.runtimes.temporal.workflow.stack_page import PageWorkflow
from sagas.worker.attribute_monitor import monitor_search_attributes
from sagas.worker.eager_start import register_local_worker
from sagas.worker.versioning import configure_versioning

_INTERNAL_ACTIVITIES: list[Callable[..., Any]] = [
    read_earlier_arguments,
    read_earlier_outcome,
    start_requested_recovery,
    read_lost_task,
    sweep_task_queue,
    collect_findings,
    do_nothing,
    load_recorded_trace,
    read_pending_compensations,
    read_unconsumed_signals,
    inspect_child,
    is_page_needed,
    *LOCK_ACTIVITIES,
]


class _WorkerState(SagaInterceptor):
    """The state that the plugins of one worker share. They find it among its interceptors."""

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self.resources: list[Resource[Any]] = []
        self.registered_definitions: set[object] = set()
        self.has_disabled_activity_polling = False
        self.has_started = False


class Plugin(SimplePlugin):
    """Adds sagas to an application's own `temporalio` client, worker or replayer.

    Args:
        *served: The sagas, steps, resources and modules to serve. Include the steps of any
            workflow that uses `transaction()`.

    Raises:
        DefinitionError: A definition is invalid, or two have the same name.
    """

    def __init__(self, *served: Servable) -> None:
        super().__init__("sagas")
        self.registry = Registry(served)
        sagas = self.registry.sagas.values()
        missing = [problem for saga in sagas for problem in find_missing_compensations(saga)]
        if problems := self.registry.problems + missing:
            raise DefinitionError(problems)

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        """Add the tracing interceptor and the retry of throttled requests. Called by the SDK.

        Args:
            config: The client's configuration.

        Returns:
            The updated configuration.
        """
        return instrument_client(add_throttling_retries(config))

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        """Add the workflows, activities and interceptors. Called by the SDK.

        Args:
            config: The worker's configuration.

        Returns:
            The updated configuration.

        Raises:
            DefinitionError: A step has the name of one of the worker's own activities.
        """
        has_codec = config["client"].data_converter.payload_codec is not None
        state = self._configure_workflows(config, has_codec=has_codec)
        activities = list(config.get("activities", ()))
        existing_names = set(map(get_activity_name, activities))
        conflicting_names = []
        for definition in self.registry.get_activities(config["task_queue"]):
            is_external = isinstance(definition, Step) and definition.is_external
            is_name_taken = definition.name in existing_names
            if definition in state.registered_definitions or (is_external and is_name_taken):
                continue
            if is_name_taken:
                conflicting_names.append(definition.name)
            state.registered_definitions.add(definition)
            state.resources += definition.resources
            activities.append(
                definition.fn if is_external else create_activity(definition, state.context)
            )
        if conflicting_names:
            raise DefinitionError(
                f'this worker already has an activity named {name!r}; give the step name="..."'
                for name in conflicting_names
            )
        state.resources += self.registry.resources
        # The internal activities are local. They must not make a workflow-only worker poll.
        should_poll = any(activity not in _INTERNAL_ACTIVITIES for activity in activities)
        if state.has_disabled_activity_polling or not config.get("no_remote_activities"):
            state.has_disabled_activity_polling = config["no_remote_activities"] = not should_poll
        if config.get("workflows"):
            activities += [fn for fn in _INTERNAL_ACTIVITIES if fn not in activities]
        config["activities"] = activities
        if config.get("max_cached_workflows") == 0 and not config.get("tuner"):
            # Without a cache the SDK holds one run, and evicts it for the next polled task even
            # while a local activity runs. Both tasks then time out.
            config["max_concurrent_workflow_tasks"] = 1
        configure_versioning(config)
        return instrument_worker(config)

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        """Add the workflows and interceptors. Called by the SDK.

        Args:
            config: The replayer's configuration.

        Returns:
            The updated configuration.
        """
        self._configure_workflows(config, has_codec=False)
        config["workflow_runner"] = observe_runner(config["workflow_runner"])
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """Register the search attributes, open the resources and run `worker`. Called by the SDK.

        Args:
            worker: The worker to run.
            next: Runs the remaining plugins and the worker.
        """
        config = worker.config(active_config=True)
        state = _find_worker_state(config.get("interceptors", ()))
        assert state
        if state.has_started:
            return await next(worker)
        state.has_started = True
        state.context.protects_metadata = await is_metadata_encoded(worker.client.data_converter)
        state.context.payload_sizes = await measure_payload_sizes(worker.client.data_converter)
        report_gauges = partial(instrument_running_worker, worker, state.context)
        async with (
            open_resources(state.resources, active_resources.get()),
            monitor_search_attributes(worker, state.context, report_gauges)
            if config.get("workflows")
            else nullcontext(),
            maintain_sweep_schedule(worker.client, worker.task_queue, state.context)
            if config.get("workflows")
            else nullcontext(),
            register_local_worker(worker),
        ):
            with run_watchdog(worker), serve_batches(worker, state.context.payload_sizes):
                return await next(worker)

    def _configure_workflows(self, config: Any, *, has_codec: bool) -> _WorkerState:
        state = _find_worker_state(config.get("interceptors", ()))
        if state is None:
            StoredType.build_schemas()
            state = _WorkerState(WorkerContext(has_codec))
            client = config.get("client")
            converter = client.data_converter if client else config.get("data_converter")
            state.context.has_custom_converter = has_custom_payload_converter(converter)
            context_interceptor = WorkerContextInterceptor(state.context, client)
            config["interceptors"] = [*config.get("interceptors", ()), state, context_interceptor]
            if client:
                install_step_interceptor(config)
        context, workflows = state.context, list(config.get("workflows", ()))
        served = [
            saga
            for saga in self.registry.sagas.values()
            if self._should_serve(saga.settings.task_queue)
        ]
        for saga in [*served, *(child for parent in served for child in parent.find_children())]:
            if saga.name not in context.sagas:
                context.sagas[saga.name] = saga
                workflows.append(get_workflow_class(saga))
        context.steps |= self.registry.steps
        if workflows and RecoveryWorkflow not in workflows:
            workflows += [RecoveryWorkflow, RecoveryRequestWorkflow, SweepWorkflow, PageWorkflow]
            workflows.append(LockMonitorWorkflow)
        config["workflows"] = workflows
        runner = config.get("workflow_runner")
        if isinstance(runner, SandboxedWorkflowRunner):
            definitions: list[Any] = [
                *self.registry.sagas.values(),
                *context.sagas.values(),
                *self.registry.steps.values(),
            ]
            own_modules = {definition.fn.__module__ for definition in definitions}
            context.restrictions = context.restrictions or runner.restrictions
            if workflows:
                start_monitoring(context.restrictions, own_modules)
            modules = self._get_passthrough_modules(own_modules - {"__main__"}, workflows)
            restrictions = runner.restrictions.with_passthrough_modules(*modules)
            config["workflow_runner"] = dataclasses.replace(runner, restrictions=restrictions)
        return state

    def _should_serve(self, task_queue: str) -> bool:
        return True

    def _get_passthrough_modules(self, modules: set[str], workflows: list[type]) -> list[str]:
        """Return the modules that the sandbox must not import again.

        These are the library and the `modules` of sagas and steps, unless they contain a workflow
        class of the application.
        """
        workflow_prefixes = [f"{cls.__module__}." for cls in workflows]
        application_modules = [
            module
            for module in modules
            if not any(prefix.startswith(f"{module}.") for prefix in workflow_prefixes)
        ]
        return ["sagas", "opentelemetry", *application_modules]


def _find_worker_state(interceptors: Iterable[object]) -> _WorkerState | None:
    return next((state for state in interceptors if isinstance(state, _WorkerState)), None)


class ClientPlugin(Plugin):
    """A subclass, because the SDK warns if a client and its worker have plugins of one class."""
