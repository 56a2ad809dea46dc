"""The `sagas show` command."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from sagas.cli.connection import ConnectionOptions
from sagas.cli.options import JsonOption, SagaIdArgument

if TYPE_CHECKING:
    from temporalio.client import Client

    from sagas.cli.output import Frame

_WATCH_INTERVAL = 1.0


async def show_saga(
    saga_id: SagaIdArgument,
    connection: ConnectionOptions,
    mermaid: Annotated[
        bool, typer.Option("--mermaid", help="Print the execution as a Mermaid diagram.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until the saga closes.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a saga's status, values, timeline and suggested commands."""
    from sagas.cli.output import print_frame

    client = await connection.connect_reader()
    build_frame = partial(_build_frame, client, connection, saga_id, has_diagram=mermaid)
    if watch:
        from sagas.cli.refreshing import watch_frames

        await watch_frames(build_frame, _WATCH_INTERVAL, as_json=as_json)
    else:
        print_frame(await build_frame(), as_json=as_json)


async def _build_frame(
    client: Client, connection: ConnectionOptions, saga_id: str, *, has_diagram: bool
) -> Frame:
    from sagas.cli.diagnosis import diagnose_saga
    from sagas.cli.output import Frame, build_line
    from sagas.cli.timeline import render_diagnosis

    diagnosis = await diagnose_saga(
        client, connection, saga_id, always_search=True, include_values=not has_diagram
    )
    report, data = diagnosis.report, diagnosis.to_dict()
    frame = Frame(data, render_diagnosis(diagnosis), is_final=not report.status.is_open)
    # A blocker's text has an elapsed time, which changes at every refresh.
    blockers = [blocker.partition(" for ")[0] for blocker in diagnosis.blockers]
    frame.change_key = data | {"blocked_by": blockers}
    if has_diagram:
        from sagas.analysis.run_diagram import render_run_diagram

        data["mermaid"] = render_run_diagram(report)
        frame.lines = list(map(build_line, data["mermaid"].splitlines()))
    elif report.input is None:
        frame.notices.append(build_line("To decode the saga's values, pass --codec MODULE:NAME."))
    return frame
