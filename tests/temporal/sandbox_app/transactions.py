"""An ordinary workflow that calls a function of a passthrough module in a transaction."""

from temporalio import workflow

from sagas import transaction
from tests.temporal.sandbox_app.steps import check_booking, generate_id


@workflow.defn
class BookingWorkflow:
    @workflow.run
    async def run(self) -> None:
        async with transaction():
            await check_booking(generate_id())
