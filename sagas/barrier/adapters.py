"""Selects the `Transaction` for the `tx` argument of a barrier function."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from sagas.barrier.sqlalchemy_transaction import BEGIN_HINT, SQLAlchemyTransaction
from sagas.barrier.transactions import Transaction
from sagas.definitions.errors import UsageError


class DjangoConnection(Protocol):
    """`django.db.connection` or `connections[alias]`, for type checking without Django."""

    alias: str
    in_atomic_block: bool


type SyncTx = Connection | Session | scoped_session[Any] | DjangoConnection
type AsyncTx = AsyncConnection | AsyncSession | async_scoped_session[Any]


def run_operation(tx: SyncTx | AsyncTx, operation: Callable[[Transaction], object]) -> Any:
    """Call `operation` with the open transaction of `tx`. If `tx` is async, return a coroutine."""
    if isinstance(tx, scoped_session | async_scoped_session):
        tx = tx()
    if isinstance(tx, AsyncConnection | AsyncSession):
        return tx.run_sync(lambda sync_tx: operation(SQLAlchemyTransaction(sync_tx)))
    if isinstance(tx, Connection | Session):
        return operation(SQLAlchemyTransaction(tx))
    if "django.db" in sys.modules:
        from sagas.barrier.django.transaction import DjangoTransaction, resolve_connection

        if connection := resolve_connection(tx):
            return operation(DjangoTransaction(connection))
    raise UsageError(
        "barrier: tx must be a SQLAlchemy connection or session, or a Django connection, got "
        f"{type(tx).__name__}; {BEGIN_HINT}, or pass django.db.connection or connections[alias] "
        "inside `with transaction.atomic():`"
    )
