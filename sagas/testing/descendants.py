"""Queries about the sagas, child sagas and recoveries of one `explore` run."""

from collections.abc import Iterator, Sequence

from sagas.definitions.report import Phase
from sagas.engine.events import CallStarted
from sagas.runtimes.process.runtime import ProcessRuntime
from sagas.testing.calls import Call


def walk_ancestors(runtime: ProcessRuntime) -> Iterator[ProcessRuntime]:
    """Yield `runtime`, then its parent, and so on."""
    yield runtime
    if isinstance(runtime.parent, ProcessRuntime):
        yield from walk_ancestors(runtime.parent)


def get_root(runtime: ProcessRuntime) -> ProcessRuntime:
    return list(walk_ancestors(runtime))[-1]


def format_prefix(runtime: ProcessRuntime) -> str:
    """Return the text that attributes a line to a child saga. It is empty for any other saga."""
    return "" if get_root(runtime).saga_id == runtime.saga_id else f"[{runtime.saga_id}] "


def find_last_attempt(
    calls: Sequence[Call], runtime: ProcessRuntime, call_number: int | None, phase: Phase
) -> Call | None:
    """Return the last attempt of step call `call_number`, or of its compensation, by `phase`.

    An inline compensation has no attempts of its own, so its last step call is returned.
    """
    execution = runtime.execution
    if execution is None or call_number is None:
        return None
    expected = execution.get_call_key(call_number), phase is Phase.COMPENSATION
    inline_call_keys = {
        event.key
        for event in execution.events
        if isinstance(event, CallStarted)
        and event.phase is Phase.AUXILIARY
        and event.call_number == call_number
    }
    attempts = (call for call in reversed(calls) if (call.key, call.is_undo) == expected)
    inline_attempts = (call for call in reversed(calls) if call.key in inline_call_keys)
    return next(attempts, None) or next(inline_attempts, None)
