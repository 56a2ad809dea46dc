"""Sends an `Update` to a saga on Temporal until a run replies or the saga has closed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from pydantic_core import to_json
from temporalio.client import (
    Client,
    WorkflowExecutionStatus,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from sagas.client.saga_errors import build_closed_error, build_saga_error
from sagas.client.waiting import retry_request
from sagas.definitions.errors import Refused, Stuck
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.runtimes.temporal.history.lookup import fetch_latest_snapshot
from sagas.runtimes.temporal.history.names import (
    APPLICATION_UPDATE,
    LATE_REFUSAL_ERROR_TYPE,
    UPDATE_REPLY_ERROR_TYPE,
)
from sagas.runtimes.temporal.history.payloads import extract_json
from sagas.runtimes.temporal.history.schema import UPDATE_REPLY, UPDATE_REQUEST
from sagas.runtimes.temporal.polling import PollBackoff

_MONITOR_DELAY = 1.0
_CLOSED_ERROR_TYPE = "AcceptedUpdateCompletedWorkflow"
_NO_HANDLER_MESSAGE = "expected but not found"
"""From the SDK, for a workflow that has not opened its first `transaction()` yet."""
_OPEN_STATUSES = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
_RETRIED_CODES = (
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.FAILED_PRECONDITION,  # Its workflow task is failing.
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.ABORTED,
)


class UpdateSender:
    """Sends `request` to the latest run of `saga_id`. Its key makes every repetition harmless."""

    def __init__(self, client: Client, saga_id: str, request: UpdateRequest) -> None:
        self._client, self._request = client, request
        self._workflow = client.get_workflow_handle(saga_id)
        self._was_interrupted = False
        self._late_refusal: UpdateReply | None = None

    async def fetch_reply(self, wait_for_result: Callable[[], Awaitable[object]]) -> UpdateReply:
        """Return the final reply. If `wait_for_result` raises `Stuck` first, raise that."""

        async def raise_if_stuck() -> None:
            await asyncio.sleep(_MONITOR_DELAY)
            try:
                await wait_for_result()
            except Stuck:
                raise
            except Exception:  # The update's own request reports a close or an outage.
                return

        sender = asyncio.create_task(self._send_until_final())
        monitor = asyncio.create_task(raise_if_stuck())
        try:
            await asyncio.wait([sender, monitor], return_when=asyncio.FIRST_COMPLETED)
            if not sender.done():
                monitor.result()
            return await sender
        finally:
            for task in (sender, monitor):
                if not task.cancel() and not task.cancelled():
                    task.exception()

    async def _send_until_final(self) -> UpdateReply:
        backoff, saga_id = PollBackoff(min_interval=0.01), self._workflow.id
        while True:
            description = await retry_request(self._client, saga_id, self._workflow.describe)
            if description.close_time and description.status not in _OPEN_STATUSES:
                return await self._fetch_closed_reply()
            if description.execution_time and description.execution_time > description.start_time:
                wait = partial(self._wait_for_first_task, description.run_id)
                await retry_request(self._client, saga_id, wait)
            if (reply := await self._send_attempt()).is_final:
                return reply
            await backoff.sleep()

    async def _wait_for_first_task(self, run_id: str) -> None:
        """Wait for the end of a run's start delay, which the server would skip for an update."""
        run = self._client.get_workflow_handle(self._workflow.id, run_id=run_id)
        async for event in run.fetch_history_events(page_size=10, wait_new_event=True):
            if event.HasField("workflow_task_scheduled_event_attributes"):
                return

    async def _send_attempt(self, refusal_count: int = 0) -> UpdateReply:
        key = self._request.key
        try:
            payload = await self._workflow.execute_update(
                APPLICATION_UPDATE,
                UPDATE_REQUEST.to_payload(self._request),
                id=f"sagas.{refusal_count}:{key}" if refusal_count else key,
                result_type=RawValue,
            )
        except WorkflowUpdateFailedError as error:
            reply = self._read_failure(error.cause)
            if getattr(error.cause, "type", None) != LATE_REFUSAL_ERROR_TYPE:
                return reply
            # The server repeats this outcome for the update id, so it may be an earlier call's.
            self._late_refusal = reply
            return await self._send_attempt(refusal_count + 1)
        except WorkflowUpdateRPCTimeoutOrCancelledError:
            # The SDK also converts the cancellation of the current task to this error.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
        except RPCError as error:
            if error.status not in _RETRIED_CODES:
                raise
        else:
            return UPDATE_REPLY.deserialize(extract_json(payload))
        return UpdateReply()

    def _read_failure(self, cause: BaseException) -> UpdateReply:
        error_type = cause.type if isinstance(cause, ApplicationError) else None
        if error_type in (UPDATE_REPLY_ERROR_TYPE, LATE_REFUSAL_ERROR_TYPE):
            assert isinstance(cause, ApplicationError)
            return UPDATE_REPLY.deserialize(to_json(cause.details[0]))
        if error_type == _CLOSED_ERROR_TYPE:
            self._was_interrupted = True
        elif _NO_HANDLER_MESSAGE not in str(cause):
            raise Refused(f"update {self._request.name} was refused: {cause}")
        return UpdateReply()

    async def _fetch_closed_reply(self) -> UpdateReply:
        """Return the reply that the last run or an earlier one recorded, or raise for the close."""
        # The server keeps the replies of a closed run.
        with suppress(Refused):
            if (reply := await self._send_attempt()).is_final:
                return reply
        snapshot = await fetch_latest_snapshot(self._client, self._workflow.id)
        state, report = snapshot.histories[0].continued_state, snapshot.report
        if state and self._request.key in state.update_replies:
            return state.update_replies[self._request.key]
        if self._was_interrupted and report.status.needs_person:
            # The steps of the handler may have been applied, but `Refused` implies none were.
            cause = snapshot.cause.to_exception() if snapshot.cause else None
            raise build_saga_error(report, cause)
        if self._late_refusal:
            return self._late_refusal
        raise build_closed_error(report, self._request.name)
