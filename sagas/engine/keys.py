"""Idempotency keys.

Keys are activity ids, which a replay compares, so the strings that are hashed here must not change.
"""

import hashlib
from collections import Counter
from enum import StrEnum


class PivotPosition(StrEnum):
    """A call's position relative to the pivot. It is part of the key, so replay detects a move."""

    BEFORE = "before"
    PIVOT_STEP = "decides"
    AFTER = "past"


class KeyGenerator:
    """Assigns call numbers and idempotency keys within one workflow."""

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self.call_count = 0
        self._counts_by_name: Counter[str] = Counter()

    def allocate_call(self, step_name: str, position: PivotPosition) -> tuple[int, str]:
        """Return the call number and the key of the next call of `step_name`."""
        self.call_count += 1
        return self.call_count, self._allocate_key(f"{step_name} {position}")

    def allocate_dead_letter_key(self) -> str:
        return self._allocate_key("sagas.dead_letter")

    def _allocate_key(self, name: str) -> str:
        # Counting per name ensures that a reset never reassigns a key to a different step.
        self._counts_by_name[name] += 1
        return derive_key(self._seed, f"{name} {self._counts_by_name[name]}")


def derive_compensation_key(key: str) -> str:
    """Return the key for the compensation of the call that has `key`."""
    return derive_key(key, "undo")


def derive_confirmation_key(key: str) -> str:
    """Return the key for the confirmation of the call that has `key`."""
    return derive_key(key, "confirm")


def derive_retry_key(key: str) -> str:
    """Return a replacement for `key`, whose rejection the called service may have cached."""
    return derive_key(key, "again")


def derive_key(seed: str, purpose: str) -> str:
    """Hash `seed` and `purpose` into the format of a version 4 UUID, which payment APIs accept."""
    digest = hashlib.blake2b(f"{seed}\0{purpose}".encode(), digest_size=15).hexdigest()
    return f"{digest[:8]}-{digest[8:12]}-4{digest[12:15]}-8{digest[15:18]}-{digest[18:]}"
