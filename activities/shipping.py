"""The shipping step. Set `carriers.online` to false to simulate a carrier outage."""

from pydantic import BaseModel
from sqlalchemy import Boolean, Column, Integer, String, Table, select
from sqlalchemy.ext.asyncio import AsyncConnection

from activities.database import database, metadata, register_seed_rows
from activities.stock import Reservation, stock
from sagas import barrier, current, step

carriers = Table(
    "carriers",
    metadata,
    Column("name", String, primary_key=True),
    Column("online", Boolean, nullable=False),
)
register_seed_rows(carriers, ("post", True))

shipments = Table(
    "shipments",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("saga_id", String, nullable=False),
    Column("customer", String, nullable=False),
    Column("sku", String, nullable=False),
    Column("quantity", Integer, nullable=False),
)


class Shipment(BaseModel):
    tracking: str


@step
async def ship_order(customer: str, reservation: Reservation) -> Shipment:
    async def insert_shipment(tx: AsyncConnection) -> Shipment:
        carrier = await tx.scalar(select(carriers.c.name).where(carriers.c.online))
        if carrier is None:
            # An outage is transient, so raise a retryable error rather than `Rejected`.
            raise ConnectionError("the carrier is unavailable")
        await tx.execute(
            stock.update()
            .where(stock.c.sku == reservation.sku)
            .values(reserved=stock.c.reserved - reservation.quantity)
        )
        shipment_id = await tx.scalar(
            shipments.insert()
            .values(
                saga_id=current().saga_id,
                customer=customer,
                sku=reservation.sku,
                quantity=reservation.quantity,
            )
            .returning(shipments.c.id)
        )
        return Shipment(tracking=f"{carrier}-{shipment_id:06}")

    async with database.get().begin() as tx:
        return await barrier.once(tx, insert_shipment)
