"""Supplies the gauges from Temporal's visibility store when metrics are collected.

The counts come from the server, not from worker memory, so all workers report the same values. The
workers of a process share one counter for each namespace, and a failed query keeps the old counts.
"""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from contextvars import Context

from temporalio.client import Client

from sagas.runtimes.temporal.history.saga_counts import (
    NAMESPACE_GAUGES,
    TASK_QUEUE_GAUGES,
    SagaCounts,
    SagaKey,
    count_namespace_sagas,
    count_task_queue_sagas,
)
from sagas.telemetry.gauges import GaugeName, GaugeValues, gauge_sources
from sagas.telemetry.log_messages import logger
from sagas.telemetry.metrics import get_metrics
from sagas.telemetry.providers import get_meter_provider

TASK_QUEUE_TTL_SECONDS = 1.0
NAMESPACE_TTL_SECONDS = 30.0
# A slow query is large or throttled, so its TTL grows by a multiple of its duration.
_TTL_PER_QUERY_SECOND = 4
_MAX_TTL_EXTENSION_SECONDS = 30.0
# A process's final metric export happens after its workers have stopped.
_TTL_AFTER_STOP_SECONDS = 5.0
_REFRESH_WAIT_SECONDS = 2.0
_QUERY_TIMEOUT_SECONDS = 240.0

_counters: dict[tuple[object, ...], _SagaCounter] = {}


@asynccontextmanager
async def report_open_sagas(
    client: Client, task_queue: str, saga_names: Iterable[str]
) -> AsyncIterator[None]:
    """Supply the gauges for `task_queue` and its namespace until the block exits."""
    key = (asyncio.get_running_loop(), client.service_client.config.target_host, client.namespace)
    if key not in _counters:
        _counters[key] = _SagaCounter(client)
        gauge_sources.append(_counters[key].get_values)
    counter, saga_names = _counters[key], list(saga_names)
    counter.add_worker(task_queue, saga_names)
    if provider := get_meter_provider():
        for saga_name in saga_names:
            get_metrics(provider).initialize_counters(saga_name)
    try:
        yield
    finally:
        if counter.remove_worker(task_queue) == 0:
            del _counters[key]
            await counter.stop_counting()


class _CachedQuery:
    """The latest successful result of `query`, which supplies `gauge_names`."""

    def __init__(
        self,
        query: Callable[[], Awaitable[SagaCounts]],
        gauge_names: Iterable[GaugeName],
        ttl_seconds: float,
    ) -> None:
        self._query, self._ttl_seconds, self.gauge_names = query, ttl_seconds, gauge_names
        self.counts: SagaCounts | None = None
        self.read_at = time.monotonic()
        self.expires_at = 0.0
        self.task: asyncio.Task[None] | None = None

    def is_expired(self) -> bool:
        return (self.task is None or self.task.done()) and time.monotonic() >= self.expires_at

    def start_refresh(self) -> asyncio.Task[None]:
        self.cancel_refresh()
        self.task = asyncio.create_task(self._refresh_counts(), context=Context())
        return self.task

    def cancel_refresh(self) -> None:
        if self.task:
            self.task.cancel()

    async def _refresh_counts(self) -> None:
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                self.counts, self.read_at = await self._query(), started_at
        except Exception as error:  # The gauge `sagas.staleness` reports any failure.
            logger.warning("failed to count sagas, so the gauges keep their values: %r", error)
        now = time.monotonic()
        extension = min(_TTL_PER_QUERY_SECOND * (now - started_at), _MAX_TTL_EXTENSION_SECONDS)
        self.expires_at = now + self._ttl_seconds + extension


class _SagaCounter:
    def __init__(self, client: Client) -> None:
        self._namespace = client.namespace
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        self._worker_counts: Counter[str] = Counter()
        # The collection thread reads these two, so they are replaced and never mutated.
        self._task_queues: frozenset[str] = frozenset()
        self._known_keys: frozenset[SagaKey] = frozenset()
        self._task_queue_query = _CachedQuery(
            lambda: count_task_queue_sagas(client, self._task_queues),
            TASK_QUEUE_GAUGES,
            TASK_QUEUE_TTL_SECONDS,
        )
        self._namespace_query = _CachedQuery(
            lambda: count_namespace_sagas(client), NAMESPACE_GAUGES, NAMESPACE_TTL_SECONDS
        )
        self._queries = (self._task_queue_query, self._namespace_query)
        self._next_refresh_at = 0.0
        self._unregister_at: float | None = None

    def add_worker(self, task_queue: str, saga_names: Iterable[str]) -> None:
        self._worker_counts[task_queue] += 1
        self._task_queues |= {task_queue}
        self._task_queue_query.expires_at = 0.0
        self._known_keys |= {SagaKey(task_queue, name) for name in saga_names}

    def remove_worker(self, task_queue: str) -> int:
        """Return how many workers remain. `task_queue` is counted until the last one stops."""
        self._worker_counts[task_queue] -= 1
        return self._worker_counts.total()

    def get_values(self) -> list[GaugeValues]:
        """Return the cached values, refreshed if they have expired. Any thread may call this."""
        if self._loop.is_closed() or time.monotonic() > (self._unregister_at or float("inf")):
            self._unregister_source()
            return []
        is_refresh_allowed = not self._unregister_at and time.monotonic() > self._next_refresh_at
        if is_refresh_allowed and any(query.is_expired() for query in self._queries):
            refresh = asyncio.run_coroutine_threadsafe(self._refresh_expired_queries(), self._loop)
            # Waiting on the event loop's thread would block the refresh, so it gets stale counts.
            if threading.current_thread() is not self._loop_thread:
                with suppress(TimeoutError):
                    refresh.result(_REFRESH_WAIT_SECONDS)
            # Each gauge calls this method, and a collection must wait only once.
            self._next_refresh_at = time.monotonic() + TASK_QUEUE_TTL_SECONDS
        return self._build_values()

    async def stop_counting(self) -> None:
        """Refresh the task queues' counts, and keep them for the process's final metric export."""
        self._unregister_at = float("inf")
        try:
            if get_meter_provider():
                refresh = self._task_queue_query.start_refresh()
                await asyncio.wait([refresh], timeout=_REFRESH_WAIT_SECONDS)
        finally:
            self._unregister_at = time.monotonic() + _TTL_AFTER_STOP_SECONDS
            for query in self._queries:
                query.cancel_refresh()
            if not get_meter_provider():
                self._unregister_source()

    def _unregister_source(self) -> None:
        with suppress(ValueError):
            gauge_sources.remove(self.get_values)

    async def _refresh_expired_queries(self) -> None:
        expired = [query for query in self._queries if query.is_expired()]
        if expired and not self._unregister_at:
            await asyncio.wait([query.start_refresh() for query in expired])

    def _build_values(self) -> list[GaugeValues]:
        labels = {"namespace": self._namespace}
        age = time.monotonic() - min(query.read_at for query in self._queries)
        values = [
            GaugeValues(labels | {"task_queue": task_queue}, {"staleness": age})
            for task_queue in self._task_queues
        ]
        for query in self._queries:
            if (counts := query.counts) is None:
                continue
            values += [
                GaugeValues(
                    {"saga": key.saga, **labels, "task_queue": key.task_queue},
                    {name: counts.get(key, Counter())[name] for name in query.gauge_names},
                )
                for key in self._known_keys | counts.keys()
            ]
        return values
