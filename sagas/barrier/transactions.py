"""The interface between the barrier's logic and the library that owns the caller's transaction."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import Executable

from sagas.definitions.errors import UsageError

type Parameters = Mapping[str, object]


class Transaction(ABC):
    """An open transaction of the caller. It executes SQLAlchemy Core statements."""

    dialect_name: str

    @abstractmethod
    def fetch_rows(self, statement: Executable, parameters: Parameters) -> Sequence[Any]:
        """Execute `statement` and return its rows, whose columns are attributes."""

    @abstractmethod
    def modify_rows(self, statement: Executable, parameters: Parameters) -> int:
        """Execute `statement` and return the number of rows that it matched."""

    @abstractmethod
    def open_savepoint(self) -> AbstractContextManager[object]:
        """Return a savepoint. If its block raises, it rolls back even if the caller commits."""

    @abstractmethod
    def call_function(self, fn: Callable[..., object], args: Sequence[object]) -> object:
        """Call the user's `fn` in the savepoint, and verify that its writes can still commit."""

    @abstractmethod
    def get_identity(self) -> object:
        """Return an object that no other transaction returns."""


def require_executed_result(result: object, hint: str) -> None:
    """Raise `UsageError` with `hint` if `result` is an awaitable or a generator."""
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise UsageError(f"barrier: fn returned an unexecuted {type(result).__name__}; {hint}")
