"""The commands for a closed saga. They take ids or the filters of `sagas list`."""

from typing import Annotated

import typer

from sagas.cli.bulk.options import BatchOptions
from sagas.cli.commands.repair import WaitOption
from sagas.cli.connection import ConnectionOptions
from sagas.cli.exit_codes import ExitCode
from sagas.cli.filters import Filters
from sagas.cli.parsing import parse_duration


async def resume_sagas(
    batch: BatchOptions, filters: Filters, connection: ConnectionOptions, wait: WaitOption = False
) -> ExitCode:
    """Continue a closed saga from where it stopped."""
    from sagas.cli.bulk.exits import ResumeOperation
    from sagas.cli.bulk.runner import run_batch

    timeout = parse_duration(batch.timeout, "--timeout")
    return await run_batch(ResumeOperation(wait), batch, filters, connection, timeout)


async def acknowledge_sagas(
    batch: BatchOptions, filters: Filters, connection: ConnectionOptions
) -> ExitCode:
    """Mark a closed saga as corrected manually, so that it no longer needs an operator."""
    from sagas.cli.bulk.exits import AcknowledgeOperation
    from sagas.cli.bulk.runner import run_batch

    timeout = parse_duration(batch.timeout, "--timeout")
    return await run_batch(AcknowledgeOperation(), batch, filters, connection, timeout)


async def compensate_sagas(
    batch: BatchOptions,
    filters: Filters,
    connection: ConnectionOptions,
    wait: Annotated[bool, typer.Option(help="Wait for the compensations to finish.")] = True,
) -> ExitCode:
    """Compensate a completed saga."""
    from sagas.cli.bulk.exits import CompensateOperation
    from sagas.cli.bulk.runner import run_batch

    timeout = parse_duration(batch.timeout, "--timeout")
    return await run_batch(CompensateOperation(wait), batch, filters, connection, timeout)
