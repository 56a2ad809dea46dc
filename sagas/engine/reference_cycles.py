"""Breaks the reference cycles of an evicted saga, so that reference counting frees it."""

import asyncio
from collections.abc import Iterable
from traceback import clear_frames


def clear_tracebacks(errors: Iterable[BaseException | None]) -> None:
    """Clear the tracebacks of `errors` and their causes. Their frames refer to the exceptions."""
    remaining, visited_ids = list(errors), set[int]()
    while remaining:
        if (error := remaining.pop()) is not None and id(error) not in visited_ids:
            visited_ids.add(id(error))
            clear_frames(error.__traceback__)
            error.__traceback__ = None
            remaining += (error.__cause__, error.__context__)
            if isinstance(error, BaseExceptionGroup):
                remaining += error.exceptions


def get_task_error(task: asyncio.Future[object]) -> BaseException | None:
    """Return the exception of the finished `task`, including a `CancelledError`."""
    try:
        return task.exception()
    except asyncio.CancelledError as error:
        return error
