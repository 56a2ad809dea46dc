"""The delivery and refund steps of the web checkout."""

from pydantic import BaseModel, Field
from sqlalchemy import Column, Integer, String, Table, select
from sqlalchemy.ext.asyncio import AsyncConnection

import sagas
from activities.database import database, metadata, register_seed_rows
from activities.payment import Payment, accounts
from activities.stock import stock
from sagas import Rejected, barrier, current, step

storefront = sagas.ContextVar[str]("storefront", default="web")
"""The storefront that took the order. The HTTP handler sets it, and the steps read it."""

countries = Table(
    "countries",
    metadata,
    Column("code", String, primary_key=True),
    Column("delivery_days", Integer, nullable=False),
)
register_seed_rows(countries, ("PT", 2), ("NO", 5))

labels = Table(
    "labels",
    metadata,
    Column("saga_id", String, primary_key=True),
    Column("storefront", String, nullable=False),
    Column("street", String, nullable=False),
    Column("country", String, nullable=False),
)

refunds = Table(
    "refunds",
    metadata,
    Column("payment_id", Integer, primary_key=True),
    Column("storefront", String, nullable=False),
    Column("cents", Integer, nullable=False),
)


class Undeliverable(Rejected):
    pass


class Address(BaseModel):
    # PostgreSQL refuses a NUL character, and `create_label` runs after the pivot.
    street: str = Field(max_length=200, pattern=r"^[^\x00-\x1f]+$")
    country: str = Field(pattern=r"^[A-Z]{2}$")


class Quote(BaseModel):
    delivery_days: int


@step(read_only=True)
async def quote_delivery(address: Address) -> Quote:
    async with database.get().connect() as tx:
        delivery_days = await tx.scalar(
            select(countries.c.delivery_days).where(countries.c.code == address.country)
        )
    if delivery_days is None:
        raise Undeliverable(f"there is no delivery to country {address.country!r}")
    return Quote(delivery_days=delivery_days)


@step
async def create_label(address: Address) -> None:
    async def insert_label(tx: AsyncConnection) -> None:
        await tx.execute(
            labels.insert().values(
                saga_id=current().saga_id, storefront=storefront.get(), **address.model_dump()
            )
        )

    async with database.get().begin() as tx:
        await barrier.once(tx, insert_label)


@step
async def refund_payment(customer: str, payment: Payment) -> None:
    async def return_funds(tx: AsyncConnection) -> None:
        await tx.execute(
            accounts.update()
            .where(accounts.c.customer == customer)
            .values(available_cents=accounts.c.available_cents + payment.cents)
        )
        await tx.execute(
            refunds.insert().values(
                payment_id=payment.id, storefront=storefront.get(), cents=payment.cents
            )
        )

    async with database.get().begin() as tx:
        await barrier.once(tx, return_funds)


@step
async def restock_goods(sku: str, quantity: int) -> None:
    async def restock(tx: AsyncConnection) -> None:
        await tx.execute(
            stock.update().where(stock.c.sku == sku).values(available=stock.c.available + quantity)
        )

    async with database.get().begin() as tx:
        await barrier.once(tx, restock)
