"""Repairs of a step or a compensation that is still retrying."""

import asyncio
from contextlib import suppress

import pytest

from sagas import Failed, Refused, Retry, RolledBack, Status, StepFailed, pivot, saga, step
from sagas.client.process_handle import ProcessHandle
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import Declined, define_sequence

# Both backoffs outlast a test. Temporal waits out the first, and the engine the second.
SERVER_BACKOFF, ENGINE_BACKOFF = Retry(base=150, cap=150), Retry(base=900, cap=900)


async def list_retrying_calls(handle):
    if isinstance(handle, ProcessHandle):
        await handle.report()
        return handle.runtime.execution.list_retrying_calls()
    return (await handle.fetch_snapshot()).retrying_calls


async def start_retrying_saga(backend, definition):
    handle = await backend.start_saga(definition)
    await wait_until(lambda: list_retrying_calls(handle))
    return handle


async def is_repair_waiting(backend, handle):
    if isinstance(handle, ProcessHandle):
        return handle.runtime.execution._incidents._active_calls.pending_repairs
    events = (await backend.fetch_history(handle.id)).events
    return any(
        event.HasField("activity_task_cancel_requested_event_attributes") for event in events
    )


def define_pivot_saga(ledger, retry, **charge_options):
    reserve = ledger.define_step("reserve")
    charge = ledger.define_step("charge", compensation=False, **charge_options)

    @saga(roll_forward=retry)
    async def pay_order() -> str:
        await reserve()
        return await pivot(charge())

    return pay_order


@pytest.mark.parametrize("retry", [SERVER_BACKOFF, ENGINE_BACKOFF], ids=["server", "engine"])
async def test_retry_ends_backoff_of_step_and_keeps_its_key(backend, ledger, retry):
    definition = define_pivot_saga(ledger, retry, before=[ConnectionError("down")])
    handle = await start_retrying_saga(backend, definition)

    await handle.retry(reason="the bank is back")

    assert await handle.result(timeout=90) == "charge result"
    assert len(set(ledger.get_keys("charge"))) == 1
    assert [context.attempt for context in ledger.contexts if context.step == "charge"] == [1, 2]
    (repair,) = (await handle.report()).repairs
    assert (repair.action, repair.name, repair.reason) == ("retry", "charge", "the bank is back")
    assert repair.by


async def test_rejection_after_retry_has_unknown_outcome(backend, ledger):
    charge = ledger.define_step(
        "charge", after=[ConnectionError("lost")], before=[None, Declined()], retry=SERVER_BACKOFF
    )
    handle = await start_retrying_saga(backend, define_sequence(charge))

    await handle.retry()

    await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == []


@pytest.mark.parametrize("retry", [SERVER_BACKOFF, ENGINE_BACKOFF], ids=["server", "engine"])
async def test_only_one_of_two_concurrent_resolves_is_applied(backend, ledger, retry):
    definition = define_pivot_saga(ledger, retry, before=ConnectionError("down"))
    handle = await start_retrying_saga(backend, definition)
    with pytest.raises(Refused, match="charge"):
        await handle.resolve(7)

    errors = await asyncio.gather(handle.resolve("a"), handle.resolve("b"), return_exceptions=True)

    assert {type(error) for error in errors} == {type(None), Refused}
    assert await handle.result(timeout=90) == "ab"[errors.index(None)]
    assert len((await handle.report()).repairs) == ledger.log.count(">charge") == 1


async def test_reject_of_retrying_pivot_step_rolls_back(backend, ledger):
    definition = define_pivot_saga(ledger, SERVER_BACKOFF, before=ConnectionError("down"))
    handle = await start_retrying_saga(backend, definition)

    await handle.reject(reason="the bank has no such charge")

    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["reserve", "compensate reserve"]


@pytest.mark.parametrize("action", ["retry", "resolve", "abandon"])
async def test_retrying_compensation_is_repaired(backend, ledger, action):
    reserve = ledger.define_step(
        "reserve",
        compensation=[ConnectionError("down")],
        compensation_options={"retry": SERVER_BACKOFF},
    )
    charge = ledger.define_step("charge", before=Declined())
    handle = await backend.start_saga(define_sequence(reserve, charge))
    await wait_for_report(handle, Status.COMPENSATING)
    await wait_until(lambda: list_retrying_calls(handle))
    with pytest.raises(Refused, match="reject does not apply to compensate reserve"):
        await handle.reject()

    await getattr(handle, action)()

    error = await wait_for_error(Failed if action == "abandon" else RolledBack, handle)
    assert ledger.remaining_effects == ([] if action == "retry" else ["reserve"])
    assert bool(error.report.owed) == (action == "abandon")


async def test_abandon_stops_undo_with_function_that_catches_failures(backend, ledger):
    release = ledger.define_step("release", before=ConnectionError("down"), compensation=False)

    @step
    async def reserve() -> None: ...

    @reserve.undo_with
    async def release_twice(result: None) -> None:
        for _ in range(2):
            with suppress(StepFailed):
                await release()

    @saga(compensation_retry=SERVER_BACKOFF)
    async def reserve_and_fail() -> None:
        await reserve()
        raise Declined

    handle = await start_retrying_saga(backend, reserve_and_fail)

    await handle.abandon()

    assert (await wait_for_error(Failed, handle)).report.status is Status.COMPENSATION_FAILED
    assert ledger.log == [">release"]


@pytest.mark.parametrize("succeeds", [True, False])
async def test_repair_waits_for_running_attempt(backend, ledger, succeeds):
    released = asyncio.Event()

    async def finish_when_released():
        await released.wait()
        if not succeeds:
            raise ConnectionError("still down")

    faults = [ConnectionError("down"), finish_when_released]
    definition = define_pivot_saga(ledger, Retry(base=0.01), before=faults, timeout=120)
    handle = await start_retrying_saga(backend, definition)
    await ledger.wait_for_entry(">charge", times=2)

    repair = asyncio.create_task(handle.reject())
    await wait_until(lambda: is_repair_waiting(backend, handle))
    assert ledger.applied_entries == ["reserve"] and not repair.done()
    released.set()

    if succeeds:
        with pytest.raises(Refused, match="its running attempt succeeded"):
            await repair
        assert await handle.result(timeout=90) == "charge result"
        assert not (await handle.report()).repairs
    else:
        await repair
        await wait_for_error(RolledBack, handle)
    assert ledger.remaining_effects == (["charge", "reserve"] if succeeds else [])


async def test_reject_is_refused_if_it_cancelled_running_attempt(temporal, ledger):
    faults = [ConnectionError("down"), asyncio.Event().wait]
    charge = ledger.define_step("charge", after=faults, timeout=120)
    handle = await start_retrying_saga(temporal, define_sequence(charge))
    await ledger.wait_for_entry("charge", times=2)

    with pytest.raises(Refused, match="may have taken effect"):
        await handle.reject()

    assert await handle.result(timeout=90) == ["charge result"]


async def test_first_attempt_cannot_be_repaired(backend, ledger):
    charge = ledger.define_step("charge", before=asyncio.Event().wait, timeout=120)
    handle = await backend.start_saga(define_sequence(charge))
    await ledger.wait_for_entry(">charge")

    with pytest.raises(Refused, match="or a call that is retrying"):
        await handle.resolve("done")
