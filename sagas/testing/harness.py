"""The test harness that runs sagas in process."""

import inspect
import uuid
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

from sagas.client.handle import Handle
from sagas.client.process_handle import ProcessHandle
from sagas.client.saga import Saga
from sagas.client.start_validation import check_same_input, check_same_saga, validate_start
from sagas.definitions.context import current
from sagas.definitions.durations import Duration, validate_duration_argument
from sagas.definitions.errors import InvalidValue, NotFound, UsageError
from sagas.definitions.resource import Resource
from sagas.definitions.serialization import Json
from sagas.definitions.step import Step, StepOrigin
from sagas.engine.runtime import Outcome, Request
from sagas.runtimes.process.children import require_saga_code
from sagas.runtimes.process.external_activities import wrap_in_activity_context
from sagas.runtimes.process.loop import SagaLoop
from sagas.runtimes.process.runtime import ProcessRuntime
from sagas.testing.calls import Call
from sagas.testing.mocks import AttemptMiddleware, FailureTiming, MockRegistry, Target
from sagas.testing.resources import ResourceManager


class Harness:
    """Runs sagas in process on a virtual clock, and serializes values as Temporal does.

    The clock moves during `advance()`, and skips to the next timer while a handle's `result()` is
    awaited. Steps run on the test's event loop in real time, so they can do real I/O.

    Use the `harness` pytest fixture, or `async with Harness() as harness:`.
    """

    def __init__(self) -> None:
        self._resources = ResourceManager()
        self._mock_registry = MockRegistry(self._resources)
        self._started_sagas: dict[str, tuple[Saga[..., Any], Sequence[Json], Handle[Any]]] = {}
        """The saga, its serialized arguments and its handle, by saga id."""
        self._is_closed = False

    @property
    def calls(self) -> list[Call]:
        """Every attempt of a step or a compensation, in order of start time."""
        return self._mock_registry.calls

    def mock(self, target: Target, fn: Callable[..., Any], /) -> None:
        """Run `fn` instead of the code of a step, a child saga or a compensation.

        Args:
            target: A step, a child saga, a compensation function, or the name of one.
            fn: A synchronous or async function that receives the arguments of `target`. It
                replaces any earlier mock of `target`.

        Raises:
            InvalidValue: `target` is not a step, a function or a name, or `fn` is not callable.
            UsageError: `target` is an inline compensation (`undo_with`) of a started saga.
        """
        self._mock_registry.add_mock(target, fn)

    def fail(
        self,
        target: Target,
        exc: BaseException | type[BaseException],
        times: int | None = None,
        when: FailureTiming = "before",
    ) -> None:
        """Make attempts of a step or a compensation raise `exc`.

        Args:
            target: A step, a child saga, a compensation function, or the name of one.
            exc: The exception to raise, or an exception class to instantiate with no arguments.
            times: The number of attempts that fail. With `None`, every attempt fails.
            when: `"before"` raises without running the code or its mock. `"after"` runs it first,
                so the attempt takes effect and then fails.

        Raises:
            InvalidValue: `target`, `exc`, `times` or `when` is invalid.
            UsageError: `target` is an inline compensation (`undo_with`) of a started saga.
        """
        self._mock_registry.add_exception(target, exc, times, when)

    def hang(
        self, target: Target, /, times: int | None = None, when: FailureTiming = "before"
    ) -> None:
        """Make attempts of a step or a compensation block until they time out or are cancelled.

        Args:
            target: A step, a child saga, a compensation function, or the name of one.
            times: The number of attempts that block. With `None`, every attempt blocks.
            when: `"before"` blocks without running the code or its mock. `"after"` runs it first.

        Raises:
            InvalidValue: `target`, `times` or `when` is invalid.
            UsageError: `target` is an inline compensation (`undo_with`) of a started saga.
        """
        self._mock_registry.add_failure(target, None, times, when)

    def restore(self, target: Target | None = None, /) -> None:
        """Remove the effects of `mock`, `fail` and `hang`.

        Args:
            target: A step, a compensation function, or the name of either. With `None`, every
                target is restored.
        """
        self._mock_registry.restore_target(target)

    def override[T](self, resource: Resource[T], value: T, /) -> None:
        """Provide `value` to steps instead of opening `resource`.

        Args:
            resource: A function decorated with `@resource`.
            value: The value that `resource.get()` returns.

        Raises:
            InvalidValue: `resource` is not a resource.
        """
        if not isinstance(resource, Resource):
            raise InvalidValue(
                f"override: resource={resource!r} is not a @resource; to replace a step, use mock()"
            )
        self._resources.values[resource] = value

    async def start[R](
        self, saga: Saga[..., R], /, *args: Any, id: str | None = None, **kwargs: Any
    ) -> Handle[R]:
        """Open the resources that the steps of `saga` use, and start the saga.

        Args:
            saga: The saga to start.
            *args: The positional arguments of the saga.
            id: The saga id, which is an idempotency key: the same id and input return the handle
                of the existing saga. Defaults to a random id. If the saga has a parameter named
                `id` that `args` does not fill, this value is passed to that parameter instead.
            **kwargs: The keyword arguments of the saga.

        Returns:
            The handle of the saga.

        Raises:
            Conflict: `id` is in use by a different saga, or by this saga with different input.
            InvalidValue: `saga` is not a saga, or `id` or an argument is invalid.
            UsageError: The harness is closed, `saga` is a stub, or the target of a `mock`, `fail`
                or `hang` is an inline compensation (`undo_with`) of `saga`.
        """
        if self._is_closed:
            raise UsageError("start: this harness is closed; create a new one")
        if not isinstance(saga, Saga):
            if inspect.iscoroutine(saga):
                saga.close()
            raise InvalidValue(
                f"start: saga={saga!r} is not a saga; use harness.start(a_saga, *args)"
            )
        require_saga_code(saga)
        if id is not None and any(
            parameter.name == "id" for parameter in saga.signature.parameters[len(args) :]
        ):
            kwargs["id"], id = id, None
        serialized_args = saga.signature.serialize_arguments(args, kwargs)
        validate_start(saga, saga.name if id is None else id, serialized_args)
        await self._mock_registry.register_saga(saga)
        saga_id = f"{saga.name}-{uuid.uuid4()}" if id is None else id
        if saga_id not in self._started_sagas:
            handle = await self._start_saga(saga, saga_id, serialized_args)
            self._started_sagas[saga_id] = saga, serialized_args, handle
        existing_saga, existing_args, handle = self._started_sagas[saga_id]
        if existing_args is not serialized_args:
            check_same_saga(saga, saga_id, existing_saga.name)
            check_same_input(saga, saga_id, serialized_args, existing_args)
        return handle

    async def run[R](self, saga: Saga[..., R], /, *args: Any, **kwargs: Any) -> R:
        """Start `saga` and wait for its result.

        Args:
            saga: The saga to run.
            *args: The positional arguments of the saga.
            **kwargs: The keyword arguments of the saga, and `id` as for `start`.

        Returns:
            The return value of the saga.

        Raises:
            RolledBack: The saga rolled back.
            Stuck: The saga is `STUCK` or `BLOCKED`.
            Failed: The saga closed and needs an operator.
            Conflict: As for `start`.
            InvalidValue: As for `start`.
            UsageError: As for `start`.
        """
        return await (await self.start(saga, *args, **kwargs)).result()

    def get_handle[R](self, saga: Saga[..., R], id: str, /) -> Handle[R]:
        """Return the handle of a saga that has started, such as a child saga.

        Args:
            saga: The saga's definition.
            id: The saga id.

        Returns:
            The handle of the saga.

        Raises:
            NotFound: No saga has started with `id`. On Temporal, the handle's methods raise this.
            Conflict: In process, `id` is in use by a different saga.
        """
        runtime = self._loop.workflows.get(id)
        if runtime is None:
            raise NotFound(
                f"no saga has id={id!r}; to let a parent start its child, await harness.advance(0)"
            )
        check_same_saga(saga, id, runtime.saga_name)
        return ProcessHandle(saga, runtime)

    async def advance(self, duration: Duration, /) -> None:
        """Move the clock forward, and run all saga work that becomes due.

        Args:
            duration: A `timedelta` or a number of seconds. With 0, the call only waits for the
                running steps to finish.

        Raises:
            InvalidValue: `duration` is not a duration from zero to 100 years.
            UsageError: The sagas were started on another event loop, or the server of a
                `TemporalHarness` cannot skip time and `duration` exceeds one minute.
        """
        await self._advance_clock(validate_duration_argument(duration, "advance: duration"))

    async def aclose(self) -> None:
        """Discard the open sagas without compensating them, and close the resources.

        A second call has no effect.

        Warns:
            UserWarning: A name or a function passed to `mock`, `fail` or `hang` matches no step or
                compensation of the started sagas.
        """
        if self._is_closed:
            return
        self._is_closed = True
        try:
            await self._stop_sagas()
        finally:
            await self._resources.close()
        for target in self._mock_registry.get_unmatched_targets():
            name = target.name if isinstance(target, Saga) else getattr(target, "__name__", target)
            warnings.warn(
                f"target {name!r} of mock(), fail() or hang() matches no step or compensation of "
                "the started sagas; pass the step, the function decorated with "
                "@a_step.compensation, or a saga that is called with run_child",
                stacklevel=2,
            )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @cached_property
    def _loop(self) -> SagaLoop:
        loop = SagaLoop(is_virtual=True)
        loop.resolve_saga = self._mock_registry.resolve_saga
        return loop

    async def _start_saga[R](
        self, saga: Saga[..., R], saga_id: str, serialized_args: Sequence[Json]
    ) -> Handle[R]:
        if child := self._loop.workflows.get(saga_id):
            handle = self.get_handle(saga, saga_id)
            check_same_input(saga, saga_id, serialized_args, child.args)
            return handle
        return self._create_saga(saga, saga_id, serialized_args)

    def _create_saga[R](
        self, saga: Saga[..., R], saga_id: str, serialized_args: Sequence[Json]
    ) -> Handle[R]:
        runtime = ProcessRuntime(
            self._loop, saga, saga_id, serialized_args, self._resources.values, self._run_attempt
        )
        return ProcessHandle(saga, runtime)

    async def _run_attempt(
        self, runtime: ProcessRuntime, request: Request, middleware: AttemptMiddleware | None = None
    ) -> Outcome:
        """Run one attempt of `request` with the registered mocks and failures applied."""
        action, timeout = (
            request.definition,
            min(request.policy.timeout, request.policy.remaining_seconds),
        )
        assert action

        async def block_until_timeout() -> None:
            await self._loop.sleep_virtual(timeout)
            raise TimeoutError(f"attempt {current().attempt} timed out after {timeout:g} s")

        implementation = None
        if isinstance(action, Step) and action.origin is StepOrigin.ACTIVITY:
            implementation = wrap_in_activity_context(action)
        wrapper = self._mock_registry.wrap_action(
            action,
            implementation=implementation,
            simulate_hang=block_until_timeout,
            middleware=middleware,
        )
        return await runtime.run_attempt(request, wrapper)

    async def _advance_clock(self, duration_seconds: float) -> None:
        await self._loop.advance_clock(duration_seconds)

    async def _stop_sagas(self) -> None:
        if self._started_sagas:
            await self._loop.evict_sagas()
