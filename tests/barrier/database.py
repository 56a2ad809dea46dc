"""A test database with the barrier's table, and a table that records each effect as a row."""

import inspect
from contextlib import asynccontextmanager
from dataclasses import dataclass

from sqlalchemy import Engine, MetaData, select
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from sagas import barrier

metadata = MetaData()
barrier_table = barrier.table(metadata)

TX_TYPES = ["connection", "session", "async connection", "async session"]


class Base(DeclarativeBase):
    metadata = metadata


class Effect(Base):
    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


def create_writer(name):
    """Return a function that takes a transaction and inserts an effect called `name`."""
    return lambda tx: tx.execute(Effect.__table__.insert(), {"name": name})


async def await_if_needed(value):
    """Await `value` if it is awaitable, so that one test covers sync and async transactions."""
    return await value if inspect.isawaitable(value) else value


@dataclass
class Database:
    sync_engine: Engine
    async_engine: AsyncEngine

    @asynccontextmanager
    async def begin_transaction(self, tx_type="async connection"):
        match tx_type:
            case "connection":
                with self.sync_engine.begin() as tx:
                    yield tx
            case "session":
                with Session(self.sync_engine) as tx, tx.begin():
                    yield tx
            case "async connection":
                async with self.async_engine.begin() as tx:
                    yield tx
            case "async session":
                async with AsyncSession(self.async_engine) as tx, tx.begin():
                    yield tx

    async def run_in_transaction(self, operation, *args, tx_type="async connection", **options):
        """Call `operation(tx, *args, **options)` in a new transaction, and commit."""
        async with self.begin_transaction(tx_type) as tx:
            return await await_if_needed(operation(tx, *args, **options))

    def read_effects(self):
        with self.sync_engine.connect() as connection:
            return list(connection.scalars(select(Effect.name).order_by(Effect.id)))

    def read_barrier_rows(self):
        with self.sync_engine.connect() as connection:
            return sorted(
                map(tuple, connection.execute(select(barrier_table.c["key", "kind", "result"])))
            )

    def get_django_settings(self):
        """Return the entry of Django's `DATABASES` setting for this database."""
        url = self.sync_engine.url
        settings = {"NAME": url.database, "CONN_MAX_AGE": None}
        if url.get_backend_name() == "sqlite":
            return settings | {"ENGINE": "django.db.backends.sqlite3"}
        return settings | {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": url.host,
            "PORT": url.port,
            "USER": url.username,
            "PASSWORD": url.password,
            "OPTIONS": dict(url.query),
        }

    def fetch_column(self, sql):
        """Execute `sql` in its own transaction, and return the first column of its rows."""
        with self.sync_engine.begin() as tx:
            return tx.exec_driver_sql(sql).scalars().all()

    async def close(self):
        self.sync_engine.dispose()
        await self.async_engine.dispose()
