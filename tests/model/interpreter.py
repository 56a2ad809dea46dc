"""The saga that executes a `Plan`, and returns the effects that it believes it has applied."""

import asyncio
import math
from datetime import timedelta

from temporalio import workflow

from sagas import (
    Retry,
    Signal,
    StepError,
    acquire_lock,
    continue_as_new,
    now,
    pivot,
    saga,
    savepoint,
)
from tests.model.plans import (
    PAUSED_BEHAVIORS,
    Behavior,
    CodeChange,
    Effect,
    Node,
    NodeType,
    Plan,
    ValueType,
)
from tests.model.steps import (
    STEP_TIMEOUT,
    STEPS_BY_VALUE_TYPE,
    THREAD_STEP_TIMEOUT,
    apply_legacy,
    apply_raw,
    reverse_effect,
)
from tests.model.values import IS_VERSION_2, Call, create_argument, format_arguments, format_value

TASK_QUEUE, COLD_TASK_QUEUE = "model", "model-cold"

first_approval = Signal[None]("first-approval")
second_approval = Signal[None]("second-approval")

_LOCK_TIMEOUT = 45
_UNLIMITED_RETRY = Retry(math.inf, base=0.1, cap=0.5)
# Looked up by name, so that static analysis cannot refuse the whole saga when the worker starts.
_RAW_FUNCTION_NAME = "execute_activity"


def get_signal(node: Node) -> Signal[None]:
    return (first_approval, second_approval)[node.signal_index]


_SAGA_OPTIONS = {
    "task_queue": TASK_QUEUE,
    "timeout": STEP_TIMEOUT + (0.1 if IS_VERSION_2 else 0),
    "retry": Retry(2, base=0.05 if IS_VERSION_2 else 0.1),
    "compensation_retry": _UNLIMITED_RETRY,
    "roll_forward": _UNLIMITED_RETRY,
}


@saga(**_SAGA_OPTIONS)
async def execute_plan(plan: Plan) -> list[Effect]:
    return await _execute_nodes(plan)


@saga(**_SAGA_OPTIONS)
async def execute_reversible_plan(plan: Plan) -> list[Effect]:
    return await _execute_nodes(plan)


@execute_reversible_plan.compensation
async def reverse_effects(effects: list[Effect], plan: Plan) -> None:
    for effect in reversed(effects):
        await reverse_effect(effect)


async def _execute_nodes(plan: Plan) -> list[Effect]:
    nodes, effects = list(plan.nodes), list(plan.earlier_effects)
    if IS_VERSION_2:
        nodes.sort(key=lambda node: node.code_change is CodeChange.MOVED_PIVOT)
    for index, node in enumerate(nodes):
        if node.type in (NodeType.CONTINUE_AS_NEW, NodeType.CONTINUE_SAGA):
            remaining_plan = Plan(
                nodes=nodes[index + 1 :], start_count=plan.start_count, earlier_effects=effects
            )
            if node.type is NodeType.CONTINUE_SAGA:
                await continue_as_new(remaining_plan)
            workflow.continue_as_new(remaining_plan)
        effects += await _execute_node(plan, node)
    return effects


async def _execute_node(plan: Plan, node: Node) -> list[Effect]:
    match node.type:
        case NodeType.STEP | NodeType.RAW_ACTIVITY:
            return await _execute_call(plan, node)
        case NodeType.SEQUENCE:
            return await _execute_children(plan, node)
        case NodeType.PARALLEL:
            branches = [_execute_node(plan, child) for child in node.children]
            return [effect for effects in await asyncio.gather(*branches) for effect in effects]
        case NodeType.SAVEPOINT:
            try:
                async with savepoint():
                    return await _execute_children(plan, node)
            except StepError:
                return []
        case NodeType.CHILD_SAGA | NodeType.PIVOTING_CHILD_SAGA:
            child = execute_plan if node.type is NodeType.CHILD_SAGA else execute_reversible_plan
            child_id = f"{workflow.info().workflow_id}/{plan.start_count}-{node.id}"
            child_plan = Plan(nodes=node.children, start_count=plan.start_count)
            return await child.run_child(child_id, child_plan)
        case NodeType.LOCK:
            await acquire_lock("model", _LOCK_TIMEOUT)
        case NodeType.WAIT:
            await get_signal(node).wait()
        case NodeType.PIVOT if node.children:
            return await _execute_call(plan, node.children[0], is_pivot_step=True)
        case NodeType.PIVOT:
            await pivot()
    return []


async def _execute_children(plan: Plan, node: Node) -> list[Effect]:
    return [effect for child in node.children for effect in await _execute_node(plan, child)]


async def _execute_call(plan: Plan, node: Node, *, is_pivot_step: bool = False) -> list[Effect]:
    if (value_type := node.value_type) not in STEPS_BY_VALUE_TYPE:
        return []
    amount = int(now().timestamp() * 1000) if value_type is ValueType.TIMESTAMP else node.id
    if IS_VERSION_2 and node.code_change is CodeChange.CHANGED_ARGUMENT:
        amount += 100
    call = Call(
        node_id=node.id,
        behavior=node.behavior,
        value_type=value_type,
        start_count=plan.start_count,
        amount=amount,
        tags=frozenset("abcd"),
    )
    value = create_argument(node)
    if node.type is NodeType.RAW_ACTIVITY:
        result = await getattr(workflow, _RAW_FUNCTION_NAME)(
            apply_raw, args=[call, value], start_to_close_timeout=timedelta(seconds=5)
        )
    else:
        is_legacy = node.code_change is CodeChange.REMOVED_COMPENSATION
        selected_step = apply_legacy if is_legacy else STEPS_BY_VALUE_TYPE[value_type]
        if node.behavior in PAUSED_BEHAVIORS:
            selected_step = selected_step.options(retry=_UNLIMITED_RETRY, local=False)
        elif node.behavior is Behavior.WRITE_IN_THREAD:
            selected_step = selected_step.options(timeout=THREAD_STEP_TIMEOUT)
        step_call = selected_step(call, value)
        result = await (pivot(step_call) if is_pivot_step else step_call)
    if result is None:
        return []
    arguments = format_arguments(call, value)
    return [Effect(node_id=node.id, argument=arguments, result=format_value(result))]
