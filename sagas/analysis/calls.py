"""Abstract evaluation of calls. A coroutine's call is deferred until it is awaited or started."""

import ast
import asyncio
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sagas.analysis.awaits import AwaitEvaluator, add_raw_command, get_message_name
from sagas.analysis.builder_state import BuilderState
from sagas.analysis.flow import (
    DiagnosticNode,
    ExceptHandler,
    OpaqueCall,
    Publication,
    SourceLocation,
    Task,
    Try,
    Wait,
)
from sagas.analysis.hazards import Hazard, find_hazard
from sagas.analysis.inlining import FunctionInliner
from sagas.analysis.library_objects import has_qualified_name, is_library_object
from sagas.analysis.raw_commands import get_handle_class, is_raw_command, is_scheduled_on_call
from sagas.analysis.syntax import (
    FunctionNode,
    format_source,
    is_async_function,
)
from sagas.analysis.values import (
    UNKNOWN,
    Alternatives,
    Arguments,
    AttributeReference,
    CollectionValue,
    DeferredCall,
    Instance,
    KnownObject,
    LoopElement,
    Partial,
    Value,
    VariableScope,
    convert_to_collection,
    merge_values,
    wrap_object,
)
from sagas.definitions.errors import DefinitionError
from sagas.definitions.event import Event
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.signal import Signal
from sagas.definitions.step import Step
from sagas.definitions.update import Update
from sagas.definitions.workflow_api import acquire_lock, continue_as_new, pivot, savepoint

type FunctionEvaluator = Callable[[CallEvaluator, FunctionNode, VariableScope], Value]

_TASK_FACTORIES = (asyncio.create_task, asyncio.ensure_future, asyncio.shield)
_COROUTINE_FUNCTIONS = (
    pivot,
    acquire_lock,
    continue_as_new,
    Signal.wait,
    asyncio.sleep,
    asyncio.wait_for,
)
_CONTEXT_MANAGERS = (savepoint, suppress)
_ANALYZED_OPTIONS = {"read_only", "raises", "policy"}


class CallEvaluator:
    """Evaluates calls, and adds their nodes to `state`.

    `evaluate_function` evaluates the body of an inlined function. It is injected because the
    statement evaluator imports this module.
    """

    def __init__(self, state: BuilderState, evaluate_function: FunctionEvaluator) -> None:
        self.state = state
        self.inliner = FunctionInliner(state, functools.partial(evaluate_function, self))
        self.awaits = AwaitEvaluator(state, self.inliner)

    def evaluate_call(
        self, function: Value, arguments: Arguments, node: ast.Call, location: SourceLocation
    ) -> Value:
        if self.report_hazard(function, node.func, location):
            return self._evaluate_opaque_call(function, arguments, node, location)
        match function:
            case Alternatives():
                return merge_values(
                    self.evaluate_call(callee, arguments, node, location)
                    for callee in function.values
                )
            case Partial(callee, bound_arguments):
                merged_arguments = Arguments(
                    bound_arguments.positional + arguments.positional,
                    bound_arguments.keyword | arguments.keyword,
                    bound_arguments.unpacked + arguments.unpacked,
                )
                return self.evaluate_call(callee, merged_arguments, node, location)
            case AttributeReference(KnownObject() as owner, "options"):
                return _apply_options(owner, arguments)
            case AttributeReference(CollectionValue() as collection, "append" | "add"):
                self.extend_collection(collection, list(arguments))
                return UNKNOWN
            case AttributeReference(CollectionValue() as collection, "extend") if (
                arguments.positional
            ):
                elements = convert_to_collection(arguments.positional[0]).elements
                self.extend_collection(collection, elements)
                return UNKNOWN
            case KnownObject(Step() | SagaDefinition()) | AttributeReference(
                KnownObject(), "run_child"
            ):
                return self._defer_call(function, arguments, node, location)
            case KnownObject(obj):
                result = self._evaluate_modeled_call(obj, arguments, node, location)
                if result is not None:
                    return result
        if closure := self.inliner.resolve_closure(function):
            if is_async_function(closure.node):
                return self._defer_call(closure, arguments, node, location)
            return self.inliner.inline_closure(closure, arguments, location)
        return self._evaluate_opaque_call(function, arguments, node, location)

    def _evaluate_modeled_call(
        self, callee: Any, arguments: Arguments, node: ast.Call, location: SourceLocation
    ) -> Value | None:
        """Evaluate a call whose semantics are built in. Return `None` for any other `callee`."""
        state, argument_values = self.state, list(arguments)
        if (
            any(callee is function for function in _COROUTINE_FUNCTIONS + _CONTEXT_MANAGERS)
            or has_qualified_name(callee, "sagas", "transaction")
            or has_qualified_name(callee, "temporalio", "unsafe.sandbox_unrestricted")
        ):
            return self._defer_call(KnownObject(callee), arguments, node, location)
        if callee is Event.publish and argument_values:
            state.add_node(
                Publication(location, f"publish {get_message_name(argument_values[0], node)}")
            )
            return UNKNOWN
        if callee is Update.set_handler and arguments.positional:
            self._add_update_handler(arguments, node, location)
            return UNKNOWN
        if is_raw_command(callee):
            if is_scheduled_on_call(callee):
                add_raw_command(state, node, location)
            # The arguments are serialized, so they cannot run a step or the pivot.
            return DeferredCall(KnownObject(callee), arguments, node, location, is_consumed=True)
        if handle_class := get_handle_class(callee):
            return Instance(handle_class)
        if callee is asyncio.gather:
            awaitables = arguments.positional + arguments.unpacked
            tasks = [self.awaits.start_task(awaitable, node, location) for awaitable in awaitables]
            return CollectionValue(tasks, is_exact=False)
        if any(callee is factory for factory in _TASK_FACTORIES) and argument_values:
            return self.awaits.start_task(argument_values[0], node, location)
        if callee is asyncio.TaskGroup.create_task and len(argument_values) > 1:
            return self.awaits.start_task(argument_values[1], node, location, is_in_task_group=True)
        if callee is functools.partial and arguments.positional:
            wrapped, *positional = arguments.positional
            return Partial(wrapped, Arguments(positional, arguments.keyword, arguments.unpacked))
        if type(callee) is functools.partial:
            keyword = {name: wrap_object(value) for name, value in callee.keywords.items()}
            bound_arguments = Arguments(list(map(wrap_object, callee.args)), keyword)
            partial = Partial(wrap_object(callee.func), bound_arguments)
            return self.evaluate_call(partial, arguments, node, location)
        if (callee is list or callee is tuple) and len(argument_values) == 1:
            collection = convert_to_collection(argument_values[0])
            return CollectionValue(list(collection.elements), collection.is_exact)
        if callee is len or callee is print or callee is isinstance:
            return UNKNOWN
        if isinstance(callee, type):
            # A pydantic model fails validation on a coroutine, so the argument stays unconsumed.
            if not hasattr(callee, "__pydantic_validator__"):
                state.mark_escaped(CollectionValue(argument_values), location)
            if any(
                self.inliner.resolve_closure(KnownObject(member))
                for member in vars(callee).values()
            ):
                state.add_node(OpaqueCall(location, format_source(node), is_awaited=False))
            return Instance(callee)
        return None

    def _add_update_handler(
        self, arguments: Arguments, node: ast.Call, location: SourceLocation
    ) -> None:
        """Add the handler as a task that waits for the update, and then runs in a savepoint."""
        state, (update, *positional) = self.state, arguments.positional
        functions = dict(zip(("fn", "validator"), positional, strict=False)) | arguments.keyword
        with state.collect_flow(is_pivot_forbidden=True) as body:
            state.add_node(Wait(location, f"wait for update {get_message_name(update, node)}"))
            for function in filter(None, map(functions.get, ("validator", "fn"))):
                if isinstance(function, KnownObject) and function.obj is None:
                    continue
                result = self.evaluate_call(function, Arguments([UNKNOWN]), node, location)
                if isinstance(result, DeferredCall) and not result.is_consumed:
                    self.awaits.evaluate_await(result, node, location)
        # The exception of a handler reaches its caller, not the saga body.
        handlers = [ExceptHandler(location, "", (Exception,), [])]
        state.add_node(Task(location, "", [Try(location, body, handlers)]))

    def _defer_call(
        self, function: Value, arguments: Arguments, node: ast.Call, location: SourceLocation
    ) -> Value:
        call = DeferredCall(function, arguments, node, location)
        self.state.deferred_calls.append(call)
        return call

    def _evaluate_opaque_call(
        self, function: Value, arguments: Arguments, node: ast.Call, location: SourceLocation
    ) -> Value:
        is_library_call = isinstance(function, KnownObject) and is_library_object(function.obj)
        escaped_values = [UNKNOWN if is_library_call else function, *arguments]
        self.state.mark_escaped(CollectionValue(escaped_values), location)
        if is_library_call:
            return DeferredCall(function, arguments, node, location, is_consumed=True)
        self.state.add_node(OpaqueCall(location, format_source(node), is_awaited=False))
        return UNKNOWN

    def report_hazard(self, function: Value, node: ast.expr, location: SourceLocation) -> bool:
        """Return True if `function` is not replay-safe, and add a `not-deterministic` diagnostic.

        No diagnostic is added inside `sandbox_unrestricted()`.
        """
        hazard = None
        match function:
            case Partial(KnownObject(callee), Arguments([KnownObject(receiver), *_])):
                hazard = find_hazard(callee, receiver)
            case Partial(KnownObject(callee)) | KnownObject(callee):
                if inspect.isroutine(callee) or isinstance(callee, type):
                    hazard = find_hazard(callee)
            case AttributeReference(KnownObject(Step() as step), "fn"):
                hazard = Hazard(
                    "calls the step's function directly",
                    f"call the step instead: await {step.fn.__name__}(...)",
                )
        if hazard and not self.state.context.is_sandbox_unrestricted:
            source = format_source(node) + ("" if isinstance(node, ast.Subscript) else "()")
            problem = f"{source} {hazard.problem}, which is not replay-safe in a saga body"
            self.state.add_node(DiagnosticNode(location, "not-deterministic", problem, hazard.fix))
        return hazard is not None

    def extend_collection(self, collection: CollectionValue, elements: list[Value]) -> None:
        loop_label = self.state.context.loop_label
        collection.elements += [
            LoopElement(loop_label, element) if loop_label else element for element in elements
        ]
        collection.is_exact = False


def _apply_options(owner: KnownObject, arguments: Arguments) -> Value:
    """Evaluate `.options(...)` on a step or saga, applying only options that affect findings."""
    is_exact, options = owner.is_exact and not arguments.unpacked, dict[str, Any]()
    for name in _ANALYZED_OPTIONS & arguments.keyword.keys():
        value = arguments.keyword[name]
        elements = value.elements if isinstance(value, CollectionValue) else [value]
        objects = [element.obj for element in elements if isinstance(element, KnownObject)]
        is_exact &= len(objects) == len(elements)
        if objects:
            options[name] = tuple(objects) if isinstance(value, CollectionValue) else objects[0]
    definition: Step[..., Any] | SagaDefinition[..., Any] = owner.obj
    try:
        return KnownObject(definition.options(**options), is_exact)
    except DefinitionError:
        return KnownObject(definition, is_exact=False)
