"""Golden tests of the barrier's stored format.

The literals are the schema and the rows that version 0.1.0 writes. Deployed databases contain such
rows, so fix the code if a test fails. Do not update the literals.
"""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import pytest
from pydantic import BaseModel, Field
from sqlalchemy import MetaData, text
from sqlalchemy.schema import CreateTable

from sagas import UsageError, barrier
from sagas.barrier.operations import once, prune, undo
from sagas.barrier.rows import AlreadyUndone
from tests.barrier.database import create_writer

RELEASED_DDL = {
    "sqlite": (
        'CREATE TABLE sagas_barrier ( "key" VARCHAR(255) NOT NULL, kind VARCHAR(6) NOT NULL, '
        'result TEXT, created_at DATETIME NOT NULL, PRIMARY KEY ("key", kind) )'
    ),
    "postgresql": (
        "CREATE TABLE sagas_barrier ( key VARCHAR(255) NOT NULL, kind VARCHAR(6) NOT NULL, "
        "result TEXT, created_at TIMESTAMP WITH TIME ZONE NOT NULL, PRIMARY KEY (key, kind) )"
    ),
}
# SQLite stores a timestamp as UTC text without an offset.
TIMESTAMP_FORMATS = {"sqlite": "%Y-%m-%d %H:%M:%S.%f", "postgresql": "%Y-%m-%d %H:%M:%S.%f+00"}
RELEASED_TIMESTAMP = datetime(2020, 1, 2, 3, 4, 5, 678901, UTC)


class Currency(Enum):
    EURO = "EUR"


@dataclass
class Shipment:
    tracking_id: str
    weight: float


class Hold(BaseModel):
    hold_id: int = Field(alias="holdId")
    price: Decimal


UUID_TEXT = "12345678-1234-5678-1234-567812345678"

# Each entry maps an idempotency key to `returns`, the action's result and the `result` column.
RELEASED_RESULTS = {
    "none": (Any, None, "null"),
    "bool": (Any, True, "true"),
    "int": (Any, 2**70, "1180591620717411303424"),
    "float": (Any, 1.5, "1.5"),
    "infinity": (float, float("inf"), '"Infinity"'),
    "str": (Any, 'é "quoted" \0\n', '"é \\"quoted\\" \\u0000\\n"'),
    "list": (Any, [1, "a", None], '[1,"a",null]'),
    "dict": (Any, {"id": 7, "tags": []}, '{"id":7,"tags":[]}'),
    "int keys": (dict[int, str], {1: "a"}, '{"1":"a"}'),
    "tuple": (tuple[int, str], (1, "a"), '[1,"a"]'),
    "set": (set[int], {1}, "[1]"),
    "bytes": (bytes, b"\xfb\xff\x00a", '"-_8AYQ=="'),
    "decimal": (Decimal, Decimal("1.50"), '"1.50"'),
    "uuid": (UUID, UUID(UUID_TEXT), f'"{UUID_TEXT}"'),
    "date": (date, date(2030, 1, 2), '"2030-01-02"'),
    "time": (time, time(3, 4, 5), '"03:04:05"'),
    "datetime": (datetime, datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC), '"2030-01-02T03:04:05Z"'),
    "timedelta": (timedelta, timedelta(days=1, seconds=90), '"P1DT1M30S"'),
    "enum": (Currency, Currency.EURO, '"EUR"'),
    "dataclass": (Shipment, Shipment("post-1", 2.0), '{"tracking_id":"post-1","weight":2.0}'),
    "model": (Hold, Hold(holdId=7, price=Decimal("1.50")), '{"hold_id":7,"price":"1.50"}'),
    "optional": (Hold | None, None, "null"),
}
RELEASED_RESULT_ROWS = sorted(
    (key, "action", stored_result) for key, (_, _, stored_result) in RELEASED_RESULTS.items()
)
# One key in each state. The first row's key was passed as a `UUID`, and "padded" with whitespace.
RELEASED_STATE_ROWS = [
    (UUID_TEXT, "action", "1"),
    ("compensated", "action", "2"),
    ("compensated", "undo", None),
    ("compensation first", "action", None),
    ("compensation first", "undo", None),
    ("cursor", "action", "null"),
    ("discarded", "action", "null"),
    ("incomplete", "action", None),
    ("padded", "action", "3"),
]


def read_raw_rows(database):
    with database.sync_engine.connect() as connection:
        rows = connection.execute(text("SELECT key, kind, result FROM sagas_barrier"))
        return sorted(map(tuple, rows))


def insert_raw_rows(database, rows, created_at=RELEASED_TIMESTAMP):
    timestamp = created_at.strftime(TIMESTAMP_FORMATS[database.sync_engine.dialect.name])
    statement = text(f"INSERT INTO sagas_barrier VALUES (:key, :kind, :result, '{timestamp}')")
    with database.sync_engine.begin() as tx:
        for key, kind, result in rows:
            tx.execute(statement, {"key": key, "kind": kind, "result": result})


@pytest.fixture
def released_database(database):
    """A database whose barrier table is created from `RELEASED_DDL`, not by the current code."""
    with database.sync_engine.begin() as tx:
        tx.exec_driver_sql("DROP TABLE sagas_barrier")
        tx.exec_driver_sql(RELEASED_DDL[tx.dialect.name])
    return database


def test_table_definition_matches_released_ddl(database):
    table = barrier.table(MetaData())
    ddl = str(CreateTable(table).compile(database.sync_engine))

    assert " ".join(ddl.split()) == RELEASED_DDL[database.sync_engine.dialect.name]
    assert not table.indexes


def test_already_undone_keeps_the_import_path_stored_in_histories():
    assert AlreadyUndone.__module__ == "sagas.barrier.rows"
    assert AlreadyUndone.__qualname__ == "AlreadyUndone"


async def test_each_result_type_is_written_in_released_format(database):
    for key, (result_type, result, _) in RELEASED_RESULTS.items():
        await database.run_in_transaction(
            once, lambda result=result: result, key=key, returns=result_type
        )

    assert read_raw_rows(database) == RELEASED_RESULT_ROWS


async def test_each_key_state_is_written_in_released_format(database):
    run_in_transaction = database.run_in_transaction
    await run_in_transaction(once, lambda: 1, key=UUID(UUID_TEXT))
    await run_in_transaction(once, lambda: 2, key="compensated")
    await run_in_transaction(undo, lambda: None, key="compensated")
    await run_in_transaction(undo, lambda: None, key="compensation first")
    await run_in_transaction(once, create_writer("do"), key="cursor")
    await run_in_transaction(once, lambda: "unused", key="discarded", returns=None)
    with pytest.raises(UsageError):
        await run_in_transaction(once, lambda tx: tx.commit(), key="incomplete")
    await run_in_transaction(once, lambda: 3, key=" padded\r\n")

    assert read_raw_rows(database) == RELEASED_STATE_ROWS


async def test_created_at_is_written_in_utc(database):
    earliest = datetime.now(UTC)
    await database.run_in_transaction(once, lambda: 1, key="k")
    latest = datetime.now(UTC)

    with database.sync_engine.connect() as connection:
        created_at = connection.scalar(text("SELECT created_at FROM sagas_barrier"))
    if database.sync_engine.dialect.name == "sqlite":
        created_at = datetime.strptime(created_at, TIMESTAMP_FORMATS["sqlite"]).replace(tzinfo=UTC)
    assert earliest <= created_at <= latest


async def test_released_results_are_returned_to_duplicates_and_compensations(released_database):
    insert_raw_rows(released_database, RELEASED_RESULT_ROWS)
    run_in_transaction, received_results = released_database.run_in_transaction, []

    def receive_result(tx, result):
        received_results.append(result)

    for key, (result_type, expected, _) in RELEASED_RESULTS.items():
        options = {"key": key, "returns": result_type}
        result = await run_in_transaction(once, create_writer("do"), **options)
        assert (result, type(result)) == (expected, type(expected))
        assert await run_in_transaction(undo, receive_result, **options) is True

    assert received_results == [result for _, result, _ in RELEASED_RESULTS.values()]
    assert released_database.read_effects() == []


async def test_released_key_states_are_honoured(released_database):
    insert_raw_rows(released_database, RELEASED_STATE_ROWS)
    run_in_transaction, write_effect = released_database.run_in_transaction, create_writer("do")

    expected_results = {UUID(UUID_TEXT): 1, "cursor": None, "discarded": None, " padded ": 3}
    for key, expected in expected_results.items():
        assert await run_in_transaction(once, write_effect, key=key) == expected
    for key in ("compensated", "compensation first"):
        with pytest.raises(AlreadyUndone):
            await run_in_transaction(once, write_effect, key=key)
        assert await run_in_transaction(undo, write_effect, key=key) is False
    with pytest.raises(UsageError, match="'incomplete'"):
        await run_in_transaction(once, write_effect, key="incomplete")
    assert read_raw_rows(released_database) == RELEASED_STATE_ROWS

    assert await run_in_transaction(undo, create_writer("undo"), key="incomplete") is True
    assert released_database.read_effects() == ["undo"]


async def test_prune_compares_released_timestamps(released_database):
    recent_row = ("recent", "action", "1")
    insert_raw_rows(released_database, RELEASED_STATE_ROWS)
    insert_raw_rows(released_database, [recent_row], datetime.now(UTC) - timedelta(minutes=1))

    deleted_count = await released_database.run_in_transaction(prune, older_than=timedelta(hours=1))

    assert deleted_count == len(RELEASED_STATE_ROWS)
    assert read_raw_rows(released_database) == [recent_row]
