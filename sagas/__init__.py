"""Sagas on Temporal that complete, are fully compensated, or are listed for an operator."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sagas.client.connect import connect
    from sagas.client.find import Listed, find
    from sagas.client.handle import Handle
    from sagas.client.saga import Saga, saga
    from sagas.client.sync_client import SyncClient
    from sagas.client.temporal_handle import attach
    from sagas.definitions.context import StepContext, current
    from sagas.definitions.context_var import ContextVar
    from sagas.definitions.errors import (
        Conflict,
        DefinitionError,
        Failed,
        InvalidValue,
        NotFound,
        Refused,
        Rejected,
        RolledBack,
        SagaError,
        StepError,
        StepFailed,
        Stuck,
        Unreachable,
        UsageError,
    )
    from sagas.definitions.event import Event
    from sagas.definitions.external_steps import method_step, remote_step
    from sagas.definitions.report import Incident, Repair, Report, StepReport, StepState
    from sagas.definitions.resource import Resource, resource
    from sagas.definitions.retry import Retry
    from sagas.definitions.retry_after import RetryAfter
    from sagas.definitions.signal import Signal
    from sagas.definitions.status import Status
    from sagas.definitions.step import Step
    from sagas.definitions.step_decorator import step
    from sagas.definitions.update import Update
    from sagas.definitions.workflow_api import (
        acquire_lock,
        continue_as_new,
        now,
        patched,
        pivot,
        savepoint,
        should_continue_as_new,
        uuid4,
    )
    from sagas.runtimes.temporal.workflow.transaction import transaction
    from sagas.worker.plugin import Plugin
    from sagas.worker.worker import Worker

__all__ = [
    "Conflict",
    "ContextVar",
    "DefinitionError",
    "Event",
    "Failed",
    "Handle",
    "Incident",
    "InvalidValue",
    "Listed",
    "NotFound",
    "Plugin",
    "Refused",
    "Rejected",
    "Repair",
    "Report",
    "Resource",
    "Retry",
    "RetryAfter",
    "RolledBack",
    "Saga",
    "SagaError",
    "Signal",
    "Status",
    "Step",
    "StepContext",
    "StepError",
    "StepFailed",
    "StepReport",
    "StepState",
    "Stuck",
    "SyncClient",
    "Unreachable",
    "Update",
    "UsageError",
    "Worker",
    "acquire_lock",
    "attach",
    "connect",
    "continue_as_new",
    "current",
    "find",
    "method_step",
    "now",
    "patched",
    "pivot",
    "remote_step",
    "resource",
    "saga",
    "savepoint",
    "should_continue_as_new",
    "step",
    "transaction",
    "uuid4",
]

# Each name is imported on first use, so that the command and the pytest plugin start quickly.
_NAMES_BY_MODULE = {
    "client.connect": "connect",
    "client.find": "Listed find",
    "client.handle": "Handle",
    "client.saga": "Saga saga",
    "client.sync_client": "SyncClient",
    "client.temporal_handle": "attach",
    "definitions.context": "StepContext current",
    "definitions.context_var": "ContextVar",
    "definitions.errors": (
        "Conflict DefinitionError Failed InvalidValue NotFound Refused Rejected RolledBack "
        "SagaError StepError StepFailed Stuck Unreachable UsageError"
    ),
    "definitions.event": "Event",
    "definitions.update": "Update",
    "definitions.external_steps": "method_step remote_step",
    "definitions.workflow_api": (
        "acquire_lock continue_as_new now patched pivot savepoint should_continue_as_new uuid4"
    ),
    "definitions.resource": "Resource resource",
    "definitions.retry": "Retry",
    "definitions.retry_after": "RetryAfter",
    "definitions.signal": "Signal",
    "definitions.status": "Status",
    "definitions.step": "Step",
    "definitions.step_decorator": "step",
    "definitions.report": "Incident Repair Report StepReport StepState",
    "runtimes.temporal.workflow.transaction": "transaction",
    "worker.plugin": "Plugin",
    "worker.worker": "Worker",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"sagas.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'sagas' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
