"""The commands that analyze code before it is deployed: `check`, `graph` and `replay`."""

from pathlib import Path
from typing import Annotated

import typer

from sagas.cli.connection import ConnectionOptions
from sagas.cli.errors import BadInputError
from sagas.cli.exit_codes import ExitCode
from sagas.cli.options import JsonOption, ModulesArgument


def check_source(modules: ModulesArgument, as_json: JsonOption = False) -> ExitCode:
    """Statically check the source code of sagas.

    Exits 1 if it finds an error.
    """
    from sagas.analysis.check import check_modules
    from sagas.cli.loading import load_module
    from sagas.cli.source_output import print_findings

    check_result = check_modules([load_module(target) for target in modules])
    if not check_result.sagas:
        raise BadInputError(
            f"{', '.join(modules)} has no saga and no transaction() to check; "
            "pass the module that defines the @saga function"
        )
    has_errors = any(finding.severity == "error" for finding in check_result.findings)
    print_findings(check_result, ok=not has_errors, as_json=as_json)
    return ExitCode.ERROR if has_errors else ExitCode.OK


def print_graph(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:SAGA", help="Saga, or workflow class that uses transaction()."
        ),
    ],
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Graph a saga's steps, branches, compensations and pivot."""
    from sagas.analysis.flow import is_awaited_opaque_call
    from sagas.analysis.flow_builder import (
        build_method_flow,
        build_saga_flow,
        get_entry_points,
        is_transactional_workflow,
    )
    from sagas.analysis.outline import build_outline
    from sagas.cli.loading import load_attribute, load_saga
    from sagas.cli.source_output import print_outline

    compensation = None
    try:
        saga = load_saga(target)
        name, flow = saga.name, build_saga_flow(saga)
        compensation = saga.step.compensation_definition
    except BadInputError as saga_error:
        try:
            workflow_class = load_attribute(target, "graph")
        except BadInputError:
            raise saga_error from None
        if not is_transactional_workflow(workflow_class):
            raise
        name = workflow_class.__name__
        flow = build_method_flow(workflow_class, get_entry_points(workflow_class)[0])
    if is_awaited_opaque_call(flow[0]):
        raise BadInputError(
            f"the source of {name} could not be read; run the command where its .py file exists"
        )
    print_outline(build_outline(name, flow, compensation), mermaid=mermaid, as_json=as_json)


async def replay_sagas(
    modules: ModulesArgument,
    connection: ConnectionOptions,
    open_sagas: Annotated[
        bool, typer.Option("--open", help="Replay the server's open sagas. This is the default.")
    ] = False,
    histories: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", readable=False, help="Replay the saved histories in a directory or file."
        ),
    ] = None,
    task_queue: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Replay only the open sagas on this task queue. Repeatable."
        ),
    ] = None,
    build_id: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="Also replay the open sagas pinned to this build id. Repeatable."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> ExitCode:
    """Replay saga histories against the current code.

    Exits 1 if deploying the code would block a saga or change its behaviour.
    """
    import logging

    from temporalio.envconfig import ClientConfigProfile
    from temporalio.runtime import Runtime, TelemetryConfig

    from sagas.cli.loading import load_module
    from sagas.cli.source_output import print_replay_results
    from sagas.worker.replay import SagaReplayer

    if histories and (open_sagas or task_queue or build_id):
        conflicting_option = (
            "--open" if open_sagas else "--task-queue" if task_queue else "--build-id"
        )
        raise BadInputError(
            f"{conflicting_option} and --histories are mutually exclusive; omit one of them"
        )
    loaded_modules = [load_module(target) for target in modules]
    # Silence the SDK's verbose log of each replay failure, because the output lists them all.
    logging.getLogger("temporalio").setLevel(logging.CRITICAL)
    runtime = Runtime(telemetry=TelemetryConfig(logging=None))
    if histories:
        # A payload codec may select its encryption key by namespace.
        try:
            namespace = (
                connection.namespace or ClientConfigProfile.load(connection.profile).namespace
            )
        except RuntimeError as error:
            raise BadInputError(
                f"Temporal's client configuration cannot be read: {error}"
            ) from None
        data_converter = connection.load_data_converter()
        replayer = SagaReplayer(loaded_modules, data_converter, namespace or "default", runtime)
        results = await replayer.replay_saved_histories(histories.expanduser())
    else:
        client = await connection.connect_client()
        replayer = SagaReplayer(loaded_modules, client.data_converter, client.namespace, runtime)
        results = await replayer.replay_open_sagas(client, task_queue or (), build_id or ())
    print_replay_results(results, ok=results.is_ok, as_json=as_json)
    return ExitCode.OK if results.is_ok else ExitCode.ERROR
