"""The options that the repair commands share. `--help` imports this module, so it stays light."""

from dataclasses import dataclass
from typing import Annotated

import typer

from sagas.cli.options import JsonOption

ReasonOption = Annotated[
    str, typer.Option(metavar="TEXT", help="Reason to record in the saga's history.")
]


@dataclass(frozen=True)
class BatchOptions:
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="ID", help="Saga ids. Omit them to use --all or a filter."),
    ] = None
    reason: ReasonOption = ""
    all: Annotated[
        bool, typer.Option("--all", help="Select every saga that the command applies to.")
    ] = False
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the planned changes without applying them.")
    ] = False
    yes: Annotated[
        bool,
        typer.Option("--yes", "-y", help="Skip the confirmation of an irreversible bulk change."),
    ] = False
    concurrency: Annotated[
        int,
        typer.Option(metavar="N", min=1, max=1_000, help="Number of sagas to process at once."),
    ] = 16
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Total timeout for the sagas to close.")
    ] = "5m"
    as_json: JsonOption = False
