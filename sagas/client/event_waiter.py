"""Waits for an `Event` by following a saga's history with long polls. It needs no worker.

The history contains only what the server has recorded, so no lost workflow task can retract it.
"""

import asyncio
from collections.abc import Awaitable, Callable

from temporalio.client import Client

from sagas.client.waiting import retry_request
from sagas.definitions.serialization import Json
from sagas.definitions.status import Status
from sagas.engine.events import CallEnded, CallStarted, EventPublished, SignalWait
from sagas.runtimes.temporal.history.reader import HistoryReader, RunHistory
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot, build_snapshot

_PAGE_SIZE = 200
_BLOCKED_TIMEOUT = 3.0
"""A workflow task may fail once, on an overloaded worker, without the saga being blocked."""


async def follow_run(
    client: Client,
    saga_id: str,
    run_id: str | None,
    name: str,
    check_status: Callable[[], Awaitable[None]],
) -> Json | None:
    """Return the latest value of the event `name`, or `None` once the run has closed.

    Args:
        client: A client for the saga's namespace.
        saga_id: The saga id.
        run_id: The run to follow, or `None` for the latest.
        name: The event name.
        check_status: Awaited whenever the saga may need an operator. Its exception ends the wait.
    """
    history = RunHistory(saga_id, run_id or "")
    reader = HistoryReader(client.data_converter, client.namespace, history)
    workflow = client.get_workflow_handle(saga_id, run_id=run_id)
    pages = workflow.fetch_history_events(page_size=_PAGE_SIZE, wait_new_event=True)
    checked_count, is_published, was_blocked = 0, False, False
    while history.closed_at is None:
        timeout = _BLOCKED_TIMEOUT if history.task_failure else None
        try:
            async with asyncio.timeout(timeout):
                await retry_request(client, saga_id, pages.fetch_next_page)
        except TimeoutError:
            await check_status()
            continue
        page = pages.current_page or ()
        for history_event in page:
            await reader.read_event(history_event)
        if history.closed_at is not None or not pages.next_page_token:
            break
        # After a full page, later events may replace the value or roll the saga back.
        if len(page) >= _PAGE_SIZE:
            description = await retry_request(client, saga_id, workflow.describe)
            if description.history_length > page[-1].event_id:
                continue
        events, checked_count = history.events[checked_count:], len(history.events)
        is_published |= any(type(e) is EventPublished and e.name == name for e in events)
        is_routine = all(isinstance(e, CallStarted | CallEnded | SignalWait) for e in events)
        is_unchanged, was_blocked = is_routine and not was_blocked, bool(history.task_failure)
        if is_unchanged:
            continue
        snapshot = build_snapshot([history])
        if snapshot.report.status.needs_person and not history.task_failure:
            await check_status()
        elif is_published and (data := get_event_value(snapshot, name)):
            return data
    return None


def get_event_value(snapshot: SagaSnapshot, name: str) -> Json | None:
    """Return the latest value of the event `name`, if the saga is running or has completed."""
    report = snapshot.report
    if report.status not in (Status.RUNNING, Status.COMPLETED) or name not in report.events:
        return None
    return next(
        event.value.encode()
        for history in reversed(snapshot.histories)
        for event in reversed(history.events)
        if type(event) is EventPublished and event.name == name
    )
