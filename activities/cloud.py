"""Steps that provision tenants. The tables simulate a cloud provider's control plane."""

from sqlalchemy import Boolean, Column, ForeignKey, Integer, String, Table
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncConnection

from activities.database import database, metadata
from sagas import Rejected, barrier, current, step

tenants = Table(
    "tenants",
    metadata,
    Column("name", String, primary_key=True),
    Column("quota_left", Integer, nullable=False),
    Column("active", Boolean, nullable=False, default=False),
)

resources = Table(
    "resources",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", ForeignKey(tenants.c.name), nullable=False),
    Column("name", String, nullable=False),
)


class NameTaken(Rejected):
    pass


class QuotaExceeded(Rejected):
    pass


@step
async def create_tenant(name: str, quota: int) -> None:
    async def insert_tenant(tx: AsyncConnection) -> None:
        try:
            await tx.execute(tenants.insert().values(name=name, quota_left=quota))
        except IntegrityError:
            raise NameTaken(f"tenant {name!r} already exists") from None

    async with database.get().begin() as tx:
        await barrier.once(tx, insert_tenant)


@create_tenant.compensation
async def delete_tenant(_: None, name: str, quota: int) -> None:
    async def delete_tenant_row(tx: AsyncConnection) -> None:
        await tx.execute(tenants.delete().where(tenants.c.name == name))

    # Without the barrier, compensating a call that timed out could delete a tenant of the same
    # name that another saga created.
    async with database.get().begin() as tx:
        await barrier.undo(tx, delete_tenant_row)


@step
async def create_resource(tenant: str, name: str) -> str:
    """Create the resource `name`, count it against the quota of `tenant`, and return its id."""

    async def insert_resource(tx: AsyncConnection) -> str:
        quota_update = await tx.execute(
            tenants.update()
            .where(tenants.c.name == tenant, tenants.c.quota_left > 0)
            .values(quota_left=tenants.c.quota_left - 1)
        )
        if not quota_update.rowcount:
            raise QuotaExceeded(f"tenant {tenant!r} has no quota left for {name!r}")
        await tx.execute(resources.insert().values(id=current().key, tenant=tenant, name=name))
        return current().key

    async with database.get().begin() as tx:
        return await barrier.once(tx, insert_resource)


@create_resource.compensation
async def delete_resource(resource_id: str | None, tenant: str, name: str) -> None:
    async def delete_resource_row(tx: AsyncConnection) -> None:
        await tx.execute(resources.delete().where(resources.c.id == current().key))
        await tx.execute(
            tenants.update()
            .where(tenants.c.name == tenant)
            .values(quota_left=tenants.c.quota_left + 1)
        )

    async with database.get().begin() as tx:
        await barrier.undo(tx, delete_resource_row)


@step
async def activate_tenant(name: str) -> None:
    """Mark the tenant `name` as active. The update is idempotent, so it needs no barrier."""
    async with database.get().begin() as tx:
        await tx.execute(tenants.update().where(tenants.c.name == name).values(active=True))
