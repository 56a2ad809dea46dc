"""The examples' database: `DATABASE_URL` if it is set, and otherwise a SQLite file."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from sqlalchemy import URL, Connection, MetaData, Table, event, make_url, text
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from sagas import barrier, resource

DEFAULT_URL = "sqlite:///examples.db"
ASYNC_DRIVERS = {
    "sqlite": "sqlite+aiosqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
}
# These serialize table creation between workers that start concurrently.
SCHEMA_LOCK_STATEMENTS = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": "SELECT pg_advisory_xact_lock(1)",
}

metadata = MetaData()
barrier.table(metadata)


@resource
async def database() -> AsyncIterator[AsyncEngine]:
    """The connection pool that all steps of a worker share."""
    async with open_database(os.environ.get("DATABASE_URL", "").strip() or DEFAULT_URL) as engine:
        yield engine


@asynccontextmanager
async def open_database(database_url: str) -> AsyncIterator[AsyncEngine]:
    """Connect to `database_url` and create missing tables. In production, use migrations."""
    url = build_async_url(database_url)
    if url.get_backend_name() == "sqlite":
        # SQLite allows one writer. Queueing for a connection is fairer than polling for the lock.
        engine = create_async_engine(url, pool_size=1, max_overflow=0)
    else:
        engine = create_async_engine(url, pool_pre_ping=True)
    try:
        async with engine.begin() as tx:
            await tx.execute(text(SCHEMA_LOCK_STATEMENTS[engine.name]))
            await tx.run_sync(metadata.create_all)
        yield engine
    finally:
        await engine.dispose()


def build_async_url(database_url: str) -> URL:
    """Parse `database_url`, and replace its driver with the async driver for its backend."""
    hint = f"set DATABASE_URL to {DEFAULT_URL} or postgresql://user:password@host/name"
    try:
        url = make_url(database_url)
    except ArgumentError, ValueError:
        # The message omits `database_url`, which may contain a password.
        raise ValueError(f"database_url is not a valid URL; {hint}") from None
    driver = ASYNC_DRIVERS.get(url.get_backend_name())
    if not driver or url.database in (None, "", ":memory:"):
        raise ValueError(f"{url} is neither a SQLite file nor a PostgreSQL database; {hint}")
    return url.set(drivername=driver)


def register_seed_rows(table: Table, *rows: tuple[object, ...]) -> None:
    """Insert `rows` when `table` is created, so that the examples run on an empty database."""

    @event.listens_for(table, "after_create")
    def insert_seed_rows(table: Table, tx: Connection, **_: Any) -> None:
        tx.execute(table.insert().values(rows))
