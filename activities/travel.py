"""Steps that book flights, hotels and cars. Each simulates a call to a different supplier."""

from pydantic import BaseModel
from sqlalchemy import Column, Integer, String, Table
from sqlalchemy.ext.asyncio import AsyncConnection

from activities.database import database, metadata, register_seed_rows
from sagas import Rejected, barrier, current, step

offers = Table(
    "offers",
    metadata,
    Column("kind", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("price_cents", Integer, nullable=False),
    Column("free", Integer, nullable=False),
)
register_seed_rows(
    offers,
    ("flight", "lisbon", 220_00, 100),
    ("hotel", "harbour", 180_00, 0),
    ("hotel", "station", 120_00, 100),
    ("car", "compact", 60_00, 100),
)

bookings = Table(
    "bookings",
    metadata,
    Column("reference", String, primary_key=True),
    Column("traveller", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("name", String, nullable=False),
)


class SoldOut(Rejected):
    pass


class Booking(BaseModel):
    reference: str
    name: str
    price_cents: int


@step
async def book_flight(traveller: str, destination: str) -> Booking:
    return await create_booking(traveller, "flight", destination)


@book_flight.compensation
async def cancel_flight(booking: Booking | None, traveller: str, destination: str) -> None:
    await cancel_booking("flight", destination)


@step
async def book_hotel(traveller: str, hotel: str) -> Booking:
    return await create_booking(traveller, "hotel", hotel)


@book_hotel.compensation
async def cancel_hotel(booking: Booking | None, traveller: str, hotel: str) -> None:
    await cancel_booking("hotel", hotel)


@step
async def book_car(traveller: str, size: str) -> Booking:
    return await create_booking(traveller, "car", size)


@book_car.compensation
async def cancel_car(booking: Booking | None, traveller: str, size: str) -> None:
    await cancel_booking("car", size)


async def create_booking(traveller: str, offer_type: str, name: str) -> Booking:
    # The reference is the idempotency key, so the compensation can find the booking even if the
    # step's outcome is unknown.
    reference = current().key

    async def insert_booking(tx: AsyncConnection) -> Booking:
        price = await tx.scalar(
            offers.update()
            .where(offers.c.kind == offer_type, offers.c.name == name, offers.c.free > 0)
            .values(free=offers.c.free - 1)
            .returning(offers.c.price_cents)
        )
        if price is None:
            raise SoldOut(f"the {offer_type} {name!r} is not available")
        await tx.execute(
            bookings.insert().values(
                reference=reference, traveller=traveller, kind=offer_type, name=name
            )
        )
        return Booking(reference=reference, name=name, price_cents=price)

    async with database.get().begin() as tx:
        return await barrier.once(tx, insert_booking)


async def cancel_booking(offer_type: str, name: str) -> None:
    async def delete_booking(tx: AsyncConnection) -> None:
        await tx.execute(bookings.delete().where(bookings.c.reference == current().key))
        await tx.execute(
            offers.update()
            .where(offers.c.kind == offer_type, offers.c.name == name)
            .values(free=offers.c.free + 1)
        )

    async with database.get().begin() as tx:
        await barrier.undo(tx, delete_booking)
