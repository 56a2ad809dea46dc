"""The information about its worker that workflow code needs."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from temporalio import workflow
from temporalio.worker.workflow_sandbox import SandboxRestrictions

from sagas.definitions.errors import UsageError
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step
from sagas.runtimes.temporal.payload_sizes import PayloadSizes

EXTERN_FUNCTION_NAME = "sagas.worker_context"

_is_recording_flag = ContextVar("sagas.is_recording_flag", default=False)


@dataclass
class WorkerContext:
    has_codec: bool = False
    """Failure messages bypass a payload codec, so with one they must contain no values."""
    protects_metadata: bool = True
    """False if the codec leaves payload metadata readable, which must then contain no digest."""
    has_custom_converter: bool = False
    """Whether the payload converter is neither the SDK's default nor its pydantic converter."""
    payload_sizes: PayloadSizes = field(default_factory=PayloadSizes)
    has_search_attributes: bool = False
    lacks_search_attributes: bool = False
    """Neither flag is set while the check is throttled or fails."""
    sagas: dict[str, SagaDefinition[..., Any]] = field(default_factory=dict)
    steps: dict[str, Step[..., Any]] = field(default_factory=dict)
    restrictions: SandboxRestrictions | None = None
    """The application's sandbox restrictions, without the plugin's passthrough modules."""


def get_worker_context() -> WorkerContext:
    get_context = workflow.extern_functions().get(EXTERN_FUNCTION_NAME)
    if get_context is None:
        raise UsageError("this worker has no sagas plugin; add plugins=[sagas.Plugin(...)] to it")
    context: WorkerContext = get_context()
    return context


def record_flag(value: bool, patch_id: str) -> bool:
    """Return the worker-specific `value` deterministically. Only True records a marker.

    Every patch of the library must use this function, which `patch_activation_callback` skips.
    """
    if not (value or workflow.unsafe.is_replaying()):
        return False
    token = _is_recording_flag.set(True)
    try:
        return workflow.patched(patch_id)
    finally:
        _is_recording_flag.reset(token)


def is_recording_flag() -> bool:
    """Return whether the current call to `workflow.patched` was made by `record_flag`."""
    return _is_recording_flag.get()
