import uuid

import pytest
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.postgres import start_postgres_server
from tests.barrier.database import Database, metadata
from tests.docs.test_python_blocks import namespace  # noqa: F401


@pytest.fixture(scope="session")
def postgres_url():
    with start_postgres_server() as url:
        yield url


async def _create_database(sync_url, async_url):
    database = Database(create_engine(sync_url), create_async_engine(async_url))
    metadata.create_all(database.sync_engine)
    return database


@pytest.fixture
async def postgres(postgres_url):
    """A PostgreSQL database with empty tables, in a schema that is unique to the test."""
    schema = f"test_{uuid.uuid4().hex}"
    url = make_url(postgres_url).update_query_dict({"options": f"-csearch_path={schema}"})
    admin_engine = create_engine(url)
    with admin_engine.begin() as tx:
        tx.exec_driver_sql(f"CREATE SCHEMA {schema}")
    admin_engine.dispose()
    database = await _create_database(url, url)
    yield database
    await database.close()


@pytest.fixture
async def sqlite(tmp_path):
    database = await _create_database(
        f"sqlite:///{tmp_path}/db", f"sqlite+aiosqlite:///{tmp_path}/db"
    )
    yield database
    await database.close()


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def add_django_database(monkeypatch):
    """A function that registers a `Database` under a Django alias, for the duration of the test."""
    import django
    from django.conf import settings
    from django.db import connections

    if not settings.configured:
        settings.configure(INSTALLED_APPS=["sagas.barrier.django"], LOGGING_CONFIG=None)
        django.setup()

    def discard_connections():
        for connection in connections.all(initialized_only=True):
            connection.close()
            del connections[connection.alias]

    def add_database(database, alias="default", **options):
        entry = database.get_django_settings()
        entry.setdefault("OPTIONS", {}).update(options)
        entry = connections.configure_settings({"default": entry})["default"]
        monkeypatch.setitem(connections.settings, alias, entry)
        return database

    discard_connections()
    yield add_database
    discard_connections()
