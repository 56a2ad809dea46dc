"""The barrier's table and its statements. The rows are a stored format, and must not change.

An action and its compensation both insert the key's `action` row first. The primary key makes the
second insert wait for the first one's transaction, which orders them at every isolation level.
A compensation and `prune` both lock the `action` row, so a key never loses only one of its rows.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    BLANK_SCHEMA,
    Column,
    DateTime,
    MetaData,
    String,
    Table,
    Text,
    bindparam,
    false,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from sagas.barrier.transactions import Transaction
from sagas.definitions.errors import Rejected, UsageError
from sagas.definitions.serialization import Json

TABLE_NAME = "sagas_barrier"
MAX_KEY_LENGTH = 255
MAX_KIND_LENGTH = 6
_ACTION_KIND, _COMPENSATION_KIND = "action", "undo"


# Workflow histories store this class's module and name, so it must not be moved or renamed.
class AlreadyUndone(Rejected):
    """Raised by `once`, without running the action, if `undo` was called with the same key."""


@dataclass(frozen=True, slots=True)
class Claim:
    """The row of an action or a compensation. `is_new` says whether this call inserted it."""

    created_at: datetime
    is_new: bool
    result: Json | None = None
    """The stored result of an action that is not new."""


def table(metadata: MetaData) -> Table:
    """Define the barrier's table in `metadata`, so that `create_all` and Alembic create it.

    Args:
        metadata: The application's SQLAlchemy metadata. Its `schema` is ignored: the table is
            always in the connection's default schema.

    Returns:
        The `sagas_barrier` table. A second call with the same `metadata` returns the same object.
    """
    if TABLE_NAME in metadata.tables:
        return metadata.tables[TABLE_NAME]
    return Table(
        TABLE_NAME,
        metadata,
        Column("key", String(MAX_KEY_LENGTH), primary_key=True),
        Column("kind", String(MAX_KIND_LENGTH), primary_key=True),
        Column("result", Text),
        Column("created_at", DateTime(timezone=True), nullable=False),
        # `once`, `undo` and `prune` take no metadata, so they use the connection's default schema.
        schema=BLANK_SCHEMA,
    )


_TABLE = table(MetaData())
_MATCHES_KEY = _TABLE.c.key == bindparam("idempotency_key")
_SELECT_ROWS = _TABLE.select().where(_MATCHES_KEY)
_UPDATE_RESULT = _TABLE.update().where(_MATCHES_KEY, _TABLE.c.kind == _ACTION_KIND)
# Unlike FOR UPDATE, a write also fails a `prune` whose snapshot does not have the compensation.
_LOCK_ACTION = _UPDATE_RESULT.values(result=_TABLE.c.result)
_SIBLING = _TABLE.alias("sibling")
_PRUNE_BATCH_SIZE = 5_000
_HAS_COMPENSATION = (
    _SIBLING.select()
    .where(_SIBLING.c.key == bindparam("idempotency_key"), _SIBLING.c.kind == _COMPENSATION_KIND)
    .exists()
)
_INSERT_BY_DIALECT = {
    name: dialect.insert(_TABLE)
    .on_conflict_do_nothing()
    .returning(_TABLE.c.created_at, _HAS_COMPENSATION.label("has_compensation"))
    for name, dialect in {"postgresql": postgresql, "sqlite": sqlite}.items()
}
_SIBLINGS = _SIBLING.select().where(_SIBLING.c.key == _TABLE.c.key)
_IS_EXPIRED = ~_SIBLINGS.where(_SIBLING.c.created_at > bindparam("cutoff")).exists()
_DELETE_EXPIRED_WITHOUT_ACTION = _TABLE.delete().where(
    _IS_EXPIRED, ~_SIBLINGS.where(_SIBLING.c.kind == _ACTION_KIND).exists()
)
_LOCK_EXPIRED_BATCH = (
    select(_TABLE.c.key)
    .where(_TABLE.c.kind == _ACTION_KIND, _TABLE.c.key > bindparam("last_key"), _IS_EXPIRED)
    .order_by(_TABLE.c.key)
    .limit(_PRUNE_BATCH_SIZE)
    .with_for_update(skip_locked=True)
)
_DELETE_EXPIRED_BATCH = _TABLE.delete().where(_TABLE.c.key.in_(bindparam("keys")), _IS_EXPIRED)
NOOP_WRITE = _TABLE.delete().where(false())


def validate_dialect(name: str) -> str:
    """Return the dialect `name`, or raise `UsageError` if the barrier has no statements for it."""
    if name not in _INSERT_BY_DIALECT:
        raise UsageError(
            f"barrier: tx uses the unsupported dialect {name!r}; "
            f"use {' or '.join(_INSERT_BY_DIALECT)}"
        )
    return name


def claim_action(transaction: Transaction, key: str) -> Claim:
    """Insert the action row for `key`, unless it exists.

    Raises:
        AlreadyUndone: `key` has a compensation row.
    """
    inserted = _try_insert_row(transaction, key, _ACTION_KIND)
    if inserted and not inserted.has_compensation:
        return Claim(inserted.created_at, is_new=True)
    rows_by_kind = _read_rows(transaction, key)
    if not rows_by_kind:  # A concurrent `prune` deleted the key.
        return claim_action(transaction, key)
    if _COMPENSATION_KIND in rows_by_kind:
        raise AlreadyUndone(
            f"the action with key {key!r} arrived after its compensation, so it was not run"
        )
    result = _require_action_result(key, rows_by_kind)
    return Claim(rows_by_kind[_ACTION_KIND].created_at, is_new=False, result=result)


def store_result(transaction: Transaction, key: str, result_json: Json) -> None:
    """Write `result_json` to the action row for `key`."""
    transaction.modify_rows(
        _UPDATE_RESULT, {"idempotency_key": key, "result": result_json.decode()}
    )


def claim_compensation(transaction: Transaction, key: str) -> Claim | None:
    """Insert both rows for `key`, unless they exist. Return `None` if the action never ran."""
    action_never_ran = _try_insert_row(transaction, key, _ACTION_KIND) is not None
    if inserted := _try_insert_row(transaction, key, _COMPENSATION_KIND):
        while not action_never_ran:
            if transaction.modify_rows(_LOCK_ACTION, {"idempotency_key": key}):
                return Claim(inserted.created_at, is_new=True)
            # A concurrent `prune` deleted the action row, without which a late action would run.
            action_never_ran = _try_insert_row(transaction, key, _ACTION_KIND) is not None
        return None
    rows_by_kind = _read_rows(transaction, key)
    # A concurrent `prune` may have deleted both rows.
    if len(rows_by_kind) < 2 or rows_by_kind[_ACTION_KIND].result is None:
        return None
    return Claim(rows_by_kind[_COMPENSATION_KIND].created_at, is_new=False)


def read_action_result(transaction: Transaction, key: str) -> Json:
    """Return the stored result of the action for `key`."""
    return _require_action_result(key, _read_rows(transaction, key))


def delete_expired_rows(transaction: Transaction, max_age: float) -> int:
    """Delete each key with no row newer than `max_age` seconds, and return the row count.

    A key's rows are deleted together, because either row alone would represent a different state.
    """
    cutoff = {"cutoff": datetime.now(UTC) - timedelta(seconds=max_age)}
    # Rows without an action row have nothing to lock. On SQLite, this also takes the write lock.
    row_count = transaction.modify_rows(_DELETE_EXPIRED_WITHOUT_ACTION, cutoff)
    last_key = ""
    while batch := transaction.fetch_rows(_LOCK_EXPIRED_BATCH, cutoff | {"last_key": last_key}):
        keys = [row.key for row in batch]
        # A second statement sees the compensations that committed before the locks were taken.
        row_count += transaction.modify_rows(_DELETE_EXPIRED_BATCH, cutoff | {"keys": keys})
        last_key = keys[-1]
    return row_count


def _try_insert_row(transaction: Transaction, key: str, kind: str) -> Any:
    """Return the stored `created_at` and `has_compensation`, or `None` if the row exists."""
    row = {"key": key, "idempotency_key": key, "kind": kind, "created_at": datetime.now(UTC)}
    inserted_rows = transaction.fetch_rows(_INSERT_BY_DIALECT[transaction.dialect_name], row)
    return inserted_rows[0] if inserted_rows else None


def _read_rows(transaction: Transaction, key: str) -> dict[str, Any]:
    rows = transaction.fetch_rows(_SELECT_ROWS, {"idempotency_key": key})
    return {row.kind: row for row in rows}


def _require_action_result(key: str, rows_by_kind: dict[str, Any]) -> Json:
    result: str | None = getattr(rows_by_kind.get(_ACTION_KIND), "result", None)
    if result is None:
        raise UsageError(
            f"barrier: the action with key {key!r} started but has no stored result; its fn must "
            "not commit the transaction or call the barrier again with the same key"
        )
    return result.encode()
