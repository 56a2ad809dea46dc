"""The monkeypatches of `--disable`. With any of them applied, the model test must fail."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from temporalio.common import RawValue

from sagas.runtimes.temporal.history.listing import SagaEntry, _ClosedRunResolver

_resolve_all_runs = _ClosedRunResolver._resolve_id
_WORKFLOW = "sagas.runtimes.temporal.workflow"


async def _skip_call(*args: object, **kwargs: object) -> None:
    pass


async def _resolve_latest_run(*args: Any) -> list[SagaEntry]:
    return [entry for entry in await _resolve_all_runs(*args) if entry.earlier_run_id is None]


def _discard_signal(name: str, values: Sequence[RawValue]) -> None:
    pass


MONKEYPATCHES: dict[str, tuple[str, object]] = {
    # The mechanism's name: the dotted path of an attribute, and its replacement.
    "reset-reconciliation": (
        "sagas.engine.reconciliation.Reconciler.needs_reconciliation",
        lambda self: False,
    ),
    "replay-verification": (
        f"{_WORKFLOW}.replay_verifier.ReplayVerifier.verify_replay",
        _skip_call,
    ),
    "value-round-trip": (
        "sagas.definitions.values.round_trip.RoundTrip.encode_value",
        lambda self, value, validated, plain: plain,
    ),
    "raw-command-check": (
        f"{_WORKFLOW}.raw_commands.RawCommandInterceptor.check_command",
        lambda *args: None,
    ),
    "earlier-run-calls": ("sagas.runtimes.temporal.history.resets.select_calls", lambda _: {}),
    "earlier-run-listing": (
        "sagas.runtimes.temporal.history.listing._ClosedRunResolver._resolve_id",
        _resolve_latest_run,
    ),
    "inherited-effects": ("sagas.engine.lifecycle.Lifecycle.inherit_effects", lambda self: None),
    "carried-signals": (f"{_WORKFLOW}.continuation._buffer_signal", _discard_signal),
    "default-settle": ("sagas.engine.settling.MAX_DEFAULT_SETTLE_SECONDS", 0),
}


@contextmanager
def disable_mechanisms(names: Iterable[str]) -> Iterator[None]:
    """Apply the monkeypatches for `names` in this process while the context is open."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(patch(*MONKEYPATCHES[name]))
        yield
