"""The tenant saga: create all of a tenant's resources or none, at most ten concurrently."""

import asyncio
from datetime import timedelta

from pydantic import BaseModel, Field

from activities.cloud import activate_tenant, create_resource, create_tenant
from sagas import pivot, saga

AT_A_TIME = 10


class Tenant(BaseModel):
    name: str
    resources: list[str] = Field(max_length=500)
    quota: int = Field(default=100, ge=0, le=500)


@saga(task_queue="tenants", deadline=timedelta(minutes=30))
async def provision_tenant(tenant: Tenant) -> list[str]:
    """Create `tenant` and its resources, and return the resource ids."""
    await create_tenant(tenant.name, tenant.quota)
    slots = asyncio.Semaphore(AT_A_TIME)

    async def create(name: str) -> str:
        async with slots:
            return await create_resource(tenant.name, name)

    # After a failure, no further step starts. The rollback deletes the resources, then the tenant.
    ids = await asyncio.gather(*(create(name) for name in tenant.resources))

    await pivot(activate_tenant(tenant.name))
    return ids
