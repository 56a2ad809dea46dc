"""A SQLite record of step calls and side effects, shared by workers in different processes."""

import sqlite3
from dataclasses import astuple, dataclass
from enum import StrEnum
from pathlib import Path

SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS calls (
    saga_id, name, key, undo_key, attempt, arguments, result, compensated_key
);
CREATE TABLE IF NOT EXISTS effects (key PRIMARY KEY, saga_id, name);
CREATE TABLE IF NOT EXISTS faults (saga_id, name, fault);
"""


class Fault(StrEnum):
    """The failure that is injected into a step or a compensation."""

    REJECTION = "raise Declined before the side effect"
    ERROR = "raise ConnectionError before the side effect"
    FIRST_ATTEMPT_ERROR = "raise ConnectionError before the side effect, in attempt 1 only"
    NON_RETRYABLE_ERROR = "raise ValueError before the side effect"
    LOST_RESPONSE = "raise ConnectionError after the side effect"
    HANG = "wait after the side effect until the fault is removed"


@dataclass(frozen=True)
class Call:
    """One attempt of a step or a compensation.

    Attributes:
        arguments: The `repr` of the step's arguments, so that a comparison covers their types.
        result: The `repr` of the result that a step returned or a compensation received.
        compensated_key: For a compensation, the idempotency key of the step that it compensates.
    """

    saga_id: str
    name: str
    key: str
    undo_key: str | None
    attempt: int
    arguments: str
    result: str = "None"
    compensated_key: str | None = None


class Ledger:
    """The calls, remaining side effects and injected faults in the database at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect(path, autocommit=True)
        self._database.executescript(SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add_call(self, call: Call) -> int:
        """Insert `call` and return its row id."""
        statement = "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        return self._database.execute(statement, astuple(call)).lastrowid

    def set_result(self, row_id: int, result: object) -> None:
        statement = "UPDATE calls SET result = ? WHERE rowid = ?"
        self._database.execute(statement, (repr(result), row_id))

    def get_calls(self, saga_id: str, name: str | None = None) -> list[Call]:
        """Return the saga's calls in order: all of them, or those of the activity `name`."""
        query = "SELECT * FROM calls WHERE saga_id = ? ORDER BY rowid"
        calls = [Call(*row) for row in self._database.execute(query, (saga_id,))]
        return [call for call in calls if name in (None, call.name)]

    def add_effect(self, call: Call) -> None:
        statement = "INSERT OR IGNORE INTO effects VALUES (?, ?, ?)"
        self._database.execute(statement, (call.key, call.saga_id, call.name))

    def remove_effect(self, key: str) -> None:
        self._database.execute("DELETE FROM effects WHERE key = ?", (key,))

    def get_effects(self, saga_id: str) -> list[str]:
        """Return the sorted step names of the saga's side effects, one per idempotency key."""
        query = "SELECT name FROM effects WHERE saga_id = ? ORDER BY name"
        return [name for (name,) in self._database.execute(query, (saga_id,))]

    def set_faults(self, saga_id: str, faults: dict[str, Fault]) -> None:
        """Replace the saga's faults with `faults`, which is keyed by activity name."""
        self._database.execute("DELETE FROM faults WHERE saga_id = ?", (saga_id,))
        rows = [(saga_id, name, fault.name) for name, fault in faults.items()]
        self._database.executemany("INSERT INTO faults VALUES (?, ?, ?)", rows)

    def get_fault(self, call: Call) -> Fault | None:
        query = "SELECT fault FROM faults WHERE saga_id = ? AND name = ?"
        row = self._database.execute(query, (call.saga_id, call.name)).fetchone()
        return Fault[row[0]] if row else None
