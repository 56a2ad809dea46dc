"""Live progress of a saga, until it closes or needs an operator."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from temporalio.client import Client
from temporalio.service import RPCError

from sagas.cli.connection import ConnectionOptions
from sagas.cli.diagnosis import Diagnosis, diagnose_saga
from sagas.cli.exit_codes import ExitCode
from sagas.cli.formatting import format_value
from sagas.cli.output import Line, build_line, get_console, print_json, print_lines, print_notice
from sagas.cli.timeline import render_diagnosis, render_field, render_timeline, render_title
from sagas.client.temporal_handle import attach
from sagas.definitions.errors import SagaError
from sagas.definitions.shell_commands import format_operator_command
from sagas.definitions.status import Status

_MIN_POLL_INTERVAL = 0.25
_MAX_RESULT_LENGTH = 2_000

type _ProgressCallback = Callable[[Diagnosis], None]


async def watch_saga(
    client: Client,
    connection: ConnectionOptions,
    saga_id: str,
    timeout: float | None,
    as_json: bool,
) -> ExitCode:
    """Display progress for up to `timeout` seconds, then print the saga's timeline and result."""
    result: Any = None
    handle = attach(client, saga_id)
    try:
        with _open_progress_display(quiet=as_json) as show_progress:
            poll_task = asyncio.create_task(
                _poll_progress(client, connection, saga_id, show_progress)
            )
            try:
                with suppress(SagaError, TimeoutError):
                    await handle.result(timeout)
            finally:
                poll_task.cancel()
    except asyncio.CancelledError:
        show_command = format_operator_command("show", saga_id, *connection.to_arguments())
        print_notice("The saga continues to run. To check its status: ", show_command)
        raise
    diagnosis = await diagnose_saga(client, connection, saga_id)
    is_completed = diagnosis.report.status is Status.COMPLETED
    if is_completed:
        result = await handle.result()
    if as_json:
        print_json(diagnosis.to_dict() | {"result": result})
    else:
        print_lines(render_diagnosis(diagnosis) + (_render_result(result) if is_completed else []))
    return ExitCode.from_status(diagnosis.report.status)


def _render_result(result: object) -> list[Line]:
    return [build_line(), render_field("Result", format_value(result, _MAX_RESULT_LENGTH))]


async def _poll_progress(
    client: Client, connection: ConnectionOptions, saga_id: str, show_progress: _ProgressCallback
) -> None:
    interval = _MIN_POLL_INTERVAL
    while True:
        await asyncio.sleep(interval)
        started_at = time.monotonic()
        with suppress(RPCError):  # The server may be restarting.
            show_progress(await diagnose_saga(client, connection, saga_id))
        # A long history is slow to read, so scale the interval to limit the load on the server.
        interval = max(_MIN_POLL_INTERVAL, 5 * (time.monotonic() - started_at))


@contextmanager
def _open_progress_display(*, quiet: bool) -> Iterator[_ProgressCallback]:
    """Yield a callback that redraws the progress on a terminal, or else prints each line once.

    If `quiet`, the callback prints only the blockers.
    """
    printed_keys: set[str] = set()
    spinner, stderr = Spinner("dots"), get_console(is_stderr=True)

    def print_new_lines(diagnosis: Diagnosis) -> None:
        # The deduplication keys exclude the padding, which changes as steps are added, and a
        # blocker's elapsed time, which changes at every poll.
        lines_by_key = {
            "".join(row.plain.split()): row.plain
            for row in render_timeline(diagnosis.report)
            if not quiet
        }
        lines_by_key |= {
            blocker.partition(" for ")[0]: f"Waiting: {blocker}" for blocker in diagnosis.blockers
        }
        for key, text in lines_by_key.items():
            if key not in printed_keys:
                printed_keys.add(key)
                print_notice(text)

    def redraw_display(diagnosis: Diagnosis) -> None:
        report = diagnosis.report
        wait_reasons = [*diagnosis.blockers, *(f"for signal {name}" for name in report.waiting_for)]
        lines = render_timeline(report)
        lines += [render_field("Waiting", reason, "bold yellow") for reason in wait_reasons]
        texts = [line.__rich__() for line in lines[-max(stderr.height - 3, 1) :]]
        for text in texts:
            text.truncate(stderr.width, overflow="ellipsis")
        spinner.update(text=render_title(report).__rich__())
        live.update(Group(spinner, *texts))

    if stderr.is_interactive and not quiet:
        with Live(spinner, console=stderr, transient=True, refresh_per_second=10) as live:
            yield redraw_display
    else:
        yield print_new_lines
