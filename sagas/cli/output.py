"""Terminal output. Ids and error messages are untrusted, so `build_line` escapes all text.

Rich is slow to import and to render thousands of lines, so output without styles bypasses it.
"""

import json
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from sagas.definitions.text import escape_control_characters

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

type Segment = str | tuple[str, str]
"""A string, or a string with its Rich style."""

# With one of these, Rich may style the output to a file or a pipe too.
_TERMINAL_VARIABLES = ("FORCE_COLOR", "TTY_COMPATIBLE")


class Line:
    """One line of escaped text, which Rich can render. Create one with `build_line`."""

    def __init__(self, segments: list[tuple[str, str]]) -> None:
        self._segments = segments
        self.plain = "".join([text for text, _ in segments])

    def __rich__(self) -> Text:
        from rich.text import Text

        return Text.assemble(*self._segments)


@cache
def get_console(*, is_stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, stderr=is_stderr)


@dataclass
class Frame:
    """The output of `list` or `show` at one time, in both formats."""

    data: object
    """What `--json` prints."""
    lines: list[Line]
    notices: list[Line] = field(default_factory=list)
    """Printed to standard error."""
    hints: list[Line] = field(default_factory=list)
    """Printed to standard error, except with `--json`."""
    is_final: bool = False
    """Whether `--watch` stops after this frame."""
    change_key: object = None
    """What `--watch` compares in place of `data`."""

    def get_change_key(self) -> object:
        return self.change_key or self.data


def build_line(*segments: Segment) -> Line:
    """Join `segments` into escaped text that is safe to print or to add to a table or a tree."""
    styled = [(segment, "") if isinstance(segment, str) else segment for segment in segments]
    return Line([(escape_control_characters(text), style) for text, style in styled])


def print_line(*segments: Segment) -> None:
    """Print one line to standard output, with no inserted line breaks, so that it can be copied."""
    print_lines([build_line(*segments)])


def print_notice(*segments: Segment) -> None:
    """Print one line to standard error, so that it does not mix with piped output."""
    print_notices([build_line(*segments)])


def print_notices(lines: Iterable[Line]) -> None:
    """Print `lines`, each built by `build_line`, to standard error."""
    _write_lines(lines, is_stderr=True)


def print_frame(frame: Frame, *, as_json: bool) -> None:
    if as_json:
        print_json(frame.data)
    else:
        print_lines(frame.lines)
    print_notices(frame.notices if as_json else [*frame.notices, *frame.hints])


def print_error(message: str, *details: str) -> None:
    print_notice(("Error: ", "bold red"), message)
    for detail in details:
        print_notice(detail)


def print_json(value: object) -> None:
    """Print `value` as ASCII-only JSON, which cannot contain a terminal escape sequence.

    `value` may contain Pydantic models and dataclasses.
    """
    print(json.dumps(to_jsonable_python(value), indent=2), flush=True)


def print_lines(lines: Iterable[Line]) -> None:
    """Print `lines`, each built by `build_line`, to standard output."""
    _write_lines(lines, is_stderr=False)


def _write_lines(lines: Iterable[Line], *, is_stderr: bool) -> None:
    stream = sys.stderr if is_stderr else sys.stdout
    if stream.isatty() or any(map(os.environ.get, _TERMINAL_VARIABLES)):
        with get_console(is_stderr=is_stderr) as console:  # Buffers the lines.
            for line in lines:
                console.print(line, soft_wrap=True)
    else:
        stream.write("".join([f"{line.plain}\n" for line in lines]))
    stream.flush()
