"""`once`, `undo` and `prune`. Each returns a coroutine if and only if `tx` is asynchronous."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, overload
from uuid import UUID

from sagas.barrier import results, rows, signatures
from sagas.barrier.adapters import AsyncTx, SyncTx, run_operation
from sagas.barrier.calls import CallTracker
from sagas.barrier.transactions import Transaction
from sagas.definitions.context import running_step
from sagas.definitions.durations import Duration, validate_duration_argument
from sagas.definitions.errors import InvalidValue, UsageError

type IdempotencyKey = str | UUID | None
type AsyncResult[T] = Coroutine[object, None, T]
type Action[Tx, T] = Callable[[], T] | Callable[[Tx], T]
type Compensation[Tx] = Callable[[], object] | Callable[[Tx], object] | Callable[[Tx, Any], object]


@overload
def once[Tx: AsyncTx, T](
    tx: Tx, fn: Action[Tx, Awaitable[T]], *, returns: object = ..., key: IdempotencyKey = None
) -> AsyncResult[T]: ...
@overload
def once[Tx: AsyncTx, T](
    tx: Tx, fn: Action[Tx, T], *, returns: object = ..., key: IdempotencyKey = None
) -> AsyncResult[T]: ...
@overload
def once[Tx: SyncTx, T](
    tx: Tx, fn: Action[Tx, T], *, returns: object = ..., key: IdempotencyKey = None
) -> T: ...
def once(
    tx: SyncTx | AsyncTx,
    fn: Callable[..., object],
    *,
    returns: object = ...,
    key: IdempotencyKey = None,
) -> Any:
    """Run the action `fn`, unless an action has already run under the idempotency key.

    Args:
        tx: A SQLAlchemy connection or session, or a Django connection, with an open transaction,
            which the caller commits.
        fn: The action. It takes `tx` or no arguments, and runs in a savepoint: if it raises, its
            changes and the barrier's row are rolled back.
        returns: The result type. It defaults to the return annotation of `fn`. `None` discards the
            result.
        key: The idempotency key. It defaults to `current().key` in a step. One key protects one
            action per database.

    Returns:
        The stored result of the call that ran `fn`. If `tx` is asynchronous, a coroutine that
        returns it.

    Raises:
        AlreadyUndone: `undo` has already been called with this key.
        InvalidValue: `key` is not printable text of 1 to 255 characters, or the result does not
            match its type or would not be restored unchanged.
        UsageError: `key` is omitted outside a step; `tx` has no open transaction, is in autocommit
            mode, or uses a database other than PostgreSQL or SQLite; or `fn` has an unsupported
            signature, is asynchronous while `tx` is not, ends the transaction, or writes to
            another Django database; or the attempt has already made a different call with this key
            in this database.
    """
    idempotency_key = _resolve_key(key, is_compensation=False)
    args = [tx] if signatures.get_required_parameters(fn, max_count=1) else []
    result_type = signatures.get_annotation(fn, "return") if returns is ... else returns
    tracker = CallTracker("once", idempotency_key, fn)

    def run_action(transaction: Transaction) -> object:
        with transaction.open_savepoint():
            claim = rows.claim_action(transaction, idempotency_key)
            tracker.record_claim(transaction, claim)
            result_json = claim.result
            if result_json is None:
                result = transaction.call_function(fn, args)
                result_json = results.serialize_result(result_type, result)
                rows.store_result(transaction, idempotency_key, result_json)
            return results.deserialize_result(result_type, result_json)

    return run_operation(tx, run_action)


@overload
def undo[Tx: AsyncTx](
    tx: Tx, fn: Compensation[Tx], *, returns: object = ..., key: IdempotencyKey = None
) -> AsyncResult[bool]: ...
@overload
def undo[Tx: SyncTx](
    tx: Tx, fn: Compensation[Tx], *, returns: object = ..., key: IdempotencyKey = None
) -> bool: ...
def undo(
    tx: SyncTx | AsyncTx,
    fn: Callable[..., object],
    *,
    returns: object = ...,
    key: IdempotencyKey = None,
) -> Any:
    """Run the compensation `fn` if the key's action has run and has not been compensated.

    Whether or not `fn` runs, a later `once` with the same key raises `AlreadyUndone`.

    Args:
        tx: A SQLAlchemy connection or session, or a Django connection, with an open transaction,
            which the caller commits.
        fn: The compensation. It takes no arguments, `tx`, or `tx` and the action's stored result.
            It runs in a savepoint: if it raises, its changes and the barrier's row are rolled back.
        returns: The type of the stored result. It defaults to the annotation of the second
            parameter of `fn`.
        key: The action's idempotency key, not `undo_key`. It defaults to `current().key` in a
            compensation.

    Returns:
        Whether `fn` ran. If `tx` is asynchronous, a coroutine that returns it.

    Raises:
        InvalidValue: `key` is not printable text of 1 to 255 characters, or the stored result does
            not match its type.
        UsageError: `key` is omitted outside a compensation, or the call is invalid as described
            for `once`.
    """
    idempotency_key = _resolve_key(key, is_compensation=True)
    parameters = signatures.get_required_parameters(fn, max_count=2)
    tracker = CallTracker("undo", idempotency_key, fn)

    def run_compensation(transaction: Transaction) -> bool:
        with transaction.open_savepoint():
            if claim := rows.claim_compensation(transaction, idempotency_key):
                tracker.record_claim(transaction, claim)
            if not (claim and claim.is_new):
                return False
            args: list[object] = [tx] if parameters else []
            if len(parameters) == 2:
                result_type = (
                    signatures.get_annotation(fn, parameters[1]) if returns is ... else returns
                )
                result_json = rows.read_action_result(transaction, idempotency_key)
                args.append(results.deserialize_result(result_type, result_json))
            transaction.call_function(fn, args)
            return True

    return run_operation(tx, run_compensation)


@overload
def prune(tx: AsyncTx, *, older_than: Duration) -> AsyncResult[int]: ...
@overload
def prune(tx: SyncTx, *, older_than: Duration) -> int: ...
def prune(tx: SyncTx | AsyncTx, *, older_than: Duration) -> Any:
    """Delete the rows of each idempotency key whose newest row is older than `older_than`.

    For a pruned key, `undo` does nothing and `once` runs its action again.

    Args:
        tx: A SQLAlchemy connection or session, or a Django connection, with an open transaction,
            which the caller commits.
        older_than: A `timedelta` or a number of seconds. It should exceed the longest time that a
            saga can stay open, plus the namespace's retention period.

    Returns:
        The number of rows deleted. If `tx` is asynchronous, a coroutine that returns it.

    Raises:
        InvalidValue: `older_than` is not a duration between zero and 100 years.
        UsageError: `tx` is invalid as described for `once`.
    """
    max_age = validate_duration_argument(older_than, "prune: older_than")

    def delete_rows(transaction: Transaction) -> int:
        return rows.delete_expired_rows(transaction, max_age)

    return run_operation(tx, delete_rows)


def _resolve_key(key: object, *, is_compensation: bool) -> str:
    """Return `key` as validated text, or the current idempotency key if `key` is `None`."""
    if key is None:
        return _get_current_key(is_compensation=is_compensation)
    key_text = str(key).strip() if isinstance(key, str | UUID) else ""
    if not (0 < len(key_text) <= rows.MAX_KEY_LENGTH and key_text.isprintable()):
        raise InvalidValue(
            f"barrier: key={key!r:.80} must be a UUID, or printable text "
            f"of 1 to {rows.MAX_KEY_LENGTH} characters"
        )
    return key_text


def _get_current_key(*, is_compensation: bool) -> str:
    context = running_step.get()
    if context is None:
        raise UsageError(
            "barrier: key=None is valid only in a step or a compensation; pass key= with the "
            "current().key of the calling step"
        )
    # Under the default key, either of these two mistakes would silently skip `fn`.
    if context.undoing is True and not is_compensation:
        raise UsageError(
            f"barrier.once() was called with key=None, but {context.step} is a compensation and "
            "shares its step's idempotency key; use barrier.undo(), or "
            "barrier.once(..., key=current().undo_key) for a separate effect"
        )
    if context.undoing is False and is_compensation:
        raise UsageError(
            f"barrier.undo() was called with key=None, but {context.step} is a step; call it in a "
            "compensation, or pass key= with the idempotency key of the action to compensate"
        )
    return context.key
