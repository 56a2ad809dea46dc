import asyncio

import pytest

from activities.database import database
from activities.payroll import (
    AccountClosed,
    BudgetExceeded,
    PeriodClosed,
    UnknownEmployee,
    budgets,
    closed_periods,
    employees,
)
from sagas import RolledBack, Status
from sagas.testing import explore
from tests.examples.databases import (
    execute_statement,
    open_in_memory_database,
    parametrize_database,
    read_tables,
)
from workers.payroll import Payroll, pay_employee, run_payroll

TABLES = (budgets, employees, closed_periods)
PAYROLL = Payroll(period="2027-01", employees={"carol", "dave"})
PAID_ROWS = {
    "budgets": [("salaries", 13_000_00)],
    "employees": [
        ("carol", 4_000_00, 4_000_00, True),
        ("dave", 3_000_00, 3_000_00, True),
        ("erin", 500_00, 0, False),
    ],
    "closed_periods": [("2027-01", 7_000_00)],
}


@pytest.mark.parametrize(
    ("employee", "expected_cause"), [("erin", AccountClosed), ("nobody", UnknownEmployee)]
)
async def test_failed_payroll_pays_nobody_and_can_be_run_again(
    engine, temporal, employee, expected_cause
):
    initial_rows = await read_tables(engine, *TABLES)
    payroll = Payroll(period=PAYROLL.period, employees={*PAYROLL.employees, employee})

    error = await temporal.run_expecting_error(RolledBack, run_payroll, payroll)

    assert isinstance(error.__cause__, expected_cause)
    assert await read_tables(engine, *TABLES) == initial_rows
    assert await temporal.run_saga(run_payroll, PAYROLL) == 7_000_00
    assert await read_tables(engine, *TABLES) == PAID_ROWS


@parametrize_database
async def test_rejected_pivot_compensates_completed_children(engine, temporal):
    await temporal.run_saga(run_payroll, PAYROLL)

    error = await temporal.run_expecting_error(RolledBack, run_payroll, PAYROLL)

    assert isinstance(error.__cause__, PeriodClosed)
    assert await read_tables(engine, *TABLES) == PAID_ROWS
    children = [temporal.get_handle(pay_employee, s.child) for s in error.report.steps if s.child]
    assert [(await child.report()).status for child in children] == [Status.COMPENSATED] * 2


async def test_exactly_one_concurrent_payroll_completes_if_budget_covers_one(engine, temporal):
    await execute_statement(engine, budgets.update().values(available_cents=8_000_00))
    handles = [
        await temporal.start_saga(run_payroll, Payroll(period=period, employees=PAYROLL.employees))
        for period in ("2027-01", "2027-02", "2027-03")
    ]

    results = await asyncio.gather(*(handle.result() for handle in handles), return_exceptions=True)

    causes = [result.__cause__ for result in results if isinstance(result, Exception)]
    assert [type(error) for error in causes] == [BudgetExceeded] * 2
    rows = await read_tables(engine, *TABLES)
    assert rows["budgets"] == [("salaries", 1_000_00)]
    assert rows["employees"] == PAID_ROWS["employees"] and len(rows["closed_periods"]) == 1


async def test_payroll_completes_or_rolls_back_under_every_injected_fault():
    async with open_in_memory_database(*TABLES) as test_database:

        async def start_scenario(harness):
            test_database.restore_snapshot()
            harness.override(database, test_database.engine)
            return await harness.start(run_payroll, PAYROLL)

        def check_tables(report):
            is_completed = report.status is Status.COMPLETED
            expected_rows = PAID_ROWS if is_completed else test_database.initial_rows
            assert test_database.read_tables() == expected_rows

        exploration = await explore(start_scenario, check=check_tables)

    assert not exploration.never_ran
