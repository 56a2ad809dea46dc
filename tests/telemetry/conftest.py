import logging

import pytest
from opentelemetry import trace
from opentelemetry.metrics import _internal as metrics_globals
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

from tests.telemetry.capture import TelemetryCapture


@pytest.fixture
def telemetry_factory(monkeypatch):
    """A function that sets the global providers for one test and returns a `TelemetryCapture`.

    It patches private globals, because OpenTelemetry's setters work only once per process.
    """

    def install_providers(tracer_provider=None):
        capture = TelemetryCapture()
        tracer_provider = tracer_provider or TracerProvider(shutdown_on_exit=False)
        tracer_provider.add_span_processor(capture.processor)
        meter_provider = MeterProvider([capture.reader], shutdown_on_exit=False)
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracer_provider)
        monkeypatch.setattr(metrics_globals, "_METER_PROVIDER", meter_provider)
        return capture

    return install_providers


@pytest.fixture
def telemetry(telemetry_factory):
    return telemetry_factory()


@pytest.fixture
def root_logger():
    """The root logger. The changes that `configure_logging` makes are reverted after the test."""
    logger = logging.getLogger()
    original_level = logger.level
    yield logger
    logger.setLevel(original_level)
    logging.getLogger("sagas.messages").setLevel(logging.NOTSET)
    for handler in list(logger.handlers):
        if handler.name == "sagas":
            logger.removeHandler(handler)
