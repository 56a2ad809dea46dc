"""`Saga.run_in_process` and its event loop."""

import asyncio
import gc
import weakref

import pytest
import uvloop
from temporalio import activity

from sagas import ContextVar, Retry, RolledBack, Signal, Stuck, current, pivot, resource, saga, step
from tests.support.ledger import TWO_ATTEMPTS, Declined, block_forever


async def test_caller_cancellation_propagates_after_rollback(ledger):
    step_a, step_b = ledger.define_step("A"), ledger.define_step("B", after=block_forever)

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()

    saga_task = asyncio.create_task(place_order.run_in_process())
    await ledger.wait_for_entry("B")
    saga_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saga_task
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


async def test_repeated_cancellation_does_not_interrupt_rollback(ledger):
    compensation_unblocked = asyncio.Event()
    step_a = ledger.define_step("A")
    step_b = ledger.define_step("B", after=block_forever, compensation=compensation_unblocked.wait)

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()

    saga_task = asyncio.create_task(place_order.run_in_process())
    await ledger.wait_for_entry("B")
    saga_task.cancel()
    await ledger.wait_for_entry(">compensate B")
    for _ in range(10):
        saga_task.cancel()
        await asyncio.sleep(0)
    compensation_unblocked.set()
    with pytest.raises(asyncio.CancelledError):
        await saga_task
    assert ledger.remaining_effects == []


async def test_caller_timeout_after_pivot_waits_for_saga_to_finish(ledger):
    async def expire_timeout():
        timeout.reschedule(0)
        await asyncio.sleep(0.01)

    step_a, step_b = ledger.define_step("A", before=expire_timeout), ledger.define_step("B")

    @saga
    async def place_order() -> None:
        await pivot()
        await step_a()
        await step_b()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await place_order.run_in_process()
    assert ledger.applied_entries == ["A", "B"]


async def test_cancellation_raises_stuck_when_compensation_fails(ledger):
    step_a = ledger.define_step(
        "A",
        after=block_forever,
        compensation=OSError("down"),
        compensation_options={"retry": TWO_ATTEMPTS},
    )

    @saga
    async def place_order() -> None:
        await step_a()

    saga_task = asyncio.create_task(place_order.run_in_process())
    await ledger.wait_for_entry("A")
    saga_task.cancel()
    with pytest.raises(Stuck, match="compensate A: OSError: down"):
        await saga_task


async def test_stuck_saga_finishes_other_compensations_before_it_is_discarded(ledger):
    step_a = ledger.define_step(
        "A", compensation=OSError("down"), compensation_options={"retry": Retry(attempts=1)}
    )
    step_b = ledger.define_step("B", compensation=[OSError(), lambda: asyncio.sleep(0.02)])

    @saga
    async def place_order() -> None:
        await asyncio.gather(step_a(), step_b())
        raise Declined

    with pytest.raises(Stuck) as exc_info:
        await place_order.run_in_process()
    pending_names = [step_report.name for step_report in exc_info.value.report.owed]
    assert ledger.remaining_effects == pending_names == ["A"]


async def test_deadline_expires_in_real_time():
    @saga(deadline=0.01)
    async def wait_for_signal() -> None:
        await Signal[bool]("never").wait()

    with pytest.raises(RolledBack, match="EXPIRED"):
        await wait_for_signal.run_in_process()


async def test_timer_fires_during_loop_of_steps_that_never_suspend(ledger):
    step_a = ledger.define_step("A", read_only=True)

    @saga
    async def poll_until_timeout() -> None:
        async with asyncio.timeout(0.005):
            while True:
                await step_a()

    with pytest.raises(RolledBack) as exc_info:
        await poll_until_timeout.run_in_process()
    assert type(exc_info.value.__cause__) is TimeoutError


async def test_resources_stay_open_during_rollback_and_close_after_it():
    log = []

    @resource
    async def database():
        log.append("open")
        yield log
        log.append("close")

    @step
    def insert_row() -> None:
        database.get().append("insert")

    @insert_row.compensation
    async def delete_row(_: None) -> None:
        database.get().append("delete")

    @saga
    async def place_order() -> None:
        await insert_row()
        raise Declined

    with pytest.raises(RolledBack):
        await place_order.run_in_process()
    assert log == ["open", "insert", "delete", "close"]


async def test_step_can_run_another_saga_and_inherits_saga_context_variables(ledger):
    step_a, current_user = ledger.define_step("A"), ContextVar[str]("user")

    @saga
    async def call_step_a() -> str:
        return await step_a()

    @step(read_only=True)
    async def run_inner_saga() -> str:
        key = current().key
        result = await call_step_a.run_in_process()
        assert current().key == key != ledger.get_keys("A")[0]
        return f"{current_user.get()}: {result}"

    @saga
    async def place_order() -> str:
        return await run_inner_saga()

    with current_user.set("ada"):
        assert await place_order.run_in_process() == "ada: A result"


async def test_external_activity_receives_idempotency_key_as_activity_id():
    @activity.defn
    def is_activity_id_equal_to_key() -> bool:
        activity.heartbeat()
        return activity.info().activity_id == current().key

    external_step = step(is_activity_id_equal_to_key, read_only=True)

    @saga
    async def place_order() -> bool:
        return await external_step()

    assert await place_order.run_in_process()


async def test_event_loop_of_finished_saga_is_garbage_collected(ledger):
    step_a, loop_references = ledger.define_step("A"), []

    @saga(deadline=3600)
    async def place_order() -> None:
        loop_references.append(weakref.ref(asyncio.get_running_loop()))
        await step_a()

    await place_order.run_in_process()
    await asyncio.sleep(0.01)
    gc.collect()
    assert loop_references[0]() is None


def test_many_sagas_run_concurrently_on_uvloop(ledger):
    step_a = ledger.define_step("A", before=lambda: asyncio.sleep(0.001))

    @saga
    async def place_order(order_number: int) -> int:
        await asyncio.gather(step_a(), step_a())
        return order_number

    async def main():
        return await asyncio.gather(*map(place_order.run_in_process, range(200)))

    assert asyncio.run(main(), loop_factory=uvloop.new_event_loop) == list(range(200))
    assert len(ledger.effects) == 400
