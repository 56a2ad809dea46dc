import asyncio
from contextlib import AsyncExitStack

import pytest

from activities.database import open_database
from activities.stock import stock
from tests.examples.databases import parametrize_database, read_tables


@parametrize_database
async def test_concurrent_workers_create_tables_once(database_url):
    async with AsyncExitStack() as stack:
        open_calls = [stack.enter_async_context(open_database(database_url)) for _ in range(4)]
        engine, *_ = await asyncio.gather(*open_calls)

        assert len((await read_tables(engine, stock))["stock"]) == 2


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2"])
async def test_database_url_accepts_any_postgresql_scheme(database_url, scheme):
    async with open_database(database_url.replace("postgresql+psycopg", scheme)) as engine:
        assert len((await read_tables(engine, stock))["stock"]) == 2


@pytest.mark.parametrize(
    "invalid_url",
    ["shop", "sqlite://", "sqlite:///:memory:", "mysql://u:secret@/shop", "postgres:u:secret"],
)
async def test_invalid_url_error_includes_hint_and_omits_password(invalid_url):
    with pytest.raises(ValueError, match="set DATABASE_URL to") as exc_info:
        await open_database(invalid_url).__aenter__()

    assert "secret" not in str(exc_info.value)
