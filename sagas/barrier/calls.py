"""Detects two different calls that use one barrier row in one attempt, which would skip the second.

A repeated call is valid if it repeats the same work, as when a transaction is retried after the
reply to its commit was lost. A call that inserts a new row is always valid: the first transaction
was rolled back, or the call uses another database.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
from sqlalchemy.orm import Session

from sagas.barrier.rows import Claim
from sagas.barrier.transactions import Transaction
from sagas.definitions.context import running_step
from sagas.definitions.errors import UsageError

_MAX_DEPTH = 6
_TX_CLASSES = (Connection, Session, AsyncConnection, AsyncSession)


@dataclass(frozen=True, slots=True)
class _RecordedCall:
    bindings: list[object]
    transaction: object


class CallTracker:
    """One call of `operation`, which is `"once"` or `"undo"`, with `key` and `fn`."""

    def __init__(self, operation: str, key: str, fn: Callable[..., object]) -> None:
        self._operation, self._key = operation, key
        context = running_step.get()
        # Any other key is the application's own, which may be meant to deduplicate calls.
        is_tracked = context and (context.key in key or context.undo_key in key)
        self._calls = context.barrier_calls if context and is_tracked else None
        # Read now, because a loop may rebind the variables that `fn` captures.
        self._bindings = _get_bindings(fn) if is_tracked else []

    def record_claim(self, transaction: Transaction, claim: Claim) -> None:
        """Record that the call used the row of `claim`.

        Raises:
            UsageError: A different call in this attempt has used the same row.
        """
        if self._calls is None:
            return
        # The timestamp distinguishes rows in different databases, whatever their URLs are.
        row_id = (self._operation, self._key, claim.created_at)
        call = _RecordedCall(self._bindings, transaction.get_identity())
        previous = None if claim.is_new else self._calls.get(row_id)
        if previous and (
            previous.transaction is call.transaction
            or not _are_same_values(previous.bindings, call.bindings, _MAX_DEPTH)
        ):
            raise UsageError(
                f"barrier.{self._operation}() was called twice in one attempt with key="
                f"{self._key!r}, so the second fn would be skipped as a duplicate; put all the "
                "writes in one fn, or give each call its own key, such as "
                'key=f"{current().key}/credit", in both once() and undo()'
            )
        self._calls[row_id] = call


def _get_bindings(value: Any) -> list[object]:
    """Return the code of a function and the values bound to it, or `[value]` for other objects."""
    if isinstance(value, partial):
        return [_get_bindings(value.func), value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if not isinstance(value, FunctionType):
        return [value]
    bindings: list[object] = [value.__code__, value.__defaults__, value.__kwdefaults__]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            bindings.append(cell.cell_contents)
    return bindings


def _are_same_values(first: Any, second: Any, depth: int) -> bool:
    """Compare by value, also objects without `__eq__`. Any two connections or sessions match."""
    if first is second or (isinstance(first, _TX_CLASSES) and isinstance(second, _TX_CLASSES)):
        return True
    if type(first) is not type(second) or depth == 0:
        return False
    if isinstance(first, list | tuple):
        are_same_items = partial(_are_same_values, depth=depth - 1)
        return len(first) == len(second) and all(map(are_same_items, first, second, strict=True))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            _are_same_values(item, second[key], depth - 1) for key, item in first.items()
        )
    if isinstance(first, FunctionType | MethodType | partial):
        return _are_same_values(_get_bindings(first), _get_bindings(second), depth)
    with suppress(Exception):
        # `==` of SQLAlchemy expressions builds an expression, and does not compare them.
        if (first == second) is True:
            return True
    attributes = getattr(first, "__dict__", None)
    return bool(attributes) and _are_same_values(attributes, vars(second), depth)
