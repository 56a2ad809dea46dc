"""`explore` finds seeded bugs, and passes correct sagas."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import workflow

from sagas import (
    InvalidValue,
    Rejected,
    Report,
    Signal,
    Status,
    StepError,
    StepFailed,
    UsageError,
    current,
    pivot,
    resource,
    saga,
    savepoint,
    step,
)
from sagas.testing import Harness, explore
from tests.support.ledger import Declined


class Shop:
    """An order saga and its external state.

    `bug` selects a seeded bug. With `suspends=True`, `reserve_stock` suspends on real I/O.
    """

    def __init__(self, bug=None, suspends=False, **reserve_options):
        @step(**reserve_options)
        async def reserve_stock(count: int) -> str:
            key = current().key
            if suspends:
                await asyncio.to_thread(int)
            if key in self.released_keys and bug != "no barrier":
                raise Rejected("already released")
            if key not in self.reserved_keys or bug == "non-idempotent step":
                self.stock -= count
            self.reserved_keys.add(key)
            return key

        @reserve_stock.compensation
        async def release_stock(reservation: str | None, count: int) -> None:
            key = current().key
            if bug == "skips None result" and reservation is None:
                self.released_keys.add(key)
                return
            if bug == "raises on None result":
                reservation.upper()
            if key in self.reserved_keys and (
                key not in self.released_keys or bug == "non-idempotent compensation"
            ):
                self.stock += 1 if bug == "wrong quantity" else count
            self.released_keys.add(key)

        @step
        async def capture_payment(count: int) -> None:
            self.charges.add(current().key)

        @step
        async def ship_order(count: int) -> None:
            self.shipments.add(current().key)

        @saga(deadline=timedelta(minutes=5))
        async def place_order(count: int) -> None:
            await reserve_stock(count)
            await pivot(capture_payment(count))
            await ship_order(count)

        self.place_order, self.checked_statuses = place_order, set()

    async def start_order(self, harness):
        self.stock, self.reserved_keys, self.released_keys = 10, set(), set()
        self.charges, self.shipments = set(), set()
        return await harness.start(self.place_order, 3)

    async def check_state(self, report):
        self.checked_statuses.add(report.status)
        state = (self.stock, len(self.charges), len(self.shipments))
        assert state == ((7, 1, 1) if report.status is Status.COMPLETED else (10, 0, 0))


async def get_failure_message(scenario, check=None, **options):
    with pytest.raises(AssertionError) as exc_info:
        await explore(scenario, check=check, **options)
    return str(exc_info.value)


def build_scenario(ledger, saga_definition, *signals):
    """Return a scenario that resets `ledger`, starts the saga and sends a signal every minute."""

    async def start_saga(harness):
        ledger.__init__()
        handle = await harness.start(saga_definition)
        for signal in signals:
            await harness.advance(60)
            await handle.send(signal, True)
        return handle

    return start_saga


@pytest.mark.parametrize("suspends", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
async def test_correct_saga_passes_every_schedule(depth, suspends):
    shop = Shop(suspends=suspends)
    result = await explore(shop.start_order, check=shop.check_state, depth=depth)
    assert shop.checked_statuses == {Status.COMPLETED, Status.COMPENSATED, Status.EXPIRED}
    assert result.schedules > 30
    assert result.never_ran == []


@pytest.mark.parametrize("suspends", [False, True])
@pytest.mark.parametrize(
    ("bug", "schedule"),
    [
        ("non-idempotent step", ["lost reply at reserve_stock"]),
        ("skips None result", ["timeout at reserve_stock"]),
        ("raises on None result", ["failure at reserve_stock"]),
        (
            "non-idempotent compensation",
            ["timeout at reserve_stock", "lost reply at release_stock"],
        ),
        ("no barrier", ["late action at reserve_stock"]),
        ("wrong quantity", ["timeout at reserve_stock"]),
    ],
)
async def test_seeded_bug_is_reported_with_call_that_reproduces_it(bug, schedule, suspends):
    shop = Shop(bug, suspends)
    message = await get_failure_message(shop.start_order, shop.check_state)
    assert message.endswith(f"await explore(start_order, check=check_state, only={schedule!r})")
    assert "step reserve_stock(3)" in message
    reproduced = await get_failure_message(shop.start_order, shop.check_state, only=schedule)
    assert f"<- {schedule[-1]}" in reproduced
    fixed_shop = Shop(suspends=suspends)
    result = await explore(fixed_shop.start_order, check=fixed_shop.check_state, only=schedule)
    assert result.schedules == 1


async def test_late_action_needs_no_barrier_when_step_has_settle_delay():
    shop = Shop("no barrier", settle=60)
    await explore(shop.start_order, check=shop.check_state)
    await explore(shop.start_order, check=shop.check_state, only=["late action at reserve_stock"])


async def test_failure_message_lists_events_in_order():
    shop = Shop("no barrier")
    lines = (await get_failure_message(shop.start_order, shop.check_state)).splitlines()
    assert [line.strip() for line in lines[2:7]] == [
        "1. step reserve_stock(3)  <- late action at reserve_stock: it times out with its request "
        "still in flight",
        "2. compensation release_stock(None, 3) -> None",
        "3. the rollback begins: StepFailed: step reserve_stock failed: OutOfRetries: late action "
        "at reserve_stock",
        "4. the delayed request of reserve_stock is delivered",
        "5. final status: COMPENSATED",
    ]


async def test_unreached_fault_error_lists_every_fault_of_step_and_compensation():
    shop = Shop()
    with pytest.raises(InvalidValue, match="were never reached") as exc_info:
        await explore(
            shop.start_order, only=["Rejected at capture_payment", "typo at reserve_stock"]
        )
    step_faults = ["Rejected", "failure", "lost reply", "timeout", "duplicate", "late action"]
    expected = [f"{fault} at reserve_stock" for fault in [*step_faults, "cancel", "deadline"]]
    expected += [f"{fault} at release_stock" for fault in ["failure", "lost reply", "duplicate"]]
    assert [label for label in expected if repr(label) not in str(exc_info.value)] == []


async def test_fallback_reachable_only_through_rejection_is_explored():
    @dataclass
    class HotelFull(Rejected):
        room_count: int

    def build_scenario_and_check(has_fallback_bug):
        bookings = {}

        @step
        async def book_hotel(hotel: str) -> None:
            if hotel == "nowhere":
                raise HotelFull(0)
            ignores_key = has_fallback_bug and hotel == "inn"
            if bookings.get(current().key) != "cancelled":
                bookings[len(bookings) if ignores_key else current().key] = hotel

        @book_hotel.compensation
        async def cancel_booking(_: None, hotel: str) -> None:
            if has_fallback_bug and hotel == "inn":
                bookings.clear()
            bookings[current().key] = "cancelled"

        @saga
        async def book_trip() -> None:
            try:
                await book_hotel("palace")
            except HotelFull as rejection:
                assert rejection.room_count == 0
                await book_hotel("inn")

        async def start_trip(harness):
            bookings.clear()
            return await harness.start(book_trip)

        def check_bookings(report):
            booked_hotels = [hotel for hotel in bookings.values() if hotel != "cancelled"]
            assert len(booked_hotels) == (report.status is Status.COMPLETED)

        return start_trip, check_bookings

    await explore(*build_scenario_and_check(has_fallback_bug=False))
    message = await get_failure_message(*build_scenario_and_check(has_fallback_bug=True))
    assert "only=['HotelFull at book_hotel', 'lost reply at book_hotel #2']" in message


async def test_depth_two_finds_failure_that_needs_two_faults(ledger):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def run_both_steps() -> None:
        await step_a()
        await step_b()

    def check_attempt_counts(report):
        assert [step.attempts for step in report.steps] != [2, 2]

    scenario = build_scenario(ledger, run_both_steps)
    await explore(scenario, check_attempt_counts)
    message = await get_failure_message(scenario, check_attempt_counts, depth=2)
    assert "only=['lost reply at A', 'lost reply at B']" in message


async def test_cancellation_and_deadline_are_injected_during_wait(ledger):
    step_a, statuses = ledger.define_step("A", read_only=True), set()
    approval = Signal[bool]("approval")

    @saga(deadline=600)
    async def run_after_approval() -> None:
        await approval.wait()
        await step_a()

    def record_status_if_no_step_ran(report):
        if not report.steps:
            statuses.add(report.status)

    scenario = build_scenario(ledger, run_after_approval, approval)
    await explore(scenario, record_status_if_no_step_ran)
    assert statuses == {Status.COMPENSATED, Status.EXPIRED}


async def test_faults_are_injected_into_each_parallel_step(ledger):
    steps, steps_with_compensation_error = ledger.define_steps("ABC", settle=1), set()

    @saga
    async def run_parallel_steps() -> None:
        await asyncio.gather(*(parallel_step() for parallel_step in steps))

    def check_effects(report):
        expected = list("ABC") if report.status is Status.COMPLETED else []
        assert ledger.remaining_effects == expected
        steps_with_compensation_error.update(step.name for step in report.steps if step.undo_error)

    await explore(build_scenario(ledger, run_parallel_steps), check_effects)
    assert steps_with_compensation_error == set("ABC")


async def test_compensations_that_never_ran_are_listed(ledger):
    step_a, step_b, step_c = ledger.define_steps("ABC", settle=1)

    @saga
    async def place_order(includes_step_b: bool = False) -> None:
        await step_a()
        if includes_step_b:
            await step_b()
        await pivot()
        await step_c()

    result = await explore(build_scenario(ledger, place_order))
    assert sorted(result.never_ran) == ["compensate B", "compensate C"]
    assert result.needed_person == []
    assert result.endings.total() == result.schedules
    assert str(result).startswith(f"{result.schedules} schedules passed; never ran: compensate ")


@pytest.mark.parametrize("when_stuck", ["wait", "fail"])
async def test_compensation_failure_is_reported_only_when_it_is_not_injected(when_stuck):
    shop = Shop()
    shop.place_order = shop.place_order.options(when_stuck=when_stuck)
    result = await explore(shop.start_order, check=shop.check_state)
    needs_operator = any(
        "failure at release_stock" in schedule for schedule in result.needed_person
    )
    assert needs_operator == (when_stuck == "fail")
    buggy_shop = Shop("raises on None result")
    buggy_shop.place_order = buggy_shop.place_order.options(when_stuck=when_stuck)
    message = await get_failure_message(buggy_shop.start_order)
    assert "release_stock failed with no fault injected into it" in message


async def test_check_receives_stuck_report_when_fault_free_run_is_stuck():
    shop, statuses = Shop(), set()

    async def start_unshippable_order(harness):
        harness.fail("ship_order", Declined("no carrier"))
        return await shop.start_order(harness)

    await explore(start_unshippable_order, lambda report: statuses.add(report.status))
    assert statuses == {Status.STUCK, Status.COMPENSATED, Status.EXPIRED}


async def test_programming_errors_are_reported_without_check(ledger, monkeypatch):
    monkeypatch.setattr("sagas.testing.fault_injection._SIGNAL_WAIT_TIMEOUT", 0.01)
    step_a = ledger.define_step("A", settle=1)
    unprotected_step = ledger.define_step("unprotected", compensation=False)

    async def call_step_without_compensation():
        await unprotected_step()

    async def call_undefined_name():
        await unprotected_stpe()  # noqa: F821

    async def call_temporal_sdk():
        workflow.info()

    async def raise_after_pivot():
        await pivot()
        raise KeyError("sku")

    async def wait_for_unsent_signal():
        await Signal[bool]("review").wait()

    for fallback, expected in {
        call_step_without_compensation: "unprotected runs before the pivot and has no compensation",
        call_undefined_name: "NameError: name 'unprotected_stpe' is not defined",
        call_temporal_sdk: "temporal_harness",
        raise_after_pivot: "BLOCKED by a bug in its body: KeyError",
        wait_for_unsent_signal: "waits indefinitely for the signal review",
    }.items():

        @saga
        async def run_with_fallback() -> None:
            try:
                await step_a()
            except StepFailed:
                await fallback()  # noqa: B023

        message = await get_failure_message(build_scenario(ledger, run_with_fallback))
        assert expected in message
        assert "only=['failure at A']" in message


async def test_exploration_terminates_when_saga_body_has_retry_loop(ledger):
    step_a = ledger.define_step("A", settle=1)

    @saga
    async def retry_until_success() -> None:
        while True:
            with suppress(StepError):
                await step_a()
                return

    def check_effects(report):
        assert ledger.remaining_effects == ["A"] * (report.status is Status.COMPLETED)

    result = await explore(build_scenario(ledger, retry_until_success), check_effects)
    assert result.schedules > 30


async def test_explicit_rejections_replace_inferred_rejections(ledger):
    step_a, causes = ledger.define_step("A", settle=1), set()

    @saga
    async def place_order() -> None:
        await step_a()

    await explore(
        build_scenario(ledger, place_order),
        lambda report: causes.add(report.cause),
        rejections={step_a: [Declined("stolen card")]},
    )
    assert [cause for cause in causes if cause and "Declined" in cause] == ["Declined: stolen card"]


async def test_inline_compensations_savepoints_and_dead_letters_cause_no_false_positive():
    @resource
    async def seats():
        yield {}

    @step
    async def reserve_seat(seat: str) -> None:
        seats.get().setdefault(seat, "reserved")

    @step
    async def release_seat(seat: str) -> None:
        seats.get()[seat] = "released"

    @reserve_seat.undo_with
    async def compensate_reservation(_: None, seat: str) -> None:
        await release_seat(seat)

    @step
    async def notify_operator(report: Report) -> None:
        notified_statuses.add(report.status)

    @saga(dead_letter=notify_operator)
    async def reserve_two_seats() -> None:
        with suppress(StepError):
            async with savepoint():
                await reserve_seat("1A")
                await reserve_seat("1B")
                return
        await asyncio.gather(reserve_seat("2A"), reserve_seat("2B"))

    def check_seats(report):
        reserved = sorted(seat for seat, state in seats.get().items() if state == "reserved")
        assert reserved in ([["1A", "1B"], ["2A", "2B"]] if report.status == "COMPLETED" else [[]])

    notified_statuses = set()
    result = await explore(lambda harness: harness.start(reserve_two_seats), check_seats)
    assert (result.never_ran, result.needed_person, notified_statuses) == ([], [], {Status.STUCK})


async def test_check_fails_on_false_or_pytest_fail_and_propagates_pytest_skip():
    shop = Shop()
    message = await get_failure_message(shop.start_order, lambda report: False)
    assert "check returned False" in message
    message = await get_failure_message(shop.start_order, lambda report: pytest.fail("no"))
    assert "with no injected fault" in message
    with pytest.raises(pytest.skip.Exception):
        await explore(shop.start_order, lambda report: pytest.skip("no database"))


async def test_invalid_scenario_or_option_raises_error(ledger):
    shop = Shop()

    async def start_without_returning_handle(harness):
        await shop.start_order(harness)

    async def start_on_another_harness(_):
        return await shop.start_order(Harness())

    for scenario in (start_without_returning_handle, start_on_another_harness):
        with pytest.raises(UsageError, match=r"return await harness\.start"):
            await explore(scenario)
    with pytest.raises(UsageError, match="more than limit=5 schedules"):
        await explore(shop.start_order, limit=5)
    with pytest.raises(InvalidValue, match="depth='2' must be"):
        await explore(shop.start_order, depth="2")
    with pytest.raises(InvalidValue, match="must map a step to instances"):
        await explore(shop.start_order, rejections={ledger.define_step("A"): OSError()})
