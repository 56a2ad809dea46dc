"""Builds the flow of a saga, an inline compensation or a workflow that uses `transaction()`."""

import inspect
import logging
from collections.abc import Callable
from types import FunctionType
from typing import Any

from sagas.analysis.builder_state import AnalysisContext, BuilderState
from sagas.analysis.calls import CallEvaluator
from sagas.analysis.flow import Flow, OpaqueCall, PivotPosition, SourceLocation
from sagas.analysis.library_objects import has_qualified_name
from sagas.analysis.pivot_analysis import assign_pivot_positions
from sagas.analysis.statements import evaluate_function
from sagas.analysis.values import UNKNOWN, Arguments, Instance
from sagas.analysis.workflow_definition import get_workflow_definition
from sagas.definitions.references import find_references
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Compensation


def build_saga_flow(saga: SagaDefinition[..., Any]) -> Flow:
    context = AnalysisContext(saga.settings.policy)
    return _build_flow(saga.fn, Arguments(unpacked=[UNKNOWN]), context, PivotPosition.BEFORE)


def build_method_flow(workflow_class: type, method: Callable[..., Any]) -> Flow:
    arguments = Arguments([Instance(workflow_class)], unpacked=[UNKNOWN])
    return _build_flow(method, arguments, AnalysisContext(is_in_saga=False), PivotPosition.UNKNOWN)


def build_inline_compensation_flow(
    compensation: Compensation, position: PivotPosition = PivotPosition.UNKNOWN
) -> Flow:
    """Build the flow of `compensation`, an `undo_with` function or `@a_saga.compensation`.

    It is replayed like a saga body, but the steps that it calls need no compensation.
    """
    arguments, context = Arguments(unpacked=[UNKNOWN]), AnalysisContext(policy="off")
    return _build_flow(compensation.fn, arguments, context, position)


def _build_flow(
    function: Callable[..., Any],
    arguments: Arguments,
    context: AnalysisContext,
    entry_position: PivotPosition,
) -> Flow:
    """Return the flow of `function`, or a single awaited `OpaqueCall` if the analysis fails."""
    state, location = BuilderState(function.__module__, context), get_function_location(function)
    try:
        inliner = CallEvaluator(state, evaluate_function).inliner
        inliner.inline_entry_point(function, arguments, location)
        flow = state.finalize_flow()
        assign_pivot_positions(flow, entry_position)
    except Exception:
        # A proxy object may raise on attribute access, which must not prevent worker start-up.
        logger = logging.getLogger("sagas")
        logger.debug("static analysis of %s failed", function.__qualname__, exc_info=True)
        return [
            OpaqueCall(location, function.__name__, is_awaited=True, pivot_position=entry_position)
        ]
    return flow


def get_function_location(function: Callable[..., Any]) -> SourceLocation:
    unwrapped = inspect.unwrap(function)
    code = getattr(unwrapped, "fn", unwrapped).__code__  # A decorator may wrap a step.
    return SourceLocation(code.co_filename, code.co_firstlineno)


def get_entry_points(workflow_class: type) -> list[FunctionType]:
    """Return the run method of `workflow_class`, followed by its signal and update handlers."""
    definition = get_workflow_definition(workflow_class)
    assert definition
    return definition.entry_points


def is_transactional_workflow(value: Any) -> bool:
    """Return True if `value` is a workflow class that references `transaction()`."""
    return get_workflow_definition(value) is not None and any(
        isinstance(reference, FunctionType)
        and has_qualified_name(reference, "sagas", "transaction")
        for reference in find_references(value)
    )
