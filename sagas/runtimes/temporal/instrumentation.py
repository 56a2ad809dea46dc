"""Instruments a Temporal client and worker.

The plugin may configure the same client or worker twice, so configuration is idempotent.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from temporalio.client import ClientConfig
from temporalio.worker import Worker, WorkerConfig

# Imported eagerly so that its first import does not happen during a workflow task.
import sagas.telemetry.recording  # noqa: F401
from sagas.runtimes.temporal.context_propagation import add_context_interceptor
from sagas.runtimes.temporal.observed_runner import observe_runner
from sagas.runtimes.temporal.open_saga_counter import report_open_sagas
from sagas.runtimes.temporal.tracing import ClientTracingInterceptor, WorkerTracingInterceptor
from sagas.runtimes.temporal.worker_context import WorkerContext
from sagas.runtimes.temporal.workflow.details_interceptor import DetailsInterceptor
from sagas.runtimes.temporal.workflow.library_runner import specialize_runner
from sagas.telemetry.sdk_logs import install_sdk_log_filters


def instrument_client(config: ClientConfig) -> ClientConfig:
    """Add the tracing and context interceptors to `config`, and return `config`."""
    interceptors = config.get("interceptors", ())
    config["interceptors"] = _add_interceptor(interceptors, ClientTracingInterceptor)
    return add_context_interceptor(config)


def instrument_worker(config: WorkerConfig) -> WorkerConfig:
    """Filter the SDK's loggers, add the runner and the interceptors to `config`, and return it."""
    install_sdk_log_filters()
    if runner := config.get("workflow_runner"):
        config["workflow_runner"] = observe_runner(specialize_runner(runner))
    for interceptor_type in (WorkerTracingInterceptor, DetailsInterceptor):
        config["interceptors"] = _add_interceptor(config.get("interceptors", ()), interceptor_type)
    return config


@asynccontextmanager
async def instrument_running_worker(
    worker: Worker, deployment: WorkerContext
) -> AsyncIterator[None]:
    """Report the open-saga gauges for the task queue of `worker`. Enter it once per worker run."""
    if not (
        deployment.has_search_attributes and worker.config(active_config=True).get("workflows")
    ):
        yield
        return
    async with report_open_sagas(worker.client, worker.task_queue, deployment.sagas):
        yield


def _add_interceptor(interceptors: Sequence[Any], interceptor_type: type) -> Sequence[Any]:
    """Return `interceptors` with an instance of `interceptor_type` appended, unless it has one."""
    if any(isinstance(interceptor, interceptor_type) for interceptor in interceptors):
        return interceptors
    return [*interceptors, interceptor_type()]
