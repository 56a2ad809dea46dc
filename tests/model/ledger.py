"""The service that the steps call: a SQLite log of requests, without a barrier or tombstones.

A request is logged at once, with the time at which it takes effect. A late write therefore survives
a killed worker, and a slow machine cannot delay it beyond `settle`.
"""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from tests.model.plans import Effect, get_root_id

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE requests (saga_id, key, node_id, is_compensation, argument, result, effective_at);
CREATE TABLE pauses (saga_id, node_id, is_resumed, PRIMARY KEY (saga_id, node_id));
"""


@dataclass(frozen=True)
class Request:
    saga_id: str
    key: str
    node_id: int
    is_compensation: bool
    argument: str
    result: str | None
    """`None` for a compensation that did not receive the step's result."""
    effective_at: float


def compute_effects(requests: Iterable[Request]) -> list[Effect]:
    """Return the effects that remain after `requests`.

    The first write under an idempotency key applies. A compensation removes it only if it has the
    step's argument, and either the step's result or none.
    """
    writes: dict[str, Request] = {}
    for request in sorted(requests, key=lambda request: request.effective_at):
        write = writes.get(request.key)
        if not request.is_compensation:
            writes.setdefault(request.key, request)
        elif (
            write and request.argument == write.argument and request.result in (None, write.result)
        ):
            del writes[request.key]
    return [
        Effect(node_id=write.node_id, argument=write.argument, result=write.result)
        for write in writes.values()
    ]


@dataclass(frozen=True)
class Ledger:
    path: Path

    def create_tables(self) -> None:
        with closing(sqlite3.connect(self.path)) as connection:
            connection.executescript(_SCHEMA)

    def add_request(self, request: Request) -> None:
        request = replace(request, saga_id=get_root_id(request.saga_id))
        self._execute_sql("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)", *astuple(request))

    def read_requests(self, saga_id: str) -> list[Request]:
        rows = self._execute_sql("SELECT * FROM requests WHERE saga_id = ?", saga_id)
        return [Request(*row) for row in rows]

    def enter_pause(self, saga_id: str, node_id: int) -> bool:
        """Record that the saga has reached `node_id`. Return whether it must still pause there."""
        saga_id = get_root_id(saga_id)
        self._execute_sql("INSERT OR IGNORE INTO pauses VALUES (?, ?, FALSE)", saga_id, node_id)
        return node_id in self.read_paused_node_ids(saga_id)

    def read_paused_node_ids(self, saga_id: str) -> set[int]:
        query = "SELECT node_id FROM pauses WHERE saga_id = ? AND NOT is_resumed"
        return {node_id for (node_id,) in self._execute_sql(query, saga_id)}

    def resume_node(self, saga_id: str, node_id: int) -> None:
        self._execute_sql("INSERT OR REPLACE INTO pauses VALUES (?, ?, TRUE)", saga_id, node_id)

    def _execute_sql(self, statement: str, *parameters: object) -> list[tuple]:
        with closing(sqlite3.connect(self.path, timeout=120, autocommit=True)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            return connection.execute(statement, parameters).fetchall()
