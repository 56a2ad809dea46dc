"""The handle of `TemporalHarness`, which skips time while it waits."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from sagas.client.event_waiter import get_event_value
from sagas.client.temporal_handle import TemporalHandle
from sagas.definitions.serialization import Json, ValueType
from sagas.engine.update_messages import UpdateReply, UpdateRequest
from sagas.testing.server_clock import ServerClock

_POLL_INTERVAL = 0.1


class TimeSkippingHandle[R](TemporalHandle[R]):
    """Time is skipped up to a result, an event or a reply, and never past it."""

    def __init__(self, clock: ServerClock, saga_id: str, result_type: ValueType) -> None:
        super().__init__(clock.client, saga_id, result_type)
        self._clock = clock

    async def _wait_for_result(self, wait_for_repair: bool) -> R:
        async with self._clock.enable_time_skipping(self.id):
            return await super()._wait_for_result(wait_for_repair)

    async def _wait_for_event(self, name: str) -> Json | None:
        async def is_unpublished() -> bool:
            return get_event_value(await self.fetch_snapshot(), name) is None

        return await self._skip_time_during(super()._wait_for_event(name), is_unpublished)

    async def _send_update(self, request: UpdateRequest) -> UpdateReply:
        async def is_unanswered() -> bool:
            history = await self.client.get_workflow_handle(self.id).fetch_history()
            has_started, pending_count = False, 0
            for event in history.events:
                accepted = event.workflow_execution_update_accepted_event_attributes
                completed = event.workflow_execution_update_completed_event_attributes
                pending_count += accepted.protocol_instance_id.endswith(request.key)
                pending_count -= completed.meta.update_id.endswith(request.key)
                has_started |= event.HasField("workflow_task_scheduled_event_attributes")
            return pending_count > 0 or not has_started

        return await self._skip_time_during(super()._send_update(request), is_unanswered)

    async def _skip_time_during[T](
        self, wait: Coroutine[Any, Any, T], is_pending: Callable[[], Awaitable[bool]]
    ) -> T:
        """Await `wait`, and skip to one timer at a time while `is_pending` returns True."""

        async def skip_timers() -> None:
            while self._clock.can_skip_time:
                await asyncio.sleep(_POLL_INTERVAL)
                seconds = await self._clock.fetch_idle_seconds(self.id)
                if seconds and await is_pending() and not (await self.report()).status.needs_person:
                    await self._clock.advance_workflow(self.id, seconds)

        waiter, skipper = asyncio.create_task(wait), asyncio.create_task(skip_timers())
        try:
            await asyncio.wait([waiter, skipper], return_when=asyncio.FIRST_COMPLETED)
            if not waiter.done():
                skipper.result()
            return await waiter
        finally:
            waiter.cancel()
            skipper.cancel()
