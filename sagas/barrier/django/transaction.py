"""The barrier's transaction in a Django `atomic()` block.

SQLAlchemy only compiles the statements. Django's connection executes them.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import datetime
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy
from sqlalchemy import Executable
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.dialects.sqlite.base import SQLiteDialect

from sagas.barrier import rows
from sagas.barrier.transactions import Parameters, Transaction, require_executed_result
from sagas.definitions.errors import UsageError

_DIALECT_CLASSES: dict[str, Any] = {"postgresql": PGDialect, "sqlite": SQLiteDialect}
_WRITE_PATTERN = re.compile(r"\s*(INSERT|UPDATE|DELETE|MERGE|REPLACE)\b", re.IGNORECASE)


def resolve_connection(tx: object) -> BaseDatabaseWrapper | None:
    """Return the connection that `tx` is or proxies, or `None` if `tx` is not Django's."""
    if isinstance(tx, ConnectionProxy) and hasattr(tx, "in_atomic_block"):
        return connections[tx.alias]
    return tx if isinstance(tx, BaseDatabaseWrapper) else None


class DjangoTransaction(Transaction):
    """The transaction of the `atomic()` block that is open on `connection`."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection, self._alias = connection, connection.alias
        # `atomic()` finds its connection by alias, so the savepoint would be on another one.
        if connection is not connections[self._alias] or not connection.in_atomic_block:
            raise UsageError(
                f"barrier: Django's database {self._alias!r} has no open transaction in this "
                f"thread; call the barrier inside `with transaction.atomic(using={self._alias!r}):`"
                ", in a synchronous step or in a function wrapped by sync_to_async"
            )
        self.dialect_name = rows.validate_dialect(connection.vendor)

    def fetch_rows(self, statement: Executable, parameters: Parameters) -> Sequence[Any]:
        with self._connection.cursor() as cursor:
            cursor.execute(*_render_statement(statement, parameters, self.dialect_name))
            names = [column[0] for column in cursor.description]
            return [_build_row(dict(zip(names, row, strict=True))) for row in cursor.fetchall()]

    def modify_rows(self, statement: Executable, parameters: Parameters) -> int:
        with self._connection.cursor() as cursor:
            cursor.execute(*_render_statement(statement, parameters, self.dialect_name))
            return int(cursor.rowcount)

    def open_savepoint(self) -> AbstractContextManager[object]:
        return transaction.atomic(using=self._alias)

    def call_function(self, fn: Callable[..., object], args: Sequence[object]) -> object:
        with ExitStack() as stack:
            for connection in connections.all():
                if connection is not self._connection:
                    stack.enter_context(connection.execute_wrapper(self._refuse_write))
            result = fn(*args)
        require_executed_result(result, "Django's transactions require a synchronous fn")
        # `atomic()` would roll back without an exception, and the call would appear to succeed.
        if self._connection.get_rollback():
            raise UsageError(
                "barrier: fn returned with its transaction marked for rollback; raise an exception "
                "instead of calling set_rollback(), and catch a database error only outside a "
                "nested `with transaction.atomic():`"
            )
        return result

    def get_identity(self) -> object:
        # Django replaces this list when a transaction ends. An `Atomic` may begin many of them.
        return self._connection.run_on_commit

    def _refuse_write(
        self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any
    ) -> Any:
        """An execute wrapper for the other databases, to which a router may send a write."""
        if _WRITE_PATTERN.match(str(sql)):
            alias = context["connection"].alias
            raise UsageError(
                f"barrier: fn writes to Django's database {alias!r}, but tx is {self._alias!r}, so "
                "the write would not be atomic with the barrier's row; make a separate call with "
                f"connections[{alias!r}] inside `with transaction.atomic(using={alias!r}):`"
            )
        return execute(sql, params, many, context)


def _render_statement(
    statement: Executable, parameters: Parameters, dialect_name: str
) -> tuple[str, list[Any]]:
    """Return the SQL and the positional parameters of `statement`, for Django's cursor."""
    compiled = _compile_statement(statement, tuple(parameters), dialect_name)
    state = compiled.construct_expanded_state(parameters)
    # On SQLite, a timestamp must have the text format in which SQLAlchemy stores it.
    values = [
        value.strftime("%Y-%m-%d %H:%M:%S.%f")
        if isinstance(value, datetime) and dialect_name == "sqlite"
        else value
        for value in state.positional_parameters
    ]
    return state.statement, values


@lru_cache(maxsize=64)
def _compile_statement(statement: Any, parameter_names: tuple[str, ...], dialect_name: str) -> Any:
    dialect = _DIALECT_CLASSES[dialect_name](paramstyle="format")
    return statement.compile(dialect=dialect, column_keys=list(parameter_names))


def _build_row(values: dict[str, Any]) -> SimpleNamespace:
    # Some SQLite versions give no type for a RETURNING column, so Django does not convert it.
    if isinstance(created_at := values.get("created_at"), str):
        values["created_at"] = datetime.fromisoformat(created_at)
    return SimpleNamespace(values)
