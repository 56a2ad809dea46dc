"""Generated sagas satisfy the invariants on the in-process runtime.

`SAGAS_EXAMPLES` sets the number of plans, and `SAGAS_SEED` sets the random seed.
"""

import asyncio
import math
import os

import pytest
from hypothesis import HealthCheck, example, given, seed, settings

from sagas import Status
from sagas.client.process_handle import ProcessHandle
from sagas.runtimes.process.loop import SagaLoop
from sagas.runtimes.process.runtime import ProcessRuntime
from tests.properties.interpreter import PlanRun, PlanRunRegistry, execute_plan, repair_incident
from tests.properties.invariants import assert_invariants
from tests.properties.plans import Plan, build_node, generate_plans

_STEP = build_node("step")
_FAILING_BACKGROUND_TASK = build_node("detached", _STEP, build_node("step", fault="fail"))
PIVOT_SAGA_FAILS_AFTER_RETURN = Plan(
    root=build_node(
        "sequence",
        build_node("suppress", build_node("pivot saga", _FAILING_BACKGROUND_TASK)),
        build_node("gather all", build_node("pivot")),
    )
)
BODY_RETURNS_DURING_SAVEPOINT = Plan(
    root=build_node(
        "detached",
        build_node("savepoint", _STEP, build_node("sleep", duration=1), build_node("step")),
    )
)


async def run_and_verify_plan(plan):
    loop = SagaLoop(is_virtual=True)

    async def sleep_virtual(seconds):
        if seconds:
            await loop.sleep_virtual(seconds)

    def cancel_saga():
        run.record_event("cancelled")
        runtime.cancel_saga()

    async def cancel_from_step():
        cancel_saga()

    run = PlanRun("saga", plan, 1, sleep_virtual, cancel_from_step)
    PlanRunRegistry.by_saga_id["saga"] = run
    saga = execute_plan.options(deadline=plan.deadline, keep_compensating=plan.keep_compensating)
    serialized_args = saga.signature.serialize_arguments(["saga", plan.root], {})
    runtime = ProcessRuntime(
        loop, saga, "saga", serialized_args, {}, event_listener=lambda *_: None
    )
    runtime.task.add_done_callback(lambda _: run.record_event("closed"))
    handle = ProcessHandle(saga, runtime)
    if plan.cancel_at_time:
        loop.call_later(plan.cancel_at_time, cancel_saga)
    try:
        while True:
            await loop.run_until(lambda: handle.is_halted() or loop.is_idle, math.inf)
            report = await handle.report()
            if report.status is not Status.STUCK or not handle.is_halted():
                break
            await repair_incident(run, handle, report)
        # Run any task that outlives the saga, so that its effects appear in the trace.
        if not report.status.is_open:
            await loop.run_until(lambda: loop.is_idle, math.inf)
        assert_invariants(run, report, has_exact_timing=True)
    finally:
        await loop.evict_sagas()


@pytest.fixture(scope="module")
def asyncio_runner():
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        # A plan may deliberately leave a task's exception unretrieved.
        runner.get_loop().set_exception_handler(lambda *_: None)
        yield runner


@seed(int(os.environ.get("SAGAS_SEED", 1)))
@settings(
    max_examples=int(os.environ.get("SAGAS_EXAMPLES", 2_000)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(plan=generate_plans())
@example(plan=PIVOT_SAGA_FAILS_AFTER_RETURN)
@example(plan=BODY_RETURNS_DURING_SAVEPOINT)
def test_generated_saga_satisfies_invariants(asyncio_runner, plan):
    asyncio_runner.run(run_and_verify_plan(plan))
