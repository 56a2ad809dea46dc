"""The step that grants a customer access for one billing period, and its compensation."""

from sqlalchemy import Column, Integer, String, Table
from sqlalchemy.ext.asyncio import AsyncConnection

from activities.database import database, metadata
from sagas import barrier, current, step

licenses = Table(
    "licenses",
    metadata,
    Column("id", String, primary_key=True),
    Column("customer", String, nullable=False),
    Column("period", Integer, nullable=False),
)


@step
async def grant_license(customer: str, period: int) -> None:
    async def insert_license(tx: AsyncConnection) -> None:
        await tx.execute(
            licenses.insert().values(id=current().key, customer=customer, period=period)
        )

    async with database.get().begin() as tx:
        await barrier.once(tx, insert_license)


@grant_license.compensation
async def revoke_license(_: None, customer: str, period: int) -> None:
    async def delete_license(tx: AsyncConnection) -> None:
        await tx.execute(licenses.delete().where(licenses.c.id == current().key))

    async with database.get().begin() as tx:
        await barrier.undo(tx, delete_license)
