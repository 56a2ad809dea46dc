"""Registration of a function as a command, with option groups and error reporting."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer

from sagas.cli.errors import report_errors


def add_command(app: typer.Typer, name: str, function: Callable[..., Any]) -> None:
    """Register `function`, synchronous or async, as the command `name` of `app`.

    The function may return an exit code, and its docstring is the help text. A parameter that is
    annotated with a dataclass, such as `ConnectionOptions`, expands to one option for each field.
    """
    declared_parameters = inspect.signature(function).parameters
    group_types: dict[str, Any] = {
        parameter.name: parameter.annotation
        for parameter in declared_parameters.values()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    group_fields = {
        group_name: inspect.signature(group_type).parameters
        for group_name, group_type in group_types.items()
    }

    @functools.wraps(function)
    def run_command(**arguments: Any) -> None:
        with report_errors():
            for group_name, group_type in group_types.items():
                field_values = {field: arguments.pop(field) for field in group_fields[group_name]}
                arguments[group_name] = group_type(**field_values)
            exit_code = function(**arguments)
            if inspect.iscoroutine(exit_code):
                import asyncio

                exit_code = asyncio.run(exit_code)
        raise typer.Exit(exit_code or 0)

    parameters = [
        parameter for parameter in declared_parameters.values() if parameter.name not in group_types
    ]
    parameters += [parameter for fields in group_fields.values() for parameter in fields.values()]
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name)(run_command)
