"""Test tools for sagas.

`Harness` and `TemporalHarness` run a saga with mocks and injected failures. `explore` runs a
scenario once for each possible fault. `step_context` lets a test call a step outside a saga.
"""

from typing import TYPE_CHECKING

from sagas.testing.calls import Call
from sagas.testing.exploration import Exploration, explore
from sagas.testing.harness import Harness
from sagas.testing.standalone import step_context

if TYPE_CHECKING:
    from sagas.testing.temporal_harness import TemporalHarness

__all__ = ["Call", "Exploration", "Harness", "TemporalHarness", "explore", "step_context"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `TemporalHarness` lazily: the Temporal SDK is slow to import and rarely needed."""
        if name != "TemporalHarness":
            raise AttributeError(f"module 'sagas.testing' has no attribute {name!r}")
        from sagas.testing.temporal_harness import TemporalHarness

        return TemporalHarness
