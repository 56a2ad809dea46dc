"""Argument validation in `once`, `undo` and `prune`."""

import uuid
from datetime import date
from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel
from sqlalchemy import MetaData, create_engine, event
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from sagas import InvalidValue, UsageError, barrier
from sagas.barrier.operations import once, prune, undo
from tests.barrier.database import TX_TYPES, Database, await_if_needed, create_writer

OPERATIONS = [
    lambda tx: once(tx, create_writer("do"), key="k"),
    lambda tx: undo(tx, create_writer("undo"), key="k"),
    lambda tx: prune(tx, older_than=0),
]


class Hold(BaseModel):
    price: Decimal
    until: date


HOLD = Hold(price=Decimal("1.50"), until=date(2030, 1, 2))


async def get_annotated_hold(tx, note="") -> Hold:
    return HOLD


@pytest.mark.parametrize(
    ("fn", "options", "expected"),
    [
        (lambda: HOLD, {"returns": Hold}, HOLD),
        (lambda: [HOLD, None], {"returns": list[Hold | None]}, [HOLD, None]),
        (get_annotated_hold, {}, HOLD),
        (partial(get_annotated_hold, note="x"), {}, HOLD),
        (lambda: object(), {"returns": None}, None),
        (lambda text="nul \0 and ' quote": text, {}, "nul \0 and ' quote"),
    ],
)
async def test_first_and_duplicate_calls_return_result_of_declared_type(
    database, fn, options, expected
):
    for _ in range(2):
        assert await database.run_in_transaction(once, fn, key="k", **options) == expected


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({}, "specify its type with returns="), ({"returns": int}, "valid integer")],
)
async def test_result_that_fails_round_trip_raises_invalid_value_and_rolls_back(
    sqlite, options, expected_message
):
    async def add_hold(tx):
        await create_writer("do")(tx)
        return HOLD

    async with sqlite.begin_transaction() as tx:
        with pytest.raises(InvalidValue, match=expected_message):
            await once(tx, add_hold, key="k", **options)
    assert sqlite.read_effects() == sqlite.read_barrier_rows() == []


async def test_compensation_receives_stored_result_of_action(sqlite):
    async def release_hold(tx, hold: Hold):
        await create_writer(f"release {hold.until.year}")(tx)

    await sqlite.run_in_transaction(once, get_annotated_hold, key="k")
    await sqlite.run_in_transaction(undo, release_hold, key="k")
    assert sqlite.read_effects() == ["release 2030"]


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_operation_without_open_transaction_raises_usage_error(database, operation):
    async with (
        database.async_engine.connect() as connection,
        AsyncSession(database.async_engine) as session,
    ):
        with (
            database.sync_engine.connect() as sync_connection,
            Session(database.sync_engine) as sync_session,
        ):
            for tx in (connection, session, sync_connection, sync_session, database.async_engine):
                with pytest.raises(UsageError, match=r"engine\.begin\(\)"):
                    await await_if_needed(operation(tx))
    assert database.read_effects() == database.read_barrier_rows() == []


@pytest.mark.parametrize("tx_type", TX_TYPES)
@pytest.mark.parametrize("autocommit_source", ["engine", "options", "driver"])
async def test_operation_in_autocommit_mode_raises_usage_error(
    database, tx_type, autocommit_source
):
    options = {
        "engine": {"isolation_level": "AUTOCOMMIT"},
        "options": {"execution_options": {"isolation_level": "AUTOCOMMIT"}},
        "driver": {"connect_args": {"autocommit": True}},
    }[autocommit_source]
    autocommit_database = Database(
        create_engine(database.sync_engine.url, **options),
        create_async_engine(database.async_engine.url, **options),
    )
    for operation in OPERATIONS:
        with pytest.raises(UsageError, match="autocommit"):
            await autocommit_database.run_in_transaction(operation, tx_type=tx_type)
    await autocommit_database.close()
    assert database.read_effects() == database.read_barrier_rows() == []


@pytest.mark.parametrize("tx_type", TX_TYPES)
@pytest.mark.parametrize("connect_args", [{"autocommit": False}, {"isolation_level": None}])
async def test_both_documented_sqlite_transaction_configurations_are_supported(
    sqlite, tx_type, connect_args
):
    transactional_database = Database(
        create_engine(sqlite.sync_engine.url, connect_args=connect_args),
        create_async_engine(sqlite.async_engine.url, connect_args=connect_args),
    )
    if "isolation_level" in connect_args:
        for engine in (
            transactional_database.sync_engine,
            transactional_database.async_engine.sync_engine,
        ):
            event.listen(engine, "begin", lambda tx: tx.exec_driver_sql("BEGIN IMMEDIATE"))
    async with transactional_database.begin_transaction(tx_type) as tx:
        await await_if_needed(once(tx, create_writer("rolled back"), key="k"))
        await await_if_needed(tx.rollback())
    for _ in range(2):
        await transactional_database.run_in_transaction(
            once, create_writer("do"), key="k", tx_type=tx_type
        )
    await transactional_database.close()
    assert sqlite.read_effects() == ["do"]


async def test_scoped_sessions_are_supported(sqlite):
    sync_session = scoped_session(sessionmaker(sqlite.sync_engine))
    with sync_session.begin():
        once(sync_session, create_writer("do"), key="k")
    async_session = async_scoped_session(
        async_sessionmaker(sqlite.async_engine), lambda: "one scope"
    )
    async with async_session.begin():
        await undo(async_session, create_writer("undo"), key="k")
    assert sqlite.read_effects() == ["do", "undo"]


def generate_write(tx):
    yield create_writer("do")(tx)


@pytest.mark.parametrize("fn", [get_annotated_hold, generate_write])
async def test_function_returning_unexecuted_coroutine_or_generator_raises_usage_error(sqlite, fn):
    async with sqlite.begin_transaction("connection") as tx:
        with pytest.raises(UsageError, match="fn returned an unexecuted"):
            once(tx, fn, key="k")
    assert sqlite.read_barrier_rows() == []


@pytest.mark.parametrize(
    ("fn", "expected_message"),
    [(None, "write `lambda"), (lambda tx, order: None, "parameter order")],
)
async def test_non_callable_or_function_with_extra_parameter_raises_usage_error(
    sqlite, fn, expected_message
):
    with pytest.raises(UsageError, match=expected_message):
        await sqlite.run_in_transaction(once, fn, key="k")


async def test_omitted_key_outside_step_raises_usage_error(sqlite):
    with pytest.raises(UsageError, match="pass key="):
        await sqlite.run_in_transaction(once, create_writer("do"))


@pytest.mark.parametrize("key", ["", "  ", "a\0b", "k" * 256, 7, b"k"])
async def test_invalid_key_raises_invalid_value(sqlite, key):
    with pytest.raises(InvalidValue, match="key="):
        await sqlite.run_in_transaction(once, create_writer("do"), key=key)


async def test_uuid_string_and_padded_string_normalize_to_same_key(sqlite):
    key = uuid.uuid4()
    for key_variant in (key, str(key), f" {key}\r\n"):
        await sqlite.run_in_transaction(once, create_writer("do"), key=key_variant)
    assert sqlite.read_effects() == ["do"]


async def test_prune_rejects_negative_older_than(sqlite):
    with pytest.raises(InvalidValue, match="older_than=-1"):
        await sqlite.run_in_transaction(prune, older_than=-1)


def test_table_is_idempotent_and_ignores_metadata_schema():
    metadata = MetaData(schema="shop")
    assert barrier.table(metadata) is barrier.table(metadata)
    assert list(metadata.tables) == ["sagas_barrier"]
