"""Builds the recorded side of a replay comparison from a history."""

from collections.abc import Container

from sagas.engine.divergence import ExecutionTrace, build_trace
from sagas.runtimes.temporal.history.reader import RunHistory


async def read_trace(history: RunHistory, call_numbers: Container[int]) -> ExecutionTrace:
    """Return the trace of `history`, with the decoded arguments of the calls `call_numbers`."""
    trace = build_trace(history.events)
    trace.is_format_1 = history.format_version == 1
    for number, call in trace.calls.items():
        if number in call_numbers and number in history.args:
            call.args = await history.args[number].decode_json()
    return trace
