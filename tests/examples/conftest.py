import pytest

from activities.database import metadata, open_database
from benchmarks.postgres import start_postgres_server


@pytest.fixture(scope="session")
def postgres_url():
    with start_postgres_server() as url:
        yield url


@pytest.fixture
async def database_url(request, tmp_path):
    """The URL of an empty database: SQLite, unless the test is parametrized with "postgresql"."""
    if getattr(request, "param", "sqlite") == "sqlite":
        yield f"sqlite:///{tmp_path}/examples.db"
        return
    yield (url := request.getfixturevalue("postgres_url"))
    async with open_database(url) as engine, engine.begin() as tx:
        await tx.run_sync(metadata.drop_all)


@pytest.fixture
async def engine(database_url, monkeypatch):
    """An engine for the test. The steps connect to the same database through `DATABASE_URL`."""
    monkeypatch.setenv("DATABASE_URL", database_url)
    async with open_database(database_url) as database_engine:
        yield database_engine
