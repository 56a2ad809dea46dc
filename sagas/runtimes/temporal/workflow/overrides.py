"""Passes the options of `a_saga.options(...)` to the worker, in the start request's memo."""

import math
from typing import Any

from pydantic_core import from_json, to_json
from temporalio import workflow
from temporalio.common import RawValue

from sagas.definitions.errors import UsageError
from sagas.definitions.retry import Retry
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.serialization import Json
from sagas.runtimes.temporal.history.names import OPTIONS_MEMO_KEY
from sagas.runtimes.temporal.history.payloads import extract_json, wrap_json


def build_overrides_memo(saga: SagaDefinition[..., Any]) -> dict[str, RawValue] | None:
    options = {name: value for name, value in saga.overrides.items() if name != "task_queue"}
    for name, value in options.items():
        if name == "dead_letter" or getattr(value, "unless", None):
            raise UsageError(
                f"saga {saga.name}: option {name} refers to code, which cannot be serialized in a "
                "start request; set it in @saga(...) instead of .options(...)"
            )
    if delay := saga.request_options.get("start_delay"):
        options["start_delay"] = delay  # Workflow code has no other access to it.
    if not options:
        return None
    return {OPTIONS_MEMO_KEY: wrap_json(to_json(options, inf_nan_mode="strings"))}


def apply_overrides(saga: SagaDefinition[..., Any]) -> SagaDefinition[..., Any]:
    """Return `saga` with the options in the current workflow's memo, or else unchanged."""
    payload = workflow.info().raw_memo.get(OPTIONS_MEMO_KEY)
    return saga if payload is None else load_overrides(saga, extract_json(RawValue(payload)))


def get_scheduled_start_time(saga: SagaDefinition[..., Any]) -> float:
    """Return the time from which the current run's deadline counts: the end of `start_delay`."""
    info = workflow.info()
    delay: float = 0 if info.continued_run_id else saga.request_options.get("start_delay", 0)
    return info.workflow_start_time.timestamp() + delay


def load_overrides(saga: SagaDefinition[..., Any], data: Json) -> SagaDefinition[..., Any]:
    """Return `saga` with the options in `data`, the JSON that `build_overrides_memo` stored."""
    options = from_json(data)
    for name, value in options.items():
        if isinstance(value, dict):
            if value["attempts"] == "Infinity":
                value["attempts"] = math.inf
            options[name] = Retry(**value)
    return saga.options(**options)
