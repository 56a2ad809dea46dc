"""The `sagas doctor` command."""

from typing import Annotated

import typer

from sagas.cli.connection import ConnectionOptions
from sagas.cli.exit_codes import ExitCode
from sagas.cli.options import JsonOption

_OUTCOME_SYMBOLS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "failed": ("✗", "bold red")}


async def check_health(
    connection: ConnectionOptions,
    task_queue: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            envvar="SAGAS_TASK_QUEUE",
            help="Task queue to check. Repeatable. Default: the task queues of recent sagas.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> ExitCode:
    """Check the server, namespace, search attributes and workers."""
    from sagas.cli.health_checks import run_checks
    from sagas.cli.output import print_json, print_line

    results = [result async for result in run_checks(connection, task_queue or [])]
    is_healthy = all(result.outcome != "failed" for result in results)
    if as_json:
        print_json({"ok": is_healthy, "checks": results})
    else:
        for result in results:
            print_line(
                _OUTCOME_SYMBOLS[result.outcome], (f" {result.name:<18}", "bold"), result.detail
            )
    return ExitCode.OK if is_healthy else ExitCode.ERROR
