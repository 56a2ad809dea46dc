"""The result of an operation for each saga, and its terminal output."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from temporalio.client import Client

from sagas.cli.bulk.options import BatchOptions
from sagas.cli.connection import ConnectionOptions
from sagas.cli.diagnosis import diagnose_saga
from sagas.cli.formatting import format_count, get_status_style
from sagas.cli.output import Line, build_line, print_error, print_lines, print_notice
from sagas.cli.timeline import render_diagnosis
from sagas.definitions.shell_commands import format_operator_command
from sagas.definitions.status import Status

_OUTCOME_STYLES = {
    "planned": "cyan",
    "accepted": "green",
    "skipped": "yellow",
    "failed": "bold red",
}


@dataclass
class OperationResult:
    """The result for one saga. The field names are the keys of the `--json` output."""

    id: str
    outcome: Literal["planned", "accepted", "skipped", "failed"] = "planned"
    detail: str = ""
    status: Status | None = None
    """The last status that was read, or None if the saga could not be read."""


def print_summary(results: list[OperationResult], batch: BatchOptions) -> None:
    """Print a row for each of `results`, unless `--json` is set, and the totals by outcome."""
    if not batch.as_json:
        print_lines(map(_render_result, results))
    if not results:
        print_notice("No saga matches.")
        return
    counts: Counter[str] = Counter(result.outcome for result in results)
    totals = ", ".join(
        f"{counts[outcome]:,} {outcome}" for outcome in _OUTCOME_STYLES if counts[outcome]
    )
    dry_run_suffix = " This was a dry run." if batch.dry_run else ""
    print_notice(f"{format_count(len(results), 'saga')}: {totals}.{dry_run_suffix}")


async def print_single_result(
    client: Client,
    connection: ConnectionOptions,
    result: OperationResult,
    *,
    was_awaited: bool,
    as_json: bool,
) -> None:
    """Print the `result` for a single saga id, with the saga's timeline if `was_awaited`."""
    show_command = format_operator_command("show", result.id, *connection.to_arguments())
    if result.outcome == "failed":
        if result.status is None:
            print_error(result.detail)
        else:
            subject = f"saga {result.id!r}"
            message = result.detail if subject in result.detail else f"{subject}: {result.detail}"
            print_error(message, f"For details: {show_command}")
    elif not as_json:
        print_lines([_render_result(result)])
        if was_awaited:
            diagnosis = await diagnose_saga(client, connection, result.id)
            print_lines([build_line(), *render_diagnosis(diagnosis)])
        elif result.outcome == "accepted" and result.status and result.status.is_open:
            print_notice("To check its status: ", (show_command, "cyan"))


def _render_result(result: OperationResult) -> Line:
    status = (f"  {result.status}", get_status_style(result.status)) if result.status else ""
    outcome = (f"{result.outcome:<9}", _OUTCOME_STYLES[result.outcome])
    return build_line(outcome, (result.id, "bold"), status, f"  {result.detail}")
