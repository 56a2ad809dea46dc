"""Decides from a saga's code whether it may run steps as local activities."""

from types import FunctionType
from typing import Any

from temporalio import workflow

from sagas.definitions.references import (
    get_referenced_names,
    is_application_code,
    iterate_code_objects,
)
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step


def may_use_local_steps(saga: SagaDefinition[..., Any]) -> bool:
    """Decide from the code alone, because a retried task must know before it calls any step."""
    references = saga.own_references
    codes = [
        value.__code__
        for value in references
        if isinstance(value, FunctionType) and is_application_code(value, saga.fn.__module__)
    ]
    is_declared_local = any(
        isinstance(value, Step | SagaDefinition) and value.settings.local for value in references
    )
    # The keyword names of a call such as `.options(local=True)` are a tuple constant.
    has_local_keyword = any(
        isinstance(constant, tuple) and "local" in constant
        for code in codes
        for nested in iterate_code_objects(code)
        for constant in nested.co_consts
    )
    # `sagas.now()` notifies the tracker that the clock was read. These functions do not.
    reads_workflow_clock = any(
        value is workflow.now or value is workflow.time or value is workflow.time_ns
        for value in references
    ) or any("get_running_loop" in get_referenced_names(code) for code in codes)
    return (has_local_keyword or is_declared_local) and not reads_workflow_clock
