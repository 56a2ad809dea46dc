"""The barrier in a Django `atomic()` block."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from threading import Barrier

import pytest
from django.core.management import call_command
from django.db import IntegrityError, OperationalError, connection, connections, transaction
from psycopg import IsolationLevel
from sqlalchemy import inspect

from sagas import UsageError
from sagas.barrier import AlreadyUndone, once, prune, undo
from sagas.testing import step_context
from tests.barrier import test_stored_format as stored_format
from tests.barrier.database import barrier_table, create_writer


@pytest.fixture
def django_database(add_django_database, database):
    return add_django_database(database)


@pytest.fixture(params=[IsolationLevel.READ_COMMITTED, IsolationLevel.SERIALIZABLE])
def isolated_database(add_django_database, postgres, request):
    return add_django_database(postgres, isolation_level=request.param)


def create_django_writer(name):
    def write_effect(tx):
        with tx.cursor() as cursor:
            cursor.execute("INSERT INTO effects (name) VALUES (%s)", [name])
        return name

    return write_effect


def run_atomically(operation, *args, using="default", **options):
    with transaction.atomic(using=using):
        return operation(connections[using], *args, **options)


def describe_table(database):
    inspector = inspect(database.sync_engine)
    return (
        [
            (column["name"], column["type"].compile(inspector.dialect), column["nullable"])
            for column in inspector.get_columns("sagas_barrier")
        ],
        inspector.get_pk_constraint("sagas_barrier"),
        inspector.get_indexes("sagas_barrier"),
    )


def test_migration_creates_same_table_as_sqlalchemy(django_database):
    expected = describe_table(django_database)
    barrier_table.drop(django_database.sync_engine)
    call_command("migrate")
    assert describe_table(django_database) == expected
    call_command("makemigrations", "--check", "--dry-run")
    run_atomically(once, lambda: 1, key="k")
    call_command("flush", "--no-input")
    assert django_database.read_barrier_rows() == []


def test_fake_initial_migration_keeps_existing_rows(django_database):
    run_atomically(once, lambda: 1, key="k")
    call_command("migrate", "--fake-initial")
    assert django_database.read_barrier_rows() == [("k", "action", "1")]


def test_each_call_has_one_effect_and_late_action_is_rejected(django_database):
    key = "100% 'quoted' %s :key"
    for name in ("do", "duplicate"):
        assert run_atomically(once, create_django_writer(name), key=key) == "do"

    def write_reversal(tx, result):
        create_django_writer(f"un{result}")(tx)

    assert [run_atomically(undo, write_reversal, key=key) for _ in range(2)] == [True, False]
    assert run_atomically(undo, write_reversal, key="never ran") is False
    for undone_key in (key, "never ran"):
        with pytest.raises(AlreadyUndone):
            run_atomically(once, create_django_writer("late"), key=undone_key)
    assert django_database.read_effects() == ["do", "undo"]


def test_rows_are_shared_with_sqlalchemy(django_database):
    earliest = datetime.now(UTC)
    for key, (result_type, result, _) in stored_format.RELEASED_RESULTS.items():
        run_atomically(once, lambda result=result: result, key=key, returns=result_type)
    assert django_database.read_barrier_rows() == stored_format.RELEASED_RESULT_ROWS
    with django_database.sync_engine.begin() as tx:
        created_at = tx.execute(barrier_table.select()).first().created_at
        assert undo(tx, create_writer("undo"), key="int")
    assert earliest <= created_at.replace(tzinfo=created_at.tzinfo or UTC) <= datetime.now(UTC)
    assert not run_atomically(undo, create_django_writer("duplicate"), key="int")
    assert django_database.read_effects() == ["undo"]


def test_failed_function_and_rolled_back_block_leave_no_row_or_effect(django_database):
    with transaction.atomic(), pytest.raises(ZeroDivisionError):
        once(connection, lambda tx: (create_django_writer("partial")(tx), 1 / 0), key="k")
    with transaction.atomic():
        once(connection, create_django_writer("do"), key="k")
        transaction.set_rollback(True)
    assert django_database.read_effects() == django_database.read_barrier_rows() == []


def test_compensation_that_suppresses_database_error_is_not_reported_as_run(django_database):
    def suppress_error(tx):
        with suppress(IntegrityError), transaction.atomic(savepoint=False):
            create_django_writer(None)(tx)

    run_atomically(once, create_django_writer("do"), key="k")
    with pytest.raises(UsageError, match="marked for rollback"):
        run_atomically(undo, suppress_error, key="k")
    assert run_atomically(undo, create_django_writer("undo"), key="k")
    assert django_database.read_effects() == ["do", "undo"]


def test_invalid_call_raises_usage_error(django_database):
    with pytest.raises(UsageError, match=r"transaction\.atomic\(using='default'\)"):
        once(connection, create_django_writer("do"), key="k")
    with transaction.atomic() as block, pytest.raises(UsageError, match=r"django\.db\.connection"):
        once(block, create_django_writer("do"), key="k")
    with pytest.raises(UsageError, match="require a synchronous fn"):
        run_atomically(once, lambda: asyncio.sleep(0), key="k")
    assert django_database.read_effects() == django_database.read_barrier_rows() == []


def test_each_database_has_its_own_rows(add_django_database, sqlite, postgres):
    add_django_database(sqlite)
    add_django_database(postgres, "stock")
    with transaction.atomic(), pytest.raises(UsageError, match="using='stock'"):
        once(connections["stock"], lambda: None, key="k")
    with pytest.raises(UsageError, match="writes to Django's database 'stock'"):
        run_atomically(once, lambda: create_django_writer("routed")(connections["stock"]), key="k")
    with step_context():
        run_atomically(once, create_django_writer("debit"))
        run_atomically(once, create_django_writer("credit"), using="stock")
    assert (sqlite.read_effects(), postgres.read_effects()) == (["debit"], ["credit"])


def test_call_may_be_repeated_in_one_attempt_only_in_a_new_transaction(django_database):
    @transaction.atomic
    def write_once(*names):
        for name in names:
            once(connection, create_django_writer(name))

    with step_context():
        with pytest.raises(UsageError, match="called twice"):
            write_once("debit", "debit")
        write_once("debit")
        write_once("debit")
        with pytest.raises(UsageError, match="called twice"):
            write_once("credit")
    assert django_database.read_effects() == ["debit"]


def test_prune_deletes_only_expired_keys(django_database):
    stored_format.insert_raw_rows(django_database, stored_format.RELEASED_STATE_ROWS)
    run_atomically(undo, lambda: None, key="padded")
    row_count = run_atomically(prune, older_than=timedelta(hours=1))
    assert row_count == len(stored_format.RELEASED_STATE_ROWS) - 1
    assert [key for key, *_ in django_database.read_barrier_rows()] == ["padded", "padded"]


@pytest.mark.parametrize("statement_count", range(2, 6))
def test_action_is_rejected_after_prune_during_a_compensation(isolated_database, statement_count):
    stored_format.insert_raw_rows(isolated_database, [("k", "action", "1")])
    statement_numbers = count(1)

    def prune_after_statement(execute, *args):
        result = execute(*args)
        if next(statement_numbers) == statement_count:
            with isolated_database.sync_engine.begin() as tx:
                prune(tx, older_than=0)
        return result

    while True:
        with suppress(OperationalError), connection.execute_wrapper(prune_after_statement):
            run_atomically(undo, create_django_writer("undo"), key="k")
            break
    assert next(statement_numbers) > statement_count
    with pytest.raises(AlreadyUndone):
        run_atomically(once, create_django_writer("late"), key="k")


def test_prune_skips_key_whose_compensation_is_in_progress(isolated_database):
    stored_format.insert_raw_rows(isolated_database, [("k", "action", "1")])
    with isolated_database.sync_engine.begin() as tx:
        undo(tx, create_writer("undo"), key="k")
        assert run_atomically(prune, older_than=0) == 0
    assert len(isolated_database.read_barrier_rows()) == 2


def test_concurrent_operations_apply_both_effects_or_neither(django_database):
    keys, start_barrier = [f"key-{number}" for number in range(10)], Barrier(4)

    def run_for_all_keys(operation):
        for key in keys:
            start_barrier.wait(timeout=60)
            while True:
                with suppress(OperationalError):
                    with suppress(AlreadyUndone):
                        writer = create_django_writer(f"{key} {operation.__name__}")
                        run_atomically(operation, writer, key=key)
                    break
        connection.close()

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_for_all_keys, [once, undo, once, undo]))
    effects = django_database.read_effects()
    for key in keys:
        key_effects = [name for name in effects if name.startswith(key)]
        assert key_effects in ([], [f"{key} once", f"{key} undo"])
