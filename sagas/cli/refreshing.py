"""The `--watch` loop of `sagas list` and `sagas show`."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

from pydantic_core import to_jsonable_python
from rich.console import Group
from rich.live import Live
from temporalio.service import RPCError

from sagas.cli.errors import to_command_error
from sagas.cli.output import Frame, build_line, get_console, print_frame, print_notices
from sagas.definitions.errors import Unreachable

# A slow read is large or throttled, so the interval grows with it to limit the server's load.
_INTERVAL_PER_READ_SECOND = 4
_MAX_INTERVAL = 30.0

type FrameBuilder = Callable[[], Awaitable[Frame]]


async def watch_frames(build_frame: FrameBuilder, min_interval: float, *, as_json: bool) -> None:
    """Redraw the output on a terminal, or else print it when it changes, until a frame is final.

    With `as_json`, each frame is one line of JSON.
    """
    frames = _generate_frames(build_frame, min_interval)
    if get_console().is_interactive and not as_json:
        with Live(console=get_console(), transient=True, auto_refresh=False) as live:
            async for frame in frames:
                live.update(Group(*frame.notices, *frame.lines, *frame.hints), refresh=True)
        print_frame(frame, as_json=False)
        return
    previous: Frame | None = None
    async for frame in frames:
        if previous and frame.get_change_key() == previous.get_change_key():
            if len(frame.notices) > len(previous.notices):
                print_notices(frame.notices)
        elif as_json:
            print(json.dumps(to_jsonable_python(frame.data)), flush=True)
            print_notices(frame.notices)
        else:
            if previous:
                print()
            print_frame(frame, as_json=False)
        previous = frame


async def _generate_frames(build_frame: FrameBuilder, min_interval: float) -> AsyncIterator[Frame]:
    """Yield frames. After the first, a failed request repeats the last frame with a notice."""
    started_at = time.monotonic()
    yield (frame := await build_frame())
    while not frame.is_final:
        duration = time.monotonic() - started_at
        await asyncio.sleep(min(min_interval + _INTERVAL_PER_READ_SECOND * duration, _MAX_INTERVAL))
        started_at = time.monotonic()
        try:
            frame = await build_frame()
        except (RPCError, Unreachable) as error:
            notice = build_line(("Out of date: ", "bold yellow"), str(to_command_error(error)))
            yield replace(frame, notices=[notice, *frame.notices])
        else:
            yield frame
