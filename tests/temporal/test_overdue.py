"""A compensation or a roll-forward step that keeps failing is listed, and keeps retrying."""

import asyncio

import pytest
from temporalio import activity
from temporalio.worker import Worker

import sagas
from sagas import Retry, RolledBack, Status, find, pivot, saga, step
from tests.support.backends import wait_for_error, wait_until
from tests.support.ledger import FAST_RETRY, Declined, define_sequence
from tests.temporal.child_workflows import RaiseDefect, ShipOrder


@pytest.fixture(autouse=True)
def shorten_threshold(monkeypatch):
    monkeypatch.setattr("sagas.engine.dispatcher.OVERDUE_SECONDS", 0.5)


async def find_entry(handle, **filters):
    entries = [entry async for entry in find(handle.client, **filters) if entry.id == handle.id]
    return entries[0] if entries else None


async def test_failing_compensation_is_listed_until_it_succeeds(temporal, ledger):
    is_down = True

    def fail_while_down():
        if is_down:
            raise ConnectionError("down")

    reserve = ledger.define_step("reserve", compensation=fail_while_down)
    charge = ledger.define_step("charge", before=Declined())
    handle = await temporal.start_saga(define_sequence(reserve, charge))

    entry = await wait_until(lambda: find_entry(handle, needs_person=True))

    assert (entry.status, entry.is_overdue) == (Status.COMPENSATING, True)
    assert await find_entry(handle, overdue=True) and await find_entry(
        handle, status="compensating"
    )
    assert not await find_entry(handle, needs_person=False)
    assert (await handle.report()).status is Status.COMPENSATING
    is_down = False
    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []
    await wait_until(lambda: find_entry(handle, status="compensated", overdue=False))


async def test_terminated_overdue_saga_is_listed_as_interrupted(temporal, ledger):
    charge = ledger.define_step("charge", before=ConnectionError("down"), compensation=False)

    @saga(roll_forward=Retry(base=150, cap=150))
    async def pay_order() -> None:
        await pivot(charge())

    handle = await temporal.start_saga(pay_order)
    await wait_until(lambda: find_entry(handle, overdue=True, status="running"))

    await temporal.client.get_workflow_handle(handle.id).terminate()

    entry = await wait_until(lambda: find_entry(handle, status="interrupted"))
    assert not entry.is_overdue


async def test_pivot_step_on_unpolled_queue_is_listed_and_its_rejection_is_definite(
    temporal, ledger, queue
):
    reserve = ledger.define_step("reserve")
    options = {"before": Declined(), "compensation": False, "task_queue": f"{queue}-bank"}
    charge = ledger.define_step("charge", **options)

    @saga
    async def pay_order() -> None:
        await reserve()
        await pivot(charge())

    await temporal.start_worker(pay_order)
    handle = await temporal.start_saga(pay_order)
    await wait_until(lambda: find_entry(handle, overdue=True))

    async with sagas.Worker(temporal.client, charge, task_queue=f"{queue}-bank"):
        await wait_for_error(RolledBack, handle)

    assert ledger.remaining_effects == []


async def test_failing_external_activity_is_listed_and_resolved(temporal, queue):
    @activity.defn
    async def ship_parcel() -> str:
        raise ConnectionError("down")

    ship = step(ship_parcel, task_queue=f"{queue}-carrier")

    @saga(roll_forward=FAST_RETRY)
    async def ship_order() -> str:
        await pivot()
        return await ship()

    async with Worker(temporal.client, task_queue=f"{queue}-carrier", activities=[ship_parcel]):
        handle = await temporal.start_saga(ship_order)
        await wait_until(lambda: find_entry(handle, overdue=True))

        await handle.resolve("shipped manually")

        assert await handle.result(timeout=90) == "shipped manually"
    await wait_until(lambda: find_entry(handle, status="completed"))


async def test_workflow_step_is_listed_only_while_it_has_no_worker(temporal, queue):
    ship_order = step(ShipOrder.run, task_queue=f"{queue}-carrier", read_only=True)
    is_released = asyncio.Event()

    @activity.defn
    async def get_behavior() -> str:
        await is_released.wait()
        return "ship"

    @saga
    async def place_order() -> str:
        return (await ship_order("Elm Street")).address

    handle = await temporal.start_saga(place_order)
    await wait_until(lambda: find_entry(handle, needs_person=True, status="running"))

    options = {"workflows": [ShipOrder], "activities": [get_behavior]}
    async with Worker(temporal.client, task_queue=f"{queue}-carrier", **options):
        await wait_until(lambda: find_entry(handle, overdue=False, status="running"))
        is_released.set()
        assert await handle.result(timeout=90) == "Elm Street"


async def test_workflow_step_whose_task_keeps_failing_is_listed(temporal):
    run_defect = step(RaiseDefect.run, read_only=True)

    @saga
    async def call_workflow() -> None:
        await run_defect()

    await temporal.start_worker(call_workflow, workflows=[RaiseDefect])
    handle = await temporal.start_saga(call_workflow)
    await wait_until(lambda: find_entry(handle, overdue=True, status="running"))

    await temporal.client.get_workflow_handle((await handle.report()).steps[0].child).terminate()
    await wait_for_error(RolledBack, handle)


async def test_block_that_awaits_an_outside_step_is_listed(temporal, ledger):
    inside, outside = ledger.define_steps("AB")

    @saga
    async def bill_month() -> None:
        task = asyncio.create_task(outside())
        async with sagas.transaction(independent=True):
            await inside()
            await task

    handle = await temporal.start_saga(bill_month)
    await wait_until(lambda: find_entry(handle, needs_person=True))

    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "compensate A"]
