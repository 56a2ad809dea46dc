"""`@saga`, and the typed methods that start a saga.

The Temporal SDK is slow to import, so only the methods that need it import it.
"""

import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, Unpack, overload

from sagas.client.handle import Handle
from sagas.client.process_handle import run_in_process
from sagas.definitions.durations import Duration
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_options import SagaOptions

if TYPE_CHECKING:
    from temporalio.client import Client, ScheduleHandle


class _Timing(TypedDict, total=False):
    cron: str | None
    every: Duration | None


class Saga[**P, R](SagaDefinition[P, R]):
    """A saga. Create one with `@saga`.

    Args:
        fn: The saga body.
        options: The options of `@saga`.
    """

    async def run(self, client: Client, id: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Start the saga and wait for its result.

        Args:
            client: A Temporal client.
            id: The saga id, as for `start`.
            *args: The body's positional arguments.
            **kwargs: The body's keyword arguments.

        Returns:
            The body's result.

        Raises:
            SagaError: The saga did not complete: `RolledBack`, `Stuck` or `Failed`.
            Conflict: `id` was used with different input, or for a different saga.
            InvalidValue: `id` or an argument is invalid or too large.
        """
        return await (await self.start(client, id, *args, **kwargs)).result()

    async def start(
        self, client: Client, id: str, /, *args: P.args, **kwargs: P.kwargs
    ) -> Handle[R]:
        """Start the saga, or attach to the one that has the same id and input.

        Args:
            client: A Temporal client.
            id: The saga id, of 1 to 210 bytes. It is the workflow id and an idempotency key.
            *args: The body's positional arguments.
            **kwargs: The body's keyword arguments.

        Returns:
            A handle on the saga.

        Raises:
            Conflict: `id` was used with different input, or for a different saga.
            InvalidValue: `id` or an argument is invalid or too large.
            UsageError: `options()` set `dead_letter` or `Retry.unless`, which refer to code.
        """
        from sagas.client.start import start_saga
        from sagas.client.temporal_handle import TemporalHandle

        handle: TemporalHandle[R] = TemporalHandle(client, id, self.signature.result_type)
        if await start_saga(client, self, id, self.signature.serialize_arguments(args, kwargs)):
            handle.started_at = time.monotonic()
        return handle

    # No keyword parameter may follow `P.args`. The fixed arities allow for default values.
    @overload
    async def create_schedule(
        self: Callable[[], Any],
        client: Client,
        id: str,
        /,
        **timing: Unpack[_Timing],
    ) -> ScheduleHandle: ...
    @overload
    async def create_schedule[A](
        self: Callable[[A], Any],
        client: Client,
        id: str,
        first: A,
        /,
        **timing: Unpack[_Timing],
    ) -> ScheduleHandle: ...
    @overload
    async def create_schedule[A, B](
        self: Callable[[A, B], Any],
        client: Client,
        id: str,
        first: A,
        second: B,
        /,
        **timing: Unpack[_Timing],
    ) -> ScheduleHandle: ...
    @overload
    async def create_schedule[*Ts](
        self: Callable[[*Ts], Any],
        client: Client,
        id: str,
        /,
        *args: *Ts,
        **timing: Unpack[_Timing],
    ) -> ScheduleHandle: ...
    async def create_schedule(  # type: ignore[misc]
        self,
        client: Client,
        id: str,
        /,
        *args: Any,
        cron: str | None = None,
        every: Duration | None = None,
        **kwargs: Any,
    ) -> ScheduleHandle:
        """Create a Temporal Schedule. Each of its runs is a separate saga.

        Args:
            client: A Temporal client.
            id: The schedule id, of 1 to 189 bytes. A run's saga id is `id`, a hyphen and its time.
            *args: The body's positional arguments, which are validated now.
            cron: A cron expression, in UTC unless it starts with `CRON_TZ=<zone>`.
            every: The interval between runs, in whole seconds. Pass either this or `cron`.
            **kwargs: The body's keyword arguments. Type checkers accept only positional ones.

        Returns:
            The SDK's handle, which pauses, triggers, updates and deletes the schedule.

        Raises:
            Conflict: A schedule with this `id` exists.
            InvalidValue: `id`, `cron`, `every` or an argument is invalid.
            UsageError: `options()` set `start_delay`, `dead_letter` or `Retry.unless`.
        """
        from sagas.client.schedule import create_saga_schedule

        data = self.signature.serialize_arguments(args, kwargs)
        return await create_saga_schedule(client, self, id, data, cron, every)

    def handle(self, client: Client, id: str) -> Handle[R]:
        """Return a typed handle on a saga that was already started. This makes no request.

        Args:
            client: A Temporal client.
            id: The saga id.

        Returns:
            A handle whose result has the body's return type.
        """
        from sagas.client.temporal_handle import TemporalHandle

        return TemporalHandle(client, id, self.signature.result_type)

    async def run_in_process(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the saga in this process, under the same rules but without a server or durability.

        Cancelling the call cancels the saga, and waits for its rollback.

        Args:
            *args: The body's positional arguments.
            **kwargs: The body's keyword arguments.

        Returns:
            The body's result.

        Raises:
            SagaError: The saga did not complete: `RolledBack`, `Stuck` or `Failed`.
            InvalidValue: An argument does not match its annotation.
        """
        return await run_in_process(self, self.signature.serialize_arguments(args, kwargs))


class _SagaDecorator(Protocol):
    def __call__[**P, R](self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> Saga[P, R]: ...


@overload
def saga[**P, R](
    fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[SagaOptions]
) -> Saga[P, R]: ...
@overload
def saga(**options: Unpack[SagaOptions]) -> _SagaDecorator: ...
def saga(fn: Any = None, /, **options: Any) -> Any:
    """Declare a saga. Use as a decorator, with or without options.

    Args:
        fn: The saga body: a deterministic async function that calls steps.
        **options: `name` (the workflow type), `task_queue`, `deadline`, `policy`, `dead_letter`,
            `when_stuck`, `when_interrupted` and `keep_compensating`, and the defaults for its
            calls: `timeout`, `retry`, `local`, `compensation_retry` and `roll_forward`.

    Returns:
        The `Saga`, or a decorator if `fn` is omitted.

    Raises:
        DefinitionError: `fn` is not an async function, or an option is unknown or invalid.
    """
    if fn is None:
        return lambda fn: Saga(fn, options)
    return Saga(fn, options)
