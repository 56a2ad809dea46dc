"""A query that reaches a worker after later events does not change how the saga replays.

Before `temporalio` 1.39, the worker applied those events for the query, with the clock of the
previous workflow task. The next task then recorded commands that no replay reproduces.
"""

import asyncio

import pytest

import sagas
from sagas import saga
from tests.support.backends import wait_for_report
from tests.temporal.test_recovery import proceed_signal

# The server decides whether a saga's query or its workflow task reaches the worker first.
SAGA_COUNT = 30


@pytest.mark.parametrize("is_local", [False, True], ids=["regular", "local"])
async def test_query_that_precedes_signal_and_worker_leaves_replayable_history(
    temporal, ledger, is_local
):
    reserve, charge = (ledger.define_step(name, local=is_local) for name in "AB")

    @saga
    async def place_order() -> float:
        await reserve()
        await proceed_signal.wait()
        resumed_at = sagas.now().timestamp()
        await charge()
        return resumed_at

    handles = [await temporal.start_saga(place_order) for _ in range(SAGA_COUNT)]
    for handle in handles:
        await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.stop_worker()

    workflows = [temporal.client.get_workflow_handle(handle.id) for handle in handles]
    queries = asyncio.gather(*(workflow.query("__stack_trace") for workflow in workflows))
    await asyncio.gather(*(handle.send(proceed_signal, None) for handle in handles))
    await temporal.start_worker(place_order)
    await queries

    for handle in handles:
        resumed_at = await handle.result(timeout=90)
        signalled_at = max(
            event.event_time.ToMicroseconds() / 1e6
            for event in (await temporal.fetch_history(handle.id)).events
            if event.HasField("workflow_execution_signaled_event_attributes")
        )
        assert resumed_at >= signalled_at
        await temporal.replay_history(place_order, handle.id)
    assert ledger.remaining_effects == ["A"] * SAGA_COUNT + ["B"] * SAGA_COUNT
