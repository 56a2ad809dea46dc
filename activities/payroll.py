"""Steps that move salaries from the company's budget to the employees' balances."""

from sqlalchemy import Boolean, Column, Integer, String, Table, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncConnection

from activities.database import database, metadata, register_seed_rows
from sagas import Rejected, barrier, step

budgets = Table(
    "budgets",
    metadata,
    Column("name", String, primary_key=True),
    Column("available_cents", Integer, nullable=False),
)
register_seed_rows(budgets, ("salaries", 20_000_00))

employees = Table(
    "employees",
    metadata,
    Column("name", String, primary_key=True),
    Column("salary_cents", Integer, nullable=False),
    Column("balance_cents", Integer, nullable=False),
    Column("account_open", Boolean, nullable=False),
)
register_seed_rows(
    employees, ("carol", 4_000_00, 0, True), ("dave", 3_000_00, 0, True), ("erin", 500_00, 0, False)
)

closed_periods = Table(
    "closed_periods",
    metadata,
    Column("period", String, primary_key=True),
    Column("total_cents", Integer, nullable=False),
)


class UnknownEmployee(Rejected):
    pass


class BudgetExceeded(Rejected):
    pass


class AccountClosed(Rejected):
    pass


class PeriodClosed(Rejected):
    pass


@step(read_only=True)
async def get_salary(employee: str) -> int:
    async with database.get().connect() as tx:
        cents: int | None = await tx.scalar(
            select(employees.c.salary_cents).where(employees.c.name == employee)
        )
    if cents is None:
        raise UnknownEmployee(f"there is no employee {employee!r}")
    return cents


@step
async def debit_budget(cents: int) -> None:
    async def debit(tx: AsyncConnection) -> None:
        budget_update = await tx.execute(
            budgets.update()
            .where(budgets.c.available_cents >= cents)
            .values(available_cents=budgets.c.available_cents - cents)
        )
        if not budget_update.rowcount:
            raise BudgetExceeded(f"the budget does not cover {cents / 100:.2f}")

    async with database.get().begin() as tx:
        await barrier.once(tx, debit)


@debit_budget.compensation
async def credit_budget(_: None, cents: int) -> None:
    async def credit(tx: AsyncConnection) -> None:
        await tx.execute(budgets.update().values(available_cents=budgets.c.available_cents + cents))

    async with database.get().begin() as tx:
        await barrier.undo(tx, credit)


@step
async def deposit_salary(employee: str, cents: int) -> None:
    async def deposit(tx: AsyncConnection) -> None:
        employee_update = await tx.execute(
            employees.update()
            .where(employees.c.name == employee, employees.c.account_open)
            .values(balance_cents=employees.c.balance_cents + cents)
        )
        if not employee_update.rowcount:
            raise AccountClosed(f"the account of {employee!r} is closed")

    async with database.get().begin() as tx:
        await barrier.once(tx, deposit)


@deposit_salary.compensation
async def reverse_deposit(_: None, employee: str, cents: int) -> None:
    async def reverse(tx: AsyncConnection) -> None:
        await tx.execute(
            employees.update()
            .where(employees.c.name == employee)
            .values(balance_cents=employees.c.balance_cents - cents)
        )

    async with database.get().begin() as tx:
        await barrier.undo(tx, reverse)


@step
async def close_period(period: str, total_cents: int) -> None:
    """Record that `period` is paid. It has no compensation, so it is the pivot step."""

    async def insert_period(tx: AsyncConnection) -> None:
        try:
            await tx.execute(closed_periods.insert().values(period=period, total_cents=total_cents))
        except IntegrityError:
            raise PeriodClosed(f"period {period!r} is already closed") from None

    async with database.get().begin() as tx:
        await barrier.once(tx, insert_period)
