"""Replays workflow histories against new code, to find the sagas that it would block or change.

- `replayer`: runs the SDK's replayer. `results`: the outcome for each history.
- `history_files`, `open_sagas`: the two sources of histories.
- `traces`: what a run did, from its history or a replay. `divergence`: compares two traces.
- `failed_tasks`: makes a failed workflow task replayable. `core_errors`: parses SDK Core errors.
"""

from sagas.worker.replay.replayer import SagaReplayer
from sagas.worker.replay.results import ReplaySummary

__all__ = ["ReplaySummary", "SagaReplayer"]
