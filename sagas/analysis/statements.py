"""Abstract evaluation of statements. Names are resolved and calls inlined, but no code runs."""

import ast
import asyncio
import sys
from contextlib import suppress
from functools import partial

from sagas.analysis.calls import CallEvaluator
from sagas.analysis.expressions import ExpressionEvaluator, LabeledArm
from sagas.analysis.flow import (
    Block,
    ExceptHandler,
    Jump,
    Loop,
    OpaqueCall,
    StepCall,
    Task,
    Try,
    walk_nodes,
)
from sagas.analysis.library_objects import has_qualified_name, is_library_object
from sagas.analysis.syntax import FunctionNode, find_assigned_names, format_source, has_node_type
from sagas.analysis.values import (
    UNKNOWN,
    Arguments,
    CollectionValue,
    DeferredCall,
    Instance,
    KnownObject,
    Value,
    VariableScope,
    convert_to_collection,
    get_truth_value,
    list_alternatives,
    merge_elements,
    merge_values,
    resolve_attribute,
    wrap_object,
)
from sagas.definitions.workflow_api import savepoint

_JUMP_STATEMENTS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


def evaluate_function(
    call_evaluator: CallEvaluator, function: FunctionNode, scope: VariableScope
) -> Value:
    """Add the body of `function` to the current flow, and return its abstract return value."""
    evaluator = _StatementEvaluator(call_evaluator, scope)
    if isinstance(function, ast.Lambda):
        return evaluator.evaluate_expression(function.body)
    evaluator.evaluate_block(function.body)
    if not isinstance(function.body[-1], ast.Return):
        evaluator.return_values.append(UNKNOWN)
    return merge_values(evaluator.return_values)


class _StatementEvaluator(ExpressionEvaluator):
    def __init__(self, call_evaluator: CallEvaluator, scope: VariableScope) -> None:
        super().__init__(call_evaluator, scope)
        self.return_values: list[Value] = []

    def evaluate_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._evaluate_statement(statement)
            if isinstance(statement, _JUMP_STATEMENTS):
                return

    def _evaluate_statement(self, node: ast.stmt) -> None:
        state, location = self.state, self.get_location(node)
        match node:
            case ast.Expr():
                self.evaluate_expression(node.value)
            case ast.Assign():
                value = self.evaluate_expression(node.value)
                for target in node.targets:
                    self.bind_target(target, value)
            case ast.AnnAssign() if node.value:
                self.bind_target(node.target, self.evaluate_expression(node.value))
            case ast.AugAssign():
                target_value = self.evaluate_expression(node.target)
                operand = self.evaluate_expression(node.value)
                if isinstance(target_value, CollectionValue):
                    elements = convert_to_collection(operand).elements
                    self.call_evaluator.extend_collection(target_value, elements)
                else:
                    state.mark_escaped(operand, location)
                    self._invalidate_assigned_names(node.target)
            case ast.Return():
                self.return_values.append(self.evaluate_expression(node.value))
                state.add_node(Jump(location, "return"))
            case ast.Raise():
                self.evaluate_expression(node.exc)
                exception = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
                label = format_source(exception) if exception else ""
                state.add_node(Jump(location, "raise", label))
            case ast.Break():
                state.add_node(Jump(location, "break"))
            case ast.Continue():
                state.add_node(Jump(location, "continue"))
            case ast.Assert():
                self.evaluate_expression(node.test)
            case ast.If():
                self.evaluate_conditional(
                    node.test,
                    partial(self.evaluate_block, node.body),
                    partial(self.evaluate_block, node.orelse),
                )
            case ast.Match():
                self._evaluate_match(node)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._evaluate_loop(node)
            case ast.Try() | ast.TryStar():
                self._evaluate_try(node)
            case ast.With() | ast.AsyncWith():
                self._evaluate_with(node, node.items)
            case ast.FunctionDef() | ast.AsyncFunctionDef() if node.decorator_list:
                self.scope.set_variable(node.name, UNKNOWN)
                state.mark_escaped(self.build_closure(node), location)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.scope.set_variable(node.name, self.build_closure(node))
            case ast.Import() | ast.ImportFrom():
                self._evaluate_import(node)
            case _:
                self._invalidate_assigned_names(node)

    def _invalidate_assigned_names(self, *nodes: ast.AST) -> None:
        self.scope.invalidate_variables(find_assigned_names(*nodes))

    def _evaluate_import(self, node: ast.Import | ast.ImportFrom) -> None:
        """Bind the names that `node` imports. Only modules in `sys.modules` are resolved."""
        for alias in node.names:
            bound_name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.Import):
                module = sys.modules.get(alias.name if alias.asname else bound_name)
                value = wrap_object(module) if module else UNKNOWN
            else:
                module = None if node.level else sys.modules.get(node.module or "")
                value = resolve_attribute(KnownObject(module), alias.name) if module else UNKNOWN
            self.scope.set_variable(bound_name, value)

    def _evaluate_match(self, node: ast.Match) -> None:
        self.state.mark_escaped(self.evaluate_expression(node.subject), self.get_location(node))

        def evaluate_case(case: ast.match_case) -> None:
            self._invalidate_assigned_names(case.pattern)
            self.evaluate_expression(case.guard)
            self.evaluate_block(case.body)

        arms: list[LabeledArm] = []
        for case in node.cases:
            guard = f" if {format_source(case.guard)}" if case.guard else ""
            arms.append((format_source(case.pattern) + guard, partial(evaluate_case, case)))
        last_case = node.cases[-1]
        is_wildcard = isinstance(last_case.pattern, ast.MatchAs) and not last_case.pattern.pattern
        if last_case.guard or not is_wildcard:
            arms.append(("_", lambda: None))
        self.evaluate_branch(node.subject, f"match {format_source(node.subject)}", arms)

    def _evaluate_loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        state, location, is_infinite = self.state, self.get_location(node), False
        if isinstance(node, ast.While):
            label, iterable = f"while {format_source(node.test)}", UNKNOWN
        else:
            label = f"for {format_source(node.target)} in {format_source(node.iter)}"
            iterable = self.evaluate_expression(node.iter)
            elements = self.get_unrollable_elements(iterable)
            if elements is not None and not has_node_type(node.body, ast.Break, ast.Continue):
                for element in list(elements):
                    self.bind_target(node.target, element)
                    self.evaluate_block(node.body)
                self.evaluate_block(node.orelse)
                return
        self._invalidate_assigned_names(node)
        with state.collect_flow(loop_label=label) as body:
            if isinstance(node, ast.While):
                is_infinite = bool(get_truth_value(self.evaluate_expression(node.test)))
            else:
                if isinstance(node, ast.AsyncFor):
                    state.add_node(OpaqueCall(location, format_source(node.iter), is_awaited=True))
                self.bind_target(node.target, merge_elements(iterable))
            self.evaluate_block(node.body)
        self._invalidate_assigned_names(node)
        state.add_node(Loop(location, label, body, is_infinite))
        if node.orelse:
            evaluate_else = partial(self.evaluate_block, node.orelse)
            arms: list[LabeledArm] = [("yes", evaluate_else), ("no", lambda: None)]
            self.evaluate_branch(node.orelse[0], "if the loop ran out", arms)

    def _evaluate_try(self, node: ast.Try | ast.TryStar) -> None:
        with self.state.collect_flow() as body:
            self.evaluate_block(node.body)
        with self.state.collect_flow() as else_body:
            self.evaluate_block(node.orelse)
        variables_by_path, handlers = [self.scope.variables], []
        for handler in node.handlers:
            self.scope.variables = dict(variables_by_path[0])
            self._invalidate_assigned_names(*node.body, *node.orelse, handler)
            exception_types = (
                _resolve_exception_types(self.evaluate_expression(handler.type))
                if handler.type
                else (BaseException,)
            )
            with self.state.collect_flow() as handler_body:
                self.evaluate_block(handler.body)
            label = f"except {format_source(handler.type)}" if handler.type else "except"
            handlers.append(
                ExceptHandler(self.get_location(handler), label, exception_types, handler_body)
            )
            variables_by_path.append(self.scope.variables)
        self.merge_variables(variables_by_path)
        if node.finalbody:
            self._invalidate_assigned_names(*node.body)
        with self.state.collect_flow() as finally_body:
            self.evaluate_block(node.finalbody)
        has_only_steps = _has_only_awaited_calls(node.body) and all(
            isinstance(child, StepCall | Jump) for child in body
        )
        self.state.add_node(
            Try(self.get_location(node), body, handlers, else_body, finally_body, has_only_steps)
        )

    def _evaluate_with(self, node: ast.With | ast.AsyncWith, items: list[ast.withitem]) -> None:
        """Evaluate the body of `node` inside the context managers `items`, outermost first."""
        if not items:
            self.evaluate_block(node.body)
            return
        state, location, item = self.state, self.get_location(node), items[0]
        manager = self.evaluate_expression(item.context_expr)
        factory, arguments = _consume_context_manager(manager)
        is_library_manager = factory is not None and is_library_object(factory)
        if not is_library_manager:
            is_awaited = isinstance(node, ast.AsyncWith)
            state.add_node(OpaqueCall(location, format_source(item.context_expr), is_awaited))
        if item.optional_vars:
            entered_value = manager if isinstance(manager, Instance) else UNKNOWN
            self.bind_target(item.optional_vars, entered_value)
        is_saga_scope = factory is savepoint or has_qualified_name(factory, "sagas", "transaction")
        context_changes: dict[str, object] = {}
        independent = arguments.keyword.get("independent")
        is_savepoint = state.context.is_in_saga and (
            independent is None or (isinstance(independent, KnownObject) and not independent.obj)
        )
        if is_saga_scope:
            context_changes = {"is_in_saga": True, "is_pivot_forbidden": is_savepoint}
            if policy := arguments.keyword.get("policy", UNKNOWN if arguments.unpacked else None):
                context_changes["policy"] = policy.obj if isinstance(policy, KnownObject) else "off"
        elif has_qualified_name(factory, "temporalio", "unsafe.sandbox_unrestricted"):
            context_changes = {"is_sandbox_unrestricted": True}
        with state.collect_flow(**context_changes) as body:
            self._evaluate_with(node, items[1:])
            if factory is asyncio.TaskGroup:
                tasks = [child for child in walk_nodes(body) if isinstance(child, Task)]
                state.join_tasks([task for task in tasks if task.is_in_task_group])
        if is_saga_scope and is_savepoint:
            state.add_node(Block(location, "savepoint", body, "savepoint"))
        elif is_saga_scope:
            state.add_node(Block(location, "transaction", body, "transaction"))
        elif factory is suppress:
            self._invalidate_assigned_names(*node.body)
            exception_types = _resolve_exception_types(CollectionValue(list(arguments)))
            label = f"with {format_source(item.context_expr)}"
            state.add_node(
                Try(location, body, [ExceptHandler(location, label, exception_types, [])])
            )
        elif is_library_manager:
            state.flow += body
        else:
            self._invalidate_assigned_names(*node.body)
            state.add_node(Try(location, body, [ExceptHandler(location, "", None, [])]))


def _consume_context_manager(manager: Value) -> tuple[object, Arguments]:
    """Mark `manager` as entered, and return its factory (`None` if unknown) and arguments."""
    for alternative in list_alternatives(manager):
        if isinstance(alternative, DeferredCall):
            alternative.is_consumed = True
    match manager:
        case DeferredCall(KnownObject(factory), arguments):
            return factory, arguments
        case Instance(cls):
            return cls, Arguments()
    return None, Arguments()


def _resolve_exception_types(value: Value) -> tuple[type[BaseException], ...] | None:
    """Return the exception classes in `value`, or `None` unless all of them are known."""
    is_single_class = isinstance(value, KnownObject) and isinstance(value.obj, type)
    elements = [value] if is_single_class else convert_to_collection(value).elements
    objects = [element.obj if isinstance(element, KnownObject) else None for element in elements]
    exception_types = tuple(
        obj for obj in objects if isinstance(obj, type) and issubclass(obj, BaseException)
    )
    return exception_types if exception_types and len(exception_types) == len(objects) else None


def _has_only_awaited_calls(statements: list[ast.stmt]) -> bool:
    """Return True if awaited calls are the only likely source of exceptions in `statements`."""
    is_straight_line = all(
        isinstance(statement, ast.Expr | ast.Assign | ast.Return) for statement in statements
    )
    nodes = [node for statement in statements for node in ast.walk(statement)]
    call_count = sum(isinstance(node, ast.Call) for node in nodes)
    await_count = sum(isinstance(node, ast.Await) for node in nodes)
    return (
        is_straight_line
        and call_count == await_count
        and not has_node_type(statements, ast.Subscript, ast.BinOp)
    )
