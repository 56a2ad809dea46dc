"""`pivot()`, the pivot step, and rolling forward after the pivot."""

import asyncio
from contextlib import suppress

import pytest

from sagas import (
    Failed,
    Refused,
    Rejected,
    Retry,
    RolledBack,
    Status,
    Stuck,
    UsageError,
    pivot,
    saga,
)
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import FAST_RETRY, ONE_ATTEMPT, TWO_ATTEMPTS, Declined


def define_pivot_saga(step_before, pivot_step, *steps_after, **options):
    """Return a saga that calls `step_before`, the pivot, then `steps_after`.

    If `pivot_step` is None, the saga calls `pivot()` with no argument.
    """

    @saga(**{"roll_forward": FAST_RETRY} | options)
    async def place_order() -> list[str]:
        await step_before()
        await (pivot(pivot_step()) if pivot_step else pivot())
        return [await next_step() for next_step in steps_after]

    return place_order


async def test_rejected_pivot_step_rolls_back(backend, ledger):
    pivot_step = ledger.define_step("P", before=Declined(), compensation=False)
    report = (
        await backend.run_expecting_error(
            RolledBack, define_pivot_saga(ledger.define_step("A"), pivot_step)
        )
    ).report
    assert (ledger.applied_entries, report.pivoted) == (["A", "compensate A"], False)


async def test_second_pivot_step_can_follow_rejected_one(backend, ledger):
    charge_card = ledger.define_step("card", before=Declined())
    charge_wallet = ledger.define_step("wallet")

    @saga
    async def pay_with_fallback() -> str:
        with suppress(Declined):
            return await pivot(charge_card())
        return await pivot(charge_wallet())

    handle = await backend.start_saga(pay_with_fallback)
    assert await handle.result() == "wallet result"
    assert (await handle.report()).pivoted


async def test_pivot_step_with_lost_response_is_retried_with_same_idempotency_key(backend, ledger):
    pivot_step = ledger.define_step("P", after=[OSError()] * 4, retry=ONE_ATTEMPT)
    assert await backend.run_saga(
        define_pivot_saga(ledger.define_step("A"), pivot_step, ledger.define_step("C"))
    ) == ["C result"]
    assert (len(ledger.get_keys("P")), len(set(ledger.get_keys("P")))) == (5, 1)
    assert ledger.remaining_effects == ["A", "C", "P"]


async def test_pivot_step_with_unknown_outcome_stays_stuck_until_operator_rejects_it(
    backend, ledger
):
    pivot_step = ledger.define_step("P", before=[OSError(), Declined(), Declined()])
    handle = await backend.start_saga(define_pivot_saga(ledger.define_step("A"), pivot_step))
    assert (await wait_for_error(Stuck, handle)).report.undecided
    with pytest.raises(Stuck):
        await handle.cancel()
    await handle.retry()
    await wait_for_report(handle, lambda report: report.incidents and report.steps[1].attempts == 3)
    assert (len(set(ledger.get_keys("P"))), ledger.applied_entries) == (1, ["A"])
    await handle.reject()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "compensate A"]


@pytest.mark.parametrize("is_accepted", [True, False])
async def test_cancel_during_pivot_step_waits_for_its_outcome(backend, ledger, is_accepted):
    async def accept_or_reject():
        await asyncio.sleep(0.7)
        if not is_accepted:
            raise Declined

    handle = await backend.start_saga(
        define_pivot_saga(ledger.define_step("A"), ledger.define_step("P", before=accept_or_reject))
    )
    await ledger.wait_for_entry(">P")
    assert await handle.cancel() is not is_accepted
    await (handle.result() if is_accepted else wait_for_error(RolledBack, handle))
    assert ledger.applied_entries == ["A", "P" if is_accepted else "compensate A"]


async def test_failures_cancel_and_deadline_do_not_compensate_after_pivot(backend, ledger):
    release_event = asyncio.Event()
    step_b = ledger.define_step(
        "B", before=[OSError()] * 5 + [release_event.wait], retry=ONE_ATTEMPT
    )
    handle = await backend.start_saga(
        define_pivot_saga(ledger.define_step("A"), None, step_b, deadline=2)
    )
    await ledger.wait_for_entry(">B")
    assert not await handle.cancel()
    if hasattr(backend, "client"):
        await backend.client.get_workflow_handle(handle.id).cancel()
    asyncio.get_running_loop().call_later(2, release_event.set)
    assert await handle.result() == ["B result"]
    assert (ledger.applied_entries, (await handle.report()).steps[1].attempts) == (["A", "B"], 6)


async def test_asyncio_timeout_does_not_cancel_pivot_step(backend, ledger):
    step_b = ledger.define_step("B", before=lambda: asyncio.sleep(0.5))

    @saga
    async def place_order() -> str:
        async with asyncio.timeout(0.1):
            return await pivot(step_b())

    assert await backend.run_saga(place_order) == "B result"


async def test_resolve_sets_result_of_stuck_step(backend, ledger):
    step_b, step_c = ledger.define_step("B", before=Declined("full")), ledger.define_step("C")
    handle = await backend.start_saga(
        define_pivot_saga(ledger.define_step("A"), None, step_b, step_c)
    )
    assert isinstance((await wait_for_error(Stuck, handle)).__cause__, Declined)
    with pytest.raises(Refused, match="B: the result is invalid"):
        await handle.resolve(42)
    with pytest.raises(Refused, match="reject does not apply"):
        await handle.reject()
    await handle.resolve("by hand", reason="booked by phone")
    assert await handle.result() == ["by hand", "C result"]
    (repair,) = (await handle.report()).repairs
    assert (repair.action, repair.reason, ledger.applied_entries) == (
        "resolve",
        "booked by phone",
        ["A", "C"],
    )
    assert repair.by


async def test_retry_after_definite_failure_uses_new_idempotency_key(backend, ledger):
    handle = await backend.start_saga(
        define_pivot_saga(
            ledger.define_step("A"), None, ledger.define_step("B", before=[Declined()])
        )
    )
    await wait_for_error(Stuck, handle)
    await handle.retry()
    assert await handle.result() == ["B result"]
    assert len(set(ledger.get_keys("B"))) == 2


async def test_abandon_after_exhausted_roll_forward_retries_fails_saga(backend, ledger):
    step_b = ledger.define_step("B", before=OSError("down"))
    handle = await backend.start_saga(
        define_pivot_saga(ledger.define_step("A"), None, step_b, roll_forward=TWO_ATTEMPTS)
    )
    await wait_for_error(Stuck, handle)
    await handle.abandon(reason="the carrier is gone")
    report = (await wait_for_error(Failed, handle)).report
    assert (report.status, report.cause, ledger.applied_entries) == (
        Status.FAILED,
        "OSError: down",
        ["A"],
    )


async def test_raises_option_propagates_rejection_to_saga_body_after_pivot(backend, ledger):
    step_b, step_c = ledger.define_step("B", before=Declined()), ledger.define_step("C")

    @saga
    async def ship_with_fallback() -> str:
        await pivot()
        try:
            return await step_b.options(raises=(Declined,))()
        except Declined:
            return await step_c()

    assert await backend.run_saga(ship_with_fallback) == "C result"


@pytest.mark.parametrize(
    ("error", "expected_error_type", "expected_status"),
    [(Rejected("no"), Failed, Status.FAILED), (KeyError("bug"), Stuck, Status.BLOCKED)],
)
async def test_exception_in_saga_body_after_pivot_fails_or_blocks_saga(
    backend, ledger, error, expected_error_type, expected_status
):
    step_a, pivot_step = ledger.define_steps("AP")

    @saga
    async def place_order() -> None:
        await step_a()
        await pivot(pivot_step())
        raise error

    backend.replay_on_exit = False
    report = (await backend.run_expecting_error(expected_error_type, place_order)).report
    assert (report.status, report.pivoted, ledger.applied_entries) == (
        expected_status,
        True,
        ["A", "P"],
    )
    assert type(error).__name__ in report.cause


async def test_pivot_waits_for_in_flight_step_and_rolls_back_when_it_fails(backend, ledger):
    async def fail_after_delay():
        await asyncio.sleep(0.2)
        raise OSError("late")

    step_a = ledger.define_step("A", after=fail_after_delay, retry=Retry(attempts=1))
    pivot_step = ledger.define_step("P")

    @saga
    async def place_order() -> None:
        branch_task = asyncio.create_task(step_a())
        await pivot(pivot_step())
        await branch_task

    await backend.run_expecting_error(RolledBack, place_order)
    assert ledger.applied_entries == ["A", "compensate A"]


@pytest.mark.parametrize("is_accepted", [True, False])
async def test_pivot_blocks_new_steps_until_pivot_step_finishes(backend, ledger, is_accepted):
    async def accept_or_reject():
        await asyncio.sleep(0.3)
        if not is_accepted:
            raise Declined

    step_a, step_b, pivot_step = (
        *ledger.define_steps("AB"),
        ledger.define_step("P", before=accept_or_reject),
    )

    async def run_branch():
        await step_a()
        await step_b()

    @saga
    async def place_order() -> None:
        await asyncio.gather(run_branch(), pivot(pivot_step()))

    await (
        backend.run_saga(place_order)
        if is_accepted
        else backend.run_expecting_error(RolledBack, place_order)
    )
    assert ledger.applied_entries == (["A", "P", "B"] if is_accepted else ["A", "compensate A"])


async def test_pivot_accepts_only_step_or_saga_call(backend, ledger):
    step_a = ledger.define_step("A")

    async def call_step():
        await step_a()

    @saga
    async def place_order() -> None:
        await pivot(call_step())

    assert isinstance(
        (await backend.run_expecting_error(RolledBack, place_order)).__cause__, UsageError
    )
    assert ledger.log == []
