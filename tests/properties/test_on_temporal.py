"""A sample of generated sagas satisfies the invariants on Temporal.

The workflow cache is disabled, so every workflow task replays the saga. `SAGAS_SAMPLE` sets the
number of plans, and `SAGAS_SEED` sets the random seed.
"""

import asyncio
import os
import re
import uuid
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from temporalio.service import RPCError
from temporalio.worker import Replayer

import sagas
from sagas import Refused, Status
from sagas.client.repair_targets import is_waiting_for_operator
from tests.properties.interpreter import (
    PlanRun,
    PlanRunRegistry,
    execute_nested_saga,
    execute_plan,
    repair_incident,
)
from tests.properties.invariants import assert_invariants
from tests.properties.plans import generate_plans
from tests.support.backends import TemporalBackend, wait_until

SECONDS_PER_UNIT = 0.05
WORKER_COUNT = 6
SAMPLE_SIZE = int(os.environ.get("SAGAS_SAMPLE", 30))


def sample_plans():
    """Sample from the end of a longer run, because Hypothesis generates simple plans first."""
    plans = []

    @seed(int(os.environ.get("SAGAS_SEED", 1)))
    @settings(
        max_examples=SAMPLE_SIZE * 4,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(generate_plans())
    def collect_plan(plan):
        plans.append(plan)

    collect_plan()
    return plans[::-3][:SAMPLE_SIZE]


async def run_plan(backend, plan, local):
    saga_id = f"saga-{uuid.uuid4()}"
    workflow_handle = backend.client.get_workflow_handle(saga_id)

    async def sleep_units(units):
        await asyncio.sleep(units * SECONDS_PER_UNIT)

    async def cancel_saga():
        with suppress(RPCError):  # The workflow may already be closed.
            await workflow_handle.cancel()
            run.record_event("cancelled")

    async def cancel_after_delay():
        await sleep_units(plan.cancel_at_time)
        await cancel_saga()

    async def get_report_if_stopped():
        await asyncio.sleep(0.1)
        report = await handle.report()
        is_stopped = not report.status.is_open or report.status is Status.BLOCKED
        return report if is_stopped or is_waiting_for_operator(report) else None

    run = PlanRun(saga_id, plan, SECONDS_PER_UNIT, sleep_units, cancel_saga)
    PlanRunRegistry.by_saga_id[saga_id] = run
    saga = execute_plan.options(
        task_queue=backend.queue,
        deadline=plan.deadline and plan.deadline * SECONDS_PER_UNIT * 4,
        keep_compensating=plan.keep_compensating,
        local=local,
    )
    handle = await saga.start(backend.client, saga_id, saga_id, plan.root)
    async with asyncio.TaskGroup() as task_group:
        if plan.cancel_at_time:
            task_group.create_task(cancel_after_delay())
        while True:
            report = await wait_until(get_report_if_stopped)
            if report.status is not Status.STUCK or has_lost_workflow_task(report):
                break
            with suppress(Refused):
                await repair_incident(run, handle, report)
    run.record_event("closed")
    if report.status.is_open:
        await workflow_handle.terminate()
    return run, report


def has_lost_workflow_task(report):
    return any(
        re.search("workflow task was (also )?lost", incident.reason)
        for incident in report.incidents
    )


async def verify_run(backend, local, run, report):
    events = (await backend.fetch_history(run.saga_id)).events
    lost_task_attributes = [
        f"workflow_task_{outcome}_event_attributes" for outcome in ("timed_out", "failed")
    ]
    was_task_lost = any(event.WhichOneof("attributes") in lost_task_attributes for event in events)
    if has_lost_workflow_task(report):
        # Needing an operator is a valid result, provided that a workflow task really was lost.
        assert was_task_lost
        return
    await replay_and_prune_trace(backend, run, report)
    assert_invariants(run, report, has_exact_timing=False, may_repeat_calls=local and was_task_lost)


async def replay_and_prune_trace(backend, run, report):
    """Replay the history, and delete the body events that the replay does not reproduce.

    Those events come from failed workflow tasks, whose progress is not in the history.
    """
    original_event_keys, run.body_event_keys = run.body_event_keys, set()
    replayer = Replayer(
        workflows=[],
        plugins=[sagas.Plugin(execute_plan, execute_nested_saga)],
        data_converter=backend.client.data_converter,
    )
    if report.status is not Status.BLOCKED:
        await replayer.replay_workflow(await backend.fetch_history(run.saga_id))
        assert run.body_event_keys <= original_event_keys, f"the replay diverged: {run.plan!r}"
        for event_key in original_event_keys - run.body_event_keys:
            del run.events[event_key]


@pytest.mark.parametrize("local", [False, True], ids=["default steps", "local steps"])
async def test_generated_saga_satisfies_invariants_without_workflow_cache(client, queue, local):
    pending_plans, failures = sample_plans(), []

    async def run_plans_on_worker(worker_index):
        # With no cache, the SDK drops a local activity when another workflow's task arrives, and
        # the first workflow task then times out. Each worker therefore runs one saga at a time.
        async with TemporalBackend(client, f"{queue}-{worker_index}") as backend:
            await backend.start_worker(execute_plan, execute_nested_saga, max_cached_workflows=0)
            while pending_plans:
                plan = pending_plans.pop()
                try:
                    await verify_run(backend, local, *await run_plan(backend, plan, local))
                except Exception as error:
                    error.add_note(repr(plan))
                    failures.append(error)

    await asyncio.gather(*map(run_plans_on_worker, range(WORKER_COUNT)))
    if failures:
        raise ExceptionGroup("plans that violated an invariant", failures)
