"""Card payment steps: a reversible authorization, followed by an irreversible capture."""

from pydantic import BaseModel
from sqlalchemy import Column, Integer, String, Table
from sqlalchemy.ext.asyncio import AsyncConnection

from activities.database import database, metadata, register_seed_rows
from sagas import Rejected, barrier, current, step

accounts = Table(
    "accounts",
    metadata,
    Column("customer", String, primary_key=True),
    Column("available_cents", Integer, nullable=False),
    Column("held_cents", Integer, nullable=False),
)
register_seed_rows(accounts, ("alice", 5_000_00, 0), ("bob", 10_00, 0))

payments = Table(
    "payments",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("saga_id", String, nullable=False),
    Column("customer", String, nullable=False),
    Column("cents", Integer, nullable=False),
)


class CardDeclined(Rejected):
    pass


class Authorization(BaseModel):
    customer: str
    cents: int


class Payment(BaseModel):
    id: int
    cents: int


@step
async def authorize_payment(customer: str, cents: int) -> Authorization:
    async def hold_funds(tx: AsyncConnection) -> Authorization:
        account_update = await tx.execute(
            accounts.update()
            .where(accounts.c.customer == customer, accounts.c.available_cents >= cents)
            .values(
                available_cents=accounts.c.available_cents - cents,
                held_cents=accounts.c.held_cents + cents,
            )
        )
        if not account_update.rowcount:
            raise CardDeclined(f"the card does not cover {cents / 100:.2f}")
        return Authorization(customer=customer, cents=cents)

    async with database.get().begin() as tx:
        return await barrier.once(tx, hold_funds)


@authorize_payment.compensation
async def void_authorization(
    authorization: Authorization | None, customer: str, cents: int
) -> None:
    async def release_funds(tx: AsyncConnection) -> None:
        await tx.execute(
            accounts.update()
            .where(accounts.c.customer == customer)
            .values(
                available_cents=accounts.c.available_cents + cents,
                held_cents=accounts.c.held_cents - cents,
            )
        )

    async with database.get().begin() as tx:
        await barrier.undo(tx, release_funds)


@step
async def capture_payment(authorization: Authorization) -> Payment:
    """Capture the funds of `authorization`. It has no compensation, so it is the pivot step."""

    async def capture_funds(tx: AsyncConnection) -> Payment:
        await tx.execute(
            accounts.update()
            .where(accounts.c.customer == authorization.customer)
            .values(held_cents=accounts.c.held_cents - authorization.cents)
        )
        inserted = await tx.execute(
            payments.insert()
            .values(
                saga_id=current().saga_id,
                customer=authorization.customer,
                cents=authorization.cents,
            )
            .returning(payments.c.id)
        )
        return Payment(id=inserted.scalar_one(), cents=authorization.cents)

    async with database.get().begin() as tx:
        return await barrier.once(tx, capture_funds)
