"""Waits for a workflow's result, and notices meanwhile whether its saga needs an operator.

A short saga costs one long poll for its close event. A longer one is also described once, and then
its history is followed. The server gives history long polls its lowest priority, so under a rate
limit waiting callers do not displace the requests of workers.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHistoryEventAsyncIterator,
)
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.errors import NotFound
from sagas.runtimes.temporal.history.names import RECORD_MEMO_KEY
from sagas.runtimes.temporal.history.payloads import extract_json
from sagas.runtimes.temporal.history.reader import build_not_found_error
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.schema import read_record
from sagas.runtimes.temporal.polling import MAX_POLLS_PER_SECOND
from sagas.runtimes.temporal.throttling import is_transient

_INITIAL_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.25, 3.0
_IDLE_TIMEOUT = 10.0
_MAX_NOT_FOUND_RETRIES = 5
_TASK_FAILURES = (
    EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED,
    EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT,
)

_waiters: set[WorkflowWaiter] = set()
"""The poll intervals grow with the number of waiters in this process."""


class WorkflowWaiter:
    """One wait for the result of `workflow_id`: of run `run_id`, or else of its last run."""

    def __init__(self, client: Client, workflow_id: str, run_id: str | None) -> None:
        self._client, self._workflow_id, self._run_id = client, workflow_id, run_id
        self._interval = min(_INITIAL_POLL_INTERVAL * (len(_waiters) + 1), _MAX_POLL_INTERVAL)
        self._tasks: list[asyncio.Task[object]] = []
        self._finished = asyncio.Event()

    async def wait_for_result(self, check_status: Callable[[], Awaitable[None]] | None) -> object:
        """Return the workflow's raw result.

        Args:
            check_status: Awaited whenever the saga may need an operator. Its exception ends the
                wait. If it is `None`, only the close event does.
        """
        if check_status is None:
            return await self._fetch_result(self._run_id)
        self._result_task = self._start_task(self._fetch_result(self._run_id))
        timer = asyncio.get_running_loop().call_later(
            self._interval, lambda: self._start_task(self._monitor_status(check_status))
        )
        _waiters.add(self)
        try:
            await self._finished.wait()
            return next(t for t in self._tasks if t.done() and not t.cancelled()).result()
        finally:
            _waiters.discard(self)
            timer.cancel()
            # A task's exception refers to this object, and the cycle would retain its report.
            del self._result_task
            while self._tasks:
                self._tasks.pop().cancel()

    def _start_task(self, coroutine: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(coroutine)
        task.add_done_callback(self._handle_task_done)
        self._tasks = [*(other for other in self._tasks if not other.cancelled()), task]
        return task

    def _handle_task_done(self, task: asyncio.Task[object]) -> None:
        if not task.cancelled():
            task.exception()  # Marks it as retrieved, in case the other task finished first.
            self._finished.set()

    async def _fetch_result(self, run_id: str | None) -> object:
        handle = self._client.get_workflow_handle(
            self._workflow_id, run_id=run_id, result_type=RawValue
        )
        try:
            return await self._send_request(lambda: handle.result(follow_runs=not self._run_id))
        except RPCError, NotFound, WorkflowFailureError:
            raise
        except Exception as error:
            # The SDK decodes the details of a failure, for which this client may lack the codec.
            if (await self._send_request(handle.describe)).status is WorkflowExecutionStatus.FAILED:
                raise WorkflowFailureError(cause=error) from error
            raise

    async def _monitor_status(self, check_status: Callable[[], Awaitable[None]]) -> None:
        handle = self._client.get_workflow_handle(self._workflow_id, run_id=self._run_id)
        failing_poll_count, followed_run_id = 0, None
        while True:
            description = await self._send_request(handle.describe)
            needs_operator = await _is_operator_needed(description)
            # A task may fail once, on an overloaded worker, without the saga being blocked.
            is_task_retrying = description.raw_description.pending_workflow_task.attempt > 1
            failing_poll_count = failing_poll_count + 1 if is_task_retrying else 0
            if should_check := needs_operator or failing_poll_count > 2:
                await self._send_request(check_status)
            if should_check or description.close_time:
                # These polls may repeat without end, and have a higher priority than workers'.
                await asyncio.sleep(len(_waiters) / MAX_POLLS_PER_SECOND)
            await self._sleep_for_interval()
            # The history omits the retries of a workflow task, so only polling shows them.
            if needs_operator or is_task_retrying or description.close_time:
                continue
            if description.run_id != followed_run_id:
                followed_run_id = description.run_id
                run = self._client.get_workflow_handle(self._workflow_id, run_id=followed_run_id)
                events = run.fetch_history_events(wait_new_event=True, skip_archival=True)
            await self._wait_for_status_event(events, description)

    async def _wait_for_status_event(
        self, events: WorkflowHistoryEventAsyncIterator, description: WorkflowExecutionDescription
    ) -> None:
        """Return when an event after `description` may change the status, or the run closes."""
        while events.current_page is None or events.next_page_token:
            await self._fetch_new_events(events, description.run_id)
            page = events.current_page or ()
            new_events = [event for event in page if event.event_id > description.history_length]
            if any(map(_may_change_status, new_events)):
                return
            if new_events:
                await self._sleep_for_interval()

    async def _fetch_new_events(
        self, events: WorkflowHistoryEventAsyncIterator, run_id: str
    ) -> None:
        # This poll also returns when the run closes, so an idle saga needs no second one.
        timer = asyncio.get_running_loop().call_later(_IDLE_TIMEOUT, self._result_task.cancel)
        try:
            await self._send_request(events.fetch_next_page)
            while not events.current_page and events.next_page_token:
                await self._send_request(events.fetch_next_page)
        finally:
            timer.cancel()
        if self._result_task.cancelling():
            self._result_task = self._start_task(self._fetch_result(run_id))

    async def _sleep_for_interval(self) -> None:
        self._interval = min(self._interval * 1.5, _MAX_POLL_INTERVAL)
        await asyncio.sleep(self._interval)

    async def _send_request[T](self, send: Callable[[], Awaitable[T]]) -> T:
        return await retry_request(self._client, self._workflow_id, send)


async def retry_request[T](client: Client, workflow_id: str, send: Callable[[], Awaitable[T]]) -> T:
    """Retry `send` during any outage or throttling. The caller's timeout is the only limit."""
    not_found_count = 0
    while True:
        try:
            return await send()
        except RPCError as error:
            # A history long poll has failed in this way while the server's database was overloaded.
            if error.status is RPCStatusCode.NOT_FOUND:
                not_found_count += 1
                if not_found_count > _MAX_NOT_FOUND_RETRIES or await _is_workflow_missing(
                    client, workflow_id
                ):
                    raise build_not_found_error(client, workflow_id) from None
            elif not is_transient(error):
                raise
        await asyncio.sleep(random.uniform(0.5, 1.5))


async def _is_workflow_missing(client: Client, workflow_id: str) -> bool:
    with suppress(RPCError):
        return await describe_workflow(client, workflow_id) is None
    return False


async def _is_operator_needed(description: WorkflowExecutionDescription) -> bool:
    memo = await description.memo_value(RECORD_MEMO_KEY, None, type_hint=RawValue)
    record = read_record(extract_json(memo))
    return bool(record and record.status and record.status.needs_person)


def _may_change_status(event: HistoryEvent) -> bool:
    memo = event.workflow_properties_modified_event_attributes.upserted_memo
    return event.event_type in _TASK_FAILURES or RECORD_MEMO_KEY in memo.fields
