"""Locks, on both runtimes."""

import asyncio
import uuid
from contextlib import suppress

import pytest

import sagas
from sagas import Conflict, RolledBack, Status, Stuck, acquire_lock, saga
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import ONE_ATTEMPT, Declined

proceed = sagas.Signal[bool]("proceed")


@pytest.fixture
def key():
    return f"account/'\0é\n{uuid.uuid4()}"


def define_holder(key, first, **options):
    """Return a saga that applies `first` under the lock. `proceed` decides whether it completes."""

    @saga(**options)
    async def hold_lock(timeout: float | None = None) -> None:
        await acquire_lock(key, timeout)
        await first()
        if not await proceed.wait():
            raise Declined

    return hold_lock


async def wait_until_holding(handle):
    return await wait_for_report(handle, lambda report: report.waiting_for)


async def wait_until_queued(handle, holder):
    return await wait_for_report(
        handle, lambda report: [lock.holder for lock in report.awaited_locks] == [holder.id]
    )


async def start_holder(backend, definition, *args):
    await wait_until_holding(handle := await backend.start_saga(definition, *args))
    return handle


async def start_waiter(backend, definition, holder, *args):
    await wait_until_queued(handle := await backend.start_saga(definition, *args), holder)
    return handle


async def finish_saga(handle):
    await handle.send(proceed, True)
    await handle.result()


async def test_waiters_acquire_in_order_after_the_last_compensation(backend, ledger, key):
    hold_lock = define_holder(key, ledger.define_step("A"))
    first = await start_holder(backend, hold_lock)
    second = await start_waiter(backend, hold_lock, first)
    third = await start_waiter(backend, hold_lock, first)
    await first.send(proceed, False)
    await wait_until_holding(second)
    await wait_until_queued(third, second)
    assert ledger.applied_entries == ["A", "compensate A", "A"]
    await finish_saga(second)
    await finish_saga(third)
    assert [(lock.key, lock.state) for lock in (await third.report()).locks] == [(key, "RELEASED")]


async def test_waiter_that_times_out_or_is_cancelled_leaves_the_queue(backend, ledger, key):
    hold_lock = define_holder(key, ledger.define_step("A"))
    holder = await start_holder(backend, hold_lock)
    for timeout in (0, 0.2):
        error = await backend.run_expecting_error(RolledBack, hold_lock, timeout)
        assert isinstance(error.__cause__, TimeoutError) and holder.id in error.report.cause
    cancelled = await start_waiter(backend, hold_lock, holder)
    last = await start_waiter(backend, hold_lock, holder)
    await cancelled.cancel()
    assert (await wait_for_error(RolledBack, cancelled)).report.locks[0].state == "WITHDRAWN"
    await finish_saga(holder)
    await finish_saga(last)
    assert ledger.applied_entries == ["A", "A"]


async def test_abandoned_holder_keeps_the_lock_until_it_is_acknowledged(backend, ledger, key):
    failing = ledger.define_step(
        "A", compensation=OSError("down"), compensation_options={"retry": ONE_ATTEMPT}
    )
    hold_lock = define_holder(key, failing)
    holder = await start_holder(backend, hold_lock)
    await holder.send(proceed, False)
    await wait_for_error(Stuck, holder)
    await holder.abandon(reason="test")
    await wait_for_report(holder, Status.COMPENSATION_FAILED)
    waiter = await start_waiter(backend, hold_lock, holder)
    await holder.acknowledge(reason="corrected")
    await finish_saga(waiter)


async def test_deadlock_fails_the_latest_request(backend, ledger, key):
    apply = ledger.define_step("A")

    @saga
    async def hold_both(first: str, second: str) -> None:
        await acquire_lock(key + first)
        await apply()
        await proceed.wait()
        await acquire_lock(key + second)

    earlier = await start_holder(backend, hold_both, "a", "b")
    later = await start_holder(backend, hold_both, "b", "a")
    await earlier.send(proceed, True)
    await wait_until_queued(earlier, later)
    await later.send(proceed, True)
    error = await wait_for_error(RolledBack, later)
    assert isinstance(error.__cause__, Conflict) and earlier.id in error.report.cause
    await earlier.result()
    assert ledger.applied_entries == ["A", "A", "compensate A"]


async def test_children_share_the_lock_of_their_parent(backend, ledger, key):
    child, prefix = define_holder(key, ledger.define_step("A")), str(uuid.uuid4())

    @saga
    async def run_parent() -> None:
        await asyncio.gather(acquire_lock(key), acquire_lock(key))
        await acquire_lock(key, timeout=0)
        await asyncio.gather(*(child.run_child(prefix + name) for name in "ab"))

    parent = await backend.start_saga(run_parent)
    await ledger.wait_for_entry("A", times=2)
    for name in "ab":
        await backend.get_handle(child, prefix + name).send(proceed, True)
    await parent.result()


async def test_parent_retains_the_lock_of_children_that_take_turns(backend, ledger, key):
    first, second = ledger.define_steps("AB")
    hold_lock, prefix = define_holder(key, ledger.define_step("C")), str(uuid.uuid4())

    @saga
    async def run_child() -> None:
        await acquire_lock(key)
        await first()
        await second()

    @saga
    async def run_parent() -> None:
        await asyncio.gather(*(run_child.run_child(prefix + name) for name in "ab"))
        await proceed.wait()
        raise Declined

    await backend.serve(run_parent, hold_lock)
    parent = await start_holder(backend, run_parent)
    waiter = await start_waiter(backend, hold_lock, parent)
    await parent.send(proceed, True)
    await finish_saga(waiter)
    compensations = ["compensate B", "compensate A"] * 2
    assert ledger.applied_entries == [*"ABAB", *compensations, "C"]


async def test_lock_carries_over_continue_as_new(backend, ledger, key):
    apply = ledger.define_step("A")

    @saga
    async def run_twice(is_first_run: bool) -> None:
        if is_first_run:
            await acquire_lock(key)
            await apply()
            await sagas.continue_as_new(False)
        await proceed.wait()

    holder = await start_holder(backend, run_twice, True)
    waiter = await start_waiter(backend, run_twice, holder, True)
    assert (await holder.report()).locks[0].state == "HELD"
    await finish_saga(holder)
    await finish_saga(waiter)


async def test_compensation_of_completed_saga_waits_for_the_new_holder(backend, ledger, key):
    hold_lock = define_holder(key, ledger.define_step("A"))
    await finish_saga(completed := await start_holder(backend, hold_lock))
    holder = await start_holder(backend, hold_lock)
    await completed.compensate(reason="refund", wait=False)
    await wait_until_queued(completed, holder)
    assert ledger.applied_entries == ["A", "A"]
    await finish_saga(holder)
    await wait_for_report(completed, Status.COMPENSATED)
    await finish_saga(await backend.start_saga(hold_lock))


@pytest.mark.parametrize("is_committed", [True, False])
async def test_lock_of_independent_transaction_ends_with_the_block(
    backend, ledger, key, is_committed
):
    apply = ledger.define_step("A")
    hold_lock = define_holder(key, ledger.define_step("B"))

    @saga
    async def bill_period() -> None:
        await acquire_lock(f"outer {key}")
        with suppress(Declined):
            async with sagas.transaction(independent=True):
                await acquire_lock(f"outer {key}")
                await acquire_lock(key)
                await apply()
                if not await proceed.wait():
                    raise Declined
        await proceed.wait()

    await backend.serve(bill_period, hold_lock)
    holder = await start_holder(backend, bill_period)
    waiter = await start_waiter(backend, hold_lock, holder)
    await holder.send(proceed, is_committed)
    await finish_saga(waiter)
    assert ledger.applied_entries == ["A", *["compensate A"] * (not is_committed), "B"]
    await wait_for_report(
        holder, lambda report: [lock.state for lock in report.locks] == ["HELD", "RELEASED"]
    )
    await finish_saga(holder)
