"""Formatting of statuses, durations, counts and values for the terminal."""

import json
from datetime import UTC, datetime

from pydantic_core import to_jsonable_python

from sagas.definitions.status import Status

_SECONDS_PER_UNIT = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


def get_status_style(status: Status) -> str:
    """Return the Rich style for `status`."""
    if status.needs_person:
        return "bold red"
    if status.is_open:
        return "bold cyan"
    return "bold green" if status is Status.COMPLETED else "bold yellow"


def format_duration(seconds: float) -> str:
    """Format `seconds` with at most two units, such as `12ms`, `3.4s` or `2h5m`."""
    if seconds < 1:
        return f"{max(seconds, 0) * 1_000:.0f}ms"
    if seconds < 10:
        return f"{seconds:.1f}s"
    terms: list[str] = []
    remainder = int(seconds)
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        amount, remainder = divmod(remainder, unit_seconds)
        if amount or terms:
            terms.append(f"{amount}{unit}" if amount else "")
    return "".join(terms[:2])


def format_elapsed_time(start: datetime) -> str:
    """Format the duration from `start` to the current time."""
    return format_duration((datetime.now(UTC) - start).total_seconds())


def format_value(value: object, max_length: int) -> str:
    """Format the JSON data `value` on one line, truncated after `max_length` characters."""
    data = to_jsonable_python(value, bytes_mode="base64")
    text = json.dumps(data, ensure_ascii=False)
    text = text if text.isprintable() else json.dumps(data)
    if len(text) > max_length:
        return f"{text[:max_length]}… (--json prints all {len(text):,} characters)"
    return text


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the plural of `noun`, such as `1,200 sagas`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
