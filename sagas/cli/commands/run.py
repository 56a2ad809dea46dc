"""The `sagas run` command."""

from typing import Annotated

import typer

from sagas.cli.connection import ConnectionOptions
from sagas.cli.exit_codes import ExitCode
from sagas.cli.options import JsonOption, TaskQueueOption
from sagas.cli.parsing import parse_duration


def run_saga(
    target: Annotated[
        str,
        typer.Argument(metavar="MODULE:SAGA", help="Saga to run, such as shop.orders:place_order."),
    ],
    connection: ConnectionOptions,
    id: Annotated[
        str | None,
        typer.Option(
            "--id", metavar="ID", help="Saga id, which is an idempotency key. Default: a random id."
        ),
    ] = None,
    input: Annotated[
        str | None,
        typer.Option(
            metavar="JSON|@FILE|-",
            help="Value of the saga's only parameter. For several parameters, an object keyed by "
            "parameter name, or an array.",
        ),
    ] = None,
    task_queue: TaskQueueOption = None,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Timeout for the result. It does not cancel the saga."
        ),
    ] = None,
    wait: Annotated[
        bool, typer.Option(help="Wait for the result. With --no-wait, exit 0 once the saga starts.")
    ] = True,
    as_json: JsonOption = False,
) -> ExitCode:
    """Start a saga, display its progress, and print its timeline.

    Exits 0 if the saga completed, 3 if it rolled back, 4 if it needs an operator, and 5 if it is
    still open.
    """
    import asyncio
    import uuid

    from sagas.cli.arguments import read_arguments
    from sagas.cli.loading import load_saga
    from sagas.cli.watch import watch_saga
    from sagas.client.start_validation import validate_start

    timeout_seconds = None if timeout is None else parse_duration(timeout, "--timeout")
    saga = load_saga(target)
    saga = saga.options(task_queue=task_queue) if task_queue else saga
    args, kwargs = read_arguments(saga, input)
    saga_id = f"{saga.name}-{uuid.uuid4().hex[:12]}" if id is None else id
    validate_start(saga, saga_id, saga.signature.serialize_arguments(args, kwargs))

    async def start_and_watch_saga() -> ExitCode:
        client = await connection.connect_client()
        await saga.start(client, saga_id, *args, **kwargs)
        watch_timeout = timeout_seconds if wait else 0
        exit_code = await watch_saga(client, connection, saga_id, watch_timeout, as_json)
        return ExitCode.OK if exit_code is ExitCode.STILL_OPEN and not wait else exit_code

    return asyncio.run(start_and_watch_saga())
