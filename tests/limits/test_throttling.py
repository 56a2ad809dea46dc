"""Callers and workers under rate limits that they exceed."""

import asyncio
import uuid
from collections import Counter

import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

import sagas
from benchmarks.cost import fetch_usage
from sagas import NotFound, RolledBack, Signal, Status, Stuck, saga
from sagas.client import waiting
from sagas.runtimes.temporal import throttling
from sagas.runtimes.temporal.history import search_attributes
from sagas.worker import attribute_monitor
from tests.limits.conftest import THROTTLED_POLL_INTERVAL
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.ledger import Declined, define_sequence
from tests.temporal.test_recovery import (
    define_waiting_saga,
    proceed_signal,
    wait_for_listed_statuses,
)

quantity_signal = Signal[int]("quantity")


class FaultyTransport:
    """Counts the requests of a connection, and rejects some before they reach the server."""

    def __init__(self, client, monkeypatch):
        self.counts, self.rejections = Counter(), {}
        """`rejections` has a status by RPC name."""
        self.rejects_first_attempts = False
        self._seen_requests = {}
        service = client.service_client.worker_service_client
        self._send_request = service._rpc_call
        monkeypatch.setattr(service, "_rpc_call", self.send_request)
        monkeypatch.setattr(throttling, "_INITIAL_BACKOFF", 0.01)

    async def send_request(self, rpc, req, *args, **options):
        self.counts[rpc] += 1
        key = rpc, req.SerializeToString(deterministic=True)
        if self.rejects_first_attempts and not self._seen_requests.pop(key, False):
            self._seen_requests[key] = True
            raise RPCError("namespace rate limit exceeded", RPCStatusCode.RESOURCE_EXHAUSTED, b"")
        if status := self.rejections.get(rpc):
            raise RPCError("namespace rate limit exceeded", status, b"")
        return await self._send_request(rpc, req, *args, **options)


async def test_200_callers_get_their_result_at_30_requests_per_second(
    throttled_server, ledger, queue
):
    async with TemporalBackend(await sagas.connect(throttled_server.address), queue) as backend:
        handle = await backend.start_saga(define_waiting_saga(ledger.define_step("A")))
        await wait_for_report(
            handle, lambda report: report.waiting_for, interval=THROTTLED_POLL_INTERVAL
        )
        results = asyncio.gather(*(handle.result() for _ in range(200)))

        async def has_been_polled():
            usage = await fetch_usage(throttled_server.metrics_port)
            return usage.requests["DescribeWorkflowExecution"] > 100

        await wait_until(has_been_polled)
        # The worker and the signal share the limit, so the signal is sent without a validation.
        await backend.client.get_workflow_handle(handle.id).signal(proceed_signal.name)
        assert await results == [None] * 200
        assert ledger.remaining_effects == ["A"]


async def test_every_operation_retries_a_throttled_request(address, ledger, queue, monkeypatch):
    client = await Client.connect(address)  # It has no plugin.
    transport = FaultyTransport(client, monkeypatch)
    transport.rejects_first_attempts = True
    first_step = ledger.define_step("A", compensation=[Declined()])

    @saga
    async def place_order() -> None:
        await first_step()
        await quantity_signal.wait()
        raise Declined

    async with TemporalBackend(client, queue) as backend:
        backend.replay_on_exit = False
        handle = await backend.start_saga(place_order)
        await backend.start_saga(place_order, id=handle.id)
        await handle.send(quantity_signal, 1)
        await wait_for_error(Stuck, handle)
        await wait_for_listed_statuses(backend, handle, [Status.STUCK], saga=place_order)
        await handle.retry()
        await wait_for_error(RolledBack, handle)

        handle = await backend.start_saga(place_order)
        await wait_for_report(handle, lambda report: report.waiting_for)
        await handle.client.get_workflow_handle(handle.id).terminate()
        assert (await handle.recover()).status is Status.COMPENSATED
        assert ledger.remaining_effects == []


async def test_lasting_throttling_is_an_error_except_in_result(address, ledger, queue, monkeypatch):
    async with TemporalBackend(await sagas.connect(address), queue) as backend:
        handle = await backend.start_saga(define_sequence(ledger.define_step("A")))
        transport = FaultyTransport(backend.client, monkeypatch)
        monkeypatch.setattr(throttling, "THROTTLING_TIMEOUT", 0)
        rpcs = "describe_workflow_execution", "get_workflow_execution_history"
        transport.rejections = dict.fromkeys(rpcs, RPCStatusCode.RESOURCE_EXHAUSTED)
        with pytest.raises(RPCError, match=r"throttled this request .* raise its rate limit"):
            await handle.report()
        result = asyncio.create_task(handle.result())
        await wait_until(lambda: transport.counts["get_workflow_execution_history"] > 1)
        transport.rejections = {}
        assert await result == ["A result"]
        await wait_for_error(NotFound, sagas.attach(backend.client, str(uuid.uuid4())))


async def test_repair_names_a_rate_limit_and_outlasts_task_timeouts(
    address, ledger, queue, monkeypatch
):
    async with TemporalBackend(await sagas.connect(address), queue) as backend:
        steps = (
            ledger.define_step("A", compensation=Declined()),
            ledger.define_step("B", before=Declined()),
        )
        handle = await backend.start_saga(define_sequence(*steps))
        await wait_for_error(Stuck, handle)
        transport = FaultyTransport(backend.client, monkeypatch)
        transport.rejections = {"update_workflow_execution": RPCStatusCode.RESOURCE_EXHAUSTED}
        monkeypatch.setattr("sagas.client.repairs._ACCEPTANCE_TIMEOUT", 0.1)
        with pytest.raises(sagas.Unreachable, match=r"throttled the repair .*rate limit exceeded"):
            await handle.resolve()
        monkeypatch.setattr("sagas.client.repairs._ACCEPTANCE_TIMEOUT", 60)
        transport.counts.clear()
        transport.rejections = {"update_workflow_execution": RPCStatusCode.FAILED_PRECONDITION}
        repair = asyncio.create_task(handle.resolve())
        await wait_until(lambda: transport.counts["update_workflow_execution"])
        transport.rejections = {}
        await repair
        await wait_for_error(RolledBack, handle)


@pytest.mark.parametrize("error_type", [Stuck, RolledBack])
async def test_idle_caller_keeps_one_long_poll_and_sees_the_outcome(
    temporal, ledger, monkeypatch, error_type
):
    first_step = ledger.define_step("A", compensation=Declined() if error_type is Stuck else True)
    handle = await temporal.start_saga(define_waiting_saga(first_step))
    await wait_for_report(handle, lambda report: report.waiting_for)
    monkeypatch.setattr(waiting, "_IDLE_TIMEOUT", 0.05)
    result = asyncio.create_task(wait_for_error(error_type, handle))
    await wait_until(
        lambda: any(
            waiter._workflow_id == handle.id and waiter._result_task.cancelled()
            for waiter in waiting._waiters
        )
    )
    await handle.cancel()
    await result
    assert ledger.remaining_effects == (["A"] if error_type is Stuck else [])


@pytest.mark.parametrize("status", [RPCStatusCode.RESOURCE_EXHAUSTED, RPCStatusCode.UNAVAILABLE])
async def test_failed_attribute_check_is_never_a_negative_result(address, monkeypatch, status):
    client = await sagas.connect(address)
    assert await search_attributes.ensure_search_attributes(client)
    transport = FaultyTransport(client, monkeypatch)
    monkeypatch.setattr(throttling, "THROTTLING_TIMEOUT", 0)
    transport.rejections = {"count_workflow_executions": status}
    assert await search_attributes.has_search_attributes(client)
    transport.rejections["list_search_attributes"] = RPCStatusCode.PERMISSION_DENIED
    with pytest.raises(RPCError):
        await search_attributes.has_search_attributes(client)


@pytest.mark.parametrize("is_visibility_available", [True, False])
async def test_worker_lists_sagas_once_its_attribute_check_succeeds(
    cloud_server, ledger, queue, monkeypatch, is_visibility_available
):
    client = await cloud_server.create_namespace(queue)
    transport = FaultyTransport(client, monkeypatch)
    monkeypatch.setattr(attribute_monitor, "_CHECK_INTERVAL", 0.1)
    operator_rpcs = "add_search_attributes", "list_search_attributes"
    transport.rejections = dict.fromkeys(operator_rpcs, RPCStatusCode.PERMISSION_DENIED)
    if not is_visibility_available:
        transport.rejections["count_workflow_executions"] = RPCStatusCode.UNAVAILABLE
    waiting_saga = define_waiting_saga(ledger.define_step("A", compensation=Declined()))
    contexts = []
    monitor = attribute_monitor.monitor_search_attributes
    monkeypatch.setattr(
        "sagas.worker.plugin.monitor_search_attributes",
        lambda *args: contexts.append(args[1]) or monitor(*args),
    )
    async with TemporalBackend(client, queue) as backend:
        await backend.start_worker(waiting_saga)
        await client.start_workflow(waiting_saga.name, id=queue, task_queue=queue)
        handle = sagas.attach(client, queue)
        await wait_for_report(handle, lambda report: report.waiting_for)
        await client.start_workflow(waiting_saga.name, id="stuck", task_queue=queue)
        stuck_handle = sagas.attach(client, "stuck")
        await wait_for_report(stuck_handle, lambda report: report.waiting_for)
        await stuck_handle.cancel()
        await wait_for_error(Stuck, stuck_handle)

        async def has_listed_memo():
            rows = client.list_workflows("WorkflowId = 'stuck'")
            return any([row.raw_info.memo.fields async for row in rows])

        await wait_until(has_listed_memo)
        operator_client = await sagas.connect(cloud_server.address, namespace=queue)
        assert await search_attributes.ensure_search_attributes(operator_client)
        transport.rejections.pop("count_workflow_executions", None)
        await wait_until(lambda: contexts[0].has_search_attributes)
        await wait_for_listed_statuses(backend, stuck_handle, [Status.STUCK], needs_person=True)
        await backend.replay_history(waiting_saga, stuck_handle.id)
        await handle.cancel()
        await wait_for_listed_statuses(backend, handle, [Status.STUCK], needs_person=True)
