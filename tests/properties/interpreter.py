"""A saga that executes any plan and records every event in a trace."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count

from sagas import Rejected, Retry, current, pivot, saga, savepoint, step
from sagas.definitions.context import running_body
from tests.properties.plans import Node

TWO_ATTEMPTS = Retry(attempts=2, base=0.01)


class Declined(Rejected): ...


class ServiceUnavailable(Exception): ...


@dataclass
class TraceEvent:
    sequence_number: int
    time: float
    detail: object = None


@dataclass
class PlanRun:
    """The external state and the trace of one run of a plan.

    Each runtime's test supplies the async functions `sleep(time_units)` and `cancel_saga()`.
    """

    saga_id: str
    plan: object
    seconds_per_unit: float
    sleep: object
    cancel_saga: object = None
    events: dict = field(default_factory=lambda: defaultdict(list))
    """The list of `TraceEvent`s for each `(event name, node id)`."""
    log_lines: list = field(default_factory=list)
    effects: dict = field(default_factory=dict)
    """The node id of each uncompensated effect, by idempotency key."""
    node_ids_by_key: dict = field(default_factory=dict)
    """The node id of each attempted step, by idempotency key."""
    cleared_faults: set = field(default_factory=set)
    """The `(phase, node id)` of each fault that the operator fixed before a retry."""
    body_event_keys: set = field(default_factory=set)
    """The `(event name, node id)` of each event that the saga body recorded."""
    sequence_numbers: object = field(default_factory=count)
    progress_event_count: int = 0

    def record_event(self, name, node_id=0, detail=None, time=0.0):
        self.events[name, node_id].append(TraceEvent(next(self.sequence_numbers), time, detail))
        self.log_lines.append(f"{name} {node_id} {'' if detail is None else repr(detail)}")

    def record_body_event(self, name, node_id=0, detail=None):
        """Record an event of the saga body only once, because a replay runs the body again."""
        if is_workflow_live():
            self.body_event_keys.add((name, node_id))
            if (name, node_id) not in self.events:
                self.record_event(name, node_id, detail, asyncio.get_running_loop().time())

    async def record_progress_event(self, name, node_id, detail=None):
        """Record an event of a step or a compensation, and cancel at `plan.cancel_at_event`."""
        self.record_event(name, node_id, detail)
        self.progress_event_count += 1
        if self.progress_event_count == self.plan.cancel_at_event:
            await self.cancel_saga()


def is_workflow_live():
    """Return False during a cache eviction, which cancels the body but is not a saga event."""
    return not running_body.get().runtime.is_evicting()


class PlanRunRegistry:
    """Holds the runs in a class attribute: the sandbox copies a module-level dict for each saga."""

    by_saga_id = {}  # noqa: RUF012


@step(retry=TWO_ATTEMPTS)
async def apply_effect(node: Node) -> int:
    context = current()
    run = PlanRunRegistry.by_saga_id[context.saga_id]
    fault = None if ("step", node.id) in run.cleared_faults else node.fault
    is_first_attempt = ("attempt started", node.id) not in run.events
    run.node_ids_by_key[context.key] = node.id
    try:
        await run.record_progress_event("attempt started", node.id)
        with suppress(asyncio.CancelledError) if fault == "ignore a cancel" else nullcontext():
            await run.sleep(node.duration)
        if fault == "reject" or (fault == "lose one reply, then reject" and not is_first_attempt):
            raise Declined
        if fault == "fail":
            raise ServiceUnavailable
        if node.option != "read_only":
            run.effects[context.key] = node.id
            await run.record_progress_event("effect applied", node.id)
        if fault == "hang after the effect":
            await run.sleep(8)
            raise TimeoutError
        if fault == "lose every reply" or (
            is_first_attempt and (fault or "").startswith("lose one")
        ):
            raise ServiceUnavailable
        return node.id
    finally:
        run.record_event("attempt ended", node.id)


@apply_effect.compensation(retry=TWO_ATTEMPTS)
async def compensate_effect(result: int | None, node: Node) -> None:
    context = current()
    run = PlanRunRegistry.by_saga_id[context.saga_id]
    fault = None if ("undo", node.id) in run.cleared_faults else node.compensation_fault
    is_first_attempt = ("compensation started", node.id) not in run.events
    try:
        await run.record_progress_event("compensation started", node.id, result)
        await run.sleep(node.compensation_duration)
        if fault == "fail" or (fault and is_first_attempt):
            raise ServiceUnavailable
        run.effects.pop(context.key, None)
        await run.record_progress_event("effect compensated", node.id)
    finally:
        run.record_event("compensation ended", node.id)


STEPS_BY_OPTION = {
    None: apply_effect,
    "read_only": apply_effect.options(read_only=True),
    "hold": apply_effect.options(on_doubt="hold"),
    "raises": apply_effect.options(raises=Declined),
}


@saga(roll_forward=TWO_ATTEMPTS)
async def execute_plan(saga_id: str, root: Node) -> None:
    run = PlanRunRegistry.by_saga_id[saga_id]
    async with trace_call(run, "body", 0):
        await execute_node(run, root)


@saga
async def execute_nested_saga(saga_id: str, node: Node) -> None:
    await execute_block_body(PlanRunRegistry.by_saga_id[saga_id], node)


@asynccontextmanager
async def trace_call(run, name, node_id):
    """Record `<name> called` on entry, and `<name> returned` or `<name> raised` on exit."""
    run.record_body_event(f"{name} called", node_id)
    try:
        yield
    except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
        run.record_body_event(f"{name} raised", node_id, error)
        raise
    run.record_body_event(f"{name} returned", node_id)


async def execute_sequence(run, nodes):
    for node in nodes:
        await execute_node(run, node)


async def execute_block_body(run, node):
    async with trace_call(run, "block body", node.id):
        await execute_sequence(run, node.children)


async def execute_node(run, node):
    children, seconds = node.children, node.duration * run.seconds_per_unit
    match node.node_type:
        case "step":
            async with trace_call(run, "step", node.id):
                assert await STEPS_BY_OPTION[node.option](node) == node.id
        case "sequence":
            await execute_sequence(run, children)
        case "gather" | "gather all":
            branches = [execute_node(run, child) for child in children]
            await asyncio.gather(*branches, return_exceptions=node.node_type == "gather all")
        case "task group":
            async with asyncio.TaskGroup() as group:
                for child in children:
                    group.create_task(execute_node(run, child))
        case "detached":
            asyncio.create_task(execute_sequence(run, children))  # noqa: RUF006
        case "savepoint":
            async with trace_call(run, "block", node.id), savepoint():
                await execute_block_body(run, node)
        case "nested":
            async with trace_call(run, "block", node.id):
                await execute_nested_saga(run.saga_id, node)
        case "try":
            try:
                await execute_sequence(run, children[:-1])
            except Exception:
                await execute_node(run, children[-1])
        case "suppress":
            try:
                await execute_sequence(run, children)
            except Exception, asyncio.CancelledError:
                if not is_workflow_live():
                    raise
        case "timeout" | "try timeout":
            with suppress(TimeoutError) if node.node_type == "try timeout" else nullcontext():
                async with asyncio.timeout(seconds):
                    await execute_sequence(run, children)
        case "sleep":
            await asyncio.sleep(seconds)
        case "raise":
            raise Declined if node.option == "rejection" else KeyError("a bug")
        case "pivot":
            async with trace_call(run, "pivot", node.id):
                await pivot()
        case "pivot step":
            async with trace_call(run, "pivot", node.id), trace_call(run, "step", children[0].id):
                await pivot(apply_effect(children[0]))
        case "pivot saga":
            async with trace_call(run, "pivot", node.id), trace_call(run, "block", node.id):
                await pivot(execute_nested_saga(run.saga_id, node))


async def repair_incident(run, handle, report):
    """Repair the first incident, and change the external state as that repair action implies."""
    incident, action = report.incidents[0], run.plan.repair_action
    key = next(step.key for step in report.steps if step.call == incident.call)
    node_id = run.node_ids_by_key[key]
    if action not in incident.actions or (action == "reject" and report.repairs):
        action = "retry"
    run.record_event(f"operator {action}", node_id)
    if action == "retry":
        run.cleared_faults.add((incident.phase, node_id))
    elif action == "resolve" and incident.phase == "step":
        nodes = run.plan.root.iter_nodes()
        if not any(node.id == node_id and node.option == "read_only" for node in nodes):
            run.effects[key] = node_id
            run.record_event("effect applied", node_id)
        return await handle.resolve(node_id, incident=incident.id)
    elif action != "abandon":
        run.effects.pop(key, None)
        run.record_event("effect compensated" if action == "resolve" else "effect deleted", node_id)
    return await getattr(handle, action)(incident=incident.id)
