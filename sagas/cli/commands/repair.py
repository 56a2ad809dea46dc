"""The commands that change sagas. All but `send` take ids or the filters of `sagas list`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sagas.cli.bulk.options import BatchOptions, ReasonOption
from sagas.cli.connection import ConnectionOptions
from sagas.cli.exit_codes import ExitCode
from sagas.cli.filters import Filters
from sagas.cli.options import JsonOption, SagaIdArgument
from sagas.cli.parsing import parse_duration, read_json

if TYPE_CHECKING:
    from sagas.cli.bulk.operations import Operation

CallOption = Annotated[
    str | None,
    typer.Option(metavar="NUMBER|NAME", help="Call to repair, if several are stuck or retrying."),
]
WaitOption = Annotated[
    bool, typer.Option("--wait", help="Wait until each saga closes or is stuck again.")
]


async def retry_calls(
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    call: CallOption = None,
    wait: WaitOption = False,
) -> ExitCode:
    """Retry a stuck or retrying call, or a blocked saga, now."""
    from sagas.cli.bulk.operations import RepairOperation

    return await _run_operation(RepairOperation("retry", call, wait), batch, filters, connection)


async def resolve_calls(
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    result: Annotated[
        str, typer.Option(metavar="JSON|@FILE|-", help="Value to use as the step's result.")
    ] = "null",
    call: CallOption = None,
    wait: WaitOption = False,
) -> ExitCode:
    """Mark a stuck or retrying step or compensation as completed."""
    from sagas.cli.bulk.operations import RepairOperation

    operation = RepairOperation("resolve", call, wait, (read_json(result, "--result"),))
    return await _run_operation(operation, batch, filters, connection)


async def reject_calls(
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    call: CallOption = None,
    wait: WaitOption = False,
) -> ExitCode:
    """Mark a step with an unknown outcome as rejected (no side effect)."""
    from sagas.cli.bulk.operations import RepairOperation

    return await _run_operation(RepairOperation("reject", call, wait), batch, filters, connection)


async def abandon_sagas(
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    call: CallOption = None,
    wait: WaitOption = False,
) -> ExitCode:
    """Close a stuck saga without running more steps or compensations."""
    from sagas.cli.bulk.operations import RepairOperation

    return await _run_operation(RepairOperation("abandon", call, wait), batch, filters, connection)


async def cancel_sagas(
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    wait: WaitOption = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Terminate a blocked saga, and compensate the steps in its history."
        ),
    ] = False,
) -> ExitCode:
    """Roll back a saga that has not passed its pivot."""
    from sagas.cli.bulk.operations import CancelOperation, ForcedCancelOperation

    operation = ForcedCancelOperation(wait) if force else CancelOperation(wait)
    return await _run_operation(operation, batch, filters, connection)


async def recover_sagas(
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    wait: Annotated[bool, typer.Option(help="Wait for the compensations to finish.")] = True,
) -> ExitCode:
    """Run the pending compensations of an interrupted saga."""
    from sagas.cli.bulk.operations import RecoverOperation

    return await _run_operation(RecoverOperation(wait), batch, filters, connection)


async def send_signal(
    saga_id: SagaIdArgument,
    signal: Annotated[str, typer.Argument(metavar="SIGNAL", help="Signal name.")],
    connection: ConnectionOptions,
    value: Annotated[
        str, typer.Argument(metavar="VALUE", help="Signal value: JSON, @FILE, or - for stdin.")
    ] = "null",
    reason: ReasonOption = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the planned signal without sending it.")
    ] = False,
    as_json: JsonOption = False,
) -> ExitCode:
    """Send a signal to a saga."""
    from sagas.cli.bulk.operations import SignalOperation

    batch = BatchOptions([saga_id], reason, dry_run=dry_run, as_json=as_json)
    operation = SignalOperation(signal, read_json(value, "VALUE"))
    return await _run_operation(operation, batch, Filters(), connection)


async def _run_operation(
    operation: Operation, batch: BatchOptions, filters: Filters, connection: ConnectionOptions
) -> ExitCode:
    from sagas.cli.bulk.runner import run_batch

    timeout = parse_duration(batch.timeout, "--timeout")
    return await run_batch(operation, batch, filters, connection, timeout)
