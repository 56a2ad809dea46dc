"""Parsing of command-line values: JSON, durations and statuses."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from sagas.cli.errors import BadInputError
from sagas.definitions.durations import to_seconds
from sagas.definitions.status import Status

GROUP_FIELDS = ["saga", "step", "error", "status"]

_SECONDS_PER_UNIT = {
    unit: unit_seconds
    for unit_seconds, units in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3_600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w week weeks",
    }.items()
    for unit in units.split()
}
_DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*")


def read_json(argument: str, option: str) -> Any:
    """Parse `argument`: literal JSON, `@FILE`, or `-` for standard input. Errors cite `option`."""
    source, fix = option, "correct the syntax"
    data: str | bytes = argument
    if argument in ("-", "@-"):
        source, data = "standard input", sys.stdin.buffer.read()
    elif argument.startswith("@"):
        source = argument[1:]
        try:
            data = Path(source).expanduser().read_bytes()
        except OSError as error:
            raise BadInputError(f"{option} {argument}: {error.strerror}; check the path") from None
    else:
        source = f"{option} {argument!r:.80}"
        fix = "put a string in double quotes, as in '\"text\"', and an @ before a file path"
    try:
        return json.loads(data, object_pairs_hook=_reject_duplicate_keys)
    except UnicodeDecodeError as error:
        raise BadInputError(
            f"{source} is not UTF-8 (byte {error.start}); save it as UTF-8"
        ) from None
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise BadInputError(f"{source} is not JSON ({error.msg}: {position}); {fix}") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{source} cannot be parsed: {error}") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Convert `pairs` to a dict. Raise `ValueError` if a key is repeated."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"duplicate key {key!r}; remove one occurrence")
        members[key] = value
    return members


def parse_duration(argument: str, option: str) -> float:
    """Convert `argument`, such as `90`, `1h30m` or `2 days`, to seconds. Errors cite `option`."""
    text = argument.strip().lower()
    try:
        if _DURATION_TERM.sub("", text) or not text:
            return to_seconds(float(text), allow_zero=True)
        terms = _DURATION_TERM.findall(text)
        total = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in terms)
        return to_seconds(total, allow_zero=True)
    except KeyError, ValueError:
        raise BadInputError(
            f"{option} {argument!r} is not a duration; use a value such as 30s, 15m, 1h30m or 2d"
        ) from None


def parse_group_fields(arguments: list[str]) -> list[str]:
    """Parse the values of `--group-by`. Each of `arguments` may be a comma-separated list."""
    names = [name.strip().lower() for text in arguments for name in text.strip(", ").split(",")]
    for name in names:
        if name not in GROUP_FIELDS:
            raise BadInputError(
                f"--group-by {name!r} is not a field; use one or more of {', '.join(GROUP_FIELDS)}"
            )
    return list(dict.fromkeys(names))


def parse_statuses(arguments: list[str]) -> list[Status]:
    """Parse the values of `--status`. Each of `arguments` may be a comma-separated list."""
    try:
        return [Status(name) for argument in arguments for name in argument.strip(", ").split(",")]
    except ValueError as error:
        raise BadInputError(f"--status {error}") from None
