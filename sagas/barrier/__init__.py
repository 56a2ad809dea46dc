"""Exactly-once effects in a SQL database, using a row written in the caller's transaction."""

try:
    from sagas.barrier.operations import once, prune, undo
    from sagas.barrier.rows import AlreadyUndone, table
except ModuleNotFoundError as error:
    error.add_note("sagas.barrier requires an extra: pip install 'temporal-sagas[barrier]'")
    raise

__all__ = ["AlreadyUndone", "once", "prune", "table", "undo"]
