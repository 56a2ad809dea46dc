"""Generated trees of child sagas and runs keep the guarantee on the in-process runtime.

`SAGAS_EXAMPLES` sets the number of plans, and `SAGAS_SEED` sets the random seed.
"""

import asyncio
import math
import os
from collections import defaultdict
from contextlib import suppress
from itertools import dropwhile
from unittest.mock import patch

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import sagas
from sagas import Status, StepError, pivot, saga, savepoint, step
from sagas.client.process_handle import ProcessHandle
from sagas.runtimes.process.loop import SagaLoop
from sagas.runtimes.process.runtime import ProcessRuntime
from tests.properties.interpreter import TWO_ATTEMPTS, PlanRun, PlanRunRegistry, apply_effect
from tests.properties.plans import STEP_NODES, Node, Plan, build_node

_MAX_REPAIRS = 100


@saga(roll_forward=TWO_ATTEMPTS)
async def execute_nodes(nodes: list[Node], applied_ids: list[int]) -> list[int]:
    return await execute_run(nodes, applied_ids)


@saga(roll_forward=TWO_ATTEMPTS)
async def execute_reversible_nodes(nodes: list[Node], applied_ids: list[int]) -> list[int]:
    return await execute_run(nodes, applied_ids)


@execute_reversible_nodes.compensation
async def reverse_effects(result: list[int], nodes: list[Node], applied_ids: list[int]) -> None:
    await delete_effects(result)


@step
async def delete_effects(node_ids: list[int]) -> None:
    run = PlanRunRegistry.by_saga_id[sagas.current().saga_id]
    run.effects = {key: node_id for key, node_id in run.effects.items() if node_id not in node_ids}


async def execute_run(nodes, applied_ids):
    """Return the ids of the steps that the saga believes it has applied."""
    for index, node in enumerate(nodes):
        if node.node_type == "continue":
            await sagas.continue_as_new(nodes[index + 1 :], applied_ids)
        applied_ids = applied_ids + await execute_node(node)
    return applied_ids


async def execute_node(node):
    match node.node_type:
        case "step":
            return [await apply_effect(node)]
        case "child" | "reversible child":
            child = execute_nodes if node.node_type == "child" else execute_reversible_nodes
            # A child that an operator retries needs new ids for the children that it compensated.
            return await child.run_child(f"child-{sagas.uuid4()}", node.children, [])
        case "gather":
            results = await asyncio.gather(*map(execute_node, node.children))
            return [node_id for result in results for node_id in result]
        case "savepoint":
            with suppress(StepError, TimeoutError):
                async with savepoint(), asyncio.timeout(node.duration or None):
                    return await execute_run(node.children, [])
        case "lock":
            with suppress(sagas.Conflict):  # Sibling sagas may deadlock.
                await sagas.acquire_lock(node.option)
        case "pivot":
            await pivot()
    return []


def draw_node(draw, depth):
    node_types = ["step", "step", "child", "child", "reversible child", "gather", "savepoint"]
    node_type = draw(st.sampled_from(node_types)) if depth else "step"
    if node_type == "step":
        return draw(STEP_NODES).model_copy(update={"option": None})
    if "child" in node_type:
        return build_node(node_type, *draw_body(draw, depth - 1, node_type != "child"))
    children = [draw_node(draw, depth - 1) for _ in range(2)]
    return build_node(node_type, *children, duration=draw(st.sampled_from([0, 0, 1, 4])))


def draw_body(draw, depth, may_pivot):
    nodes = [draw_node(draw, depth) for _ in range(draw(st.integers(1, 3)))]
    for node_type in ["continue", "continue", *["pivot"] * may_pivot]:
        if draw(st.booleans()):
            nodes.insert(draw(st.integers(0, len(nodes))), build_node(node_type))
    for key in draw(st.lists(st.sampled_from("ab"), max_size=2)):
        nodes.insert(draw(st.integers(0, len(nodes))), build_node("lock", option=key))
    # After the pivot, a timeout leaves the effects of its block applied.
    for node in dropwhile(lambda node: node.node_type != "pivot", nodes):
        for descendant in node.iter_nodes():
            descendant.duration *= descendant.node_type == "step"
    return nodes


@st.composite
def generate_plans(draw):
    root = build_node("sequence", *draw_body(draw, draw(st.integers(1, 3)), may_pivot=True))
    if draw(st.booleans()):  # Most large plans would otherwise fail at an early step.
        for node in root.iter_nodes():
            node.fault = None
    cancel_at_event = draw(st.none() | st.integers(1, 30))
    return Plan(root=root, cancel_at_event=cancel_at_event)


async def repair_until_closed(run, handle):
    """Retry each incident, after clearing every fault, and return the final report."""
    loop = handle.runtime.loop
    for _ in range(_MAX_REPAIRS):
        await loop.run_until(lambda: handle.is_halted() or loop.is_idle, math.inf)
        report = await handle.report()
        if report.status is not Status.STUCK:
            return report
        node_ids = [node.id for node in run.plan.root.iter_nodes()]
        run.cleared_faults |= {(phase, id) for phase in ("step", "undo") for id in node_ids}
        await handle.retry(incident=report.incidents[0].id)
    raise AssertionError(f"still STUCK after {_MAX_REPAIRS} repairs: {report.incidents}")


async def run_and_verify_plan(plan):
    loop = SagaLoop(is_virtual=True)

    async def sleep_virtual(seconds):
        if seconds:
            await loop.sleep_virtual(seconds)

    async def cancel_saga():
        runtime.cancel_saga()

    run = PlanRun("saga", plan, 1, sleep_virtual, cancel_saga)
    args = execute_nodes.signature.serialize_arguments([plan.root.children, []], {})
    runtime = ProcessRuntime(loop, execute_nodes, "saga", args, {}, event_listener=lambda *_: None)
    handle = ProcessHandle(execute_nodes, runtime)
    try:
        with patch.object(PlanRunRegistry, "by_saga_id", defaultdict(lambda: run)):
            report = await repair_until_closed(run, handle)
            if report.status is Status.COMPLETED:
                assert sorted(run.effects.values()) == sorted(await handle.result())
                if not report.pivoted:
                    await handle.compensate(wait=False)
                    report = await repair_until_closed(run, handle)
                    assert report.status is Status.COMPENSATED
            assert all(workflow.task.done() for workflow in loop.workflows.values())
            assert not (loop.lock_store and loop.lock_store.tables), "a lock was not released"
            if report.status is not Status.COMPLETED:
                assert (report.status, report.pivoted) == (Status.COMPENSATED, False)
                assert not run.effects and not report.owed
    finally:
        await loop.evict_sagas()


@seed(int(os.environ.get("SAGAS_SEED", 1)))
@settings(
    max_examples=int(os.environ.get("SAGAS_EXAMPLES", 200)),
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking a tree of sagas takes minutes.
    suppress_health_check=list(HealthCheck),
)
@given(plan=generate_plans(), uses_pages=st.booleans())
def test_generated_composition_keeps_guarantee(plan, uses_pages):
    max_bytes = 1_400 if uses_pages else 64_000
    with patch("sagas.engine.limits.MAX_CARRIED_STACK_BYTES", max_bytes):
        asyncio.run(run_and_verify_plan(plan))
