"""Run three orders on a temporary Temporal server and database. Invoked by `make demo`."""

import asyncio
import logging
import sys
from contextlib import suppress

from rich import box
from rich.table import Table
from sqlalchemy.ext.asyncio import AsyncEngine
from temporalio.client import Client

import sagas
from activities.payment import accounts, payments
from activities.shipping import carriers, shipments
from activities.stock import stock
from sagas.cli.output import get_console, print_line, print_lines
from sagas.cli.processes.shutdown import install_stop_handlers
from sagas.cli.timeline import render_timeline, render_title
from sagas.client.dev_server import find_free_port
from workers.environment import start_temporary_environment
from workers.orders import Order, Receipt, place_order

WAIT_TIMEOUT = 60
"""Seconds to wait for a saga. A failing compensation would otherwise block the demo for an hour."""


async def place_orders(client: Client, engine: AsyncEngine) -> None:
    print_heading("1. Alice orders two kettles. Every step succeeds.")
    order = Order(customer="alice", sku="kettle", quantity=2)
    await print_timeline(await place_order.start(client, "order-1", order))

    print_heading("2. Bob orders a kettle. His card is declined, so the stock is released.")
    order = Order(customer="bob", sku="kettle")
    await print_timeline(await place_order.start(client, "order-2", order))

    print_heading(
        "3. Alice orders a teapot during a carrier outage. Shipping is retried after the pivot."
    )
    await set_carrier_status(engine, online=False)
    handle = await place_order.start(client, "order-3", Order(customer="alice", sku="teapot"))
    await wait_for_retry(handle)
    await set_carrier_status(engine, online=True)
    await print_timeline(handle)

    print_heading("Final database state")
    await print_tables(engine)


async def set_carrier_status(engine: AsyncEngine, *, online: bool) -> None:
    async with engine.begin() as tx:
        await tx.execute(carriers.update().values(online=online))


async def wait_for_retry(handle: sagas.Handle[Receipt]) -> None:
    async with asyncio.timeout(WAIT_TIMEOUT):
        while not any(step.attempts > 1 for step in (await handle.report()).steps):
            await asyncio.sleep(0.05)


def print_heading(text: str) -> None:
    print_line()
    print_line((text, "bold"))


async def print_timeline(handle: sagas.Handle[Receipt]) -> None:
    try:
        with suppress(sagas.RolledBack):
            await handle.result(timeout=WAIT_TIMEOUT)
    finally:
        report = await handle.report()
        print_lines([render_title(report), *render_timeline(report)])


async def print_tables(engine: AsyncEngine) -> None:
    async with engine.connect() as tx:
        for table in (stock, accounts, payments, shipments):
            rich_table = Table(
                *table.c.keys(), title=table.name, title_justify="left", box=box.SQUARE
            )
            for row in await tx.execute(table.select().order_by(*table.primary_key)):
                rich_table.add_row(*map(str, row))
            get_console().print(rich_table)


async def main() -> None:
    ui_port = find_free_port() if sys.stdout.isatty() else None
    async with start_temporary_environment(place_order, ui_port) as (client, engine):
        await place_orders(client, engine)
        if ui_port:
            print_heading(
                f"The Temporal UI is at http://localhost:{ui_port} until you press Ctrl-C."
            )
            await install_stop_handlers().wait()


if __name__ == "__main__":
    # The printed timelines already show the simulated failures, so their warnings are hidden.
    logging.basicConfig(level=logging.ERROR)
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
