"""Cancellation and the saga deadline."""

import asyncio
from contextlib import suppress

import pytest

from sagas import RolledBack, Signal, Status, pivot, saga
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import Declined, block_forever, define_sequence, ignore_cancel

proceed_signal = Signal[None]("proceed")


@pytest.mark.parametrize("wait_type", ["sleep", "signal"])
async def test_cancel_during_sleep_or_signal_wait_rolls_back(backend, ledger, wait_type):
    step_a = ledger.define_step("A")

    @saga
    async def wait_after_step(wait_type: str) -> None:
        await step_a()
        await (asyncio.sleep(3600) if wait_type == "sleep" else proceed_signal.wait())

    handle = await backend.start_saga(wait_after_step, wait_type)
    await wait_for_report(handle, lambda report: report.steps and report.steps[0].state == "DONE")
    assert await handle.cancel()
    error = await wait_for_error(RolledBack, handle)
    assert (error.report.status, ledger.applied_entries) == (
        Status.COMPENSATED,
        ["A", "compensate A"],
    )
    assert isinstance(error.__cause__, asyncio.CancelledError)


async def test_cancel_interrupts_and_compensates_running_step(backend, ledger):
    handle = await backend.start_saga(
        define_sequence(ledger.define_step("A"), ledger.define_step("B", after=block_forever))
    )
    await ledger.wait_for_entry("B")
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.compensation_results["B"] is None


async def test_cancel_does_not_interrupt_compensation(backend, ledger):
    release_event = asyncio.Event()
    step_a = ledger.define_step("A", compensation=release_event.wait)
    handle = await backend.start_saga(
        define_sequence(step_a, ledger.define_step("B", before=Declined("no")))
    )
    await ledger.wait_for_entry(">compensate A")
    assert await handle.cancel()
    release_event.set()
    assert (await wait_for_error(RolledBack, handle)).report.cause == "Declined: no"
    assert ledger.log[-2:] == [">compensate A", "compensate A"]


async def test_saga_rolls_back_before_pivot_when_step_suppresses_cancellation(backend, ledger):
    step_a = ledger.define_step("A")
    step_b = ledger.define_step("B", before=ignore_cancel)
    step_c = ledger.define_step("C")

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()
        await pivot(step_c())

    handle = await backend.start_saga(place_order)
    await ledger.wait_for_entry(">B")
    await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.compensation_results["B"] == "B result"


@pytest.mark.parametrize("next_action", ["return", "step", "wait"])
async def test_saga_rolls_back_when_body_suppresses_cancellation(backend, ledger, next_action):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def suppress_cancellation(next_action: str) -> None:
        await step_a()
        with suppress(asyncio.CancelledError):
            await proceed_signal.wait()
        if next_action != "return":
            await (step_b() if next_action == "step" else asyncio.sleep(3600))

    handle = await backend.start_saga(suppress_cancellation, next_action)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_deadline_during_step_rolls_back_with_status_expired(backend, ledger):
    steps = (
        ledger.define_step("A"),
        ledger.define_step("B", before=ignore_cancel),
        ledger.define_step("C"),
    )
    error = await backend.run_expecting_error(RolledBack, define_sequence(*steps, deadline=3))
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert (error.report.status, type(error.__cause__)) == (Status.EXPIRED, TimeoutError)


async def test_deadline_does_not_interrupt_rollback(backend, ledger):
    step_a = ledger.define_step("A", compensation=lambda: asyncio.sleep(2.2))
    error = await backend.run_expecting_error(
        RolledBack, define_sequence(step_a, ledger.define_step("B", before=Declined()), deadline=2)
    )
    assert (error.report.status, ledger.log.count(">compensate A")) == (Status.COMPENSATED, 1)
    assert ledger.remaining_effects == []


async def test_cancel_returns_false_for_completed_saga(backend, ledger):
    handle = await backend.start_saga(define_sequence(ledger.define_step("A")))
    await handle.result()
    assert not await handle.cancel()
    assert ledger.remaining_effects == ["A"]


async def test_result_timeout_leaves_saga_running(backend, ledger):
    handle = await backend.start_saga(define_sequence(ledger.define_step("A", after=block_forever)))
    await ledger.wait_for_entry("A")
    with pytest.raises(TimeoutError, match="still open"):
        await handle.result(timeout=0.05)
    assert (await handle.report()).status is Status.RUNNING
