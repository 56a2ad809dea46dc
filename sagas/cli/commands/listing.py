"""The `sagas list` command."""

import sys
from functools import partial
from typing import Annotated

import typer

from sagas.cli.connection import ConnectionOptions
from sagas.cli.filters import Filters
from sagas.cli.options import JsonOption
from sagas.cli.parsing import GROUP_FIELDS, parse_group_fields

_DEFAULT_TERMINAL_LIMIT = 50
_WATCH_INTERVAL = 2.0


async def list_sagas(
    filters: Filters,
    connection: ConnectionOptions,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help="Maximum number of rows, or 0 for no limit. Default: 50 on a terminal, else 0.",
        ),
    ] = None,
    group_by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELDS",
            help="Print one row for each combination of these fields: saga,step,error,status.",
            autocompletion=lambda: GROUP_FIELDS,
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List sagas: open ones first, then the most recently closed."""
    group_fields = parse_group_fields(group_by or [])
    if limit is None:
        limit = _DEFAULT_TERMINAL_LIMIT if sys.stdout.isatty() and not as_json else 0
    client = await connection.connect_reader()

    from sagas.cli.causes import CauseReader
    from sagas.cli.output import print_frame
    from sagas.cli.saga_list import build_list_frame

    reader = CauseReader(client)
    build_frame = partial(build_list_frame, reader, filters, connection, limit, group_fields)
    if watch:
        from sagas.cli.refreshing import watch_frames

        await watch_frames(build_frame, _WATCH_INTERVAL, as_json=as_json)
    else:
        print_frame(await build_frame(), as_json=as_json)
