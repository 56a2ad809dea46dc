"""The lifecycle of the resources that one harness opens."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from sagas.definitions.references import find_resources
from sagas.definitions.resource import Resource, active_resources, open_resources

# An event loop has only weak references to its tasks. These strong references keep the tasks alive
# if their harness is garbage-collected without being closed.
_owner_tasks: set[asyncio.Task[None]] = set()


def _find_required_resources(
    function: Callable[..., Any], available_resources: frozenset[Resource[Any]]
) -> list[Resource[Any]]:
    return find_resources(function, available_resources)


_find_required_resources_cached = lru_cache(maxsize=1024)(_find_required_resources)


class ResourceManager:
    """Opens resources on demand, and closes them in reverse order.

    Each group of resources is owned by a task, so the group also closes if the event loop shuts
    down before the harness is closed.
    """

    def __init__(self) -> None:
        self.values: dict[Resource[Any], Any] = dict(active_resources.get() or {})
        """The value of each opened or overridden resource."""
        self._lock = asyncio.Lock()
        self._owners: list[tuple[asyncio.Task[None], asyncio.Event]] = []
        """Each owner task, with the event that makes it close its resources."""

    async def open_dependencies(self, function: Callable[..., Any]) -> None:
        """Open the resources that `function` uses.

        A resource is skipped if `function` depends on it only through one that has a value.
        """
        find_resources = (
            _find_required_resources_cached
            if inspect.isfunction(function)
            else _find_required_resources
        )
        if required_resources := find_resources(function, frozenset(self.values)):
            await self._open_missing_resources(required_resources)

    async def close(self) -> None:
        while self._owners:
            owner_task, close_requested = self._owners.pop()
            close_requested.set()
            await owner_task

    async def _open_missing_resources(self, resources: Iterable[Resource[Any]]) -> None:
        async with self._lock:
            if missing := [resource for resource in resources if resource not in self.values]:
                opened = asyncio.get_running_loop().create_future()
                close_requested = asyncio.Event()
                owner_task = asyncio.create_task(
                    self._hold_resources_open(missing, opened, close_requested)
                )
                _owner_tasks.add(owner_task)
                owner_task.add_done_callback(_owner_tasks.discard)
                self._owners.append((owner_task, close_requested))
                await asyncio.wait([owner_task, opened], return_when=asyncio.FIRST_COMPLETED)
                if owner_task.done():  # A resource failed to open: propagate its exception.
                    self._owners.pop()
                    owner_task.result()

    async def _hold_resources_open(
        self,
        resources: list[Resource[Any]],
        opened: asyncio.Future[None],
        close_requested: asyncio.Event,
    ) -> None:
        async with open_resources(resources, self.values) as values:
            self.values.update(values)
            opened.set_result(None)
            await close_requested.wait()
