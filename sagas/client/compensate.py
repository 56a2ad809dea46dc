"""Starts the compensation of a completed saga. It is a recovery, so Temporal runs it once."""

from contextlib import suppress

from temporalio.client import Client

from sagas.client.handle import MAX_REASON_LENGTH, get_operator
from sagas.client.saga_errors import build_final_saga_error, check_can_compensate
from sagas.definitions.errors import NotFound
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.runtimes.temporal.exits.recover import start_recovery
from sagas.runtimes.temporal.history.lookup import fetch_latest_snapshot
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot, get_compensation_refusal


async def start_compensation(client: Client, snapshot: SagaSnapshot, reason: str) -> None:
    """Start compensating the saga, unless it has rolled back or is being compensated."""
    if await needs_compensation(client, snapshot):
        await start_recovery(client, snapshot, get_operator(), reason[:MAX_REASON_LENGTH])


async def needs_compensation(client: Client, snapshot: SagaSnapshot) -> bool:
    """Return whether a compensation has yet to be started. Raise `Refused` if none may be."""
    saga_run, status = snapshot.histories[0], snapshot.report.status
    if status in ROLLED_BACK:
        return False
    if len(snapshot.histories) > 1 and (snapshot.has_completed or saga_run.input is None):
        return status is Status.INTERRUPTED
    check_can_compensate(snapshot.report, await _find_unfinished_ancestor(client, saga_run))
    return True


async def raise_refusal(client: Client, saga_run: RunHistory) -> None:
    """Raise `Refused` if the worker has refused the compensation of `saga_run`."""
    with suppress(NotFound):
        recovery_id = get_recovery_id(saga_run.workflow_id, saga_run.run_id)
        if reason := get_compensation_refusal(await fetch_run_history(client, recovery_id, "")):
            raise build_final_saga_error(saga_run.workflow_id, reason)


async def _find_unfinished_ancestor(client: Client, run: RunHistory) -> str | None:
    with suppress(NotFound):
        while run.parent_call:
            snapshot = await fetch_latest_snapshot(client, run.parent_id)
            if snapshot.report.status.is_open or snapshot.report.status is Status.INTERRUPTED:
                return run.parent_id
            run = snapshot.histories[0]
    return None
