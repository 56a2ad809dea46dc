"""The `LockStore` of a namespace, and the internal activities through which sagas use it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from typing import Any

from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import RawValue, WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import NotFound
from sagas.definitions.saga_ids import get_recovery_id
from sagas.engine.lock_coordinator import LockCoordinator
from sagas.engine.lock_table import LockEntry, LockOperation, LockTable
from sagas.engine.locks import list_lock_entries
from sagas.runtimes.temporal.exits.run_state import RunState, fetch_run_states
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.lock_log import LockLog
from sagas.runtimes.temporal.history.lock_records import LOCK_ENTRIES, LOCK_REPLY, read_all_locks
from sagas.runtimes.temporal.history.payloads import extract_json
from sagas.runtimes.temporal.history.reader import fetch_run_history
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.versions import fetch_versioning_override
from sagas.runtimes.temporal.throttling import get_retrying_client

logger = logging.getLogger("sagas")

_CONCURRENT_RELEASES = 10


class TemporalLockStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def apply_operation(self, table_id: str, operation: LockOperation) -> LockTable:
        return await LockLog(self._client, table_id).apply_operation(operation)

    async def fetch_table(self, table_id: str) -> LockTable:
        return await LockLog(self._client, table_id).fetch_table()

    async def wake_saga(self, entry: LockEntry) -> bool:
        handle = self._client.get_workflow_handle(entry.workflow_id, run_id=entry.run_id)
        try:
            await handle.signal(names.WAKE_SIGNAL)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True

    async def is_run_open(self, entry: LockEntry) -> bool:
        if not entry.run_id:  # A child has passed the lock to its parent.
            return False
        run = await describe_workflow(self._client, entry.workflow_id, entry.run_id)
        return run is not None and run.close_time is None

    async def is_lock_needed(self, holder: LockEntry, waiter: LockEntry) -> bool:
        # The waiter's own run is no reason to wait, if it has reused the holder's id.
        latest = await describe_workflow(self._client, holder.saga_id)
        if latest and latest.close_time is None and latest.run_id != waiter.run_id:
            return True
        try:
            states = await fetch_run_states(self._client, holder.saga_id)
        except NotFound:
            return False
        return states[0].latest.status is WorkflowExecutionStatus.CONTINUED_AS_NEW or any(
            state.needs_exit or (state.status.is_open and state.latest.run_id != waiter.run_id)
            for state in states
        )


async def release_run_locks(client: Client, state: RunState) -> None:
    """Release the locks of the acknowledged run in `state`, and those of its recovery."""
    runs = [(state.saga_id, state.run_id)]
    if state.latest.run_id != state.run_id:
        runs.append((get_recovery_id(state.saga_id, state.run_id), state.latest.run_id))
    for workflow_id, run_id in runs:
        try:
            run = await fetch_run_history(client, workflow_id, run_id)
        except RPCError:
            raise
        except Exception as error:
            # This client lacks the codec, or the history is deleted. A lock monitor releases them.
            logger.info("the locks of %r were not read: %s", workflow_id, type(error).__name__)
            continue
        for locks in read_all_locks(run):
            await _release_entries(client, list_lock_entries(locks), passes_to_parent=False)


@activity.defn(name=names.REQUEST_LOCKS_ACTIVITY)
async def request_locks(data: RawValue) -> RawValue:
    """Return the `LockReply` to the requests in `data`."""
    coordinator = LockCoordinator(TemporalLockStore(_get_client()))
    reply = await coordinator.request_locks(entries := _read_own_entries(data))
    return LOCK_REPLY.to_payload(replace(reply, lock_id=entries[0].lock_id))


@activity.defn(name=names.END_LOCK_WAIT_ACTIVITY)
async def end_lock_wait(data: RawValue, is_monitored: bool) -> None:
    client, (entry,) = _get_client(), _read_own_entries(data)
    await LockCoordinator(TemporalLockStore(client)).end_wait(entry)
    if is_monitored:
        with suppress(RPCError):  # It has closed, or closes after this run.
            await client.get_workflow_handle(_get_monitor_id(entry)).terminate("the wait has ended")


@activity.defn(name=names.RELEASE_LOCKS_ACTIVITY)
async def release_locks(data: RawValue, passes_to_parent: bool) -> None:
    await _release_entries(_get_client(), _read_own_entries(data), passes_to_parent)


@activity.defn(name=names.START_LOCK_MONITOR_ACTIVITY)
async def start_lock_monitor(data: RawValue) -> None:
    client, (entry,) = _get_client(), _read_own_entries(data)
    await client.start_workflow(
        names.LOCK_MONITOR_WORKFLOW,
        LOCK_ENTRIES.to_payload([entry]),
        id=_get_monitor_id(entry),
        task_queue=activity.info().task_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        # On its waiter's version, it delays the draining of no other version.
        versioning_override=await fetch_versioning_override(
            client, entry.workflow_id, entry.run_id
        ),
    )


@activity.defn(name=names.CHECK_LOCK_WAIT_ACTIVITY)
async def check_lock_wait(data: RawValue) -> bool:
    """Return whether the saga of the entry in `data` may still be waiting."""
    store, (entry,) = TemporalLockStore(_get_client()), LOCK_ENTRIES.deserialize(extract_json(data))
    # After a reset, the entry in the table has the new run id.
    entry = (await store.fetch_table(entry.lock_id)).get_entry(entry) or entry
    return not entry.is_claimed and await LockCoordinator(store).check_wait(entry)


async def _release_entries(
    client: Client, entries: list[LockEntry], passes_to_parent: bool
) -> None:
    release_lock = LockCoordinator(TemporalLockStore(client)).release_lock
    for batch in batched(entries, _CONCURRENT_RELEASES, strict=False):
        await asyncio.gather(
            *(release_lock(entry, passes_to_parent=passes_to_parent) for entry in batch)
        )


def _read_own_entries(data: RawValue) -> list[LockEntry]:
    """Add the current run, whose id workflow code must not use: a reset changes it."""
    info = activity.info()
    return [
        replace(entry, workflow_id=info.workflow_id or "", run_id=info.workflow_run_id or "")
        for entry in LOCK_ENTRIES.deserialize(extract_json(data))
    ]


def _get_monitor_id(entry: LockEntry) -> str:
    return f"{names.LOCK_MONITOR_WORKFLOW}:{entry.lock_id}:{entry.owners[-1].token}"


def _get_client() -> Client:
    return get_retrying_client(activity.client())


LOCK_ACTIVITIES: list[Callable[..., Any]] = [
    request_locks,
    end_lock_wait,
    release_locks,
    start_lock_monitor,
    check_lock_wait,
]
