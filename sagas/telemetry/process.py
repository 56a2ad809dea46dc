"""Configures telemetry for a process that the library runs, such as `sagas worker`."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from typing import Any

from sagas.definitions.errors import UsageError
from sagas.telemetry.endpoints import (
    TEXT_CONTENT_TYPE,
    Endpoint,
    Response,
    parse_address,
    serve_endpoints,
)
from sagas.telemetry.exporters import INSTALL_HINT, create_exporters, read_setting
from sagas.telemetry.log_messages import logger
from sagas.telemetry.providers import get_meter_provider, get_tracer_provider
from sagas.telemetry.sdk_runtime import fetch_sdk_metrics, start_sdk_metrics_server

_FLUSH_TIMEOUT_SECONDS = 5.0
_HEALTH_CHECK_TIMEOUT_SECONDS = 2


@asynccontextmanager
async def configure_telemetry(
    *, http_address: str | None = None, is_healthy: Callable[[], bool] = lambda: True
) -> AsyncIterator[None]:
    """Export telemetry as the OTEL_* variables specify, and flush it for up to 5 s on exit.

    A global provider that the application has already set is not replaced. /metrics includes the
    Temporal SDK's metrics if the block is entered before the SDK has a default runtime.

    Args:
        http_address: The `[HOST:]PORT` on which to serve /metrics and /healthz, if any.
        is_healthy: The health check for /healthz. It is called on the event loop.

    Raises:
        UsageError: `http_address` is invalid or cannot be bound, the OTLP protocol is not
            supported, or a required exporter is not installed.
    """
    address = parse_address(http_address) if http_address else None
    endpoints = {"/healthz": _create_health_endpoint(is_healthy, asyncio.get_running_loop())}
    providers: list[Any] = []
    async with AsyncExitStack() as stack:
        stack.push_async_callback(asyncio.to_thread, _shut_down_providers, providers)
        if read_setting("OTEL_SDK_DISABLED") != "true":
            _configure_traces(providers)
            _configure_metrics(providers, endpoints if address else None)
            _configure_log_export(providers, stack)
        if address:
            stack.enter_context(serve_endpoints(address, endpoints))
        yield


def _configure_traces(providers: list[Any]) -> None:
    if get_tracer_provider() or not (exporters := create_exporters("traces")):
        return
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=_create_resource(), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    providers.append(provider)


def _configure_metrics(providers: list[Any], endpoints: dict[str, Endpoint] | None) -> None:
    application_provider: Any = get_meter_provider()
    exporters = [] if application_provider else create_exporters("metrics")
    if not exporters and endpoints is None:
        return
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    readers = [
        exporter if isinstance(exporter, MetricReader) else PeriodicExportingMetricReader(exporter)
        for exporter in exporters
    ]
    if endpoints is not None:
        reader, endpoints["/metrics"] = _create_prometheus_endpoint()
        readers.append(reader)
    if application_provider is None:
        provider = MeterProvider(readers, resource=_create_resource(), shutdown_on_exit=False)
        metrics.set_meter_provider(provider)
        providers.append(provider)
    elif isinstance(application_provider, MeterProvider):
        application_provider.add_metric_reader(readers[0])
    else:
        logger.warning(
            "/metrics is empty because the application's meter provider is a %s, "
            "not an opentelemetry.sdk.metrics.MeterProvider",
            type(application_provider).__name__,
        )


def _configure_log_export(providers: list[Any], stack: AsyncExitStack) -> None:
    if not (exporters := create_exporters("logs")):
        return
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

    from sagas.telemetry.log_export import ExportingHandler

    provider = LoggerProvider(resource=_create_resource(), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    providers.append(provider)
    logging.getLogger().addHandler(handler := ExportingHandler(provider))
    stack.callback(logging.getLogger().removeHandler, handler)


def _create_resource() -> Any:
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource

    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: "sagas-worker"}))
    return resource


def _create_prometheus_endpoint() -> tuple[Any, Endpoint]:
    """Return a Prometheus metric reader, and the endpoint that serves its metrics."""
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
    except ImportError:
        raise UsageError(f"/metrics requires the Prometheus exporter; {INSTALL_HINT}") from None
    registry, scrape_lock = CollectorRegistry(), threading.Lock()
    sdk_port = start_sdk_metrics_server()

    def render_metrics() -> Response:
        # Concurrent scrapes would share the exporter's queue, and one would get each series twice.
        with scrape_lock:
            body = generate_latest(registry)
        sdk_body = fetch_sdk_metrics(sdk_port) if sdk_port else b""
        return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, body + sdk_body

    return PrometheusMetricReader(scope_info_enabled=False, registry=registry), render_metrics


def _create_health_endpoint(
    is_healthy: Callable[[], bool], loop: asyncio.AbstractEventLoop
) -> Endpoint:
    async def check_health() -> bool:
        return is_healthy()

    def render_health() -> Response:
        try:
            future = asyncio.run_coroutine_threadsafe(check_health(), loop)
            if future.result(_HEALTH_CHECK_TIMEOUT_SECONDS):
                return HTTPStatus.OK, TEXT_CONTENT_TYPE, b"ok\n"
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, TEXT_CONTENT_TYPE, b"the event loop is blocked\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, TEXT_CONTENT_TYPE, b"not polling\n"

    return render_health


def _shut_down_providers(providers: list[Any]) -> None:
    """Flush and shut down `providers` in parallel, for at most `_FLUSH_TIMEOUT_SECONDS`.

    An exporter retries an unreachable collector for longer than an orchestrator's grace period.
    """
    threads = [threading.Thread(target=provider.shutdown, daemon=True) for provider in providers]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    if any(thread.is_alive() for thread in threads):
        logger.warning(
            "flushing telemetry to the collector timed out after %g s", _FLUSH_TIMEOUT_SECONDS
        )
