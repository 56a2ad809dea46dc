"""`when_interrupted="recover"` under rate limits."""

from datetime import timedelta

from temporalio.service import RPCStatusCode

import sagas
from sagas import Status
from sagas.runtimes.temporal import throttling
from sagas.runtimes.temporal.exits import sweep_schedule
from sagas.runtimes.temporal.history.names import get_sweep_id
from tests.limits.conftest import THROTTLED_POLL_INTERVAL
from tests.limits.test_throttling import FaultyTransport
from tests.support.backends import TemporalBackend, wait_for_report, wait_until
from tests.temporal.test_recovery import define_waiting_saga, terminate_workflow


async def test_worker_starts_while_throttled_and_recovers_at_one_query_per_second(
    throttled_server, ledger, queue, monkeypatch
):
    client = await sagas.connect(throttled_server.address)
    transport = FaultyTransport(client, monkeypatch)
    monkeypatch.setattr(sweep_schedule, "SWEEP_INTERVAL", timedelta(seconds=2))
    monkeypatch.setattr(sweep_schedule, "_RETRY_INTERVAL", 0.1)
    order_saga = define_waiting_saga(ledger.define_step("A"), when_interrupted="recover")
    rpcs = "count_workflow_executions", "list_search_attributes", "create_schedule"
    async with TemporalBackend(client, queue) as backend:
        backend.replay_on_exit = False
        with monkeypatch.context() as patch:
            patch.setattr(throttling, "THROTTLING_TIMEOUT", 0)
            transport.rejections = dict.fromkeys(rpcs, RPCStatusCode.RESOURCE_EXHAUSTED)
            await backend.start_worker(order_saga)
            await wait_until(lambda: transport.counts["create_schedule"] > 1)
        transport.rejections = {}
        handles = [await backend.start_saga(order_saga) for _ in range(4)]
        for handle in handles:
            await wait_for_report(
                handle, lambda report: report.waiting_for, interval=THROTTLED_POLL_INTERVAL
            )
        for handle in handles:
            await terminate_workflow(backend, handle.id)
        await wait_until(lambda: not ledger.remaining_effects)
        for handle in handles:
            await wait_for_report(handle, Status.COMPENSATED, interval=THROTTLED_POLL_INTERVAL)
        await client.get_schedule_handle(get_sweep_id(queue)).delete()
    assert ledger.applied_entries.count("compensate A") == len(handles)
