"""Errors that a command reports with a message and an exit code instead of a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from sagas.cli.exit_codes import ExitCode
from sagas.definitions import errors


class CommandError(Exception):
    """An error that the user can correct. Each constructor argument is a line of the message."""

    exit_code = ExitCode.ERROR

    @property
    def lines(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        return " ".join(self.lines)


class BadInputError(CommandError):
    """An invalid argument or option. The message names the value and the fix."""

    exit_code = ExitCode.BAD_INPUT


def to_command_error(error: BaseException) -> CommandError | None:
    """Convert `error` to a `CommandError`. Return None for a bug, which keeps its traceback."""
    match error:
        case CommandError():
            return error
        case errors.DefinitionError(problems=[_, _, *_] as problems):
            return BadInputError(
                f"{len(problems)} problems:", *(f"  - {problem}" for problem in problems)
            )
        case (
            errors.DefinitionError()
            | errors.InvalidValue()
            | errors.Conflict()
            | errors.UsageError()
        ):
            return BadInputError(str(error))
        case errors.NeedsCodec():
            return CommandError(f"{error}: --codec MODULE:NAME")
        case errors.Unreachable() | errors.NotFound() | errors.Refused() | errors.SagaError():
            return CommandError(str(error))
        case UnicodeEncodeError(encoding="utf-8"):
            return BadInputError(f"{error.object!r:.80} is not valid UTF-8; pass it as UTF-8")
    # An `RPCError` implies that the SDK is loaded, so the slow import is never needed here.
    service_module = sys.modules.get("temporalio.service")
    if service_module and isinstance(error, service_module.RPCError):
        return CommandError(
            f"the request to Temporal failed with {error.status.name}: {error.message}"
        )
    if type(error).__name__ == "ExternalStorageError":  # The SDK does not export this class.
        return CommandError(
            f"{error}", "Pass the application's storage driver: --codec MODULE:NAME"
        )
    return None


@contextmanager
def report_errors() -> Iterator[None]:
    """Print an exception that `to_command_error` converts, and exit with its exit code."""
    try:
        yield
    except Exception as error:
        if (command_error := to_command_error(error)) is None:
            raise
        from sagas.cli.output import print_error

        print_error(*command_error.lines)
        raise typer.Exit(command_error.exit_code) from None
