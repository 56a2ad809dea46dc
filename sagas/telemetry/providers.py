"""Looks up OpenTelemetry's global providers, which the application may set at any time.

This module imports nothing from OpenTelemetry. A process that has not imported the API cannot have
set a provider, so it does not pay for the import.
"""

import sys
from contextvars import Context
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

# Captured at import time, because Temporal's sandbox replaces `sys.modules`.
_MODULES = sys.modules
_API_MODULE_PREFIXES = ("opentelemetry.trace", "opentelemetry.metrics")


def get_tracer_provider() -> TracerProvider | None:
    """Return the global tracer provider, or `None` if it is unset or a no-op."""
    getter = getattr(_MODULES.get("opentelemetry.trace"), "get_tracer_provider", None)
    return getter and _exclude_noop_provider(getter())


def get_meter_provider() -> MeterProvider | None:
    """Return the global meter provider, or `None` if it is unset or a no-op."""
    getter = getattr(_MODULES.get("opentelemetry.metrics"), "get_meter_provider", None)
    return getter and _exclude_noop_provider(getter())


def copy_trace_context(target: Context) -> None:
    """Attach OpenTelemetry's current context in `target`, if the application traces."""
    if get_tracer_provider():
        module = _MODULES["opentelemetry.context"]
        target.run(module.attach, module.get_current())


def is_replay_safe(provider: TracerProvider) -> bool:
    """Return whether `provider` is Temporal's, which generates deterministic ids in workflows."""
    module = _MODULES.get("temporalio.contrib.opentelemetry")
    return isinstance(provider, getattr(module, "ReplaySafeTracerProvider", ()))


def _exclude_noop_provider[P](provider: P) -> P | None:
    """Return `provider`, or `None` if it is one of the API package's no-op or proxy providers."""
    # The default meter provider's class is private, so `isinstance` cannot identify it.
    return None if type(provider).__module__.startswith(_API_MODULE_PREFIXES) else provider
