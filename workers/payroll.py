"""The payroll saga: pay every employee of a period or none, with a child saga for each."""

import asyncio

from pydantic import BaseModel, Field

import sagas
from activities.payroll import close_period, debit_budget, deposit_salary, get_salary
from sagas import pivot, saga


class Payroll(BaseModel):
    period: str = Field(pattern=r"^\d{4}-\d{2}$")
    employees: set[str] = Field(max_length=500)


@saga(task_queue="payroll")
async def pay_employee(employee: str) -> int:
    cents = await get_salary(employee)
    await debit_budget(cents)
    await deposit_salary(employee, cents)
    return cents


@saga(task_queue="payroll")
async def run_payroll(payroll: Payroll) -> int:
    """Pay the employees of `payroll`, and return the total in cents."""
    # The lock is held until the rollback ends, so no other payroll sees a partly debited budget.
    await sagas.acquire_lock("budget")

    # A child's id is an idempotency key. With new ids, a failed period can be run again.
    prefix = f"pay-{payroll.period}-{sagas.uuid4()}"
    salaries = await asyncio.gather(
        *(pay_employee.run_child(f"{prefix}-{name}", name) for name in sorted(payroll.employees))
    )

    # If a child or this step is rejected, the children that have completed are compensated.
    await pivot(close_period(payroll.period, sum(salaries)))
    return sum(salaries)
