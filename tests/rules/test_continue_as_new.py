"""`sagas.continue_as_new`, on both runtimes."""

import asyncio

import pytest

import sagas
from sagas import RolledBack, Status, Stuck, pivot, saga, savepoint
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import ONE_ATTEMPT, Declined

amount = sagas.Signal[int]("amount")


@pytest.fixture(params=["inline", "pages", "nested pages"])
def stack_limit(request, monkeypatch):
    """Makes a few small entries exceed the limit of what one run passes to the next."""
    limit = {"inline": 64_000, "pages": 2_500, "nested pages": 700}[request.param]
    monkeypatch.setattr("sagas.engine.limits.MAX_CARRIED_STACK_BYTES", limit)


def define_repetition(apply_effect, last_step, steps_per_run=3, **options):
    @saga(**options)
    async def repeat_steps(run_count: int) -> str:
        for index in range(steps_per_run):
            await apply_effect(index)
        if run_count > 1:
            await sagas.continue_as_new(run_count - 1)
        return await last_step()

    return repeat_steps


async def test_rollback_compensates_all_runs_in_reverse_order(backend, ledger, stack_limit):
    repetition = define_repetition(
        ledger.define_step("A"), ledger.define_step("B", before=Declined())
    )
    error = await backend.run_expecting_error(RolledBack, repetition, 5)
    keys = ledger.get_keys("A")
    assert len(set(keys)) == 15 and ledger.get_keys("compensate A") == keys[::-1]
    assert error.report.status is Status.COMPENSATED and not error.report.owed
    assert error.report.steps[-1].call == 16 and ledger.compensation_results == {"A": "A result"}


async def test_stuck_compensation_of_earlier_run_is_repaired_through_saga(
    backend, ledger, stack_limit
):
    flaky = ledger.define_step(
        "A", compensation=[*[None] * 11, OSError()], compensation_options={"retry": ONE_ATTEMPT}
    )
    handle = await backend.start_saga(
        define_repetition(flaky, ledger.define_step("B", before=Declined())), 4
    )
    await wait_for_error(Stuck, handle)
    assert ledger.remaining_effects == ["A"]
    await handle.retry()
    await wait_for_error(RolledBack, handle)
    assert not ledger.effects


async def test_completed_chain_is_compensated_whole(backend, ledger, stack_limit):
    handle = await backend.start_saga(define_repetition(*ledger.define_steps("AB")), 4)
    assert await handle.result() == "B result" and len(ledger.effects) == 13
    assert (await handle.compensate()).status is Status.COMPENSATED and not ledger.effects


async def test_pivot_state_carries_over(backend, ledger):
    first, final = ledger.define_step("A"), ledger.define_step("B", compensation=False)

    @saga
    async def run_twice(is_first: bool) -> None:
        if is_first:
            await first()
            await pivot()
            await sagas.continue_as_new(False)
        await amount.wait()
        await final()

    handle = await backend.start_saga(run_twice, True)
    assert (await wait_for_report(handle, lambda report: report.waiting_for)).pivoted
    assert not await handle.cancel()
    await handle.send(amount, 1)
    await handle.result()
    assert ledger.applied_entries == ["A", "B"]


async def test_deadline_counts_from_first_run(backend, ledger):
    apply_effect = ledger.define_step("A")

    @saga(deadline=1.5)
    async def repeat_forever() -> None:
        await apply_effect()
        await asyncio.sleep(0.2)
        await sagas.continue_as_new()

    error = await backend.run_expecting_error(RolledBack, repeat_forever)
    assert error.report.status is Status.EXPIRED and not ledger.effects


async def test_cancel_is_not_lost_between_runs(backend, ledger, stack_limit):
    handle = await backend.start_saga(define_repetition(*ledger.define_steps("AB"), 1), 10**6)
    await ledger.wait_for_entry("A", times=4)
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert not ledger.effects


async def test_buffered_signals_carry_over(backend):
    @saga
    async def collect_amounts(amounts: list[int]) -> list[int]:
        amounts = [*amounts, await amount.wait()]
        if len(amounts) < 6:
            await sagas.continue_as_new(amounts)
        return amounts

    handle = await backend.start_saga(collect_amounts, [])
    for value in range(6):
        await handle.send(amount, value)
    assert await handle.result() == list(range(6))


async def test_saga_compensation_receives_arguments_of_first_run(backend, ledger):
    repetition = define_repetition(*ledger.define_steps("AB"), 1)
    refund = ledger.define_step("refund", compensation=False)

    @repetition.compensation
    async def refund_all(result: str, run_count: int) -> None:
        assert (result, run_count) == ("B result", 3)
        await refund()

    handle = await backend.start_saga(repetition, 3)
    await handle.result()
    await handle.compensate()
    assert ledger.applied_entries == [*"AAAB", "refund"]


async def test_continue_as_new_in_savepoint_is_refused(backend, ledger):
    apply_effect = ledger.define_step("A")

    @saga
    async def continue_in_savepoint() -> None:
        async with savepoint():
            await apply_effect()
            await sagas.continue_as_new()

    error = await backend.run_expecting_error(RolledBack, continue_in_savepoint)
    assert "move it out of the savepoint" in str(error) and not ledger.effects


async def test_should_continue_as_new_counts_calls_of_current_run(backend, ledger, monkeypatch):
    monkeypatch.setattr("sagas.engine.execution.SUGGESTED_STEPS_PER_RUN", 3)
    apply_effect = ledger.define_step("A")

    @saga
    async def count_runs(remaining: int, run_count: int) -> int:
        for index in range(remaining):
            if sagas.should_continue_as_new():
                await sagas.continue_as_new(remaining - index, run_count + 1)
            await apply_effect()
        return run_count

    assert await backend.run_saga(count_runs, 8, 1) == 3 and len(ledger.effects) == 8
