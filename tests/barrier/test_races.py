"""Concurrent transactions with one key, on PostgreSQL at each isolation level and on SQLite."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from threading import Barrier

import pytest
from psycopg.errors import SerializationFailure
from sqlalchemy import event, text
from sqlalchemy.exc import OperationalError

from sagas.barrier.operations import once, prune, undo
from sagas.barrier.rows import AlreadyUndone
from tests.barrier.database import create_writer
from tests.support.backends import wait_until

ISOLATION_LEVELS = ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


@pytest.fixture(params=ISOLATION_LEVELS)
def isolated_database(postgres, request):
    for engine in (postgres.sync_engine, postgres.async_engine):
        engine.update_execution_options(isolation_level=request.param)
    return postgres


async def run_action(tx):
    async def write_effect():
        await create_writer("do")(tx)
        return await tx.scalar(text("SELECT pg_backend_pid()"))

    with suppress(AlreadyUndone):
        return await once(tx, write_effect, key="k")
    return "rejected"


async def run_compensation(tx):
    return await undo(tx, create_writer("undo"), key="k")


async def run_with_retries(database, operation):
    """Run `operation` in a transaction, and retry on serialization failure as a step would."""
    while True:
        try:
            return await database.run_in_transaction(operation)
        except OperationalError as error:
            assert isinstance(error.orig, SerializationFailure)


async def run_race(database, first, second, *, commit=True):
    """Keep the transaction of `first` open until `second` blocks on it. Return both results."""

    def count_waiting_locks():
        with database.sync_engine.connect() as connection:
            return connection.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    async with database.begin_transaction() as tx:
        result = await first(tx)
        second_task = asyncio.create_task(run_with_retries(database, second))
        await wait_until(count_waiting_locks)
        await (tx.commit() if commit else tx.rollback())
    return result, await second_task


async def test_concurrent_duplicate_waits_and_returns_first_result(isolated_database):
    first, second = await run_race(isolated_database, run_action, run_action)
    assert first == second
    assert isolated_database.read_effects() == ["do"]


async def test_concurrent_duplicate_runs_when_first_transaction_rolls_back(isolated_database):
    first, second = await run_race(isolated_database, run_action, run_action, commit=False)
    assert first != second
    assert isolated_database.read_effects() == ["do"]


@pytest.mark.parametrize(("commit", "expected_effects"), [(True, ["do", "undo"]), (False, [])])
async def test_compensation_waits_for_action_transaction_outcome(
    isolated_database, commit, expected_effects
):
    _, was_compensated = await run_race(
        isolated_database, run_action, run_compensation, commit=commit
    )
    assert was_compensated is commit
    assert await isolated_database.run_in_transaction(run_action) == "rejected"
    assert isolated_database.read_effects() == expected_effects


async def test_action_concurrent_with_uncommitted_compensation_is_rejected(isolated_database):
    assert await run_race(isolated_database, run_compensation, run_action) == (False, "rejected")
    assert isolated_database.read_effects() == []


async def test_concurrent_compensations_run_once(isolated_database):
    await isolated_database.run_in_transaction(run_action)
    assert await run_race(isolated_database, run_compensation, run_compensation) == (True, False)
    assert isolated_database.read_effects() == ["do", "undo"]


@pytest.mark.parametrize(
    ("first", "second", "expected_effects"),
    [
        (run_action, run_compensation, ["do", "undo"]),
        (run_compensation, run_action, []),
        (run_action, run_action, ["do"]),
    ],
)
async def test_stale_snapshot_does_not_miss_committed_operation(
    isolated_database, first, second, expected_effects
):
    async with isolated_database.begin_transaction() as tx:
        await tx.execute(text("SELECT * FROM effects"))
        await isolated_database.run_in_transaction(first)
        with suppress(OperationalError):
            await second(tx)
    await isolated_database.run_in_transaction(second)
    assert isolated_database.read_effects() == expected_effects


def run_concurrent_operations(database):
    """Start two actions and two compensations at once per key. Return the effect sequences."""
    keys, start_barrier = [f"key {number}" for number in range(15)], Barrier(4)

    def run_for_all_keys(operation):
        for key in keys:
            start_barrier.wait(timeout=60)
            while True:
                with suppress(OperationalError):
                    with suppress(AlreadyUndone), database.sync_engine.begin() as tx:
                        operation(tx, create_writer(f"{key} {operation.__name__}"), key=key)
                    break

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_for_all_keys, [once, undo, once, undo]))
    effects = database.read_effects()
    return {
        tuple(name.split()[-1] for name in effects if name.startswith(f"{key} ")) for key in keys
    }


def test_concurrent_operations_on_postgresql_apply_both_effects_or_neither(isolated_database):
    assert run_concurrent_operations(isolated_database) <= {(), ("once", "undo")}


def test_concurrent_operations_on_sqlite_apply_both_effects_or_neither(sqlite):
    assert run_concurrent_operations(sqlite) <= {(), ("once", "undo")}


@pytest.mark.parametrize("older_than", [0, 3_600])
@pytest.mark.parametrize("statement_count", range(1, 6))
async def test_action_is_rejected_after_prune_at_any_point_of_a_compensation(
    isolated_database, statement_count, older_than
):
    database = isolated_database
    await database.run_in_transaction(run_action)
    with database.sync_engine.begin() as tx:
        tx.execute(text("UPDATE sagas_barrier SET created_at = created_at - interval '1 day'"))
    statement_numbers = count(1)

    def prune_after_statement(*_):
        if next(statement_numbers) == statement_count:
            with database.sync_engine.begin() as prune_tx:
                prune(prune_tx, older_than=older_than)

    while True:
        with suppress(OperationalError), database.sync_engine.begin() as tx:
            event.listen(tx, "after_cursor_execute", prune_after_statement)
            undo(tx, create_writer("undo"), key="k")
            break
    assert next(statement_numbers) > statement_count
    assert await database.run_in_transaction(run_action) == "rejected"
    assert database.read_effects() in (["do"], ["do", "undo"])


async def test_prune_with_stale_snapshot_keeps_both_rows_of_a_compensated_key(isolated_database):
    await isolated_database.run_in_transaction(run_action)
    with isolated_database.sync_engine.begin() as tx:
        tx.execute(text("UPDATE sagas_barrier SET created_at = created_at - interval '1 day'"))
    with suppress(OperationalError), isolated_database.sync_engine.begin() as tx:
        tx.execute(text("SELECT * FROM effects"))
        await isolated_database.run_in_transaction(run_compensation)
        prune(tx, older_than=3_600)
    assert await isolated_database.run_in_transaction(run_action) == "rejected"
    assert isolated_database.read_effects() == ["do", "undo"]


async def test_action_is_rejected_if_only_the_compensation_row_exists(database):
    await database.run_in_transaction(run_compensation)
    with database.sync_engine.begin() as tx:
        tx.execute(text("DELETE FROM sagas_barrier WHERE kind = 'action'"))
    with pytest.raises(AlreadyUndone):
        await database.run_in_transaction(once, create_writer("do"), key="k")
    assert database.read_effects() == []
