from activities.cloud import NameTaken, QuotaExceeded, resources, tenants
from activities.database import database
from sagas import RolledBack, Status
from sagas.testing import explore
from tests.examples.databases import open_in_memory_database, parametrize_database, read_tables
from workers.tenants import AT_A_TIME, Tenant, provision_tenant

TABLES = (resources, tenants)
EMPTY_TABLES = {"resources": [], "tenants": []}


def build_tenant(resource_count, quota=100):
    return Tenant(
        name="acme",
        resources=[f"bucket-{index:02}" for index in range(resource_count)],
        quota=quota,
    )


def assert_provisioned(tables, tenant):
    assert tables["tenants"] == [(tenant.name, tenant.quota - len(tenant.resources), True)]
    assert sorted(name for *_, name in tables["resources"]) == tenant.resources


def get_peak_concurrency(steps):
    return max(
        sum(candidate.started_at <= step.started_at < candidate.finished_at for candidate in steps)
        for step in steps
    )


async def test_tenant_resources_are_created_with_concurrency_of_ten(engine, temporal):
    handle = await temporal.start_saga(provision_tenant, build_tenant(25))

    resource_ids = await handle.result()

    tables = await read_tables(engine, *TABLES)
    assert_provisioned(tables, build_tenant(25))
    assert sorted(resource_ids) == [row.id for row in tables["resources"]]
    assert get_peak_concurrency((await handle.report()).steps) == AT_A_TIME


# On PostgreSQL, the foreign key constraint also verifies that the tenant is deleted last.
@parametrize_database
async def test_exceeded_quota_rolls_back_resources_and_tenant(engine, temporal):
    error = await temporal.run_expecting_error(
        RolledBack, provision_tenant, build_tenant(60, quota=12)
    )

    assert isinstance(error.__cause__, QuotaExceeded)
    assert len(error.report.steps) < 60
    assert await read_tables(engine, *TABLES) == EMPTY_TABLES


@parametrize_database
async def test_duplicate_name_leaves_existing_tenant_unchanged(engine, temporal):
    await temporal.run_saga(provision_tenant, build_tenant(2))

    error = await temporal.run_expecting_error(RolledBack, provision_tenant, build_tenant(3))

    assert isinstance(error.__cause__, NameTaken)
    assert_provisioned(await read_tables(engine, *TABLES), build_tenant(2))


async def test_tenant_completes_or_rolls_back_under_every_injected_fault():
    async with open_in_memory_database(*TABLES) as test_database:

        async def start_scenario(harness):
            test_database.restore_snapshot()
            harness.override(database, test_database.engine)
            return await harness.start(provision_tenant, build_tenant(3))

        def check_tables(report):
            if report.status is Status.COMPLETED:
                assert_provisioned(test_database.read_tables(), build_tenant(3))
            else:
                assert test_database.read_tables() == EMPTY_TABLES

        exploration = await explore(start_scenario, check=check_tables)

    assert not exploration.never_ran
