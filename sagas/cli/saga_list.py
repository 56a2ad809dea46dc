"""The content of `sagas list`: a row for each saga, or for each group of sagas."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sagas.cli.causes import MAX_OTHER_CAUSES, Cause, CauseReader
from sagas.cli.connection import ConnectionOptions
from sagas.cli.filters import Filters
from sagas.cli.formatting import format_elapsed_time, get_status_style
from sagas.cli.output import Frame, Line, build_line
from sagas.cli.retention import build_retention_warning
from sagas.client.find import Listed
from sagas.definitions.shell_commands import format_operator_command
from sagas.definitions.text import escape_control_characters

_MAX_PAGE_SIZE = 1_000
_MAX_PADDED_WIDTH = 60

type _Cell = tuple[str, str]


@dataclass(frozen=True)
class _Group:
    values: dict[str, str | None]
    """The value of each field of `--group-by`."""
    sagas: list[Listed]

    @property
    def oldest(self) -> Listed:
        return min(self.sagas, key=lambda saga: saga.started_at)


async def build_list_frame(
    reader: CauseReader,
    filters: Filters,
    connection: ConnectionOptions,
    limit: int,
    group_fields: Sequence[str],
) -> Frame:
    """Return at most `limit` rows, or all if it is 0. Groups count every matching saga."""
    saga_limit = 0 if group_fields else limit
    sagas = await _find_sagas(reader, filters, saga_limit and saga_limit + 1)
    is_truncated = 0 < saga_limit < len(sagas)
    sagas = sagas[: saga_limit or None]
    if group_fields:
        needs_causes = bool({"step", "error"} & set(group_fields))
        causes = await reader.read_causes(sagas, None) if needs_causes else [Cause()] * len(sagas)
        groups = _group_sagas(sagas, causes, group_fields)
        is_truncated, groups = 0 < limit < len(groups), groups[: limit or None]
        frame = Frame(list(map(_group_to_dict, groups)), _render_groups(groups, group_fields))
    else:
        causes = await reader.read_causes(sagas, MAX_OTHER_CAUSES)
        frame = Frame(
            list(map(_saga_to_dict, sagas, causes, strict=True)), _render_sagas(sagas, causes)
        )
    if not sagas:
        is_unfiltered = filters == Filters(needs_operator=True)
        message = "No saga needs an operator." if is_unfiltered else "No saga matches."
        frame.lines, frame.hints = [], [build_line(message)]
    if is_truncated:
        message = f"Showing the first {limit}. For more, pass --limit 0 or a filter."
        frame.notices.append(build_line((message, "dim")))
    if saga := next((saga for saga in sagas if saga.needs_person), None):
        command = format_operator_command("show", saga.id, *connection.to_arguments())
        frame.hints.append(build_line("To diagnose a saga: ", (command, "cyan")))
    if is_truncated and saga_limit:  # The sagas that are deleted first are listed last.
        sagas = await _find_sagas(reader, replace(filters, needs_operator=True), 0)
    if warning := await build_retention_warning(reader, sagas):
        frame.notices.append(build_line(("Warning: ", "bold yellow"), warning))
    return frame


async def _find_sagas(reader: CauseReader, filters: Filters, limit: int) -> list[Listed]:
    sagas: list[Listed] = []
    page_size = min(limit or _MAX_PAGE_SIZE, _MAX_PAGE_SIZE)
    async for saga in filters.find_sagas(reader.client, page_size=page_size):
        sagas.append(saga)
        if len(sagas) == limit:
            break
    return sagas


def _group_sagas(
    sagas: Sequence[Listed], causes: Sequence[Cause], fields: Sequence[str]
) -> list[_Group]:
    """Return the groups, largest first."""
    sagas_by_key: defaultdict[tuple[str | None, ...], list[Listed]] = defaultdict(list)
    for saga, cause in zip(sagas, causes, strict=True):
        values = {
            "status": saga.status,
            "saga": saga.saga,
            "step": cause.step,
            "error": cause.error,
        }
        sagas_by_key[tuple(values[name] for name in fields)].append(saga)
    groups = [
        _Group(dict(zip(fields, key, strict=True)), members)
        for key, members in sagas_by_key.items()
    ]
    return sorted(groups, key=lambda group: -len(group.sagas))


def _saga_to_dict(saga: Listed, cause: Cause) -> dict[str, Any]:
    # The optional fields of `Listed` are printed only if they are set.
    return {name: value for name, value in asdict(saga).items() if value or name == "closed_at"} | {
        "step": cause.step,
        "error": cause.error,
        "cause": cause.message,
    }


def _group_to_dict(group: _Group) -> dict[str, Any]:
    started_at = group.oldest.started_at
    ids = [saga.id for saga in group.sagas]
    return {**group.values, "count": len(ids), "oldest_started_at": started_at, "ids": ids}


def _render_sagas(sagas: Sequence[Listed], causes: Sequence[Cause]) -> list[Line]:
    rows = [
        [
            _format_status(saga),
            (format_elapsed_time(saga.started_at), ""),
            (saga.saga, ""),
            (saga.id, ""),
            (str(cause), ""),
        ]
        for saga, cause in zip(sagas, causes, strict=True)
    ]
    return _render_table(["STATUS", "AGE", "SAGA", "ID", "CAUSE"], rows, right_aligned={1})


def _format_status(saga: Listed) -> _Cell:
    label = f"{saga.status} (overdue)" if saga.is_overdue else saga.status
    label = f"{label} (acknowledged)" if saga.acknowledged else label
    return label, "bold red" if saga.needs_person else get_status_style(saga.status)


def _render_groups(groups: Sequence[_Group], fields: Sequence[str]) -> list[Line]:
    rows = [
        [
            (str(len(group.sagas)), "bold"),
            *((value or "-", "") for value in group.values.values()),
            (format_elapsed_time(group.oldest.started_at), ""),
            (group.oldest.id, ""),
        ]
        for group in groups
    ]
    headers = ["COUNT", *map(str.upper, fields), "AGE", "OLDEST"]
    return _render_table(headers, rows, right_aligned={0, len(fields) + 1})


def _render_table(
    headers: list[str], rows: list[list[_Cell]], right_aligned: Collection[int]
) -> list[Line]:
    """Align the columns. No cell is truncated, so an id can be copied."""
    table = [
        [(escape_control_characters(text), style) for text, style in row]
        for row in ([(header, "bold") for header in headers], *rows)
    ]
    widths = [
        min(max(len(text) for text, _ in column), _MAX_PADDED_WIDTH)
        for column in zip(*table, strict=True)
    ]
    lines = []
    for row in table:
        cells = [
            (f"{text.rjust(width) if index in right_aligned else text.ljust(width)}  ", style)
            for index, ((text, style), width) in enumerate(zip(row, widths, strict=True))
        ]
        while not cells[-1][0].strip():
            cells.pop()
        lines.append(Line([*cells[:-1], (cells[-1][0].rstrip(), cells[-1][1])]))
    return lines
