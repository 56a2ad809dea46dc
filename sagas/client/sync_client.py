"""A blocking interface to the async client, for Django, Flask and Celery."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, Self, overload

from temporalio.client import Client
from temporalio.runtime import Runtime

from sagas.client.connect import connect
from sagas.client.handle import Handle
from sagas.client.saga import Saga
from sagas.client.temporal_handle import TemporalHandle, attach
from sagas.definitions.durations import Duration
from sagas.definitions.errors import UsageError
from sagas.definitions.event import Event
from sagas.definitions.signal import Signal
from sagas.definitions.update import Update
from sagas.telemetry.sdk_runtime import create_runtime


class _LoopThread:
    """The event loop and the SDK runtime of one process. Neither works after a `fork`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def get_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            return self._loop

    @functools.cached_property
    def runtime(self) -> Runtime:
        return create_runtime()

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="sagas-client", daemon=True).start()
        return loop


# Keyed by process id, because some servers fork without running `os.register_at_fork` hooks. A
# child keeps its parent's entry: the destructor of a runtime would wait for threads that it lacks.
_loop_threads: dict[int, _LoopThread] = {}


class SyncClient:
    """A blocking client that threads can share, and that a forked process can keep using.

    Each process connects on its first request. Use it as a context manager, or keep it in a module.

    Args:
        address: The server's `host:port`, as for `connect`.
        **options: The options of `connect`.
    """

    def __init__(self, address: str | None = None, **options: Any) -> None:
        self._address, self._options = address, options
        self._connections: dict[_LoopThread, asyncio.Task[Client]] = {}
        self._is_closed = False

    def start[**P, R](
        self, saga: Saga[P, R], id: str, /, *args: P.args, **kwargs: P.kwargs
    ) -> SyncHandle[R]:
        """Start `saga`, or attach to the one that has the same id and input.

        Args:
            saga: The saga to start.
            id: The saga id.
            *args: The body's positional arguments.
            **kwargs: The body's keyword arguments.

        Returns:
            A blocking handle on the saga.

        Raises:
            Unreachable: The client cannot connect. The next request tries again.
            Conflict: `id` was used with different input, or for a different saga.
            InvalidValue: `id` or an argument is invalid or too large.
            UsageError: `saga` is not a saga, or the client is closed.
        """
        _require_saga(saga)
        started = self._run_request(lambda client: saga.start(client, id, *args, **kwargs))

        def get_async_handle(client: Client, id: str) -> Handle[R]:
            # The handle of `start` needs fewer requests. After a `fork`, the client is another.
            is_usable = isinstance(started, TemporalHandle) and started.client is client
            return started if is_usable else saga.handle(client, id)

        return SyncHandle(self, id, get_async_handle)

    def run[**P, R](self, saga: Saga[P, R], id: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Start `saga` and wait for its result. This also raises the errors of `start`.

        Args:
            saga: The saga to run.
            id: The saga id.
            *args: The body's positional arguments.
            **kwargs: The body's keyword arguments.

        Returns:
            The body's result.

        Raises:
            SagaError: The saga did not complete: `RolledBack`, `Stuck` or `Failed`.
        """
        _require_saga(saga)
        return self._run_request(lambda client: saga.run(client, id, *args, **kwargs))

    @overload
    def get_handle(self, id: str) -> SyncHandle[Any]: ...
    @overload
    def get_handle[R](self, id: str, saga: Saga[..., R]) -> SyncHandle[R]: ...
    def get_handle(self, id: str, saga: Saga[..., Any] | None = None) -> SyncHandle[Any]:
        """Return a blocking handle on a saga that was already started. This makes no request.

        Args:
            id: The saga id.
            saga: The saga's definition. Without it, the result is untyped JSON data.

        Returns:
            The handle.
        """
        return SyncHandle(self, id, attach if saga is None else _require_saga(saga).handle)

    def close(self) -> None:
        """Refuse new requests, and release the connection when those in progress have finished."""
        self._is_closed = True
        if loop_thread := _loop_threads.get(os.getpid()):
            self._connections.pop(loop_thread, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_request[T](self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Run `request` on the loop thread, with the caller's context variables, and wait."""
        if self._is_closed:
            raise UsageError("this SyncClient is closed; create a new one")
        loop_thread = _loop_threads.setdefault(os.getpid(), _LoopThread())

        async def connect_and_run() -> T:
            return await request(await self._get_client(loop_thread))

        future = asyncio.run_coroutine_threadsafe(connect_and_run(), loop_thread.get_loop())
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C or a task's time limit may have interrupted the wait.

    async def _get_client(self, loop_thread: _LoopThread) -> Client:
        task = self._connections.get(loop_thread)
        if task is None or (task.done() and task.exception()):
            options = self._options | {
                "runtime": self._options.get("runtime") or loop_thread.runtime
            }
            task = asyncio.create_task(connect(self._address, **options))
            self._connections[loop_thread] = task
        return await asyncio.shield(task)


def _require_saga[S](saga: S) -> S:
    if not isinstance(saga, Saga):
        raise UsageError(
            f"saga must be declared with @saga, not a {type(saga).__name__}: "
            "client.start(a_saga, id, *args)"
        )
    return saga


def _make_blocking[**P, T](
    method: Callable[Concatenate[Handle[Any], P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[SyncHandle[Any], P], T]:
    @functools.wraps(method, assigned=("__name__", "__doc__", "__annotate__"), updated=())
    def call_method(self: SyncHandle[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._call_method(method.__name__, *args, **kwargs)
        return result

    return call_method


class SyncHandle[R]:
    """A `Handle` whose methods block. Get one from `SyncClient.start` or `SyncClient.get_handle`.

    It has every async method of `Handle`. The declarations below only add their types.
    """

    def __init__(
        self, client: SyncClient, id: str, create_handle: Callable[[Client, str], Handle[R]]
    ) -> None:
        self.id, self._client, self._create_handle = id, client, create_handle

    report = _make_blocking(Handle.report)
    cancel = _make_blocking(Handle.cancel)
    recover = _make_blocking(Handle.recover)
    compensate = _make_blocking(Handle.compensate)
    retry = _make_blocking(Handle.retry)
    resolve = _make_blocking(Handle.resolve)
    reject = _make_blocking(Handle.reject)
    abandon = _make_blocking(Handle.abandon)

    def result(self, timeout: Duration | None = None, wait_for_repair: bool = False) -> R:
        """The blocking form of `Handle.result`."""
        result: R = self._call_method("result", timeout, wait_for_repair)
        return result

    def wait_for_event[T](self, event: Event[T], timeout: Duration | None = None) -> T:
        """The blocking form of `Handle.wait_for_event`."""
        value: T = self._call_method("wait_for_event", event, timeout)
        return value

    def execute_update[A, T](
        self,
        update: Update[A, T],
        value: A,
        id: str | None = None,
        *,
        timeout: Duration | None = None,
    ) -> T:
        """The blocking form of `Handle.execute_update`."""
        result: T = self._call_method("execute_update", update, value, id, timeout=timeout)
        return result

    @overload
    def send[T](
        self, signal: Signal[T], value: T, *, wait_for_start: Duration | None = None
    ) -> None: ...
    @overload
    def send(self, signal: Signal[None], *, wait_for_start: Duration | None = None) -> None: ...
    @overload
    def send(
        self, signal: str, value: object = None, *, wait_for_start: Duration | None = None
    ) -> None: ...
    def send(self, *args: Any, **kwargs: Any) -> None:
        """The blocking form of `Handle.send`."""
        self._call_method("send", *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not inspect.iscoroutinefunction(getattr(Handle, name, None)):
            raise AttributeError(f"'SyncHandle' object has no attribute {name!r}")
        return functools.partial(self._call_method, name)

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._client._run_request(
            lambda client: getattr(self._create_handle(client, self.id), name)(*args, **kwargs)
        )
