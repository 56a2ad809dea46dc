"""Temporal's start options, and schedules."""

import importlib
from datetime import timedelta

import pytest
from temporalio.common import (
    Priority,
    SearchAttributeKey,
    SearchAttributePair,
    TypedSearchAttributes,
)

import sagas
from sagas import Conflict, DefinitionError, InvalidValue, RolledBack, Signal, Status, UsageError
from sagas.testing import Harness
from tests.docs.pages import extract_python_source
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT

DAY = 86_400
approval = Signal[bool]("approval")


def build_attributes(name, value):
    return TypedSearchAttributes([SearchAttributePair(SearchAttributeKey.for_keyword(name), value)])


def define_saga(ledger, **options):
    step_a = ledger.define_step("A")

    @sagas.saga(**options)
    async def approve_order(item: int) -> int:
        await step_a()
        await approval.wait()
        return item

    return approve_order


async def test_deadline_counts_from_end_of_start_delay_in_harness(ledger):
    async with Harness() as harness:
        saga = define_saga(ledger, deadline=60).options(start_delay=DAY)
        handle = await harness.start(saga, 1)
        await harness.advance(DAY - 1)
        assert ((await handle.report()).status, ledger.log) == (Status.PENDING, [])
        await harness.advance(60)
        assert (await handle.report()).status is Status.RUNNING
        await harness.advance(2)
        assert (await handle.report()).status is Status.EXPIRED


async def test_documented_example_runs(client, queue, tmp_path, monkeypatch):
    source = extract_python_source("docs/how-to/schedules.md")
    (tmp_path / "schedules_page.py").write_text(
        source.replace("@saga(", f"@saga(task_queue={queue!r}, ")
    )
    monkeypatch.syspath_prepend(tmp_path)
    page = importlib.import_module("schedules_page")
    async with sagas.Worker(client, page):
        await page.main(client)


async def test_deadline_counts_from_end_of_start_delay_on_temporal(ledger, client, queue):
    saga = define_saga(ledger, task_queue=queue, deadline=DAY)
    async with sagas.Worker(client, saga):
        handle = await saga.options(start_delay=1).start(client, queue, 7)
        await handle.send(approval, True)
        assert await handle.result() == 7
    events = (await client.get_workflow_handle(queue).fetch_history()).events
    timer = next(event for event in events if event.HasField("timer_started_event_attributes"))
    task = events[timer.timer_started_event_attributes.workflow_task_completed_event_id - 2]
    timeout = timer.timer_started_event_attributes.start_to_fire_timeout.ToTimedelta()
    expires_at = task.event_time.ToDatetime() + timeout
    assert (expires_at - events[0].event_time.ToDatetime()).total_seconds() == pytest.approx(
        DAY + 1, abs=0.01
    )


async def test_cancellation_during_start_delay_runs_no_step(ledger, client, queue):
    saga = define_saga(ledger, task_queue=queue)
    delayed = saga.options(start_delay=DAY)
    async with sagas.Worker(client, saga), Harness() as harness:
        for handle in (await harness.start(delayed, 1), await delayed.start(client, queue, 1)):
            assert (await handle.report()).status is Status.PENDING
            assert await handle.cancel()
            await wait_for_error(RolledBack, handle)
    assert ledger.log == []


async def test_start_options_reach_the_workflow_beside_saga_options(ledger, client, queue):
    saga = define_saga(ledger, task_queue=queue)
    attributes = build_attributes("BatcherUser", "acme")  # Every namespace has this attribute.
    variant = saga.options(priority=Priority(1), memo={"tenant": "acme"}, deadline=DAY)
    await variant.options(search_attributes=attributes).start(client, queue, 1)
    description = await client.get_workflow_handle(queue).describe()
    assert description.raw_description.workflow_execution_info.priority.priority_key == 1
    assert await description.memo() == {
        "tenant": "acme",
        "sagas.format": 2,
        "sagas.options": {"deadline": DAY},
    }
    values = {pair.key.name: pair.value for pair in description.typed_search_attributes}
    assert (values["BatcherUser"], values["Saga"]) == ("acme", saga.name)


@pytest.mark.parametrize(
    "options",
    [
        {"start_delay": -1},
        {"priority": 1},
        {"search_attributes": {"Tenant": "acme"}},
        {"search_attributes": build_attributes("SagaStatus", "COMPLETED")},
        {"memo": {"sagas.options": 1}},
        {"memo": {1: 1}},
    ],
)
def test_invalid_start_option_is_refused(ledger, options):
    with pytest.raises(DefinitionError, match=f"{next(iter(options))}="):
        define_saga(ledger).options(**options)


async def test_unregistered_search_attribute_is_refused(ledger, client, queue):
    saga = define_saga(ledger).options(search_attributes=build_attributes("Unregistered", "x"))
    with pytest.raises(InvalidValue, match=r"Unregistered.*check search_attributes"):
        await saga.start(client, queue, 1)


async def test_nested_saga_refuses_start_options(ledger):
    inner = define_saga(ledger)

    @sagas.saga
    async def outer() -> None:
        await inner.options(start_delay=1)(1)

    with pytest.raises(RolledBack, match="remove start_delay"):
        await outer.run_in_process()
    assert ledger.log == []


async def test_scheduled_run_is_listed_and_repairable(ledger, client, queue):
    step_a = ledger.define_step(
        "A", compensation=OSError(), compensation_options={"retry": ONE_ATTEMPT}
    )

    @sagas.saga(name=queue, task_queue=queue)
    async def close_books(region: str) -> None:
        await step_a()
        raise ValueError(region)

    async def find_stuck():
        return [entry async for entry in sagas.find(client, Status.STUCK, close_books)]

    schedule = await close_books.create_schedule(client, queue, "eu", every=timedelta(seconds=1))
    try:
        with pytest.raises(Conflict, match="already exists"):
            await close_books.create_schedule(client, queue, "eu", cron="0 2 * * *")
        async with sagas.Worker(client, close_books):
            (entry,) = await wait_until(find_stuck)
            await schedule.pause()
            assert entry.id.startswith(f"{queue}-")
            await entry.handle(client).resolve()
            report = await wait_for_report(entry.handle(client), "COMPENSATED")
            assert report.cause == "ValueError: eu"
    finally:
        await schedule.delete()


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ("one", {"every": 60}, "item"),
        (1, {}, "exactly one"),
        (1, {"cron": "@daily", "every": 60}, "exactly one"),
        (1, {"cron": "at noon"}, "cron='at noon'"),
        (1, {"cron": ""}, "cron=''"),
        (1, {"every": 0.5}, "every=0.5"),
    ],
)
async def test_invalid_schedule_is_refused(ledger, client, queue, item, options, message):
    with pytest.raises(InvalidValue, match=message):
        await define_saga(ledger).create_schedule(client, queue, item, **options)


async def test_schedule_refuses_start_delay_and_an_id_too_long_for_its_runs(ledger, client, queue):
    with pytest.raises(UsageError, match="start_delay"):
        await define_saga(ledger).options(start_delay=1).create_schedule(client, queue, 1, every=1)
    with pytest.raises(InvalidValue, match="189 bytes"):
        await define_saga(ledger).create_schedule(client, "x" * 190, 1, every=1)
