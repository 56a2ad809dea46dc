"""`Update.set_handler` and `Handle.execute_update`."""

import asyncio

import pytest

import sagas
from sagas import Conflict, Event, InvalidValue, Refused, Signal, Stuck, Update, pivot, saga
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined

add = Update[int, int]("add")
ready = Event[None]("ready")
proceed = Signal[None]("proceed")


def validate_amount(amount):
    if amount < 0:
        raise Declined("negative")
    if amount > 100:
        raise ValueError("amount exceeds 100")


def define_counter(*steps, before_handler=None, after_signal=None):
    """Return a saga whose handler calls `steps` and then adds its value to the result."""

    @saga
    async def count() -> int:
        amounts = []

        async def add_amount(amount):
            for next_step in steps:
                await next_step()
            amounts.append(amount)
            return sum(amounts)

        if before_handler:
            await before_handler()
        add.set_handler(add_amount, validate_amount)
        ready.publish(None)
        await proceed.wait()
        if after_signal:
            await after_signal()
        return sum(amounts)

    return count


async def count_accepted_updates(backend, handle):
    field = "workflow_execution_update_accepted_event_attributes"
    return sum(event.HasField(field) for event in (await backend.fetch_history(handle.id)).events)


async def test_update_is_validated_and_handled_once_per_id(backend, ledger):
    handle = await backend.start_saga(define_counter(ledger.define_step("A")))
    with pytest.raises(Declined, match="negative"):
        await handle.execute_update(add, -1, id="first")
    with pytest.raises(Refused, match="amount exceeds 100"):
        await handle.execute_update(add, 101)
    with pytest.raises(Refused, match="update add: the value"):
        await handle.execute_update(Update[str, int]("add"), "many")
    with pytest.raises(Refused, match="no such update; its updates are: add"):
        await handle.execute_update(Update[int, int]("subtract"), 1)
    with pytest.raises(InvalidValue, match="update add: the value"):
        await handle.execute_update(add, "many")
    with pytest.raises(InvalidValue, match="id=''"):
        await handle.execute_update(add, 1, id="")
    calls = [handle.execute_update(add, 2, id="first") for _ in range(2)]
    assert await asyncio.gather(*calls) == [2, 2]
    assert await handle.execute_update(add, 3) == 5
    with pytest.raises(Conflict, match="id='first' was used with a different value"):
        await handle.execute_update(add, 4, id="first")
    await handle.send(proceed)
    assert await handle.result(timeout=60) == 5
    assert await handle.execute_update(add, 2, id="first") == 2
    with pytest.raises(Refused, match="is COMPLETED"):
        await handle.execute_update(add, 1)
    assert ledger.remaining_effects == ["A", "A"]
    if hasattr(backend, "fetch_history"):
        assert await count_accepted_updates(backend, handle) == 2


async def test_failed_handler_is_compensated_and_the_saga_continues(backend, ledger):
    steps = ledger.define_step("A"), ledger.define_step("B", before=[Declined("no stock")])
    handle = await backend.start_saga(define_counter(*steps))
    with pytest.raises(Declined, match="no stock"):
        await handle.execute_update(add, 1)
    assert ledger.applied_entries == ["A", "compensate A"]
    assert await handle.execute_update(add, 2) == 2
    assert ledger.remaining_effects == ["A", "B"]
    await handle.cancel()
    await wait_for_error(sagas.RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_update_waits_for_its_handler_and_is_then_validated(backend):
    handle = await backend.start_saga(define_counter(before_handler=proceed.wait))
    valid = asyncio.create_task(handle.execute_update(add, 1))
    invalid = asyncio.create_task(handle.execute_update(add, -1))
    with pytest.raises(TimeoutError, match="has not replied to update add"):
        await handle.execute_update(add, 0, timeout=0.3)
    await handle.send(proceed)
    assert await valid == 1
    with pytest.raises(Declined):
        await invalid


async def test_refusal_is_the_same_before_and_after_the_handler_is_set(temporal, ledger):
    counter = define_counter(ledger.define_step("A"), before_handler=proceed.wait)
    handle = await temporal.start_saga(counter)
    await wait_for_report(handle, lambda report: report.waiting_for)
    early = asyncio.create_task(handle.execute_update(add, 101, id="early"))
    await wait_until(lambda: count_accepted_updates(temporal, handle))
    await handle.send(proceed)
    late = handle.execute_update(add, 101)
    first, second = await asyncio.gather(early, late, return_exceptions=True)
    assert (type(first), str(first)) == (Refused, str(second))
    assert repr(first.__cause__) == repr(second.__cause__) and not ledger.log
    # A refused update does not consume its id, whether or not the history has it.
    assert await handle.execute_update(add, 1, id="early") == 1
    assert ledger.remaining_effects == ["A"]


async def test_update_before_the_first_workflow_task_is_handled(temporal):
    count = define_counter()
    handle = await temporal.start_saga(count, serve=False)
    valid = asyncio.create_task(handle.execute_update(add, 1))
    with pytest.raises(TimeoutError):
        await handle.execute_update(add, -1, timeout=0.2)
    await temporal.start_worker(count)
    assert await valid == 1
    assert await count_accepted_updates(temporal, handle) == 1


async def test_rollback_refuses_running_and_new_updates(backend, ledger):
    is_released = asyncio.Event()
    reserve = ledger.define_step("A", compensation=is_released.wait)
    handle = await backend.start_saga(define_counter(reserve, lambda: asyncio.sleep(3600)))
    running = asyncio.create_task(handle.execute_update(add, 1))
    await ledger.wait_for_entry("A")
    await handle.cancel()
    await ledger.wait_for_entry(">compensate A")
    with pytest.raises(Refused, match="rolling back"):
        await handle.execute_update(add, 1)
    is_released.set()
    with pytest.raises(Refused, match="rolled back before the handler returned"):
        await running
    await wait_for_error(sagas.RolledBack, handle)
    assert ledger.remaining_effects == []


async def test_update_that_is_refused_during_a_short_rollback_adds_no_command(
    temporal, ledger, monkeypatch
):
    monkeypatch.setattr("sagas.runtimes.temporal.delay_signal._SLOW_ATTEMPT_SECONDS", 600)
    monkeypatch.setattr("sagas.runtimes.temporal.workflow.short_rollback.MAX_DEFERRAL_SECONDS", 600)
    started, released = asyncio.Event(), asyncio.Event()

    async def delay_compensation():
        started.set()
        await released.wait()

    reserve = ledger.define_step("A", compensation=delay_compensation)

    @saga
    async def reject_order() -> None:
        add.set_handler(abs)
        await reserve()
        raise Declined

    handle = await temporal.start_saga(reject_order)
    await started.wait()
    with pytest.raises(Refused, match="rolling back"):
        await handle.execute_update(add, 1)
    released.set()
    await wait_for_error(sagas.RolledBack, handle)
    assert not ledger.effects


@pytest.mark.parametrize("after_signal", [None, pivot])
async def test_close_and_pivot_wait_for_a_running_handler(backend, ledger, after_signal):
    is_released = asyncio.Event()
    reserve = ledger.define_step("A", after=is_released.wait)
    reject = ledger.define_step("B", before=Declined())
    handle = await backend.start_saga(define_counter(reserve, reject, after_signal=after_signal))
    running = asyncio.create_task(handle.execute_update(add, 1))
    await ledger.wait_for_entry("A")
    await handle.send(proceed)
    await wait_for_report(handle, lambda report: not report.waiting_for)
    late = asyncio.create_task(handle.execute_update(add, 1))
    is_released.set()
    with pytest.raises(Declined):
        await running
    assert await handle.result(timeout=60) == 0
    with pytest.raises(Refused, match="is COMPLETED"):
        await late
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_update_without_a_handler_is_refused_at_the_close(backend):
    @saga
    async def skip_handler(has_handler: bool) -> None:
        if has_handler:
            add.set_handler(abs)
        await proceed.wait()

    handle = await backend.start_saga(skip_handler, False)
    waiting = asyncio.create_task(handle.execute_update(add, 1))
    if hasattr(backend, "fetch_history"):
        await wait_until(lambda: count_accepted_updates(backend, handle))
    await handle.send(proceed)
    with pytest.raises(Refused, match="is COMPLETED"):
        await waiting


async def test_updates_are_handled_once_across_continue_as_new(backend, ledger):
    apply_effect = ledger.define_step("A")

    @saga
    async def count(amounts: list[int]) -> int:
        has_changed = asyncio.Event()

        async def add_amount(amount):
            has_changed.set()
            await apply_effect()
            amounts.append(amount)
            return amount

        if len(amounts) == 4:
            await proceed.wait()
            return sum(amounts)
        add.set_handler(add_amount)
        await has_changed.wait()
        return await sagas.continue_as_new(amounts)

    handle = await backend.start_saga(count, [])
    assert await handle.execute_update(add, 0, id="0") == 0
    calls = [handle.execute_update(add, number, id=str(number)) for number in range(4)]
    assert await asyncio.gather(*calls) == list(range(4))
    await handle.send(proceed)
    assert await handle.result(timeout=60) == sum(range(4))
    assert await handle.execute_update(add, 0, id="0") == 0
    assert ledger.remaining_effects == ["A"] * 4


async def test_stuck_handler_raises_and_its_reply_is_available_after_a_repair(backend, ledger):
    hold = ledger.define_step("A", before=[OSError()], retry=ONE_ATTEMPT, on_doubt="hold")
    handle = await backend.start_saga(define_counter(hold))
    with pytest.raises(Stuck):
        await handle.execute_update(add, 1, id="first")
    await handle.retry()
    assert await handle.execute_update(add, 1, id="first") == 1
    assert ledger.remaining_effects == ["A"]


async def test_defect_after_the_pivot_blocks_a_handler_with_side_effects(backend, ledger):
    backend.replay_on_exit = False
    count = define_counter(ledger.define_step("A"), lambda: 1 / 0, before_handler=pivot)
    handle = await backend.start_saga(count)
    with pytest.raises(Stuck, match="ZeroDivisionError"):
        await handle.execute_update(add, 1)


async def test_waiting_updates_leave_capacity_for_a_repair(temporal, ledger):
    hold = ledger.define_step("A", before=[OSError()], retry=ONE_ATTEMPT, on_doubt="hold")
    handle = await temporal.start_saga(define_counter(before_handler=hold))
    await wait_for_report(handle, "STUCK")
    calls = [handle.execute_update(add, 1, id=str(number)) for number in range(10)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {Stuck}
    await handle.retry()
    await handle.wait_for_event(ready)
    for number in range(10):
        await handle.execute_update(add, 1, id=str(number))
    assert await handle.execute_update(add, 0) == 10


async def test_handler_survives_a_worker_restart(temporal, ledger):
    resume = Signal[None]("resume")
    count = define_counter(ledger.define_step("A"), resume.wait, ledger.define_step("B"))
    handle = await temporal.start_saga(count)
    running = asyncio.create_task(handle.execute_update(add, 1))
    await wait_for_report(handle, lambda report: "resume" in report.waiting_for)
    await temporal.start_worker(count)
    await handle.send(resume)
    assert await running == 1
    assert ledger.applied_entries == ["A", "B"]


async def test_terminated_handler_raises_failed(temporal, ledger):
    count = define_counter(ledger.define_step("A"), lambda: asyncio.sleep(3600))
    handle = await temporal.start_saga(count)
    running = asyncio.create_task(handle.execute_update(add, 1))
    await ledger.wait_for_entry("A")
    await temporal.client.get_workflow_handle(handle.id).terminate()
    with pytest.raises(sagas.Failed, match="INTERRUPTED"):
        await running
    with pytest.raises(Refused, match="INTERRUPTED"):
        await handle.execute_update(add, 1)


async def test_resumed_saga_keeps_its_events_and_handles_updates(temporal, ledger):
    handle = await temporal.start_saga(define_counter(ledger.define_step("A")))
    assert await handle.execute_update(add, 1, id="first") == 1
    await temporal.client.get_workflow_handle(handle.id).terminate()
    await handle.resume()
    await handle.wait_for_event(ready, timeout=60)
    assert await handle.execute_update(add, 1, id="first") == 1
    assert await handle.execute_update(add, 2) == 3
    assert ledger.remaining_effects == ["A", "A"]


async def test_concurrent_handlers_run_local_steps(backend, ledger):
    count = define_counter(*ledger.define_steps("AB", local=True))
    handle = await backend.start_saga(count)
    assert await asyncio.gather(*(handle.execute_update(add, 0) for _ in range(3))) == [0] * 3
    await handle.send(proceed)
    await handle.result(timeout=60)
    assert ledger.remaining_effects == list("AAABBB")
