"""Events and updates of a saga that runs in this process."""

import asyncio
import math
from collections.abc import Callable

from sagas.definitions.serialization import Json
from sagas.definitions.status import Status
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.runtimes.process.runtime import ProcessRuntime


async def wait_for_event_value(
    runtime: ProcessRuntime, name: str, is_halted: Callable[[], bool]
) -> Json | None:
    """Return the latest value of the event `name`, or `None` if the saga stops without one."""
    data: Json | None = None

    def read_value() -> bool:
        nonlocal data
        state = runtime.execution.state if runtime.execution else None
        if data is None and state and (event := state.published_events.get(name)):
            is_valid = state.status in (Status.RUNNING, Status.COMPLETED)
            data = event.value.encode() if is_valid and not _is_blocked(runtime) else None
        return data is not None

    # Steps that never suspend would otherwise run the saga to its end before the value is read.
    runtime.publication_callbacks.append(read_value)
    try:
        await runtime.loop.run_until(lambda: read_value() or is_halted(), math.inf)
    finally:
        runtime.publication_callbacks.remove(read_value)
    return data


async def fetch_update_reply(
    runtime: ProcessRuntime, request: UpdateRequest, is_quiescent: Callable[[], bool]
) -> UpdateReply:
    """Return the reply to `request`, which is not final if the saga stops without replying."""
    if request.key not in runtime.update_tasks:
        task = runtime.update_tasks[request.key] = runtime.create_task(
            _deliver_update(runtime, request)
        )
        task.add_done_callback(lambda _: runtime.update_tasks.pop(request.key))
    task = runtime.update_tasks[request.key]
    await runtime.loop.run_until(lambda: task.done() or is_quiescent(), math.inf)
    return task.result() if task.done() and not task.cancelled() else UpdateReply()


def _is_blocked(runtime: ProcessRuntime) -> bool:
    task = runtime.task
    return task.done() and (task.cancelled() or task.exception() is not None)


async def _deliver_update(runtime: ProcessRuntime, request: UpdateRequest) -> UpdateReply:
    await runtime.opened.wait()
    await runtime.wait_until_idle()  # A new run first sets its handlers.
    while (execution := runtime.execution) and not _is_blocked(runtime):
        updates = execution.updates
        try:
            reply = updates.check_update(request) or await updates.execute_update(request)
        except Exception as error:  # A code defect, which blocks the saga.
            if not execution.closed.done():
                execution.closed.set_exception(error)
            break
        if reply.is_final:
            return reply
        if runtime.task.done():
            break
        if execution.state.status.is_open and not updates.is_closing:
            await updates.wait_for_change()
        else:
            await asyncio.wait([execution.closed])
        await runtime.wait_until_idle()
    return UpdateReply()
