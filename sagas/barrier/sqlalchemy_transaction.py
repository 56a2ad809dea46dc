"""The barrier's transaction on a SQLAlchemy connection or session, sync or async."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Executable
from sqlalchemy.orm import Session

from sagas.barrier import rows
from sagas.barrier.transactions import Parameters, Transaction, require_executed_result
from sagas.definitions.errors import UsageError

BEGIN_HINT = "call the barrier inside `with engine.begin() as tx:` or `with session.begin():`"


class SQLAlchemyTransaction(Transaction):
    """The open transaction of `tx`. For an async engine, use it only within `run_sync`."""

    def __init__(self, tx: Connection | Session) -> None:
        if not tx.in_transaction():
            raise UsageError(f"barrier: tx has no open transaction; {BEGIN_HINT}")
        self._tx = tx
        self._connection = self._get_connection()
        self.dialect_name = rows.validate_dialect(self._connection.dialect.name)
        if self._is_autocommit():
            raise UsageError(
                "barrier: tx is in autocommit mode; use a connection without "
                "isolation_level='AUTOCOMMIT' or the driver's autocommit option"
            )

    def fetch_rows(self, statement: Executable, parameters: Parameters) -> Sequence[Any]:
        return self._connection.execute(statement, parameters).all()

    def modify_rows(self, statement: Executable, parameters: Parameters) -> int:
        return self._connection.execute(statement, parameters).rowcount

    @contextmanager
    def open_savepoint(self) -> Iterator[None]:
        with self._tx.begin_nested():
            # A session emits SAVEPOINT lazily, on the next call to `Session.connection()`.
            self._connection = self._get_connection()
            yield

    def call_function(self, fn: Callable[..., object], args: Sequence[object]) -> object:
        savepoint = self._tx.get_nested_transaction()
        result = fn(*args)
        if inspect.isawaitable(result) and self._connection.dialect.is_async:
            # `AdaptedConnection.run_async` is SQLAlchemy's public API for awaiting in `run_sync`.
            adapted_connection: Any = self._get_connection().connection.dbapi_connection
            awaitable = result
            result = adapted_connection.run_async(lambda _: awaitable)
        require_executed_result(
            result,
            "an async function requires an engine from create_async_engine(), "
            "and must await its statements",
        )
        if self._tx.get_nested_transaction() is not savepoint:
            raise UsageError(
                "barrier: fn ended the transaction; "
                "call commit() and rollback() only in the code that began it"
            )
        return result

    def get_identity(self) -> object:
        return self._connection.get_transaction()

    def _get_connection(self) -> Connection:
        return self._tx.connection() if isinstance(self._tx, Session) else self._tx

    def _is_autocommit(self) -> bool:
        connection = self._connection
        pooled_connection: Any = connection.connection
        if self.dialect_name != "sqlite":
            return connection.dialect.detect_autocommit_setting(pooled_connection.dbapi_connection)
        # The SQLite driver defers BEGIN until the first write. A savepoint created before that
        # would be the outermost transaction, and releasing it would commit.
        if not pooled_connection.driver_connection.in_transaction:
            connection.execute(rows.NOOP_WRITE)
        return not pooled_connection.driver_connection.in_transaction
