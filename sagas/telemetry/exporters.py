"""Selects exporters from the standard OTEL_* variables. Each exporter reads its own settings."""

import os
from importlib.metadata import entry_points
from typing import Any, Literal

from sagas.definitions.errors import UsageError

type TelemetrySignal = Literal["traces", "metrics", "logs"]

INSTALL_HINT = "install the otlp extra: pip install 'temporal-sagas[otlp]', or '.[otlp]' in a clone"

_ENTRY_POINTS_BY_PROTOCOL = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}


def read_setting(name: str) -> str:
    """Return the environment variable `name`, stripped and in lower case, or "" if it is unset."""
    return os.environ.get(name, "").strip().lower()


def create_exporters(signal: TelemetrySignal) -> list[Any]:
    """Create the exporters for `signal`.

    An OTLP endpoint alone enables the OTLP exporter. If no variable is set, the list is empty.
    """
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    value = read_setting(variable) or ("otlp" if _read_otlp_setting(signal, "ENDPOINT") else "none")
    names = [name for name in map(str.strip, value.split(",")) if name not in ("", "none")]
    return [_create_exporter(signal, variable, name) for name in dict.fromkeys(names)]


def _create_exporter(signal: TelemetrySignal, variable: str, name: str) -> Any:
    installed = entry_points(group=f"opentelemetry_{signal}_exporter")
    entry_point_name = get_otlp_exporter_name(signal) if name == "otlp" else name
    if entry_point_name in installed.names:
        return installed[entry_point_name].load()()
    if name in ("otlp", "prometheus"):
        raise UsageError(
            f"the OTEL_* variables select the {name!r} exporter for {signal}, which is not "
            f"installed; {INSTALL_HINT}"
        )
    valid_names = {"otlp", "none", *installed.names} - {*_ENTRY_POINTS_BY_PROTOCOL.values()}
    raise UsageError(
        f"{variable} names {name!r}, which is not installed; "
        f"use one of {', '.join(sorted(valid_names))}"
    )


def get_otlp_exporter_name(signal: TelemetrySignal) -> str:
    """Return the entry point name of the OTLP exporter for the protocol that `signal` uses."""
    # The Python SDK defaults to gRPC and the specification to HTTP, so infer it from the endpoint.
    endpoint = _read_otlp_setting(signal, "ENDPOINT").rstrip("/")
    inferred_protocol = "http/protobuf" if endpoint.endswith((":4318", f"/v1/{signal}")) else "grpc"
    protocol = _read_otlp_setting(signal, "PROTOCOL") or inferred_protocol
    if protocol not in _ENTRY_POINTS_BY_PROTOCOL:
        raise UsageError(
            f"the OTLP protocol {protocol!r} is not supported; set OTEL_EXPORTER_OTLP_PROTOCOL to "
            f"{' or '.join(_ENTRY_POINTS_BY_PROTOCOL)}"
        )
    return _ENTRY_POINTS_BY_PROTOCOL[protocol]


def _read_otlp_setting(signal: TelemetrySignal, name: str) -> str:
    signal_value = read_setting(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return signal_value or read_setting(f"OTEL_EXPORTER_OTLP_{name}")
