"""The Typer application and its command table."""

from importlib import import_module
from typing import Annotated

import typer

from sagas.cli.registration import add_command

# The function of each command, in `sagas.cli.commands`. `--help` lists them in this order.
_COMMANDS = {
    "init": "init.create_project",
    "dev": "dev.run_dev_environment",
    "worker": "worker.run_worker",
    "run": "run.run_saga",
    "list": "listing.list_sagas",
    "show": "show.show_saga",
    "retry": "repair.retry_calls",
    "resolve": "repair.resolve_calls",
    "reject": "repair.reject_calls",
    "abandon": "repair.abandon_sagas",
    "cancel": "repair.cancel_sagas",
    "recover": "repair.recover_sagas",
    "resume": "exits.resume_sagas",
    "acknowledge": "exits.acknowledge_sagas",
    "compensate": "exits.compensate_sagas",
    "send": "repair.send_signal",
    "doctor": "doctor.check_health",
    "check": "source.check_source",
    "graph": "source.print_graph",
    "replay": "source.replay_sagas",
}


def build_app(command_name: str = "") -> typer.Typer:
    """Return the application with only `command_name` if that is a command, which is faster."""
    app = typer.Typer(
        no_args_is_help=True,
        # Typer's Rich help formatter takes longer to import than the rest of the application.
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_declare_global_options)
    for name in [command_name] if command_name in _COMMANDS else _COMMANDS:
        module_name, function_name = _COMMANDS[name].split(".")
        module = import_module(f"sagas.cli.commands.{module_name}")
        add_command(app, name, getattr(module, function_name))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"sagas {version('temporal-sagas')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run, inspect and repair sagas on Temporal.

    Create a project with `sagas init shop`. Find the sagas that need an operator with
    `sagas list --needs-person`.
    """
