"""`@a_step.confirmation`, on both runtimes."""

import asyncio
from contextlib import suppress

import pytest

import sagas
from sagas import (
    DefinitionError,
    Failed,
    Refused,
    RolledBack,
    Status,
    Stuck,
    pivot,
    saga,
    savepoint,
    step,
)
from sagas.cli.timeline import render_timeline
from sagas.definitions.report import list_unconfirmed_steps
from sagas.runtimes.temporal.ui.details import render_details
from sagas.testing import Harness, explore
from tests.support.backends import wait_for_error
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence


async def test_confirmations_follow_return_in_order_with_own_keys(backend, ledger):
    flaky = ledger.define_step("A", confirmation=[OSError()], local=True)
    handle = await backend.start_saga(
        define_sequence(flaky, ledger.define_step("B", confirmation=True))
    )
    assert await handle.result() == ["A result", "B result"]
    assert ledger.applied_entries == ["A", "B", "confirm A", "confirm B"]
    assert ledger.confirmed_calls == [("A result", 0), ("B result", 0)]
    first_key, retry_key = ledger.get_keys("confirm A")
    assert first_key == retry_key and len({context.key for context in ledger.contexts}) == 4
    report = await handle.report()
    assert report.pivoted and [call.confirms for call in report.steps] == [None, None, 1, 2]
    with pytest.raises(Refused, match="confirmed a step"):
        await handle.compensate()
    assert ledger.remaining_effects == ["A", "B"]


async def test_only_applied_steps_are_confirmed_at_and_after_pivot(backend, ledger):
    first, undone, deciding, last = ledger.define_steps("ABCD", confirmation=True)
    declined = ledger.define_step("E", before=Declined(), confirmation=True)

    @saga
    async def place_order() -> None:
        await first()
        with suppress(Declined):
            async with savepoint():
                await undone()
                await declined()
        await pivot(deciding())
        await last()

    await backend.run_saga(place_order)
    expected = ["A", "B", "compensate B", "C", "confirm A", "confirm C", "D", "confirm D"]
    assert ledger.applied_entries == expected


async def test_rejected_pivot_confirms_nothing(backend, ledger):
    first = ledger.define_step("A", confirmation=True)
    declined = ledger.define_step("B", before=Declined(), confirmation=True)

    @saga
    async def place_order() -> None:
        await first()
        await pivot(declined())

    await backend.run_expecting_error(RolledBack, place_order)
    assert ledger.applied_entries == ["A", "compensate A"]


@pytest.mark.parametrize("action", ["retry", "resolve", "abandon"])
async def test_stuck_confirmation_is_repaired(backend, ledger, action):
    rejected = ledger.define_step("A", confirmation=[Declined()])
    handle = await backend.start_saga(
        define_sequence(rejected, ledger.define_step("B", confirmation=True))
    )
    report = (await wait_for_error(Stuck, handle)).report
    assert [call.name for call in list_unconfirmed_steps(report)] == ["A", "B"]
    assert not await handle.cancel()
    await getattr(handle, action)()
    if action == "abandon":
        assert (await wait_for_error(Failed, handle)).report.status is Status.FAILED
    else:
        await handle.result()
    confirmed = {"retry": ["confirm A", "confirm B"], "resolve": ["confirm B"], "abandon": []}
    assert ledger.applied_entries == ["A", "B", *confirmed[action]]


async def test_retrying_confirmation_is_resolved(backend, ledger):
    handle = await backend.start_saga(
        define_sequence(ledger.define_step("A", confirmation=OSError()))
    )
    await ledger.wait_for_entry(">confirm A", times=3)
    await handle.resolve()
    assert await handle.result() == ["A result"] and ledger.applied_entries == ["A"]


async def test_overlapping_steps_are_confirmed_concurrently(backend, ledger):
    first = ledger.define_step("A", confirmation=lambda: ledger.wait_for_entry("confirm B"))
    second = ledger.define_step("B", confirmation=True)

    @saga
    async def book_both() -> None:
        await asyncio.gather(first(), second())

    await backend.run_saga(book_both)
    assert ledger.applied_entries[2:] == ["confirm B", "confirm A"]


@pytest.mark.parametrize("limit", [64_000, 700], ids=["inline", "nested pages"])
async def test_confirmations_carry_over_continue_as_new(backend, ledger, monkeypatch, limit):
    monkeypatch.setattr("sagas.engine.limits.MAX_CARRIED_STACK_BYTES", limit)
    reserve = ledger.define_step(
        "A", confirmation=[None, OSError()], confirmation_options={"retry": ONE_ATTEMPT}
    )

    @saga
    async def reserve_all(start: int) -> None:
        for item in range(start, start + 3):
            await reserve(item)
        if start < 6:
            await sagas.continue_as_new(start + 3)

    handle = await backend.start_saga(reserve_all, 0)
    await wait_for_error(Stuck, handle)
    assert ledger.applied_entries == ["A"] * 9 + ["confirm A"]
    await handle.retry()
    await handle.result(wait_for_repair=True)
    assert [item for _, item in ledger.confirmed_calls] == list(range(9))
    assert len(set(ledger.get_keys("confirm A"))) == 9


@pytest.mark.parametrize("has_compensation", [True, False])
async def test_confirmed_child_needs_saga_compensation(backend, ledger, has_compensation):
    reserve, refund = ledger.define_step("A", confirmation=True), ledger.define_step("refund")
    declined = ledger.define_step("B", before=Declined())

    @saga
    async def book_seat() -> None:
        await reserve()

    if has_compensation:

        @book_seat.compensation
        async def refund_seat(result: None) -> None:
            await refund()

    @saga
    async def book_trip() -> None:
        await book_seat.run_child(f"seat-{sagas.uuid4()}")
        await declined()

    error = await backend.run_expecting_error(RolledBack, book_trip)
    assert ledger.applied_entries == (["A", "confirm A", "refund"] if has_compensation else [])
    assert has_compensation or "@book_seat.compensation" in error.report.cause


async def test_step_of_inline_compensation_is_confirmed(backend, ledger):
    charge = ledger.define_step("A", compensation=False)
    refund = ledger.define_step("refund", compensation=False, confirmation=True)

    @charge.undo_with
    async def refund_charge(result: str | None, item: int = 0) -> None:
        await refund()

    sequence = define_sequence(charge, ledger.define_step("B", before=Declined()))
    await backend.run_expecting_error(RolledBack, sequence)
    assert ledger.applied_entries == ["A", "refund", "confirm refund"]


async def test_nested_saga_is_compensated_by_its_steps(backend, ledger):
    reserve, refund = ledger.define_step("A", confirmation=True), ledger.define_step("refund")
    inner = define_sequence(reserve, name="inner")

    @inner.compensation
    async def refund_inner(result: list[str]) -> None:
        await refund()

    outer = define_sequence(inner, ledger.define_step("B", before=Declined()))
    await backend.run_expecting_error(RolledBack, outer)
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_confirmation_requires_compensation_under_any_policy(ledger):
    reserve = ledger.define_step("A", compensation=False, confirmation=True)
    with pytest.raises(RolledBack, match="a rollback must cancel it"):
        await define_sequence(reserve, policy="off").run_in_process()
    assert not ledger.log


def test_invalid_confirmation_is_refused(ledger):
    with pytest.raises(DefinitionError, match="already has the confirmation"):
        ledger.define_step("A", confirmation=True).confirmation(lambda result, item: None)
    with pytest.raises(DefinitionError, match="nothing to confirm"):
        ledger.define_step("A", read_only=True, confirmation=True)
    with pytest.raises(DefinitionError, match="must take the result"):
        ledger.define_step("A").confirmation(lambda: None)
    with pytest.raises(DefinitionError, match="it is a step"):
        ledger.define_step("A").confirmation(ledger.define_step("B"))


async def test_method_confirmation_takes_keywords_and_returns_anything(backend):
    class Venue:
        def __init__(self):
            self.confirmed = []

        @step
        async def hold_seat(self, *, row: int) -> str:
            return "hold"

        @hold_seat.compensation
        async def release_seat(self, hold, *, row): ...

        @hold_seat.confirmation
        def sell_seat(self, hold, *, row):
            self.confirmed.append((hold, row))
            return object()

    venue = Venue()

    @saga
    async def book_seat() -> None:
        await venue.hold_seat(row=7)

    await backend.run_saga(book_seat)
    assert venue.confirmed == [("hold", 7)]


async def test_resource_of_confirmation_is_opened(backend, ledger):
    reserve, confirmed = ledger.define_step("A"), []

    @sagas.resource
    async def open_gateway():
        yield "gateway"

    @reserve.confirmation
    async def confirm_reservation(result: str, item: int = 0) -> None:
        confirmed.append(open_gateway.get())

    await backend.run_saga(define_sequence(reserve))
    assert confirmed == ["gateway"]


async def test_harness_fails_and_mocks_confirmations(ledger):
    sequence = define_sequence(*ledger.define_steps("AB", confirmation=True))
    async with Harness() as harness:
        harness.fail("confirm A", OSError(), times=1)
        harness.mock("confirm B", lambda result, item: None)
        await harness.run(sequence)
        assert harness.calls == ["A", "B", "confirm A", "confirm A", "confirm B"]
    assert ledger.applied_entries == ["A", "B", "confirm A"]


async def test_explore_finds_every_step_confirmed_or_compensated(ledger):
    sequence = define_sequence(*ledger.define_steps("AB", confirmation=True))

    async def start_scenario(harness):
        ledger.__init__()
        return await harness.start(sequence)

    def check_effects(report):
        confirmed = {result for result, _ in ledger.confirmed_calls}
        if report.status is Status.COMPLETED:
            assert confirmed == {"A result", "B result"} and ledger.remaining_effects == ["A", "B"]
        else:
            assert not confirmed

    exploration = await explore(start_scenario, check_effects)
    assert not exploration.needed_person and exploration.endings[Status.COMPENSATED]
    await explore(start_scenario, check_effects, only=["lost reply at confirm A"])


async def test_show_and_ui_name_confirmed_call(ledger):
    sequence = define_sequence(ledger.define_step("A", confirmation=Declined()))
    with pytest.raises(Stuck) as exc_info:
        await sequence.run_in_process()
    report = exc_info.value.report
    assert "confirms call 1" in render_timeline(report)[-1].plain
    assert "confirms step 1" in render_details(report)
