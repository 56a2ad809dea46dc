"""Locks in `Harness`, `run_in_process` and `sagas graph`."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest

from sagas import Conflict, InvalidValue, RolledBack, Status, Stuck, acquire_lock, saga, savepoint
from sagas.testing import Harness
from tests.rules.test_locks import define_holder, finish_saga, wait_until_queued
from tests.support.backends import wait_for_error
from tests.support.ledger import ONE_ATTEMPT, Declined


async def test_waiter_passes_its_deadline(harness, ledger):
    hold_lock = define_holder("key", ledger.define_step("A"))
    holder = await harness.start(hold_lock)
    expiring = await harness.start(hold_lock.options(deadline=3600))
    last = await harness.start(hold_lock)
    assert (await wait_for_error(RolledBack, expiring)).report.status is Status.EXPIRED
    await wait_until_queued(last, holder)
    async with Harness() as other:
        await finish_saga(await other.start(hold_lock))
    await finish_saga(holder)
    await finish_saga(last)


async def test_deadlock_that_forms_when_a_parent_retains_a_lock_is_reported(harness):
    @saga
    async def hold_keys(first: str, second: str, delay: float) -> None:
        await acquire_lock(first)
        await asyncio.sleep(delay)
        await acquire_lock(second)

    @saga
    async def run_parent() -> None:
        await asyncio.gather(
            hold_keys.run_child("first", "a", "a", 10), hold_keys.run_child("second", "c", "b", 1)
        )

    other = await harness.start(hold_keys, "b", "a", 2)
    parent = await harness.start(run_parent)
    assert isinstance((await wait_for_error(RolledBack, other)).__cause__, Conflict)
    await parent.result()


async def test_concurrent_calls_for_one_key_have_their_own_timeouts(harness, ledger):
    @saga
    async def request_twice() -> list[str]:
        calls = acquire_lock("key"), acquire_lock("key", timeout=1)
        return [type(r).__name__ for r in await asyncio.gather(*calls, return_exceptions=True)]

    holder = await harness.start(define_holder("key", ledger.define_step("A")))
    waiter = await harness.start(request_twice)
    await harness.advance(2)
    await finish_saga(holder)
    assert await waiter.result() == ["NoneType", "TimeoutError"]


@pytest.mark.parametrize(("key", "timeout"), [("", None), (7, None), ("key", -1)])
async def test_invalid_argument_is_refused(harness, key, timeout):
    @saga
    async def request_lock() -> None:
        await acquire_lock(key, timeout)

    error = await wait_for_error(RolledBack, await harness.start(request_lock))
    assert isinstance(error.__cause__, InvalidValue)


async def test_run_in_process_calls_in_several_threads_never_overlap(ledger):
    first, second = ledger.define_steps("AB", after=lambda: asyncio.sleep(0.001))

    @saga
    async def use_lock() -> None:
        await acquire_lock("threads")
        await first()
        await second()

    async def run_sagas():
        await asyncio.gather(*(use_lock.run_in_process() for _ in range(5)))

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, run_sagas()) for _ in range(3)))
    assert ledger.applied_entries == [*"AB"] * 15


async def test_run_in_process_releases_the_lock_of_a_stuck_saga(ledger):
    failing = ledger.define_step(
        "A", compensation=OSError("down"), compensation_options={"retry": ONE_ATTEMPT}
    )

    @saga
    async def become_stuck() -> None:
        await acquire_lock("stuck", timeout=0)
        await failing()
        raise Declined

    for _ in range(2):
        with pytest.raises(Stuck):
            await become_stuck.run_in_process()


async def test_savepoint_that_rolls_back_cancels_its_wait(harness, ledger):
    rejected = ledger.define_step("B", before=Declined())

    @saga
    async def skip_block() -> None:
        with suppress(Declined):
            async with savepoint():
                await asyncio.gather(acquire_lock("key"), rejected())

    await harness.start(define_holder("key", ledger.define_step("A")))
    await (handle := await harness.start(skip_block)).result()
    assert (await handle.report()).locks[0].state == "WITHDRAWN"


def test_graph_shows_a_lock_that_is_an_attribute_of_the_package(tmp_path):
    (tmp_path / "locking.py").write_text(
        "import sagas\n@sagas.saga\nasync def lock() -> None:\n    await sagas.acquire_lock('a')\n"
    )
    command = [sys.executable, "-m", "sagas.cli", "graph", "locking"]
    assert "acquire lock 'a'" in subprocess.check_output(command, cwd=tmp_path, encoding="utf-8")
