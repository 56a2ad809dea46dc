import os
import socket
import sys
from importlib.metadata import EntryPoints

import pytest
from opentelemetry import metrics

from sagas import UsageError, saga
from sagas.client.dev_server import find_free_port
from sagas.telemetry import exporters
from sagas.telemetry.endpoints import parse_address
from sagas.telemetry.process import configure_telemetry
from sagas.telemetry.providers import get_meter_provider, get_tracer_provider
from tests.telemetry.worker_process import fetch_path, scrape_metrics


@pytest.fixture(autouse=True)
def environment_setter(monkeypatch):
    """A function that sets environment variables. All inherited OTEL_* variables are removed."""
    for name in list(os.environ):
        if name.startswith("OTEL_"):
            monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


async def get_startup_error(address=None):
    with pytest.raises(UsageError) as caught:
        async with configure_telemetry(http_address=address, is_healthy=lambda: True):
            pass
    return str(caught.value)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "True"},
    ],
)
async def test_no_provider_is_set_unless_an_exporter_is_enabled(environment_setter, variables):
    environment_setter(**variables)

    async with configure_telemetry(http_address=None, is_healthy=lambda: True):
        assert (get_tracer_provider(), get_meter_provider()) == (None, None)


async def test_health_and_metrics_are_served_without_replacing_application_provider(telemetry):
    @saga
    async def place_order() -> None: ...

    port, health_results = find_free_port(), [True, False]
    application_provider = metrics.get_meter_provider()
    async with configure_telemetry(http_address=str(port), is_healthy=health_results.pop):
        await place_order.run_in_process()

        assert [(await fetch_path(port, "/healthz")).status_code for _ in range(2)] == [503, 200]
        assert (await fetch_path(port, "/")).status_code == 404
        assert (await scrape_metrics(port))["sagas_completed_total"] == 1
    assert metrics.get_meter_provider() is application_provider
    assert (await telemetry.collect_totals())["sagas.completed"] == 1


@pytest.mark.parametrize(
    ("text", "expected_address"),
    [
        ("9464", ("127.0.0.1", 9464)),
        (" :9464 ", ("127.0.0.1", 9464)),
        ("0.0.0.0:9464", ("0.0.0.0", 9464)),
        ("http://localhost:9464/", ("localhost", 9464)),
        ("[::1]:9464", ("::1", 9464)),
    ],
)
def test_address_host_defaults_to_loopback(text, expected_address):
    assert parse_address(text) == expected_address


@pytest.mark.parametrize("text", ["localhost", "70000", "host:http"])
async def test_invalid_http_address_raises_usage_error(text):
    assert f"HTTP address {text!r} is invalid" in await get_startup_error(text)


async def test_port_in_use_raises_usage_error(telemetry):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"cannot serve on 127.0.0.1:{port}" in await get_startup_error(str(port))


@pytest.mark.parametrize(
    ("variables", "expected_exporter"),
    [
        ({"ENDPOINT": "http://127.0.0.1:4317"}, "otlp_proto_grpc"),
        ({"ENDPOINT": "http://127.0.0.1:4318/"}, "otlp_proto_http"),
        ({"TRACES_ENDPOINT": "http://127.0.0.1:1/v1/traces"}, "otlp_proto_http"),
        ({"PROTOCOL": "grpc", "TRACES_PROTOCOL": "HTTP/protobuf "}, "otlp_proto_http"),
    ],
)
def test_otlp_protocol_is_explicit_or_inferred_from_endpoint(
    environment_setter, variables, expected_exporter
):
    environment_setter(**{f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()})

    assert exporters.get_otlp_exporter_name("traces") == expected_exporter


async def test_unknown_exporter_or_protocol_raises_usage_error(environment_setter):
    environment_setter(OTEL_TRACES_EXPORTER="jaeger")
    assert "OTEL_TRACES_EXPORTER names 'jaeger'" in await get_startup_error()

    environment_setter(OTEL_TRACES_EXPORTER="otlp", OTEL_EXPORTER_OTLP_PROTOCOL="http/json")
    assert "'http/json' is not supported" in await get_startup_error()


async def test_missing_otlp_extra_error_includes_install_hint(environment_setter, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.prometheus", None)
    assert "install the otlp extra" in await get_startup_error(str(find_free_port()))

    monkeypatch.setattr(exporters, "entry_points", lambda group: EntryPoints())
    environment_setter(OTEL_TRACES_EXPORTER="otlp")
    assert "install the otlp extra" in await get_startup_error()
