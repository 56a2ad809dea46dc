"""Resources: objects such as connection pools that steps share for the lifetime of a worker."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from sagas.definitions.errors import DefinitionError, UsageError
from sagas.definitions.serialization import get_parameters

type ResourceValues = Mapping[Resource[Any], Any]

active_resources: ContextVar[ResourceValues | None] = ContextVar("sagas.resources", default=None)


class Resource[T]:
    """A value that a worker opens once for its steps. Create one with `@resource`.

    Args:
        fn: The generator function that yields the value.
    """

    def __init__(self, fn: Callable[[], AsyncIterator[T] | Iterator[T]]) -> None:
        self.fn = fn
        self.name = fn.__name__
        self.__doc__ = fn.__doc__

    def get(self) -> T:
        """Return the resource's value, inside a step or a compensation.

        Returns:
            The value that the running worker opened or was given.

        Raises:
            UsageError: The resource is not open in this context.
        """
        values = active_resources.get() or {}
        if self not in values:
            raise UsageError(
                f"the resource {self.name} is not open; call get() inside a step, and if the step "
                f"refers to it indirectly, pass it explicitly: Worker(client, ..., {self.name})"
            )
        value: T = values[self]
        return value

    def __repr__(self) -> str:
        return f"<resource {self.name}>"


def resource[T](fn: Callable[[], AsyncIterator[T] | Iterator[T]], /) -> Resource[T]:
    """Declare a resource, which a worker opens at start and closes at shutdown.

    Args:
        fn: A generator function without required parameters that yields the value once. It may be
            async or synchronous. A synchronous one opens and closes on a thread of its own.

    Returns:
        The resource. Steps read its value with `get()`.

    Raises:
        DefinitionError: `fn` is not such a function.
    """
    is_generator = inspect.isasyncgenfunction(fn) or inspect.isgeneratorfunction(fn)
    if not is_generator or any(
        parameter.default is parameter.empty for parameter in get_parameters(fn).values()
    ):
        name = getattr(fn, "__name__", fn)
        raise DefinitionError(
            [f"resource {name}: must be a function with no parameters that yields its value"]
        )
    return Resource(fn)


@asynccontextmanager
async def open_resources(
    resources: Iterable[Resource[Any]], overrides: ResourceValues | None = None
) -> AsyncIterator[ResourceValues]:
    """Open the `resources` that are not in `overrides`, in order. Each may use earlier ones."""
    values = dict(overrides or {})
    with active_resources.set(values):
        async with AsyncExitStack() as stack:
            for definition in resources:
                if definition not in values:
                    fn: Any = definition.fn
                    is_async = inspect.isasyncgenfunction(fn)
                    manager = asynccontextmanager(fn)() if is_async else _open_on_thread(fn)
                    try:
                        values[definition] = await manager.__aenter__()
                    except Exception as error:
                        error.add_note(f"while opening the resource {definition.name}")
                        raise
                    # No exception is passed in, so the code after a bare `yield` always runs.
                    stack.push_async_callback(manager.__aexit__, None, None, None)
            yield values


@asynccontextmanager
async def _open_on_thread[T](fn: Callable[[], Iterator[T]]) -> AsyncIterator[T]:
    """Open and close `fn` on one thread and in one context, without blocking the event loop."""
    executor, context, stack = ThreadPoolExecutor(1, "sagas-resource"), copy_context(), ExitStack()
    opened = executor.submit(context.run, lambda: stack.enter_context(contextmanager(fn)()))
    try:
        yield await asyncio.wrap_future(opened)
    finally:
        # After a cancellation, the thread closes the value when it has finished opening it.
        closed = executor.submit(context.run, stack.close)
        executor.shutdown(wait=False)
        if opened.done():
            await asyncio.shield(asyncio.wrap_future(closed))
