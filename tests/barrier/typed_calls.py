"""Type checks for mypy. Each `type: ignore` asserts an error, since unused ones are reported."""

from typing import assert_type

from django.db import connection, connections
from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
from sqlalchemy.orm import Session

from sagas import barrier


async def add_hold(tx: AsyncConnection) -> int:
    return 1


async def release_hold(tx: AsyncConnection, hold_id: int) -> None: ...


def read_name(session: Session) -> str:
    return ""


async def check_async_calls(tx: AsyncConnection, session: AsyncSession) -> None:
    assert_type(await barrier.once(tx, add_hold), int)
    assert_type(await barrier.once(session, lambda: add_hold(tx), returns=int), int)
    assert_type(await barrier.undo(tx, release_hold), bool)
    assert_type(await barrier.prune(session, older_than=60), int)
    barrier.once(tx, add_hold)  # type: ignore[unused-coroutine]
    await barrier.once(session, add_hold)  # type: ignore[arg-type]


def check_django_calls() -> None:
    assert_type(barrier.once(connection, lambda: 1), int)
    assert_type(barrier.undo(connections["stock"], lambda tx, result: None), bool)
    barrier.once("default", lambda: 1)  # type: ignore[call-overload]


def check_sync_calls(engine: Engine, tx: Connection, session: Session) -> None:
    assert_type(barrier.once(session, read_name), str)
    assert_type(barrier.undo(tx, lambda: None, key="k"), bool)
    assert_type(barrier.undo(tx, lambda tx: None), bool)
    assert_type(barrier.undo(tx, lambda tx, result: None), bool)
    assert_type(barrier.once(tx, lambda: 1), int)
    assert_type(barrier.once(session, lambda tx: read_name(tx)), str)
    barrier.once(engine, lambda: 1)  # type: ignore[call-overload]
