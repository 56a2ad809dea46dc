"""The search attribute updates of a rollback, each of which is a billed Action."""

import asyncio

import pytest

import sagas
from sagas import RolledBack, Status
from tests.support.backends import wait_for_error, wait_until
from tests.support.ledger import Declined, define_sequence

approval = sagas.Signal[None]("approval")


async def fetch_published_statuses(temporal, handle):
    events = (await temporal.fetch_history(handle.id)).events
    upserts = [event.upsert_workflow_search_attributes_event_attributes for event in events]
    fields = [upsert.search_attributes.indexed_fields for upsert in upserts]
    return [field["SagaStatus"].data.decode() for field in fields if "SagaStatus" in field]


async def test_short_rollback_updates_status_once(temporal, ledger, monkeypatch):
    monkeypatch.setattr("sagas.runtimes.temporal.delay_signal._SLOW_ATTEMPT_SECONDS", 600)
    monkeypatch.setattr("sagas.runtimes.temporal.workflow.short_rollback.MAX_DEFERRAL_SECONDS", 600)
    rejected = ledger.define_step("C", before=Declined())
    handle = await temporal.start_saga(define_sequence(*ledger.define_steps("AB"), rejected))
    assert (await wait_for_error(RolledBack, handle)).report.status is Status.COMPENSATED
    assert await fetch_published_statuses(temporal, handle) == ['"COMPENSATED"']
    events = (await temporal.fetch_history(handle.id)).events
    assert not any(
        event.HasField("workflow_properties_modified_event_attributes") for event in events
    )
    assert not ledger.effects


@pytest.mark.parametrize("is_failing", [False, True])
async def test_long_rollback_is_listed_as_compensating(temporal, ledger, is_failing):
    released = asyncio.Event()

    async def delay_compensation():
        if is_failing and not released.is_set():
            raise OSError("down")
        await released.wait()

    slow = ledger.define_step("A", compensation=delay_compensation)
    handle = await temporal.start_saga(
        define_sequence(slow, ledger.define_step("B", before=Declined()))
    )

    async def is_listed():
        return handle.id in [saga.id async for saga in sagas.find(temporal.client, "COMPENSATING")]

    await wait_until(is_listed)
    released.set()
    await wait_for_error(RolledBack, handle)
    assert not ledger.effects


async def test_rollback_on_another_build_updates_status_at_once_and_replays(temporal, ledger):
    reserve = ledger.define_step("A")

    @sagas.saga
    async def reject_after_approval() -> None:
        await reserve()
        await approval.wait()
        raise Declined

    await temporal.start_worker(reject_after_approval, build_id="first")
    handle = await temporal.start_saga(reject_after_approval)
    await ledger.wait_for_entry("A")
    await temporal.start_worker(reject_after_approval, build_id="second")
    await handle.send(approval)
    await wait_for_error(RolledBack, handle)
    statuses = await fetch_published_statuses(temporal, handle)
    assert statuses == ['"COMPENSATING"', '"COMPENSATED"'] and not ledger.effects
