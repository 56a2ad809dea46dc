"""Tells a saga that a compensation is slow or has failed, so it is listed as `COMPENSATING`."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from temporalio import activity
from temporalio.service import RPCError

from sagas.runtimes.temporal.history.names import DELAY_SIGNAL
from sagas.runtimes.temporal.throttling import get_retrying_client

_SLOW_ATTEMPT_SECONDS = 1.0

_signal_tasks: set[asyncio.Task[None]] = set()


@contextmanager
def report_slow_attempt(info: activity.Info) -> Iterator[None]:
    """Signal the saga if the block is slow, or if it is the activity's first retry."""
    delay = 0 if info.attempt == 2 else _SLOW_ATTEMPT_SECONDS
    timer = asyncio.get_running_loop().call_later(delay, _start_signal, info)
    try:
        yield
    finally:
        if delay:
            timer.cancel()


def _start_signal(info: activity.Info) -> None:
    task = asyncio.create_task(_send_signal(info))
    _signal_tasks.add(task)
    task.add_done_callback(_signal_tasks.discard)


async def _send_signal(info: activity.Info) -> None:
    assert info.workflow_id
    client = get_retrying_client(activity.client())
    with suppress(RPCError):  # The saga has closed, or lists itself once the call is overdue.
        await client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id).signal(
            DELAY_SIGNAL
        )
