"""Sagas from start to repair, on a server with the documented limits of Temporal Cloud."""

import asyncio

import pytest

import sagas
from benchmarks.cost import fetch_usage
from sagas import Failed, RolledBack, Status, Stuck
from sagas.runtimes.temporal.history import rollback_details
from sagas.runtimes.temporal.history.search_attributes import format_registration_command
from tests.support.backends import TemporalBackend, wait_for_error, wait_until
from tests.support.ledger import Declined, define_sequence
from tests.temporal.test_recovery import (
    define_waiting_saga,
    start_and_terminate_saga,
    wait_for_listed_statuses,
)


async def test_concurrent_sagas_complete_and_are_listed(cloud, ledger, queue):
    order_saga = define_sequence(*ledger.define_steps("AB"), name=queue)
    await cloud.start_worker(order_saga)
    results = await asyncio.gather(*(cloud.run_saga(order_saga) for _ in range(10)))
    assert results == [["A result", "B result"]] * 10
    assert ledger.remaining_effects == ["A"] * 10 + ["B"] * 10

    async def are_all_listed():
        entries = sagas.find(cloud.client, saga=order_saga, status="completed")
        return len([entry async for entry in entries]) == 10

    await wait_until(are_all_listed)


async def test_stuck_saga_is_listed_and_repaired(cloud, ledger):
    handle = await cloud.start_saga(
        define_sequence(
            ledger.define_step("A", compensation=[Declined()]),
            ledger.define_step("B", before=Declined()),
        )
    )
    await wait_for_error(Stuck, handle)
    await wait_for_listed_statuses(cloud, handle, [Status.STUCK], needs_person=True)
    assert ledger.remaining_effects == ["A"]
    await handle.retry()
    await wait_for_error(RolledBack, handle)
    await wait_for_listed_statuses(cloud, handle, [Status.COMPENSATED])
    assert ledger.remaining_effects == []


async def test_terminated_saga_is_listed_and_recovered(cloud, ledger):
    handle = await start_and_terminate_saga(cloud, define_waiting_saga(ledger.define_step("A")))
    await wait_for_error(Failed, handle)
    await wait_for_listed_statuses(cloud, handle, [Status.INTERRUPTED], needs_person=True)
    assert (await handle.recover()).status is Status.COMPENSATED
    await wait_for_listed_statuses(cloud, handle, [], needs_person=True)
    assert ledger.remaining_effects == []


async def test_rollback_adds_one_action_and_no_request(cloud_server, ledger, queue, monkeypatch):
    monkeypatch.setattr("sagas.runtimes.temporal.delay_signal._SLOW_ATTEMPT_SECONDS", 600)
    monkeypatch.setattr("sagas.runtimes.temporal.workflow.short_rollback.MAX_DEFERRAL_SECONDS", 600)
    monkeypatch.setattr(rollback_details, "MAX_DURATION_SECONDS", 600)
    client = await cloud_server.create_namespace(queue)
    steps = *ledger.define_steps("ABCD"), ledger.define_step("E", before=Declined())
    async with TemporalBackend(client, queue) as backend:
        backend.replay_on_exit = False
        handle = await backend.start_saga(define_sequence(*steps))
        error = await wait_for_error(RolledBack, handle, wait_for_repair=True)
        assert isinstance(error.__cause__, Declined)
        assert ledger.remaining_effects == []

        async def fetch_final_usage():
            usage = await fetch_usage(cloud_server.metrics_port, queue)
            is_closed = usage.actions["command_UpsertWorkflowSearchAttributes"] >= 1
            return is_closed and usage

        usage = await wait_until(fetch_final_usage)
        assert usage.requests["DescribeWorkflowExecution"] == 0
        assert usage.requests["GetWorkflowExecutionHistory"] == 0
        assert usage.actions["command_ModifyWorkflowProperties"] == 0
        assert usage.actions["command_UpsertWorkflowSearchAttributes"] == 1
        assert error.report == await handle.report()
        await wait_for_listed_statuses(backend, handle, [Status.COMPENSATED])
        await backend.replay_history(define_sequence(*steps), handle.id)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("shop.a1b2c.tmprl.cloud:7233", "tcld namespace search-attributes add"),
        ("us-east-1.aws.api.temporal.io:7233", "tcld namespace search-attributes add"),
        ("tmprl.cloud.example.com:7233", "temporal operator search-attribute create"),
    ],
)
async def test_registration_command_depends_on_address(address, expected):
    client = await sagas.connect(address, namespace="shop.a1b2c", lazy=True)  # It never connects.
    assert format_registration_command(client).startswith(f"{expected} --namespace shop.a1b2c ")
