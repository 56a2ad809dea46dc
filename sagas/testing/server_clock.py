"""Time skipping on a Temporal server, with real waits as the fallback for older servers."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from google.protobuf.field_mask_pb2 import FieldMask
from temporalio import testing
from temporalio.api.common.v1 import TimeSkippingConfig, WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionOptions
from temporalio.api.workflowservice.v1 import (
    GetSystemInfoRequest,
    UpdateWorkflowExecutionOptionsRequest,
)
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode
from temporalio.testing import FastForwardInterruptedError, TimeSkipper

from sagas.definitions.errors import UsageError
from sagas.definitions.saga_ids import get_recovery_id
from sagas.runtimes.temporal.history.names import PAGE_WORKFLOW, RECOVERY_WORKFLOW

TIME_SKIPPING_SETTINGS = {"frontend.WorkflowTimeSkippingEnabled": "true"}

_MIN_TIME_SKIPPING_VERSION = (1, 32)
_MAX_REAL_WAIT_SECONDS = 60.0
_POLL_INTERVAL = 0.01


@dataclass(frozen=True, slots=True)
class ServerClock:
    """Controls workflow time on one server. Temporal has a separate clock for each workflow."""

    client: Client
    server_version: str

    @classmethod
    async def from_client(cls, client: Client) -> Self:
        info = await client.workflow_service.get_system_info(GetSystemInfoRequest())
        return cls(client, info.server_version)

    @property
    def can_skip_time(self) -> bool:
        return tuple(map(int, self.server_version.split(".")[:2])) >= _MIN_TIME_SKIPPING_VERSION

    async def advance_workflows(self, workflow_ids: Iterable[str], seconds: float) -> None:
        """Move the clock of each open workflow in `workflow_ids`, and its children, forward."""
        if not self.can_skip_time and seconds > _MAX_REAL_WAIT_SECONDS:
            raise UsageError(
                f"advance: Temporal server {self.server_version} cannot skip {seconds:g} s; "
                "install a Temporal CLI with server 1.32 or later, use a duration of at most "
                f"{_MAX_REAL_WAIT_SECONDS:g} s, or use the `harness` fixture"
            )
        descriptions = await asyncio.gather(*map(self._describe_workflow, workflow_ids))
        # A child saga is advanced through its parent.
        await asyncio.gather(
            *(
                self.advance_workflow(root.id, seconds)
                for root in descriptions
                if not root.parent_id
            )
        )

    async def fetch_idle_seconds(self, workflow_id: str) -> float | None:
        """Wait until the workflow, or else its children, only wait. Return the time to a timer.

        The result is `None` if there is no timer, or if the workflow has just made progress.
        """
        description = await self._wait_until_idle(workflow_id)
        if description.close_time:
            return None
        if child_ids := _get_child_ids(description):
            results = await asyncio.gather(*map(self.fetch_idle_seconds, child_ids))
            return min(filter(None, results), default=None)
        handle = self.client.get_workflow_handle(workflow_id, run_id=description.run_id)
        now = await TimeSkipper(self.client).get_current_time(handle)
        events = (await handle.fetch_history()).events
        if len(events) > description.history_length:
            return None
        times = _get_timer_expirations(events) + [
            activity.next_attempt_schedule_time.ToDatetime(UTC)
            for activity in description.raw_description.pending_activities
        ]
        if description.execution_time and description.execution_time > now:
            times.append(description.execution_time)
        return max((min(times) - now).total_seconds(), 0) if times else None

    @asynccontextmanager
    async def enable_time_skipping(self, workflow_id: str) -> AsyncIterator[None]:
        """Within the block, the workflow and its descendants skip time when they only wait."""
        await self._set_tree_time_skipping(workflow_id, enabled=True)
        try:
            yield
        finally:
            await self._set_tree_time_skipping(workflow_id, enabled=False)

    async def advance_workflow(self, workflow_id: str, seconds: float) -> float | None:
        """Advance a workflow, or its children while it has any, by `seconds` in total.

        Return the seconds that remained when it closed, or `None` if it is still open.
        """
        advanced_ids: set[str] = set()
        while (description := await self._wait_until_idle(workflow_id)).close_time is None:
            child_ids = _get_child_ids(description)
            if new_ids := [id for id in child_ids if id not in advanced_ids]:
                results = await asyncio.gather(
                    *(self.advance_workflow(id, seconds) for id in new_ids)
                )
                advanced_ids |= {
                    id for id, left in zip(new_ids, results, strict=True) if left is None
                }
                seconds = min((left for left in results if left is not None), default=seconds)
            elif child_ids or not seconds:
                return None
            else:
                seconds = await self._fast_forward(workflow_id, seconds)
        return seconds

    async def _fast_forward(self, workflow_id: str, seconds: float) -> float:
        """Skip `seconds`, or until the workflow closes or starts a child. Return the remainder."""
        if not self.can_skip_time:
            await asyncio.sleep(seconds)
            return 0
        config = testing.TimeSkippingConfig(disable_propagation=True)
        skipper = TimeSkipper(self.client, config=config)
        handle = self.client.get_workflow_handle(workflow_id)
        started_at = await skipper.get_current_time(handle)
        skipping = asyncio.create_task(skipper.fast_forward(handle, seconds))
        try:
            # The server does not skip a workflow's time while it has a child.
            while not (await asyncio.wait([skipping], timeout=10 * _POLL_INTERVAL))[0]:
                if _get_child_ids(await handle.describe()):
                    await self._set_time_skipping(workflow_id, enabled=False)
                    break
            else:
                with suppress(FastForwardInterruptedError), _suppress_not_found():
                    if skipping.result():
                        return 0
        finally:
            skipping.cancel()
        elapsed = await skipper.get_current_time(handle) - started_at
        return max(seconds - elapsed.total_seconds(), 0)

    async def _describe_workflow(self, workflow_id: str) -> WorkflowExecutionDescription:
        """Describe the latest run of the workflow, once each of its children has started."""
        while True:
            description = await self.client.get_workflow_handle(workflow_id).describe()
            children = description.raw_description.pending_children
            if description.status is not WorkflowExecutionStatus.CONTINUED_AS_NEW and (
                description.close_time or all(child.run_id for child in children)
            ):
                return description
            await asyncio.sleep(_POLL_INTERVAL)

    async def _wait_until_idle(self, workflow_id: str) -> WorkflowExecutionDescription:
        """Wait until the workflow has closed or has no runnable task, and describe it."""
        while True:
            description = await self._describe_workflow(workflow_id)
            raw_description = description.raw_description
            # A workflow task past its first attempt means that the saga is blocked, and an activity
            # with a next attempt time is in retry backoff. Neither is runnable.
            has_runnable_task = raw_description.pending_workflow_task.attempt == 1 or any(
                not activity.HasField("next_attempt_schedule_time")
                for activity in raw_description.pending_activities
            )
            if description.close_time is not None or not has_runnable_task:
                return description
            await asyncio.sleep(_POLL_INTERVAL)

    async def _set_tree_time_skipping(self, workflow_id: str, *, enabled: bool) -> None:
        # The parent is first, so that a child that starts meanwhile inherits the setting.
        await self._set_time_skipping(workflow_id, enabled=enabled)
        with _suppress_not_found():
            description = await self._describe_workflow(workflow_id)
            related_ids = _get_child_ids(description)
            if description.close_time and description.workflow_type != RECOVERY_WORKFLOW:
                related_ids = [get_recovery_id(workflow_id, description.run_id)]
            for related_id in related_ids:
                await self._set_tree_time_skipping(related_id, enabled=enabled)

    async def _set_time_skipping(self, workflow_id: str, *, enabled: bool) -> None:
        # This calls the gRPC API, because the SDK's unbounded fast-forward cannot be disabled.
        request = UpdateWorkflowExecutionOptionsRequest(
            namespace=self.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id),
            workflow_execution_options=WorkflowExecutionOptions(
                time_skipping_config=TimeSkippingConfig(enabled=enabled)
            ),
            update_mask=FieldMask(paths=["time_skipping_config"]),
        )
        if self.can_skip_time:
            with _suppress_not_found():
                await self.client.workflow_service.update_workflow_execution_options(request)


def _get_timer_expirations(events: Iterable[HistoryEvent]) -> list[datetime]:
    expirations = {}
    for event in events:
        if (started := event.timer_started_event_attributes).timer_id:
            duration = started.start_to_fire_timeout.ToTimedelta()
            expirations[started.timer_id] = event.event_time.ToDatetime(UTC) + duration
        expirations.pop(event.timer_fired_event_attributes.timer_id, None)
        expirations.pop(event.timer_canceled_event_attributes.timer_id, None)
    return list(expirations.values())


def _get_child_ids(description: WorkflowExecutionDescription) -> list[str]:
    children = description.raw_description.pending_children
    return [child.workflow_id for child in children if child.workflow_type_name != PAGE_WORKFLOW]


@contextmanager
def _suppress_not_found() -> Iterator[None]:
    """Suppress the `NOT_FOUND` error that the server returns for a closed workflow."""
    try:
        yield
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
