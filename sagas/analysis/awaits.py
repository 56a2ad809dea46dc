"""Abstract evaluation of `await` and of tasks: steps, sagas, the pivot and waits."""

import ast
import asyncio

from sagas.analysis.builder_state import BuilderState
from sagas.analysis.flow import (
    Block,
    Branch,
    BranchArm,
    ChildCall,
    Flow,
    Jump,
    Loop,
    OpaqueCall,
    Pivot,
    RawCommand,
    SourceLocation,
    StepCall,
    Task,
    Wait,
)
from sagas.analysis.inlining import FunctionInliner
from sagas.analysis.library_objects import get_package_name, has_qualified_name
from sagas.analysis.raw_commands import is_raw_command, is_scheduled_on_call
from sagas.analysis.syntax import (
    format_source,
)
from sagas.analysis.values import (
    UNKNOWN,
    Alternatives,
    Arguments,
    AttributeReference,
    Closure,
    CollectionValue,
    DeferredCall,
    KnownObject,
    LoopElement,
    StartedTask,
    Value,
    list_alternatives,
    merge_values,
    unwrap_loop_element,
)
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.signal import Signal
from sagas.definitions.step import Step
from sagas.definitions.workflow_api import acquire_lock, continue_as_new, pivot

_SYNCHRONIZATION_MODULES = ("asyncio.locks", "asyncio.queues")


class AwaitEvaluator:
    """Adds the nodes of an awaited or started call to `state`."""

    def __init__(self, state: BuilderState, inliner: FunctionInliner) -> None:
        self.state, self._inliner = state, inliner

    def evaluate_await(self, value: Value, node: ast.expr, location: SourceLocation) -> Value:
        state = self.state
        match value:
            case DeferredCall():
                value.is_consumed = True
                return self._evaluate_deferred_call(value)
            case Alternatives(awaitables) if not any(
                isinstance(awaitable, StartedTask) for awaitable in awaitables
            ):
                arms, results = [], []
                for awaitable in awaitables:
                    with state.collect_flow() as body:
                        results.append(self.evaluate_await(awaitable, node, location))
                    arms.append(BranchArm("", body))
                state.add_node(Branch(location, "one of", arms))
                return merge_values(results)
            case CollectionValue() | StartedTask() | Alternatives():
                state.join_tasks(_collect_tasks(value))
            case _:
                state.add_node(OpaqueCall(location, format_source(node), is_awaited=True))
        return UNKNOWN

    def start_task(
        self, value: Value, node: ast.Call, location: SourceLocation, is_in_task_group: bool = False
    ) -> Value:
        if _collect_tasks(value):
            return value
        if isinstance(value, LoopElement):
            with self.state.collect_flow() as body:
                started_task = self.start_task(value.element, node, location, is_in_task_group)
            self.state.add_node(Loop(location, value.loop_label, body, is_concurrent=True))
            return started_task
        with self.state.collect_flow() as body:
            self.evaluate_await(value, node, location)
        return StartedTask(self.state.add_node(Task(location, "", body, is_in_task_group)))

    def _evaluate_deferred_call(self, call: DeferredCall, *, is_pivot_step: bool = False) -> Value:
        state, context, location = self.state, self.state.context, call.location
        function, first_argument = call.function, next(iter(call.arguments), UNKNOWN)
        if isinstance(function, Closure):
            return self._inliner.inline_closure(function, call.arguments, location)
        if isinstance(function, AttributeReference):
            state.add_node(self._build_child_call(call, function.owner, is_pivot_step))
            return UNKNOWN
        assert isinstance(function, KnownObject)
        callee = function.obj
        if isinstance(callee, Step):
            state.add_node(
                StepCall(location, callee, context.policy, function.is_exact, is_pivot_step)
            )
        elif isinstance(callee, SagaDefinition):
            policy = (
                callee.explicit_options.get("policy", context.policy)
                if function.is_exact
                else "off"
            )
            is_pivot_forbidden = context.is_pivot_forbidden or not is_pivot_step
            with state.collect_flow(policy=policy, is_pivot_forbidden=is_pivot_forbidden) as body:
                self._inliner.inline_entry_point(callee.fn, call.arguments, location)
            state.add_node(Block(location, callee.name, body, "saga"))
        elif callee is pivot:
            argument_flow = self._evaluate_pivot_argument(call)
            state.add_node(Pivot(location, argument_flow, context.is_pivot_forbidden))
        elif callee is continue_as_new:
            state.add_node(
                Jump(location, "continue_as_new", is_forbidden=context.is_pivot_forbidden)
            )
        elif callee is asyncio.wait_for:
            return self.evaluate_await(first_argument, call.node, location)
        elif callee is acquire_lock:
            label = " ".join(["acquire lock", *map(format_source, call.node.args[:1])])
            state.add_node(Wait(location, label))
        elif callee is Signal.wait:
            state.add_node(
                Wait(location, f"wait for {get_message_name(first_argument, call.node)}")
            )
        elif callee is asyncio.sleep or has_qualified_name(callee, "temporalio", "sleep"):
            label = " ".join(["sleep", *map(format_source, call.node.args[:1])])
            state.add_node(Wait(location, label))
        elif (
            get_package_name(callee) == "temporalio"
            or getattr(callee, "__module__", "") in _SYNCHRONIZATION_MODULES
        ):
            if is_raw_command(callee) and not is_scheduled_on_call(callee):
                add_raw_command(state, call.node, location)
            state.add_node(Wait(location, format_source(call.node)))
        else:
            state.add_node(OpaqueCall(location, format_source(call.node), is_awaited=True))
        return UNKNOWN

    def _build_child_call(self, call: DeferredCall, owner: Value, is_pivot_step: bool) -> ChildCall:
        assert isinstance(owner, KnownObject)
        saga, context, passed = owner.obj, self.state.context, call.arguments
        # The first argument is the child's id.
        arguments = Arguments(passed.positional[1:], passed.keyword, passed.unpacked)
        policy = saga.settings.policy if owner.is_exact else "off"
        with self.state.collect_flow(
            policy=policy, is_in_saga=True, is_pivot_forbidden=False
        ) as body:
            self._inliner.inline_entry_point(saga.fn, arguments, call.location)
        step_fields = (call.location, saga.step, context.policy, owner.is_exact, is_pivot_step)
        return ChildCall(*step_fields, saga=saga, child_body=body)

    def _evaluate_pivot_argument(self, pivot_call: DeferredCall) -> Flow:
        """Return the flow of the awaitable passed to `pivot_call`, or an empty flow if none is."""
        argument = next(iter(pivot_call.arguments), None)
        if argument is None:
            return []
        arms = []
        for awaitable in list_alternatives(argument):
            with self.state.collect_flow() as body:
                if isinstance(awaitable, DeferredCall):
                    awaitable.is_consumed = True
                    self._evaluate_deferred_call(awaitable, is_pivot_step=True)
                else:
                    label = format_source(pivot_call.node)
                    self.state.add_node(OpaqueCall(pivot_call.location, label, is_awaited=True))
            arms.append(BranchArm("", body))
        return [Branch(pivot_call.location, "one of", arms)] if len(arms) > 1 else arms[0].body


def get_message_name(message: Value, node: ast.Call) -> str:
    """Return the name of the signal, event or update whose method `node` calls."""
    return str(message.obj.name) if isinstance(message, KnownObject) else format_source(node.func)


def _collect_tasks(value: Value) -> list[Task]:
    match unwrap_loop_element(value):
        case StartedTask(task):
            return [task]
        case CollectionValue(elements) | Alternatives(elements):
            return [task for element in elements for task in _collect_tasks(element)]
    return []


def add_raw_command(state: BuilderState, node: ast.Call, location: SourceLocation) -> None:
    state.add_node(RawCommand(location, f"{format_source(node.func)}()", state.context.policy))
