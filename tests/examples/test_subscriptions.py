from datetime import timedelta

from activities.database import database
from activities.licenses import licenses
from activities.payment import accounts, payments
from sagas import StepState
from sagas.testing import explore
from tests.examples.databases import (
    execute_statement,
    open_in_memory_database,
    parametrize_database,
    read_tables,
)
from workers.subscriptions import Subscription, bill_subscription

TABLES = (accounts, payments, licenses)


def assert_billed(tables, periods, available_cents):
    """Assert that Bob has paid 4.00 and has a license for exactly `periods`."""
    assert sorted(period for *_, period in tables["licenses"]) == periods
    assert [cents for *_, cents in tables["payments"]] == [4_00] * len(periods)
    assert ("bob", available_cents, 0) in tables["accounts"]


@parametrize_database
async def test_declined_periods_leave_paid_periods_of_earlier_runs(engine, temporal, monkeypatch):
    monkeypatch.setattr("sagas.engine.execution.SUGGESTED_STEPS_PER_RUN", 3)
    plan = Subscription(customer="bob", price_cents=4_00, period_count=3, period_length=0.01)
    handle = await temporal.start_saga(bill_subscription, plan)

    assert await handle.result() == 2

    assert_billed(await read_tables(engine, *TABLES), [1, 2], 2_00)
    first_event = (await temporal.fetch_history(handle.id)).events[0]
    assert first_event.workflow_execution_started_event_attributes.continued_execution_run_id


async def test_decline_in_second_period_compensates_only_that_period(engine, harness):
    plan = Subscription(customer="bob", price_cents=4_00, period_count=3)
    await execute_statement(engine, accounts.update().values(available_cents=5_00))
    handle = await harness.start(bill_subscription, plan)

    await harness.advance(timedelta(days=45))
    assert_billed(await read_tables(engine, *TABLES), [1], 1_00)
    await execute_statement(engine, accounts.update().values(available_cents=10_00))

    assert await handle.result() == 2
    assert_billed(await read_tables(engine, *TABLES), [1, 3], 6_00)


async def test_every_license_is_paid_under_every_injected_fault():
    plan = Subscription(customer="bob", price_cents=4_00, period_count=2)
    async with open_in_memory_database(*TABLES) as test_database:

        async def start_scenario(harness):
            test_database.restore_snapshot()
            harness.override(database, test_database.engine)
            return await harness.start(bill_subscription, plan)

        def check_tables(report):
            periods, period = [], 0
            for step in report.steps:
                period += step.name == "grant_license"
                if step.name == "capture_payment" and step.state is StepState.DONE:
                    periods.append(period)
            assert_billed(test_database.read_tables(), periods, 10_00 - 4_00 * len(periods))

        exploration = await explore(start_scenario, check=check_tables)

    assert not exploration.never_ran
