"""Timing and load generation for the benchmarks."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from sagas import RolledBack


async def measure_duration(operation: Awaitable[object]) -> float:
    """Await `operation` and return its duration in seconds. `RolledBack` is suppressed."""
    start_time = time.perf_counter()
    with suppress(RolledBack):
        await operation
    return time.perf_counter() - start_time


async def measure_min_duration(operation: Callable[[], Awaitable[object]]) -> float:
    """Call `operation` three times and return the shortest duration in seconds."""
    return min([await measure_duration(operation()) for _ in range(3)])


async def run_concurrently[T](
    items: Iterable[T], operation: Callable[[T], Awaitable[object]], concurrency: int = 32
) -> None:
    """Await `operation(item)` for all `items`, with at most `concurrency` calls in flight."""
    remaining_items = iter(items)

    async def consume_items() -> None:
        for item in remaining_items:
            await operation(item)

    await asyncio.gather(*(consume_items() for _ in range(concurrency)))
