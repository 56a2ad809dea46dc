"""Explores the saga of docs/how-to/django.md. The working directory has its `shop` package."""

import asyncio

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.management import call_command

from sagas import Status
from sagas.testing import explore


async def explore_order():
    from shop.models import Hold
    from shop.orders import place_order

    async def start_order(harness):
        await sync_to_async(call_command)("flush", "--no-input")
        return await harness.start(place_order, "tea", "visa")

    async def check_effects(report):
        held_skus = [hold.sku async for hold in Hold.objects.all()]
        assert held_skus == (["tea"] if report.status is Status.COMPLETED else [])

    exploration = await explore(start_order, check=check_effects)

    assert set(exploration.endings) >= {Status.COMPLETED, Status.COMPENSATED}
    assert exploration.never_ran == exploration.needed_person == []


if __name__ == "__main__":
    settings.configure(
        INSTALLED_APPS=["sagas.barrier.django", "shop"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    )
    django.setup()
    call_command("migrate", "--run-syncdb")
    asyncio.run(explore_order())
