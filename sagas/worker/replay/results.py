"""The results of `sagas replay`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

type ReplayOutcome = Literal["ok", "blocked", "changed", "unreadable"]


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """The result for one history. The field names are keys of `sagas replay --json`."""

    id: str
    saga: str
    outcome: ReplayOutcome
    """`changed` is a renamed signal, or a difference that blocks a format 1 run in a rollback."""
    reason: str = ""
    file: str | None = None


@dataclass(slots=True)
class ReplaySummary:
    replayed: list[ReplayResult] = field(default_factory=list)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Counts of open workflows that appear to belong to other workers, by name and task queue."""
    unpolled: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Counts of replayed sagas whose task queue the code does not declare, with the same keys."""
    unchecked: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The `skipped` sagas that this code appears to have renamed, with the same keys."""
    pinned: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """Counts of sagas that stay on another version, by name, deployment name and build id."""

    @property
    def is_ok(self) -> bool:
        """Whether every saga that this code may have to run was replayed, and is compatible."""
        return not self.unchecked and all(result.outcome == "ok" for result in self.replayed)
