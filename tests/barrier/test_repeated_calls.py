"""Two barrier calls with one idempotency key in one attempt."""

import uuid
from contextlib import suppress
from functools import partial

import pytest

from sagas import RolledBack, Stuck, UsageError, current, saga, step
from sagas.barrier import once, undo
from sagas.testing import step_context
from tests.barrier.database import TX_TYPES, create_writer
from tests.support.ledger import ONE_ATTEMPT, TWO_ATTEMPTS
from tests.values.comparison import describe_value
from tests.values.models import CardPayment, Payment, UserPatch


def write_effect(name, tx):
    return create_writer(name)(tx)


class Repository:
    def __init__(self, tx, name):
        self._tx, self._name = tx, name

    def write_effect(self):
        return write_effect(self._name, self._tx)


FUNCTION_FACTORIES = {
    "closure": lambda tx, name: lambda: write_effect(name, tx),
    "partial": lambda tx, name: partial(write_effect, name),
    "method": lambda tx, name: Repository(tx, name).write_effect,
}


async def test_step_with_debit_and_credit_fails_in_every_attempt_and_is_compensated(
    backend, database
):
    @step(retry=TWO_ATTEMPTS)
    async def transfer_funds() -> None:
        for name in ("debit", "credit"):
            await database.run_in_transaction(once, create_writer(name))

    @transfer_funds.compensation
    async def reverse_transfer(result: None) -> None:
        await database.run_in_transaction(undo, create_writer("reverse debit"))

    @saga
    async def run_transfer() -> None:
        await transfer_funds()

    error = await backend.run_expecting_error(RolledBack, run_transfer)
    assert "barrier.once() was called twice in one attempt" in str(error)
    assert database.read_effects() == ["debit", "reverse debit"]


async def test_compensation_that_calls_undo_twice_is_stuck(backend, sqlite):
    @step(retry=ONE_ATTEMPT)
    async def transfer_funds() -> None:
        await sqlite.run_in_transaction(once, create_writer("transfer"))
        raise ConnectionError

    @transfer_funds.compensation(retry=TWO_ATTEMPTS)
    async def reverse_transfer(result: None) -> None:
        for name in ("reverse credit", "reverse debit"):
            await sqlite.run_in_transaction(undo, create_writer(name))

    @saga
    async def run_transfer() -> None:
        await transfer_funds()

    error = await backend.run_expecting_error(Stuck, run_transfer)
    assert "barrier.undo() was called twice in one attempt" in str(error)
    assert sqlite.read_effects() == ["transfer", "reverse credit"]


async def test_second_call_in_same_transaction_is_refused_even_with_same_function(database):
    names = ["credit", "debit"]

    def write_next_effect(tx):
        return write_effect(names.pop(), tx)

    with step_context(), pytest.raises(UsageError, match="its own key"):
        async with database.begin_transaction() as tx:
            await once(tx, write_next_effect)
            await once(tx, write_next_effect)
    assert database.read_effects() == []


@pytest.mark.parametrize("create_function", FUNCTION_FACTORIES.values(), ids=FUNCTION_FACTORIES)
async def test_committed_call_may_be_repeated_only_with_same_values(sqlite, create_function):
    async def write_once(name):
        async with sqlite.begin_transaction() as tx:
            await once(tx, create_function(tx, name), key=f"{current().key}/ledger")

    with step_context():
        await write_once("debit")
        await write_once("debit")
        with pytest.raises(UsageError, match="called twice"):
            await write_once("credit")
    assert sqlite.read_effects() == ["debit"]


@pytest.mark.parametrize("tx_type", TX_TYPES)
async def test_row_is_recognized_through_any_connection(database, tx_type):
    with step_context():
        await database.run_in_transaction(once, create_writer("debit"))
        with pytest.raises(UsageError, match="called twice"):
            await database.run_in_transaction(once, create_writer("credit"), tx_type=tx_type)


async def test_rolled_back_transaction_may_be_retried_with_other_function(database):
    with step_context():
        with suppress(ConnectionError):
            async with database.begin_transaction() as tx:
                await once(tx, create_writer("first try"))
                raise ConnectionError
        await database.run_in_transaction(once, create_writer("second try"))
    assert database.read_effects() == ["second try"]


async def test_one_key_guards_one_call_in_each_database_in_every_attempt(sqlite, postgres):
    for operation, prefix in [(once, ""), (once, ""), (undo, "reverse "), (undo, "reverse ")]:
        with step_context("key"):
            await sqlite.run_in_transaction(operation, create_writer(f"{prefix}debit"))
            await postgres.run_in_transaction(operation, create_writer(f"{prefix}credit"))
    assert sqlite.read_effects() == ["debit", "reverse debit"]
    assert postgres.read_effects() == ["credit", "reverse credit"]


async def test_application_key_deduplicates_different_calls(sqlite):
    with step_context():
        for name in ("first", "second"):
            await sqlite.run_in_transaction(once, create_writer(name), key="welcome/alice")
    assert sqlite.read_effects() == ["first"]


async def test_each_direct_call_of_step_is_separate_attempt(sqlite):
    @step
    async def insert_row() -> None:
        await sqlite.run_in_transaction(once, create_writer(str(uuid.uuid4())))

    with step_context():
        await insert_row()
        await insert_row()
    assert len(sqlite.read_effects()) == 1


async def test_stored_result_keeps_subclass_and_set_fields(database):
    result = CardPayment(cents=1, authorization_id="auth"), UserPatch(name="a")
    options = {"key": "key", "returns": tuple[Payment, UserPatch]}
    received = [await database.run_in_transaction(once, lambda: result, **options) for _ in "12"]
    await database.run_in_transaction(undo, lambda tx, stored: received.append(stored), **options)
    assert describe_value(received) == describe_value([result] * 3)
