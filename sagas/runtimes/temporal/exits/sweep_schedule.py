"""The Temporal Schedule that runs the sweep of a task queue.

The schedule has an end time, which the workers that need it keep extending. Once none does, it
stops, and the server later deletes it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
    ScheduleState,
    ScheduleUpdate,
    ScheduleUpdateInput,
)
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import Unreachable
from sagas.runtimes.temporal.exits.sweep import SWEEP_TIMEOUT, get_swept_saga_names
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.search_attributes import format_registration_command
from sagas.runtimes.temporal.throttling import get_retrying_client, is_transient
from sagas.runtimes.temporal.worker_context import WorkerContext

logger = logging.getLogger("sagas")

SWEEP_INTERVAL = timedelta(seconds=20)
_LEASE = timedelta(hours=2)
_RENEWAL_INTERVAL, _RETRY_INTERVAL = 600.0, 10.0
_REQUEST_TIMEOUT = 30.0


@asynccontextmanager
async def maintain_sweep_schedule(
    client: Client, task_queue: str, worker: WorkerContext
) -> AsyncIterator[None]:
    """Keep the schedule of `task_queue` running, if a saga of `worker` needs it.

    Raises:
        Unreachable: The namespace lacks the search attributes, or refuses the schedule. A request
            that is throttled or finds the server unavailable is retried in the background instead.
    """
    if not (saga_names := get_swept_saga_names(worker)):
        yield
        return
    subject = f'saga {saga_names[0]} has when_interrupted="recover", which needs'
    if worker.lacks_search_attributes:
        command = format_registration_command(client)
        raise Unreachable(f"{subject} the search attributes; add them: {command}")

    async def renew_schedule(*, is_starting: bool) -> float:
        """Return the delay until the next renewal."""
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT):
                await _extend_schedule(get_retrying_client(client), task_queue)
        except (RPCError, TimeoutError) as error:
            message = (
                f"{subject} the Temporal Schedule {names.get_sweep_id(task_queue)!r}; creating or "
                f"extending it failed: {str(error) or 'the request timed out'}"
            )
            if is_starting and isinstance(error, RPCError) and not is_transient(error):
                raise Unreachable(message) from None
            logger.warning("%s; it will be retried", message)
            return _RETRY_INTERVAL
        return _RENEWAL_INTERVAL

    async def repeat_renewal(delay: float) -> None:
        while True:
            await asyncio.sleep(delay)
            delay = await renew_schedule(is_starting=False)

    task = asyncio.create_task(repeat_renewal(await renew_schedule(is_starting=True)))
    try:
        yield
    finally:
        task.cancel()


async def _extend_schedule(client: Client, task_queue: str) -> None:
    """Create the schedule, or extend it if half of its lease has passed. A pause is kept."""
    schedule_id, end_at = names.get_sweep_id(task_queue), datetime.now(UTC) + _LEASE
    action = ScheduleActionStartWorkflow(
        names.SWEEP_WORKFLOW, id=schedule_id, task_queue=task_queue, execution_timeout=SWEEP_TIMEOUT
    )
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(SWEEP_INTERVAL)], end_at=end_at)

    def build_update(update: ScheduleUpdateInput) -> ScheduleUpdate | None:
        current = update.description.schedule
        if current.spec.end_at and current.spec.end_at > end_at - _LEASE / 2:
            return None
        return ScheduleUpdate(Schedule(action, spec, state=current.state))

    try:
        await client.get_schedule_handle(schedule_id).update(build_update)
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        state = ScheduleState(note='Recovers the sagas that have when_interrupted="recover".')
        with suppress(ScheduleAlreadyRunningError):
            schedule = Schedule(action, spec, state=state)
            await client.create_schedule(schedule_id, schedule, trigger_immediately=True)
