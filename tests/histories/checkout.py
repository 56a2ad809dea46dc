"""A workflow class that uses `transaction()`. The histories in `releases/` store its name.

Temporal's sandbox imports a workflow class's module for each run, so the steps are in another one.
"""

from temporalio import workflow

from sagas import transaction

with workflow.unsafe.imports_passed_through():
    from tests.histories.fulfillment import (
        Order,
        Receipt,
        book_dock,
        reserve_stock,
        ship_after_approval,
    )


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, order: Order) -> Receipt:
        async with transaction(deadline=3_600):
            await reserve_stock(order, quantity=3)
            await book_dock(order)
            return await ship_after_approval(order)
