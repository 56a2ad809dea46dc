from datetime import timedelta

from activities.database import database
from activities.payment import CardDeclined, accounts, payments
from activities.travel import SoldOut, bookings, offers
from sagas import RolledBack, Status
from sagas.testing import Harness, explore
from tests.examples.databases import open_in_memory_database, read_tables
from tests.support.backends import wait_for_error, wait_for_report
from workers.trips import NotApproved, Trip, approval, book_trip

TABLES = (offers, bookings, accounts, payments)
TRIP = Trip(traveller="alice", destination="lisbon", hotel="harbour", fallback_hotel="station")


def assert_booked_and_paid(tables):
    booked_names = sorted(name for *_, name in tables["bookings"])
    assert booked_names == ["compact", "lisbon", "station"]
    assert (
        sorted(name for _, name, _, available_count in tables["offers"] if available_count == 99)
        == booked_names
    )
    assert ("alice", 4_600_00, 0) in tables["accounts"]
    assert [cents for *_, cents in tables["payments"]] == [400_00]


async def test_trip_books_fallback_hotel_and_is_charged_after_approval(engine, temporal):
    handle = await temporal.start_saga(book_trip, TRIP)
    await wait_for_report(handle, lambda report: report.waiting_for == ["approval"])
    rows_before_approval = await read_tables(engine, *TABLES)
    assert (len(rows_before_approval["bookings"]), rows_before_approval["payments"]) == (3, [])

    await handle.send(approval, True)

    assert (await handle.result()).hotel.name == "station"
    assert_booked_and_paid(await read_tables(engine, *TABLES))


async def test_trip_rolls_back_when_approval_is_declined(engine, temporal):
    initial_rows = await read_tables(engine, *TABLES)
    handle = await temporal.start_saga(book_trip, TRIP)

    await handle.send(approval, False)

    assert isinstance((await wait_for_error(RolledBack, handle)).__cause__, NotApproved)
    assert await read_tables(engine, *TABLES) == initial_rows


async def test_trip_rolls_back_when_card_is_declined(engine, temporal):
    initial_rows = await read_tables(engine, *TABLES)
    handle = await temporal.start_saga(book_trip, TRIP.model_copy(update={"traveller": "bob"}))

    await handle.send(approval, True)

    assert isinstance((await wait_for_error(RolledBack, handle)).__cause__, CardDeclined)
    assert await read_tables(engine, *TABLES) == initial_rows


async def test_flight_and_car_are_compensated_when_both_hotels_are_sold_out(engine, temporal):
    initial_rows = await read_tables(engine, *TABLES)
    trip = TRIP.model_copy(update={"fallback_hotel": "harbour"})

    error = await temporal.run_expecting_error(RolledBack, book_trip, trip)

    assert isinstance(error.__cause__, SoldOut)
    assert await read_tables(engine, *TABLES) == initial_rows


async def test_trip_rolls_back_when_approval_times_out_after_three_days(engine):
    initial_rows = await read_tables(engine, *TABLES)
    async with Harness() as harness:
        handle = await harness.start(book_trip, TRIP)
        await harness.advance(timedelta(days=2))
        assert len((await read_tables(engine, bookings))["bookings"]) == 3

        await harness.advance(timedelta(days=2))

        assert isinstance((await wait_for_error(RolledBack, handle)).__cause__, TimeoutError)
    assert await read_tables(engine, *TABLES) == initial_rows


async def test_trip_completes_or_rolls_back_under_every_injected_fault():
    async with open_in_memory_database(*TABLES) as test_database:

        async def start_scenario(harness):
            test_database.restore_snapshot()
            harness.override(database, test_database.engine)
            handle = await harness.start(book_trip, TRIP)
            await handle.send(approval, True)
            return handle

        def check_tables(report):
            if report.status is Status.COMPLETED:
                assert_booked_and_paid(test_database.read_tables())
            else:
                assert test_database.read_tables() == test_database.initial_rows

        exploration = await explore(start_scenario, check=check_tables)

    assert not exploration.never_ran
