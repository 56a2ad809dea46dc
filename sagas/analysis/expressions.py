"""Abstract evaluation of expressions."""

import ast
from collections.abc import Callable, Sequence
from functools import partial

from sagas.analysis.builder_state import BuilderState
from sagas.analysis.calls import CallEvaluator
from sagas.analysis.flow import Branch, BranchArm, Loop, SourceLocation
from sagas.analysis.syntax import FunctionNode, format_source
from sagas.analysis.values import (
    UNKNOWN,
    Arguments,
    Closure,
    CollectionValue,
    KnownObject,
    LoopElement,
    Value,
    VariableScope,
    convert_to_collection,
    get_truth_value,
    merge_elements,
    merge_values,
    resolve_attribute,
    wrap_object,
)

type ArmEvaluator = Callable[[], Value | None]
type LabeledArm = tuple[str, ArmEvaluator]
"""The label of a branch arm, and the callback that evaluates the arm."""


class ExpressionEvaluator:
    """Evaluates the expressions of one function call, whose variables are in `scope`."""

    def __init__(self, call_evaluator: CallEvaluator, scope: VariableScope) -> None:
        self.call_evaluator, self.scope = call_evaluator, scope
        self.state: BuilderState = call_evaluator.state

    def get_location(self, node: ast.expr | ast.stmt | ast.excepthandler) -> SourceLocation:
        return SourceLocation(self.scope.root_function.__code__.co_filename, node.lineno)

    def evaluate_expression(self, node: ast.expr | None) -> Value:
        evaluate = self.evaluate_expression
        match node:
            case None:
                return KnownObject(None)
            case ast.Constant():
                return KnownObject(node.value)
            case ast.Name():
                return self.scope.get_variable(node.id)
            case ast.Attribute():
                return resolve_attribute(evaluate(node.value), node.attr)
            case ast.Call():
                function, arguments = evaluate(node.func), self._evaluate_arguments(node)
                location = self.get_location(node)
                return self.call_evaluator.evaluate_call(function, arguments, node, location)
            case ast.Await():
                awaitable, location = evaluate(node.value), self.get_location(node)
                return self.call_evaluator.awaits.evaluate_await(awaitable, node.value, location)
            case ast.NamedExpr():
                self.bind_target(node.target, value := evaluate(node.value))
                return value
            case ast.Lambda():
                return self.build_closure(node)
            case ast.List() | ast.Tuple() | ast.Set():
                return self._evaluate_elements(node.elts)
            case ast.Subscript():
                return self._evaluate_subscript(node)
            case ast.IfExp():
                return self.evaluate_conditional(
                    node.test, partial(evaluate, node.body), partial(evaluate, node.orelse)
                )
            case ast.BoolOp():
                return self._evaluate_boolean_operation(node)
            case ast.UnaryOp(ast.Not(), operand):
                truth_value = get_truth_value(evaluate(operand))
                return UNKNOWN if truth_value is None else KnownObject(not truth_value)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                inner_scope = VariableScope(self.scope.root_function, None, self.scope)
                inner_evaluator = ExpressionEvaluator(self.call_evaluator, inner_scope)
                return inner_evaluator._evaluate_comprehension(node.generators, node.elt)
            case ast.DictComp():
                pair = ast.Tuple([child for child in (node.key, node.value) if child])
                list_comprehension = ast.copy_location(ast.ListComp(pair, node.generators), node)
                self.state.mark_escaped(evaluate(list_comprehension), self.get_location(node))
                return UNKNOWN
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                value = evaluate(child)
                if isinstance(node, ast.Dict | ast.BinOp | ast.Starred | ast.Yield):
                    self.state.mark_escaped(value, self.get_location(node))
        return UNKNOWN

    def build_closure(self, node: FunctionNode) -> Closure:
        signature = node.args
        positional_defaults = zip(
            reversed(signature.posonlyargs + signature.args),
            reversed(signature.defaults),
            strict=False,
        )
        keyword_defaults = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
        defaults = {
            parameter.arg: self.evaluate_expression(default)
            for parameter, default in [*positional_defaults, *keyword_defaults]
            if default
        }
        return Closure(node, self.scope, defaults)

    def bind_target(self, target: ast.expr, value: Value) -> None:
        """Assign `value` to the assignment target `target`."""
        match target:
            case ast.Name():
                self.scope.set_variable(target.id, value)
                if target.id in self.scope.shared_names:
                    self.state.mark_escaped(value, self.get_location(target))
            case ast.Starred():
                self.bind_target(target.value, CollectionValue([value], is_exact=False))
            case ast.Tuple(targets) | ast.List(targets):
                collection = convert_to_collection(value)
                has_same_length = collection.is_exact and len(collection.elements) == len(targets)
                for index, element_target in enumerate(targets):
                    element = (
                        collection.elements[index] if has_same_length else merge_elements(value)
                    )
                    self.bind_target(element_target, element)
            case ast.Attribute(owner) | ast.Subscript(owner):
                if isinstance(container := self.evaluate_expression(owner), CollectionValue):
                    container.elements.append(value)
                    container.is_exact = False
                else:
                    self.state.mark_escaped(value, self.get_location(target))

    def evaluate_conditional(
        self, condition: ast.expr, if_true: ArmEvaluator, if_false: ArmEvaluator
    ) -> Value:
        return self._branch_on_value(
            condition, self.evaluate_expression(condition), if_true, if_false
        )

    def _evaluate_boolean_operation(self, node: ast.BoolOp) -> Value:
        """Evaluate `and` or `or` as a branch on the first operand, to model short-circuiting."""
        left, *remaining = node.values
        right = remaining[0]
        if len(remaining) > 1:
            right = ast.copy_location(ast.BoolOp(node.op, remaining), node)
        left_value = self.evaluate_expression(left)
        evaluate_right = partial(self.evaluate_expression, right)
        if isinstance(node.op, ast.And):
            return self._branch_on_value(left, left_value, evaluate_right, lambda: left_value)
        return self._branch_on_value(left, left_value, lambda: left_value, evaluate_right)

    def _branch_on_value(
        self, condition: ast.expr, value: Value, if_true: ArmEvaluator, if_false: ArmEvaluator
    ) -> Value:
        """Evaluate one arm if `value`, the result of `condition`, is constant, or else both."""
        if (truth_value := get_truth_value(value)) is not None:
            return (if_true() if truth_value else if_false()) or UNKNOWN
        label = f"if {format_source(condition)}"
        return self.evaluate_branch(condition, label, [("yes", if_true), ("no", if_false)])

    def evaluate_branch(
        self, node: ast.expr | ast.stmt, label: str, labeled_arms: Sequence[LabeledArm]
    ) -> Value:
        """Evaluate each of `labeled_arms` from the same variables, and merge the results."""
        initial_variables, arm_variables, arms, results = self.scope.variables, [], [], []
        for arm_label, evaluate_arm in labeled_arms:
            self.scope.variables = dict(initial_variables)
            with self.state.collect_flow() as body:
                results.append(evaluate_arm() or UNKNOWN)
            arm_variables.append(self.scope.variables)
            arms.append(BranchArm(arm_label, body))
        self.merge_variables(arm_variables)
        if any(arm.body for arm in arms):
            self.state.add_node(Branch(self.get_location(node), label, arms))
        return merge_values(results)

    def merge_variables(self, variables_by_path: list[dict[str, Value]]) -> None:
        """Set each variable to the union of its values in `variables_by_path`."""
        names = dict.fromkeys(name for variables in variables_by_path for name in variables)
        self.scope.variables = {
            name: merge_values(
                variables[name] for variables in variables_by_path if name in variables
            )
            for name in names
        }

    @staticmethod
    def get_unrollable_elements(iterable: Value) -> list[Value] | None:
        """Return the elements of `iterable` if it is a fixed list of steps or calls, else `None`.

        A loop over such a list is equivalent to a sequence of calls, so it is unrolled.
        """
        collection = convert_to_collection(iterable)
        has_no_data = all(
            not isinstance(element, KnownObject) or callable(element.obj)
            for element in collection.elements
        )
        can_unroll = collection.is_exact and has_no_data and UNKNOWN not in collection.elements
        return collection.elements if can_unroll else None

    def _evaluate_arguments(self, node: ast.Call) -> Arguments:
        positional = self._evaluate_elements(node.args)
        elements = positional.elements
        arguments = Arguments(elements) if positional.is_exact else Arguments(unpacked=elements)
        for keyword in node.keywords:
            value = self.evaluate_expression(keyword.value)
            if keyword.arg:
                arguments.keyword[keyword.arg] = value
            else:
                arguments.unpacked.append(value)
        return arguments

    def _evaluate_elements(self, nodes: list[ast.expr]) -> CollectionValue:
        collection = CollectionValue([])
        for node in nodes:
            if isinstance(node, ast.Starred):
                unpacked = convert_to_collection(self.evaluate_expression(node.value))
                collection.elements += unpacked.elements
                collection.is_exact &= unpacked.is_exact
            else:
                collection.elements.append(self.evaluate_expression(node))
        return collection

    def _evaluate_subscript(self, node: ast.Subscript) -> Value:
        owner = self.evaluate_expression(node.value)
        subscript = self.evaluate_expression(node.slice)
        collection = convert_to_collection(owner)
        if isinstance(node.slice, ast.Slice):
            return CollectionValue(list(collection.elements), is_exact=False)
        element_count = len(collection.elements)
        match subscript:
            case KnownObject(int(index)) if collection.is_exact and 0 <= index < element_count:
                element = collection.elements[index]
            case KnownObject(str(key)) if (
                isinstance(owner, KnownObject) and type(owner.obj) is dict
            ):
                element = wrap_object(owner.obj.get(key), is_exact=False)
            case _:
                element = merge_elements(owner)
        getter = resolve_attribute(owner, "get")
        self.call_evaluator.report_hazard(getter, node, self.get_location(node))
        # Data in a container may be mutated before the saga runs.
        is_data = isinstance(element, KnownObject) and not callable(element.obj)
        return UNKNOWN if is_data else element

    def _evaluate_comprehension(
        self, generators: list[ast.comprehension], element_node: ast.expr
    ) -> CollectionValue:
        if not generators:
            return self._evaluate_elements([element_node])
        generator, iterable = generators[0], self.evaluate_expression(generators[0].iter)

        def evaluate_iteration(item: Value) -> CollectionValue:
            self.bind_target(generator.target, item)
            evaluate_inner = partial(self._evaluate_comprehension, generators[1:], element_node)
            if not generator.ifs:
                return evaluate_inner()
            condition = generator.ifs[0]
            if len(generator.ifs) > 1:
                condition = ast.copy_location(ast.BoolOp(ast.And(), generator.ifs), generator.iter)
            return convert_to_collection(
                self.evaluate_conditional(condition, evaluate_inner, lambda: CollectionValue([]))
            )

        if (items := self.get_unrollable_elements(iterable)) is not None and not generator.ifs:
            iterations = [evaluate_iteration(item) for item in items]
            elements = [element for iteration in iterations for element in iteration.elements]
            return CollectionValue(elements, all(iteration.is_exact for iteration in iterations))
        label = f"for {format_source(generator.target)} in {format_source(generator.iter)}"
        with self.state.collect_flow() as body:
            elements = evaluate_iteration(merge_elements(iterable)).elements
        if body:
            self.state.add_node(Loop(self.get_location(generator.iter), label, body))
        return CollectionValue(
            [LoopElement(label, element) for element in elements], is_exact=False
        )
