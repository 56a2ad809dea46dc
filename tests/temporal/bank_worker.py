"""A worker process for the crash tests. Its state is in a SQLite file, which survives a crash.

A step or compensation blocks at a checkpoint while the `breakpoints` table contains that
checkpoint. A step raises `Rejected` while the `closed_accounts` table contains its account.
"""

import asyncio
import os
import sqlite3
import sys
from contextlib import closing

import sagas
from sagas import Rejected, Retry, current, now, saga, step
from sagas.runtimes.temporal.heartbeats import heartbeats_per_timeout

SCHEMA = """
    create table entries (key primary key, account, cents);
    create table log (checkpoint);
    create table breakpoints (checkpoint);
    create table closed_accounts (account);
"""


def execute_sql(statement, *parameters, path=None):
    with (
        closing(sqlite3.connect(path or os.environ["BANK_DATABASE"], timeout=30)) as connection,
        connection,
    ):
        return connection.execute(statement, parameters).fetchall()


async def pass_checkpoint(checkpoint):
    """Log `checkpoint`, then block while it has a breakpoint."""
    execute_sql("insert into log values (?)", checkpoint)
    while execute_sql("select 1 from breakpoints where checkpoint = ?", checkpoint):
        await asyncio.sleep(0.02)


@step(retry=Retry(attempts=1), settle=0, heartbeat_timeout=8)
async def post_entry(account: str, cents: int) -> None:
    if execute_sql("select 1 from closed_accounts where account = ?", account):
        raise Rejected(f"{account} is closed")
    execute_sql("insert or ignore into entries values (?, ?, ?)", current().key, account, cents)
    await pass_checkpoint(f"posted {account}")


@post_entry.compensation
async def delete_entry(result: None, account: str, cents: int) -> None:
    execute_sql("delete from entries where key = ?", current().key)
    await pass_checkpoint(f"deleted {account}")


async def post_entries(accounts):
    """Post an entry to each of `accounts`. For the name "clock", call `now()` instead."""
    for account in accounts:
        if account == "clock":
            now()
        else:
            await post_entry(account, 10)


@saga
async def transfer_funds(accounts: list[str]) -> None:
    await post_entries(accounts)


@saga(local=True)
async def transfer_funds_locally(accounts: list[str]) -> None:
    await post_entries(accounts)


async def main(address, task_queue):
    heartbeats_per_timeout.set(8)
    client = await sagas.connect(address)
    await sagas.Worker(client, transfer_funds, transfer_funds_locally, task_queue=task_queue).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
