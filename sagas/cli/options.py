"""Declarations of the arguments and options that several commands share."""

from enum import StrEnum
from typing import Annotated, Any

import typer


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def declare_env_option(name: str, help: str, **settings: Any) -> Any:
    """Declare the option `--name`, which the environment variable `SAGAS_NAME` can also set."""
    variable = f"SAGAS_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help, case_sensitive=False, **settings)


ModulesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="MODULE...", help="Module names or paths, such as shop.orders or shop/orders.py."
    ),
]
SagaIdArgument = Annotated[str, typer.Argument(metavar="ID", help="Saga id.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the output as JSON.")]
TaskQueueOption = Annotated[
    str | None,
    declare_env_option(
        "task-queue", "Task queue to use instead of the declared ones.", metavar="NAME"
    ),
]
LogFormatOption = Annotated[LogFormat, declare_env_option("log-format", "Log record format.")]
LogLevelOption = Annotated[LogLevel, declare_env_option("log-level", "Minimum log level.")]
JsonLogsOption = Annotated[bool, typer.Option("--json", help="Equivalent to --log-format json.")]
