"""`transaction(independent=True)` in a saga, on both runtimes."""

import asyncio
from contextlib import suppress

import pytest

import sagas
from sagas import Failed, Refused, RolledBack, SagaError, Status, Stuck, pivot, saga, transaction
from sagas.testing import Harness, explore
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import Declined

proceed = sagas.Signal[None]("proceed")
add_item = sagas.Update[int, str]("add_item")


async def wait_for_signal_wait(handle):
    return await wait_for_report(handle, lambda report: report.waiting_for)


@pytest.mark.parametrize("is_pivoted", [False, True])
async def test_decline_compensates_only_its_month(backend, ledger, is_pivoted):
    reserve = ledger.define_step("A", confirmation=True)
    charge = ledger.define_step("B", before=[None, Declined()], compensation=False)

    @saga
    async def bill_months(month: int, declined: list[int]) -> list[int]:
        if is_pivoted:
            await pivot()
        for _ in range(2):
            try:
                async with transaction(independent=True):
                    await reserve(month)
                    await pivot(charge(month))
            except Declined:
                declined.append(month)
            month += 1
        if month < 4:
            await sagas.continue_as_new(month, declined)
        return declined

    handle = await backend.start_saga(bill_months, 1, [])
    assert await handle.result() == [2]
    month = ["A", "B", "confirm A"]
    assert ledger.applied_entries == [*month, "A", "compensate A", *month, *month]
    report = await handle.report()
    assert (report.committed_transactions, report.pivoted) == (3, is_pivoted) and not report.owed
    with pytest.raises(Refused, match="committed an independent transaction"):
        await handle.compensate()


def define_subscription(ledger, position, **options):
    """Return a saga that commits one month, and waits for `proceed` at `position` in the next."""
    reserve, charge = ledger.define_steps("AB")

    @saga(**options)
    async def bill_months(month: int) -> None:
        async def wait_at(current_position):
            if (month, current_position) == (2, position):
                await proceed.wait()

        await wait_at("between")
        async with transaction(independent=True):
            await reserve()
            await wait_at("before pivot")
            await pivot()
            await wait_at("after pivot")
            await charge()
        if month < 3:
            await sagas.continue_as_new(month + 1)

    return bill_months


@pytest.mark.parametrize(
    ("position", "second_month"),
    [("between", []), ("before pivot", ["A", "compensate A"]), ("after pivot", ["A", "B"])],
)
async def test_cancellation_is_unlisted_ending(backend, ledger, position, second_month):
    handle = await backend.start_saga(define_subscription(ledger, position), 1)
    await wait_for_signal_wait(handle)
    assert await handle.cancel()
    if position == "after pivot":
        await handle.send(proceed, None)
    error = await wait_for_error(SagaError, handle)
    assert type(error) is SagaError and "without a result" in str(error)
    report = await handle.report()
    assert report.status is Status.COMPLETED and "cancelled" in report.cause and not report.owed
    assert ledger.applied_entries == ["A", "B", *second_month]


async def test_cancellation_before_first_commit_rolls_back(backend, ledger):
    handle = await backend.start_saga(define_subscription(ledger, "before pivot"), 2)
    await wait_for_signal_wait(handle)
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert not ledger.effects


async def test_cancelled_saga_has_no_result_and_can_be_compensated(backend, ledger):
    charge, refund = ledger.define_step("A"), ledger.define_step("refund")

    @saga
    async def bill_month() -> int:
        async with transaction(independent=True):
            await charge()
        await proceed.wait()
        return 1

    @bill_month.compensation
    async def refund_months(result: int) -> None:
        await refund()

    handle = await backend.start_saga(bill_month)
    await wait_for_signal_wait(handle)
    await handle.cancel()
    error = await wait_for_error(SagaError, handle)
    assert type(error) is SagaError and "without a result" in str(error)
    assert (await handle.compensate()).status is Status.COMPENSATED
    assert ledger.applied_entries == ["A", "refund"]


async def test_deadline_after_commit_is_listed(ledger):
    async with Harness() as harness:
        handle = await harness.start(define_subscription(ledger, "before pivot", deadline=3600), 1)
        error = await wait_for_error(Failed, handle)
    assert error.report.status is Status.FAILED and ledger.remaining_effects == ["A", "B"]


async def test_uncaught_decline_after_commit_is_listed(backend, ledger):
    charge = ledger.define_step("A", before=[None, Declined()])

    @saga
    async def bill_months() -> None:
        for _ in range(2):
            async with transaction(independent=True):
                await charge()

    error = await backend.run_expecting_error(Failed, bill_months)
    assert error.report.status is Status.FAILED and "Declined" in error.report.cause
    assert ledger.applied_entries == ["A"]


@pytest.mark.parametrize(
    ("error_type", "status"), [(Declined, Status.FAILED), (KeyError, Status.BLOCKED)]
)
async def test_error_after_pivot_of_block_cannot_be_suppressed(backend, ledger, error_type, status):
    backend.replay_on_exit = False
    charge = ledger.define_step("A")

    @saga
    async def bill_month() -> None:
        with suppress(Exception):
            async with transaction(independent=True):
                await pivot(charge())
                raise error_type

    handle = await backend.start_saga(bill_month)
    await wait_for_report(handle, status)
    assert ledger.applied_entries == ["A"]


@pytest.mark.parametrize("has_compensation", [True, False])
async def test_child_needs_saga_compensation(backend, ledger, has_compensation):
    charge, refund = ledger.define_step("A"), ledger.define_step("refund")

    @saga
    async def bill_month() -> int:
        async with transaction(independent=True):
            await charge()
        await proceed.wait()
        return 1

    if has_compensation:

        @bill_month.compensation
        async def refund_months(result: int) -> None:
            await refund()

    @saga
    async def run_account(child_id: str) -> None:
        await bill_month.run_child(child_id)

    child_id = f"bill-{id(ledger)}-{has_compensation}"
    handle = await backend.start_saga(run_account, child_id)
    if has_compensation:
        await ledger.wait_for_entry("A")
        await wait_for_signal_wait(backend.get_handle(bill_month, child_id))
        await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == (["A", "refund"] if has_compensation else [])


@pytest.mark.parametrize("is_pivot_step", [False, True])
async def test_cancelled_child_is_no_success_for_its_parent(
    backend, ledger, child_id, is_pivot_step
):
    charge, refund, ship = ledger.define_steps(["A", "refund", "ship"])

    @saga
    async def bill_month() -> None:
        async with transaction(independent=True):
            await charge()
        await proceed.wait()

    @bill_month.compensation
    async def refund_months(result: None) -> None:
        await refund()

    @saga
    async def run_account() -> None:
        call = bill_month.run_child(child_id)
        await (pivot(call) if is_pivot_step else call)
        await ship()

    handle = await backend.start_saga(run_account)
    await ledger.wait_for_entry("A")
    await wait_for_signal_wait(child := backend.get_handle(bill_month, child_id))
    await child.cancel()
    error = await wait_for_error(Stuck if is_pivot_step else RolledBack, handle)
    assert "did not finish" in str(error)
    assert ledger.applied_entries == (["A"] if is_pivot_step else ["A", "refund"])


async def test_child_of_next_block_stays_pending(backend, ledger):
    charge, reserve = ledger.define_steps("AB")

    @saga
    async def reserve_box() -> None:
        await reserve()

    @saga
    async def bill_months() -> None:
        async with transaction(independent=True):
            await charge()
        async with transaction(independent=True):
            await reserve_box.run_child(f"box-{sagas.uuid4()}")
            await proceed.wait()

    handle = await backend.start_saga(bill_months)
    assert [call.name for call in (await wait_for_signal_wait(handle)).owed] == ["reserve_box"]
    await handle.cancel()
    assert (await wait_for_error(SagaError, handle)).report.status is Status.COMPLETED
    assert ledger.remaining_effects == ["A"]


async def test_concurrent_blocks_and_steps_take_turns(backend, ledger):
    reserve, outside = ledger.define_steps("AC")
    charge = ledger.define_step("B", before=[None, Declined()])

    async def bill_account() -> None:
        with suppress(Declined):
            async with transaction(independent=True):
                await reserve()
                await pivot(charge())

    @saga
    async def bill_accounts() -> None:
        await asyncio.gather(bill_account(), bill_account(), bill_account(), outside())

    await backend.run_saga(bill_accounts)
    assert ledger.applied_entries == ["A", "B", "A", "compensate A", "A", "B", "C"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("pending", "no pending compensation"),
        ("nested", "inside another one"),
        ("continue", "move it out"),
        ("unawaited", "was still pending"),
    ],
)
async def test_misuse_rolls_back(ledger, misuse, message):
    reserve = ledger.define_step("A")

    async def reserve_and_wait() -> None:
        await reserve()
        await proceed.wait()

    @saga
    async def bill_month() -> None:
        if misuse == "pending":
            await reserve()
        async with transaction(independent=True):
            await reserve()
            if misuse == "nested":
                async with transaction(independent=True):
                    pass
            if misuse == "continue":
                await sagas.continue_as_new()
            asyncio.get_running_loop().create_task(reserve_and_wait())

    with pytest.raises(RolledBack, match=message):
        await bill_month.run_in_process()
    assert not ledger.effects


async def test_update_handler_joins_block_that_set_it(backend, ledger):
    reserve = ledger.define_step("A", confirmation=True)

    async def reserve_item(item: int) -> str:
        return await reserve(item)

    @saga
    async def bill_month() -> None:
        async with transaction(independent=True):
            add_item.set_handler(reserve_item)
            await proceed.wait()

    handle = await backend.start_saga(bill_month)
    assert await handle.execute_update(add_item, 7) == "A result"
    await handle.send(proceed, None)
    await handle.result()
    assert ledger.confirmed_calls == [("A result", 7)]


async def test_stuck_compensation_of_block_is_repaired(ledger):
    reserve = ledger.define_step("A", compensation=[Declined()])

    @saga
    async def bill_month() -> None:
        with suppress(TimeoutError):
            async with transaction(independent=True, deadline=3600):
                await reserve()
                await proceed.wait()

    async with Harness() as harness:
        handle = await harness.start(bill_month)
        await wait_for_error(Stuck, handle)
        await handle.retry()
        await handle.result()
    assert not ledger.effects


async def test_enclosing_deadline_survives_pivot_of_block(ledger):
    @saga(deadline=3600)
    async def bill_month() -> None:
        async with transaction(independent=True):
            await pivot()
        await asyncio.sleep(7200)

    @saga
    async def run_account() -> bool:
        with suppress(TimeoutError):
            await bill_month()
            return False
        return True

    async with Harness() as harness:
        assert await harness.run(run_account)


async def test_blocks_exceed_step_limit_across_runs(ledger, monkeypatch):
    monkeypatch.setattr("sagas.engine.limits.MAX_STEPS", 30)
    monkeypatch.setattr("sagas.engine.execution.SUGGESTED_STEPS_PER_RUN", 10)
    charge = ledger.define_step("A", confirmation=True)

    @saga
    async def bill_months(first_month: int) -> None:
        for month in range(first_month, 120):
            if sagas.should_continue_as_new():
                await sagas.continue_as_new(month)
            async with transaction(independent=True):
                await charge(month)

    await bill_months.run_in_process(0)
    assert len(ledger.effects) == len(ledger.confirmed_calls) == 120


async def test_explore_finds_every_month_whole(ledger):
    reserve, charge = ledger.define_steps("AB", confirmation=True)

    @saga
    async def bill_months() -> None:
        for month in range(2):
            with suppress(sagas.StepError):
                async with transaction(independent=True):
                    await reserve(month)
                    await pivot(charge(month))
            await asyncio.sleep(86_400)

    async def start_scenario(harness):
        ledger.__init__()
        return await harness.start(bill_months)

    def check_effects(report):
        count = report.committed_transactions or 0
        assert ledger.remaining_effects.count("B") == count
        assert len(set(ledger.confirmed_calls)) == 2 * count
        assert report.status is Status.COMPLETED or not count

    assert not (await explore(start_scenario, check_effects)).needed_person
