"""Formatting of the timeline that `explore` prints for a failing schedule."""

from itertools import groupby

from sagas.testing.calls import Call
from sagas.testing.fault_injection import FaultInjectionRun

_MAX_VALUE_LENGTH = 60


def format_timeline(run: FaultInjectionRun) -> list[str]:
    """Return one line for each timeline entry of `run`, merging consecutive identical lines."""
    lines = [
        _format_call(run, entry) if isinstance(entry, Call) else entry for entry in run.timeline
    ]
    line_counts = [(line, len(list(group))) for line, group in groupby(lines)]
    return [line if count == 1 else f"{line} ({count} times)" for line, count in line_counts]


def _format_call(run: FaultInjectionRun, call: Call) -> str:
    arguments = [
        *map(_format_value, call.args),
        *(f"{name}={_format_value(value)}" for name, value in call.kwargs.items()),
    ]
    line = f"{'compensation' if call.is_undo else 'step'} {call.name}({', '.join(arguments)})"
    line = run.prefixes_by_call_id[id(call)] + line
    fault = run.faults_by_call_id.get(id(call))
    if call.error is None:
        line += f" -> {_format_value(call.result)}"
    elif not (fault and call.injected):
        line += f" raises {_format_value(call.error)}"
    return f"{line}  {fault.annotation}" if fault else line


def _format_value(value: object) -> str:
    """Return `repr(value)` on one line, truncated to `_MAX_VALUE_LENGTH` characters."""
    text = " ".join(repr(value).split())
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
