"""The Temporal SDK's `Runtime`, which determines where its Rust core sends logs and metrics."""

import socket

from temporalio.runtime import PrometheusConfig, Runtime, TelemetryConfig

from sagas.telemetry.log_messages import logger
from sagas.telemetry.sdk_logs import build_core_logging_config

_SCRAPE_TIMEOUT_SECONDS = 5
_LOOPBACK = "127.0.0.1"


def create_runtime(metrics: PrometheusConfig | None = None) -> Runtime:
    """Return a runtime that logs through `logging`, with redaction, instead of to stdout."""
    return Runtime(telemetry=TelemetryConfig(logging=build_core_logging_config(), metrics=metrics))


def set_default_runtime(metrics: PrometheusConfig | None = None) -> bool:
    """Make `create_runtime(metrics)` the default. Return False if there already is a default."""
    try:
        # The only public check that does not create a default.
        Runtime.prevent_default()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return False
    Runtime.set_default(create_runtime(metrics), error_if_already_set=False)
    return True


def start_sdk_metrics_server() -> int | None:
    """Set a default runtime that serves core's metrics on loopback, and return the port.

    Core aggregates them natively, which costs the worker no Python time for each measurement.
    Return `None` if the application has set its own default runtime.
    """
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port: int = probe.getsockname()[1]
    return port if set_default_runtime(PrometheusConfig(f"{_LOOPBACK}:{port}")) else None


def fetch_sdk_metrics(port: int) -> bytes:
    """Return core's metrics in the Prometheus text format, or no bytes if the request fails."""
    from http.client import HTTPConnection, HTTPException

    connection = HTTPConnection(_LOOPBACK, port, timeout=_SCRAPE_TIMEOUT_SECONDS)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()
    except (OSError, HTTPException) as error:
        logger.warning("/metrics omits the Temporal SDK's metrics: %r", error)
        return b""
    finally:
        connection.close()
