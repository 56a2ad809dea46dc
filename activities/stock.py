"""The step that reserves stock for an order, and its compensation."""

from pydantic import BaseModel
from sqlalchemy import Column, Integer, String, Table
from sqlalchemy.ext.asyncio import AsyncConnection

from activities.database import database, metadata, register_seed_rows
from sagas import Rejected, barrier, step

stock = Table(
    "stock",
    metadata,
    Column("sku", String, primary_key=True),
    Column("price_cents", Integer, nullable=False),
    Column("available", Integer, nullable=False),
    Column("reserved", Integer, nullable=False),
)
register_seed_rows(stock, ("kettle", 40_00, 100, 0), ("teapot", 25_00, 100, 0))


class OutOfStock(Rejected):
    pass


class Reservation(BaseModel):
    sku: str
    quantity: int
    total_cents: int


@step
async def reserve_stock(sku: str, quantity: int) -> Reservation:
    async def reserve(tx: AsyncConnection) -> Reservation:
        price = await tx.scalar(
            stock.update()
            .where(stock.c.sku == sku, stock.c.available >= quantity)
            .values(available=stock.c.available - quantity, reserved=stock.c.reserved + quantity)
            .returning(stock.c.price_cents)
        )
        if price is None:
            raise OutOfStock(f"insufficient stock for sku={sku!r}, quantity={quantity}")
        return Reservation(sku=sku, quantity=quantity, total_cents=price * quantity)

    # The barrier stores the idempotency key in the same transaction, so a retry is a no-op.
    async with database.get().begin() as tx:
        return await barrier.once(tx, reserve)


@reserve_stock.compensation
async def release_stock(reservation: Reservation | None, sku: str, quantity: int) -> None:
    # `reservation` is None if the step's outcome is unknown, so use the step's arguments.
    async def release(tx: AsyncConnection) -> None:
        await tx.execute(
            stock.update()
            .where(stock.c.sku == sku)
            .values(available=stock.c.available + quantity, reserved=stock.c.reserved - quantity)
        )

    # The barrier calls `release` at most once, and only if `reserve` committed.
    async with database.get().begin() as tx:
        await barrier.undo(tx, release)
