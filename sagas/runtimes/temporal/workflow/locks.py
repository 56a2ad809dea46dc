"""The `LockRuntime` of one workflow, and the workflow that monitors a long wait."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from pydantic_core import from_json
from temporalio import exceptions, workflow
from temporalio.common import RawValue

from sagas.definitions.context import running_body
from sagas.definitions.serialization import Json
from sagas.engine.events import LockOwner
from sagas.engine.failures import Blocked
from sagas.engine.lock_coordinator import LockReply
from sagas.engine.lock_table import LockEntry
from sagas.engine.saga_run import ParentCall
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.lock_records import LOCK_ENTRIES, LOCK_REPLY
from sagas.runtimes.temporal.workflow.scheduling import execute_internal_activity

MONITOR_DELAY = 60.0
_MAX_CHECK_INTERVAL = 600.0
_CHECKS_PER_RUN = 100


class TemporalLocks:
    def __init__(
        self, parent_call: ParentCall | None, execute_activity: Callable[..., Awaitable[Json]]
    ) -> None:
        self.parent_owners: list[LockOwner] = (parent_call and parent_call.lock_owners) or []
        self.monitor_delay = MONITOR_DELAY
        self._execute_activity, self._activity_mutex = execute_activity, asyncio.Lock()

    async def request_locks(self, entries: Sequence[LockEntry]) -> LockReply:
        reply = LOCK_REPLY.deserialize(
            await self._execute_lock_activity(names.REQUEST_LOCKS_ACTIVITY, entries)
        )
        if reply.lock_id != entries[0].lock_id:
            raise Blocked(
                "acquire_lock has another key in the history than in this code; deploy the "
                "previous code, or put the change behind patched()"
            )
        return reply

    async def end_wait(self, entry: LockEntry, is_monitored: bool) -> None:
        await self._execute_lock_activity(names.END_LOCK_WAIT_ACTIVITY, [entry], is_monitored)

    async def release_locks(self, entries: Sequence[LockEntry], passes_to_parent: bool) -> None:
        await self._execute_lock_activity(names.RELEASE_LOCKS_ACTIVITY, entries, passes_to_parent)

    async def start_monitor(self, entry: LockEntry) -> None:
        await self._execute_lock_activity(names.START_LOCK_MONITOR_ACTIVITY, [entry])

    async def record_close(self, lock_id: str) -> None:
        # A signal ends the workflow task without the latency of a timer. The lock ignores it.
        running_body.set(None)
        lock = workflow.get_external_workflow_handle(names.get_lock_workflow_id(lock_id))
        with suppress(exceptions.FailureError):
            await lock.signal("closing")

    async def _execute_lock_activity(
        self, name: str, entries: Sequence[LockEntry], *args: object
    ) -> Json:
        async with self._activity_mutex:  # Concurrent local activities may replay out of order.
            return await self._execute_activity(name, LOCK_ENTRIES.to_payload([*entries]), *args)


@workflow.defn(name=names.LOCK_MONITOR_WORKFLOW)
class LockMonitorWorkflow:
    """Detects what no operation reports, such as a holder that retention has deleted."""

    @workflow.run
    async def run(self, entry: RawValue) -> None:
        for check_count in range(_CHECKS_PER_RUN):
            if not from_json(
                await execute_internal_activity(names.CHECK_LOCK_WAIT_ACTIVITY, entry)
            ):
                return
            interval = min(MONITOR_DELAY * (check_count + 1), _MAX_CHECK_INTERVAL)
            await workflow.sleep(interval, summary="check the lock's holder")
        workflow.continue_as_new(entry)
