"""Adds the bodies of the application's functions to the flow."""

import ast
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from sagas.analysis.builder_state import BuilderState
from sagas.analysis.flow import (
    Block,
    OpaqueCall,
    SourceLocation,
)
from sagas.analysis.syntax import (
    FunctionNode,
    find_function_node,
    has_node_type,
    is_async_function,
)
from sagas.analysis.values import (
    UNKNOWN,
    Arguments,
    Closure,
    CollectionValue,
    KnownObject,
    Value,
    VariableScope,
    wrap_object,
)
from sagas.definitions.references import is_application_code

_MAX_CALL_DEPTH = 12


class FunctionInliner:
    """Binds a function's arguments, and has `evaluate_body` add its statements to `state`."""

    def __init__(
        self, state: BuilderState, evaluate_body: Callable[[FunctionNode, VariableScope], Value]
    ) -> None:
        self.state, self._evaluate_body = state, evaluate_body

    def inline_entry_point(
        self, function: Callable[..., Any], arguments: Arguments, location: SourceLocation
    ) -> None:
        """Add the body of `function`, a saga function or a workflow method, to the flow."""
        closure = self.resolve_closure(KnownObject(function))
        closure = closure or self.resolve_closure(KnownObject(inspect.unwrap(function)))
        if closure:
            self.inline_closure(closure, arguments, location)
        else:
            self.state.add_node(OpaqueCall(location, f"{function.__name__}(…)", is_awaited=True))

    def resolve_closure(self, value: Value) -> Closure | None:
        """Return `value` as a `Closure` if it is application code with source, not a generator."""
        if isinstance(value, KnownObject) and type(function := value.obj) is FunctionType:
            # `functools.wraps` gives a library's wrapper the `__module__` of the wrapped function.
            if (
                function.__module__ != function.__globals__.get("__name__")
                and "-packages" in function.__code__.co_filename
            ):
                return None
            if not is_application_code(function, self.state.root_module):
                return None
            if not (node := find_function_node(function)):
                return None
            code = function.__code__
            positional = reversed(code.co_varnames[: code.co_argcount])
            defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
            defaults |= function.__kwdefaults__ or {}
            default_values = {name: wrap_object(default) for name, default in defaults.items()}
            value = Closure(node, VariableScope(function, None, None), default_values)
        if not isinstance(value, Closure):
            return None
        body = value.node.body
        is_generator = isinstance(body, list) and has_node_type(body, ast.Yield, ast.YieldFrom)
        return None if is_generator else value

    def inline_closure(
        self, closure: Closure, arguments: Arguments, location: SourceLocation
    ) -> Value:
        """Add the body of `closure` to the flow, and return its abstract return value.

        A recursive call, or one beyond the depth or count limit, becomes an `OpaqueCall`.
        """
        state, node = self.state, closure.node
        name, call_stack = getattr(node, "name", "lambda"), state.context.call_stack
        state.remaining_inline_count -= 1
        if (
            node in call_stack
            or len(call_stack) > _MAX_CALL_DEPTH
            or state.remaining_inline_count < 0
        ):
            state.mark_escaped(CollectionValue(list(arguments)), location)
            state.add_node(OpaqueCall(location, f"{name}(…)", is_awaited=is_async_function(node)))
            return UNKNOWN
        scope = VariableScope(closure.enclosing_scope.root_function, node, closure.enclosing_scope)
        for parameter, value in self._bind_arguments(closure, arguments, location).items():
            scope.set_variable(parameter, value)
        with state.collect_flow(call_stack=(*call_stack, node)) as body:
            result = self._evaluate_body(node, scope)
        state.add_node(Block(location, name, body, "function"))
        return result

    def _bind_arguments(
        self, closure: Closure, arguments: Arguments, location: SourceLocation
    ) -> dict[str, Value]:
        """Map `arguments` to the parameters of `closure`. Unmatched arguments escape."""
        signature = closure.node.args
        positional_names = [parameter.arg for parameter in signature.posonlyargs + signature.args]
        all_names = positional_names + [parameter.arg for parameter in signature.kwonlyargs]
        bindings = {
            name: UNKNOWN if arguments.unpacked else closure.defaults.get(name, UNKNOWN)
            for name in all_names
        }
        bindings |= dict(zip(positional_names, arguments.positional, strict=False))
        bindings |= {name: value for name, value in arguments.keyword.items() if name in all_names}
        unmatched = [value for name, value in arguments.keyword.items() if name not in all_names]
        if signature.vararg:
            varargs = arguments.positional[len(positional_names) :] + arguments.unpacked
            bindings[signature.vararg.arg] = CollectionValue(varargs, not arguments.unpacked)
        if signature.kwarg:
            bindings[signature.kwarg.arg] = UNKNOWN
        if positional_names:
            unmatched += arguments.unpacked
        self.state.mark_escaped(CollectionValue(unmatched), location)
        return bindings
