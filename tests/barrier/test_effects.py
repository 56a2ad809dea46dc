"""The barrier's guarantees, for each database and each transaction type."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from sagas import Rejected, UsageError
from sagas.barrier.operations import once, prune, undo
from sagas.barrier.rows import AlreadyUndone
from tests.barrier.database import TX_TYPES, Effect, await_if_needed, barrier_table, create_writer


@pytest.fixture(params=TX_TYPES)
def tx_type(request):
    return request.param


@pytest.fixture
def transaction_runner(database, tx_type):
    return partial(database.run_in_transaction, tx_type=tx_type)


def chain_calls(tx_type, first, second):
    """Return a function that calls `first(tx)` and returns `second(tx)`, async if `tx_type` is."""

    def call_sync(tx):
        first(tx)
        return second(tx)

    async def call_async(tx):
        await first(tx)
        return await await_if_needed(second(tx))

    return call_async if "async" in tx_type else call_sync


def raise_error(tx):
    raise ZeroDivisionError


async def test_duplicate_action_has_no_effect_and_returns_first_result(
    database, transaction_runner, tx_type
):
    assert (
        await transaction_runner(
            once, chain_calls(tx_type, create_writer("first"), lambda tx: 1), key="k"
        )
        == 1
    )
    assert (
        await transaction_runner(
            once, chain_calls(tx_type, create_writer("second"), lambda tx: 2), key="k"
        )
        == 1
    )
    assert await transaction_runner(once, create_writer("other"), key="other") is None
    assert database.read_effects() == ["first", "other"]


async def test_compensation_runs_once_and_later_action_raises_already_undone(
    database, transaction_runner
):
    await transaction_runner(once, create_writer("do"), key="k")
    assert await transaction_runner(undo, create_writer("undo"), key="k") is True
    assert await transaction_runner(undo, create_writer("undo"), key="k") is False
    with pytest.raises(AlreadyUndone):
        await transaction_runner(once, create_writer("do"), key="k")
    assert database.read_effects() == ["do", "undo"]


async def test_compensation_before_action_is_skipped_and_action_is_rejected(
    database, transaction_runner
):
    assert await transaction_runner(undo, create_writer("undo"), key="k") is False
    with pytest.raises(Rejected, match="'k' arrived after its compensation"):
        await transaction_runner(once, create_writer("do"), key="k")
    assert await transaction_runner(undo, create_writer("undo"), key="k") is False
    assert database.read_effects() == []


async def test_nothing_is_committed_unless_caller_commits(database, tx_type):
    with pytest.raises(ZeroDivisionError):
        async with database.begin_transaction(tx_type) as tx:
            await await_if_needed(once(tx, create_writer("do"), key="k"))
            await await_if_needed(undo(tx, create_writer("undo"), key="k"))
            raise_error(tx)
    assert database.read_effects() == database.read_barrier_rows() == []


async def test_caught_action_failure_leaves_no_row_or_partial_effect(
    database, transaction_runner, tx_type
):
    async with database.begin_transaction(tx_type) as tx:
        with pytest.raises(ZeroDivisionError):
            await await_if_needed(
                once(tx, chain_calls(tx_type, create_writer("partial"), raise_error), key="k")
            )
        await await_if_needed(create_writer("caller")(tx))
    assert database.read_barrier_rows() == []
    await transaction_runner(once, create_writer("do"), key="k")
    assert database.read_effects() == ["caller", "do"]


async def test_compensation_remains_pending_after_caught_failure(
    database, transaction_runner, tx_type
):
    await transaction_runner(once, create_writer("do"), key="k")
    async with database.begin_transaction(tx_type) as tx:
        with pytest.raises(ZeroDivisionError):
            await await_if_needed(
                undo(tx, chain_calls(tx_type, create_writer("partial"), raise_error), key="k")
            )
    assert await transaction_runner(undo, create_writer("undo"), key="k")
    assert database.read_effects() == ["do", "undo"]


@pytest.mark.parametrize("tx_type", ["async connection", "async session"])
async def test_action_cancelled_by_timeout_leaves_no_row_or_effect(database, tx_type):
    async def write_and_block(tx):
        await create_writer("partial")(tx)
        timeout.reschedule(0)
        await asyncio.Event().wait()

    async with database.begin_transaction(tx_type) as tx:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await once(tx, write_and_block, key="k")
    assert database.read_effects() == database.read_barrier_rows() == []


async def test_action_that_commits_is_not_treated_as_completed(
    database, transaction_runner, tx_type
):
    with pytest.raises(UsageError, match="ended the transaction"):
        await transaction_runner(
            once, chain_calls(tx_type, create_writer("partial"), lambda tx: tx.commit()), key="k"
        )
    with pytest.raises(UsageError, match="started but has no stored result"):
        await transaction_runner(once, create_writer("do"), key="k")
    assert await transaction_runner(undo, create_writer("undo"), key="k")
    assert database.read_effects() == ["partial", "undo"]


@pytest.mark.parametrize("tx_type", ["session", "async session"])
async def test_objects_added_to_session_are_atomic_with_barrier_row(database, tx_type):
    async with database.begin_transaction(tx_type) as tx:
        tx.add(Effect(name="before"))
        with pytest.raises(ZeroDivisionError):
            await await_if_needed(
                once(tx, lambda: raise_error(tx.add(Effect(name="partial"))), key="k")
            )
        for _ in range(2):
            await await_if_needed(once(tx, lambda: tx.add(Effect(name="do")), key="k"))
    assert database.read_effects() == ["before", "do"]


async def test_prune_deletes_key_only_when_all_its_rows_are_expired(database, transaction_runner):
    for key in ("old", "old and undone", "undone today"):
        await transaction_runner(once, create_writer("do"), key=key)
    await transaction_runner(undo, create_writer("undo"), key="old and undone")
    with database.sync_engine.begin() as tx:
        tx.execute(barrier_table.update().values(created_at=datetime.now(UTC) - timedelta(days=31)))
    await transaction_runner(undo, create_writer("undo"), key="undone today")
    await transaction_runner(once, create_writer("do"), key="new")
    assert await transaction_runner(prune, older_than=timedelta(days=30)) == 3
    assert [key for key, *_ in database.read_barrier_rows()] == [
        "new",
        "undone today",
        "undone today",
    ]


async def test_actions_and_compensations_write_expected_rows(database):
    await database.run_in_transaction(once, lambda: {"id": 7}, key="a")
    await database.run_in_transaction(undo, create_writer("undo"), key="a")
    await database.run_in_transaction(undo, create_writer("undo"), key="b")
    assert database.read_barrier_rows() == [
        ("a", "action", '{"id":7}'),
        ("a", "undo", None),
        ("b", "action", None),
        ("b", "undo", None),
    ]
