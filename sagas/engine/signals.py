"""Queues the values of each signal until the saga body waits for them."""

import asyncio
from typing import Any

from sagas.definitions.errors import InvalidValue
from sagas.definitions.serialization import Json
from sagas.definitions.signal import Signal
from sagas.engine.event_log import EventLog
from sagas.engine.events import SignalWait
from sagas.engine.runtime import Runtime

type QueuesByName = dict[str, asyncio.Queue[Json]]


class SignalQueues:
    """`queues` is shared by all the `transaction()` blocks of a workflow."""

    def __init__(self, runtime: Runtime, log: EventLog, queues: QueuesByName) -> None:
        self._runtime, self._log, self._queues = runtime, log, queues
        self._get_time = asyncio.get_running_loop().time
        self._is_suspended = False

    def suspend_waits(self) -> None:
        """Leave further values queued for the next run, instead of passing them to a task."""
        self._is_suspended = True

    def take_queued_values(self) -> dict[str, list[Json]]:
        """Remove and return the values that have not been consumed, by signal name."""
        return {name: _take_values(queue) for name, queue in self._queues.items()}

    async def receive_signal(self, signal: Signal[Any], timeout: float | None) -> Any:
        if signal.name not in self._queues:
            queue = self._queues[signal.name] = asyncio.Queue()
            self._runtime.subscribe_to_signal(signal, queue.put_nowait)
            await self._runtime.wait_until_idle()
        self._emit_wait(signal, is_finished=False)
        try:
            value = await self._get_next_value(signal, timeout)
        except TimeoutError, asyncio.CancelledError:
            if not self._runtime.is_evicting():
                self._emit_wait(signal, is_finished=True)
            raise
        self._emit_wait(signal, is_finished=True)
        return value

    def _emit_wait(self, signal: Signal[Any], *, is_finished: bool) -> None:
        is_after_pivot = self._log.state.pivoted_at is not None
        self._log.emit_event(SignalWait(self._get_time(), signal.name, is_finished, is_after_pivot))

    async def _get_next_value(self, signal: Signal[Any], timeout: float | None) -> Any:
        queue = self._queues[signal.name]
        deadline = None if timeout is None else self._get_time() + timeout
        while True:
            if queue.empty():
                try:
                    async with asyncio.timeout_at(deadline):
                        data = await queue.get()
                except TimeoutError:
                    if queue.empty():
                        raise TimeoutError(
                            f"no {signal.name} signal within {timeout:g} s"
                        ) from None
                    continue
            else:
                data = queue.get_nowait()
            if self._is_suspended and self._runtime.uses_rule("suspended-waits"):
                for queued in [data, *_take_values(queue)]:
                    queue.put_nowait(queued)
                await asyncio.get_running_loop().create_future()
            try:
                return signal.value_type.deserialize(data)
            except InvalidValue as error:
                # `Handle.send` validates values, so this one was sent without the library.
                self._runtime.log_warning(f"{error}; the value was dropped")


def _take_values(queue: asyncio.Queue[Json]) -> list[Json]:
    return [queue.get_nowait() for _ in range(queue.qsize())]
