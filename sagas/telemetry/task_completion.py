"""Defers telemetry to the end of a workflow task, so that a failed or lost task reports none."""

import threading
from collections.abc import Callable

type CompletionCallback = Callable[[bool], None]
"""Its argument is whether the workflow task continues as new."""


class _Activation(threading.local):
    callbacks: list[CompletionCallback] | None = None
    """The callbacks of the workflow task that this thread is running, if any."""


current_activation = _Activation()


def call_on_task_completion(callback: CompletionCallback) -> None:
    """Call `callback` before the current workflow task's completion is sent, or else now."""
    if current_activation.callbacks is None:
        callback(False)
    else:
        current_activation.callbacks.append(callback)
