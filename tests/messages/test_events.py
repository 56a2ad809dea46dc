"""`Event.publish` and `Handle.wait_for_event`."""

import asyncio
from decimal import Decimal

import pytest
from pydantic import BaseModel

import sagas
from sagas import Event, InvalidValue, Refused, RolledBack, Signal, Stuck, UsageError, saga
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import ONE_ATTEMPT, Declined


class Authorization(BaseModel):
    code: str
    amount: Decimal


authorized = Event[Authorization]("authorized")
progress = Event[int]("progress")
proceed = Signal[None]("proceed")
AUTHORIZATION = Authorization(code="secret-code", amount=Decimal("9.50"))


@pytest.mark.parametrize("local", [False, True])
async def test_event_is_returned_while_the_next_step_runs(backend, ledger, local):
    is_released = asyncio.Event()
    authorize, ship = ledger.define_step("A"), ledger.define_step("B", before=is_released.wait)

    @saga(local=local)
    async def checkout() -> None:
        await authorize()
        authorized.publish(AUTHORIZATION)
        await ship()

    handle = await backend.start_saga(checkout)
    assert await handle.wait_for_event(authorized, timeout=60) == AUTHORIZATION
    assert ledger.remaining_effects == ["A"]
    events = (await handle.report()).events
    assert events == {"authorized": {"code": "secret-code", "amount": "9.50"}}
    is_released.set()
    await handle.result(timeout=60)
    assert await handle.wait_for_event(authorized) == AUTHORIZATION


async def test_latest_value_is_returned_and_a_missing_one_is_refused(backend, ledger):
    apply_effect = ledger.define_step("A")

    @saga
    async def count() -> None:
        await proceed.wait()
        for number in (2, 1, 0):
            await apply_effect()
            progress.publish(number)

    handle = await backend.start_saga(count)
    with pytest.raises(TimeoutError, match="has not published event progress within"):
        await handle.wait_for_event(progress, timeout=0.05)
    await handle.send(proceed)
    await handle.result(timeout=60)
    assert await handle.wait_for_event(progress) == 0
    with pytest.raises(Refused, match="completed without publishing event authorized"):
        await handle.wait_for_event(authorized)
    with pytest.raises(InvalidValue, match="event progress"):
        await handle.wait_for_event(Event[list[str]]("progress"))
    with pytest.raises(InvalidValue, match="event='progress' must be an Event"):
        await handle.wait_for_event("progress")


async def test_value_is_not_returned_during_or_after_a_rollback(backend, ledger):
    is_released = asyncio.Event()
    authorize = ledger.define_step("A", compensation=is_released.wait)

    @saga
    async def checkout() -> None:
        await authorize()
        progress.publish(1)
        raise Declined

    handle = await backend.start_saga(checkout)
    waiter = asyncio.create_task(handle.wait_for_event(progress))
    await ledger.wait_for_entry(">compensate A")
    with pytest.raises(TimeoutError):
        await handle.wait_for_event(progress, timeout=0.2)
    is_released.set()
    with pytest.raises(RolledBack) as exc_info:
        await waiter
    assert isinstance(exc_info.value.__cause__, Declined)
    with pytest.raises(RolledBack):
        await handle.wait_for_event(progress)


async def test_stuck_saga_raises_until_it_is_repaired(backend, ledger):
    hold = ledger.define_step("A", before=[OSError()], retry=ONE_ATTEMPT, on_doubt="hold")

    @saga
    async def checkout() -> None:
        progress.publish(1)
        await hold()
        await proceed.wait()

    handle = await backend.start_saga(checkout)
    with pytest.raises(Stuck):
        await handle.wait_for_event(authorized, timeout=60)
    with pytest.raises(Stuck):
        await handle.wait_for_event(progress, timeout=60)
    await handle.retry()
    assert await handle.wait_for_event(progress, timeout=60) == 1


async def test_blocked_saga_raises(temporal, monkeypatch):
    monkeypatch.setattr("sagas.client.event_waiter._BLOCKED_TIMEOUT", 0.1)
    temporal.replay_on_exit = False

    @saga
    async def checkout() -> None:
        await sagas.pivot()
        progress.publish(1)
        raise KeyError

    handle = await temporal.start_saga(checkout)
    with pytest.raises(Stuck, match="BLOCKED"):
        await handle.wait_for_event(progress, timeout=60)


async def test_events_and_waiters_follow_continue_as_new(backend):
    @saga
    async def count(run_number: int) -> None:
        if run_number == 0:
            progress.publish(7)
        elif run_number == 2:
            authorized.publish(AUTHORIZATION)
        await proceed.wait()
        if run_number < 2:
            await sagas.continue_as_new(run_number + 1)

    handle = await backend.start_saga(count, 0)
    waiter = asyncio.create_task(handle.wait_for_event(authorized, timeout=60))
    for _ in range(2):
        await handle.send(proceed)
    assert await waiter == AUTHORIZATION
    assert await handle.wait_for_event(progress) == 7
    await handle.send(proceed)
    await handle.result(timeout=60)
    assert list((await handle.report()).events) == ["progress", "authorized"]


async def test_invalid_or_large_value_is_refused_in_the_saga(backend):
    @saga
    async def publish_all() -> list[str]:
        messages = []
        values = [("a", None), ("a", "x" * 40_000), *((name, "é" * 15_000) for name in "abcde")]
        for name, value in values:
            try:
                Event[str](name).publish(value)
            except InvalidValue as error:
                messages.append(str(error))
        return messages

    handle = await backend.start_saga(publish_all)
    invalid, large, total = await handle.result(timeout=60)
    assert "event a: the value" in invalid
    assert "event a is too large" in large
    assert "the total of event e" in total
    assert list((await handle.report()).events) == list("abcd")
    with pytest.raises(UsageError, match=r"Event.publish\(\) works only in"):
        progress.publish(1)


async def test_value_needs_no_worker_and_leaves_the_memo(temporal):
    @saga
    async def checkout() -> None:
        authorized.publish(AUTHORIZATION)
        await proceed.wait()

    handle = await temporal.start_saga(checkout)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.stop_worker()
    assert await handle.wait_for_event(authorized) == AUTHORIZATION
    workflow = temporal.client.get_workflow_handle(handle.id)
    assert b"secret-code" not in (await workflow.describe()).raw_description.SerializeToString()
    await workflow.terminate()
    await wait_for_error(sagas.Failed, handle)
    with pytest.raises(sagas.Failed, match="INTERRUPTED"):
        await handle.wait_for_event(authorized)
    with pytest.raises(sagas.NotFound):
        await sagas.attach(temporal.client, "no-such-saga").wait_for_event(authorized)


async def test_latest_value_is_read_from_the_last_history_page(temporal, ledger, monkeypatch):
    monkeypatch.setattr("sagas.client.event_waiter._PAGE_SIZE", 3)
    apply_effect = ledger.define_step("A")

    @saga
    async def count() -> None:
        for number in range(4):
            progress.publish(number)
            await apply_effect()
        await proceed.wait()

    handle = await temporal.start_saga(count)
    await wait_for_report(handle, lambda report: report.waiting_for)
    assert await handle.wait_for_event(progress, timeout=60) == 3


async def test_signal_waits_for_its_saga_to_start(temporal, queue):
    @saga
    async def await_payment() -> None:
        await proceed.wait()

    handle = sagas.attach(temporal.client, queue)
    webhook = asyncio.create_task(handle.send(proceed, wait_for_start=60))
    with pytest.raises(sagas.NotFound, match=r"was not started within 0.1 s"):
        await handle.send(proceed, wait_for_start=0.1)
    with pytest.raises(InvalidValue, match="wait_for_start"):
        await handle.send(proceed, wait_for_start=-1)
    await temporal.start_saga(await_payment, id=queue)
    await webhook
    await handle.result(timeout=60)
