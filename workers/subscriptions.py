"""The subscription saga: bill a customer for years, with an independent transaction per period."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from pydantic import BaseModel, Field

import sagas
from activities.licenses import grant_license
from activities.payment import CardDeclined, authorize_payment, capture_payment
from sagas import pivot, saga, transaction


class Subscription(BaseModel):
    customer: str
    price_cents: int = Field(gt=0, le=1_000_000_00)
    period_count: int = Field(gt=0)
    period_length: timedelta = Field(default=timedelta(days=30), gt=timedelta(0))


@saga(task_queue="subscriptions")
async def bill_subscription(plan: Subscription, first_period: int = 1, paid_count: int = 0) -> int:
    """Bill each period of `plan` at its start, and return the number of paid periods."""
    for period in range(first_period, plan.period_count + 1):
        # A decline compensates this period only. The periods that were paid stay paid.
        with suppress(CardDeclined):
            async with transaction(independent=True):
                await grant_license(plan.customer, period)
                held = await authorize_payment(plan.customer, plan.price_cents)
                await pivot(capture_payment(held))
            paid_count += 1

        await asyncio.sleep(plan.period_length.total_seconds())
        # A new run has an empty history, so the number of periods is unlimited.
        if sagas.should_continue_as_new():
            await sagas.continue_as_new(plan, period + 1, paid_count)
    return paid_count
