"""The compensation stack: the only place that determines which compensations are pending.

It is derived from events, so a running saga, its report and its recovery agree.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from sagas.definitions.report import Phase
from sagas.engine.events import CallEnded, CallStarted, StackEntry

PAGE_COMPENSATION_NAME = "rollback of earlier steps"

_UNFINISHED_ORDER = 2**31


class CompensationStack:
    """The step calls that a rollback must compensate.

    A call is pending from when it is scheduled until it fails definitely, is compensated, or is
    committed by the pivot or by the saga's completion.
    """

    def __init__(self) -> None:
        self._entries: dict[int, StackEntry] = {}
        self._pending: set[int] = set()
        self._last_committed: set[int] = set()
        self._abandoned: set[int] = set()
        self._next_order = count().__next__

    @property
    def has_pending_entries(self) -> bool:
        return bool(self._pending)

    def is_pending(self, call_number: int) -> bool:
        return call_number in self._pending

    def get_pending_entries(self) -> list[StackEntry]:
        """Return the pending entries, in start order."""
        return [entry for number, entry in self._entries.items() if number in self._pending]

    def restore_entries(self, entries: Iterable[StackEntry]) -> None:
        """Push the pending `entries` of another workflow run."""
        for entry in entries:
            self._entries[entry.call_number] = replace(entry)
            self._pending.add(entry.call_number)

    def record_start(self, event: CallStarted) -> None:
        number = event.call_number
        entry = self._entries.get(number)
        if event.phase is Phase.STEP and event.compensation:
            if entry is None:
                entry = self._entries[number] = StackEntry(
                    number, event.name, event.key, event.compensation, self._next_order(), 0, []
                )
            entry.context = event.context
            entry.key, entry.finish_order = event.key, _UNFINISHED_ORDER
            entry.attempts = max(entry.attempts, event.previous_attempts + 1)
            entry.orphan_timeout = event.orphan_timeout
            self._pending.add(number)
        elif event.phase is Phase.COMPENSATION and entry:
            entry.compensation_key, entry.orphan_timeout = event.key, event.orphan_timeout
        elif event.phase is Phase.AUXILIARY and entry and entry.orphan_timeout is not None:
            entry.orphan_timeout = max(entry.orphan_timeout, event.orphan_timeout)

    def record_end(self, event: CallEnded) -> None:
        entry = self._entries.get(event.call_number)
        if entry is None or event.phase is Phase.AUXILIARY:
            return
        entry.orphan_timeout = None
        if event.phase is Phase.STEP:
            entry.finish_order, entry.has_succeeded = self._next_order(), event.error is None
            entry.attempts = max(entry.attempts, event.attempts)
            self._set_pending(entry, not event.is_definite)
        else:
            self._set_pending(entry, event.error is not None)

    def record_repair(self, call_number: int, phase: Phase, result: str | None) -> None:
        """Apply an operator's `resolve` with `result`, or a `reject` if `result` is `None`."""
        if entry := self._entries.get(call_number):
            is_step_resolved = phase is Phase.STEP and result is not None
            if is_step_resolved:
                entry.result = result
            self._set_pending(entry, is_step_resolved)

    def commit_entries(self) -> None:
        """Clear the stack, at the pivot or on completion. Abandoned entries stay pending."""
        self._last_committed = self._pending - self._abandoned
        self._pending -= self._last_committed

    def revert_commit(self) -> None:
        """Make the entries of the last `commit_entries` pending again."""
        self._pending |= self._last_committed
        self._last_committed = set()

    def abandon_entries(self) -> None:
        """Keep the pending entries pending, even if a later `transaction()` block commits."""
        self._abandoned |= self._pending

    def _set_pending(self, entry: StackEntry, is_pending: bool) -> None:
        if is_pending:
            self._pending.add(entry.call_number)
        else:
            self._pending.discard(entry.call_number)
