"""The `sagas` command-line interface.

The modules that declare commands import only Typer, so that `--help` starts quickly. Each command
imports its other dependencies when it runs.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

_SERVING_COMMANDS = ("dev", "worker")
_READING_COMMANDS = ("list", "show")
_GC_THRESHOLD = 200_000
"""More allocations than the imports make. They create almost no garbage."""


def main() -> None:
    command_name = "".join(sys.argv[1:2])
    is_reading = command_name in _READING_COMMANDS
    if command_name not in _SERVING_COMMANDS:
        gc.set_threshold(_GC_THRESHOLD)
        # The collections at exit would spend a tenth of the command's time on freeing modules.
        atexit.register(gc.freeze)
    if is_reading:
        # The search for plugins reads the metadata of every installed distribution.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")

    from sagas.cli.app import build_app

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape characters that the terminal cannot encode, so that the output is not cut off.
        sys.stdout.reconfigure(errors="backslashreplace")
    with _skip_finalization() if is_reading else nullcontext():
        build_app(command_name)(prog_name="sagas")


@contextmanager
def _skip_finalization() -> Iterator[None]:
    """If the block exits with code 0, end the process after the exit handlers that it registers."""

    def exit_process() -> None:
        with suppress(OSError):  # The interpreter then reports the error.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    atexit.register(exit_process)
    try:
        yield
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            atexit.unregister(exit_process)
        raise
