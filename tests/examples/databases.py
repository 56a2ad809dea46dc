"""Read and reset the examples' tables in tests."""

import sqlite3
import uuid
from contextlib import asynccontextmanager, closing

import pytest

from activities.database import open_database

parametrize_database = pytest.mark.parametrize(
    "database_url", ["sqlite", "postgresql"], indirect=True
)


async def read_tables(engine, *tables):
    """Return the sorted rows of each of `tables`, keyed by table name."""
    async with engine.connect() as tx:
        return {table.name: sorted(await tx.execute(table.select())) for table in tables}


async def execute_statement(engine, statement):
    async with engine.begin() as tx:
        await tx.execute(statement)


class InMemoryDatabase:
    """A database that an `explore` scenario restores to its initial rows before each schedule.

    Restores and reads use `sqlite3` directly, which is many times faster than `engine`.
    """

    def __init__(self, engine, connection, snapshot, tables):
        self.engine, self._tables = engine, tables
        self._connection, self._snapshot = connection, snapshot
        connection.backup(snapshot)
        self.initial_rows = self.read_tables()

    def read_tables(self):
        return {
            table.name: sorted(self._connection.execute(f"SELECT * FROM {table.name}"))
            for table in self._tables
        }

    def restore_snapshot(self):
        self._snapshot.backup(self._connection)


@asynccontextmanager
async def open_in_memory_database(*tables):
    """Yield an `InMemoryDatabase` for `tables`. SQLite deletes it with its last connection."""
    uri = f"file:/{uuid.uuid4()}?vfs=memdb"
    with (
        closing(sqlite3.connect(uri, uri=True)) as connection,
        closing(sqlite3.connect(":memory:")) as snapshot,
    ):
        async with open_database(f"sqlite:///{uri}&uri=true") as engine:
            yield InMemoryDatabase(engine, connection, snapshot, tables)
