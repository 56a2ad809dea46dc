"""The mocks and injected failures of one harness, independent of the runtime."""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, Literal

from sagas.definitions.context import current
from sagas.definitions.errors import InvalidValue, UsageError
from sagas.definitions.invocation import invoke_function
from sagas.definitions.references import get_referenced_names
from sagas.definitions.registry import resolve_step
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import ActivityDefinition, Compensation, Step, require_implementation
from sagas.runtimes.process.children import require_saga_code
from sagas.testing.calls import Call
from sagas.testing.resources import ResourceManager
from sagas.testing.saga_doubles import SagaBodyStep, get_saga_double

type Target = Step[..., Any] | SagaDefinition[..., Any] | Callable[..., Any] | str
"""A step, a child saga, a compensation function, or the name of one."""
type FailureTiming = Literal["before", "after"]
"""Whether an injected failure occurs before or after the target's code runs."""
type AsyncCallback = Callable[[], Awaitable[Any]]
type AttemptMiddleware = Callable[[Call, AsyncCallback], Awaitable[Any]]
"""A wrapper for one attempt. It may run the callback any number of times, now or later."""


@dataclass(slots=True)
class _InjectedFailure:
    target: Target
    error: BaseException | None
    """The exception to raise, or `None` to block until a timeout or a cancellation."""
    remaining_count: float
    timing: FailureTiming


class MockRegistry:
    """Stores mocks and injected failures, applies them to attempts, and records each attempt.

    An action is a step or a compensation.
    """

    def __init__(self, resources: ResourceManager) -> None:
        self.calls: list[Call] = []
        self._resources = resources
        self._mocks: list[tuple[Target, Callable[..., Any]]] = []
        """Ordered from newest to oldest, so that the newest mock of a target takes precedence."""
        self._failures: list[_InjectedFailure] = []
        self._known_actions: set[ActivityDefinition] = set()
        self.sagas_by_name: dict[str, SagaDefinition[..., Any]] = {}
        """The started sagas, and the sagas that they refer to."""
        self._possible_children: set[SagaDefinition[..., Any]] = set()

    def add_mock(self, target: Target, mock: Callable[..., Any]) -> None:
        if not callable(mock):
            raise InvalidValue(
                f"mock: fn={mock!r} is not a function; use mock(a_step, lambda ...: ...)"
            )
        self._validate_target(target)
        self._mocks.insert(0, (target, mock.fn if isinstance(mock, Step) else mock))

    def add_exception(
        self, target: Target, error: object, times: int | None, timing: FailureTiming
    ) -> None:
        """Make `target` raise `error`, which must be an exception or an exception class."""
        if isinstance(error, type) and issubclass(error, BaseException):
            error = error()
        if not isinstance(error, BaseException):
            raise InvalidValue(
                f"fail: exc={error!r} is not an exception; use fail(a_step, OSError())"
            )
        self.add_failure(target, error, times, timing)

    def add_failure(
        self, target: Target, error: BaseException | None, times: int | None, timing: FailureTiming
    ) -> None:
        """Make the next `times` attempts of `target` raise `error`, or block if it is `None`."""
        if times is not None and not (type(times) is int and times >= 0):
            raise InvalidValue(
                f"times={times!r} must be a non-negative integer, or None for every attempt"
            )
        if timing not in ("before", "after"):
            raise InvalidValue(f"when={timing!r} must be 'before' or 'after'")
        self._validate_target(target)
        remaining_count = math.inf if times is None else times
        self._failures.append(_InjectedFailure(target, error, remaining_count, timing))

    def restore_target(self, target: Target | None) -> None:
        """Remove the mocks and failures of `target`, or of every target if it is `None`."""
        # A mock may be registered by name and restored by function, so compare the actions too.
        actions = [action for action in self._known_actions if target and _is_match(target, action)]

        sagas = [saga for saga in self.sagas_by_name.values() if _is_saga_match(target, saga)]

        def should_keep(registered_target: Target) -> bool:
            if any(_is_saga_match(registered_target, saga) for saga in sagas):
                return False
            return target not in (None, registered_target) and not any(
                _is_match(registered_target, action) for action in actions
            )

        self._mocks = [
            (mock_target, mock) for mock_target, mock in self._mocks if should_keep(mock_target)
        ]
        self._failures = [failure for failure in self._failures if should_keep(failure.target)]

    async def register_saga(self, saga: SagaDefinition[..., Any]) -> None:
        """Register the actions of `saga`, and open the resources that they or their mocks use."""
        self._known_actions.update(list_actions(saga))
        self.sagas_by_name |= {other.name: other.step.saga for other in _list_sagas(saga)}
        if any(
            isinstance(value, FunctionType) and "run_child" in get_referenced_names(value.__code__)
            for value in saga.references
        ):
            self._possible_children.update(other.step.saga for other in _list_sagas(saga))
        for target in self._list_targets():
            self._validate_target(target)
        for action in self.list_reachable_actions(saga):
            await self._resources.open_dependencies(self._find_mock(action) or action.fn)

    def resolve_saga[S: SagaDefinition[..., Any]](self, saga: S) -> S:
        """Return the double of `saga` if it is a stub, is mocked or has a failure left."""
        is_replaced = saga.is_stub or any(
            _is_saga_match(target, saga) for target in self._list_active_targets()
        )
        return get_saga_double(saga) if is_replaced else saga

    def is_mocked(self, action: ActivityDefinition) -> bool:
        """Return whether `action` has a mock or a failure left."""
        return any(_is_match(target, action) for target in self._list_active_targets())

    def list_reachable_actions(self, saga: SagaDefinition[..., Any]) -> list[ActivityDefinition]:
        """Return the actions of `saga`, except those of the child sagas that are mocked."""
        mocked = [other for other in _list_sagas(saga) if self.resolve_saga(other) is not other]
        excluded = {action for other in mocked for action in list_actions(other)}
        return [action for action in list_actions(saga) if action not in excluded]

    def get_unmatched_targets(self) -> list[Target]:
        """Return the saga, name and function targets that match nothing in the registered sagas."""
        if not self._known_actions:
            return []
        doubles = map(get_saga_double, self._possible_children)
        actions = self._known_actions.union(*map(list_actions, doubles))
        return [
            target
            for target in self._list_targets()
            if not isinstance(target, Step)
            and not any(_is_match(target, action) for action in actions)
        ]

    def wrap_action(
        self,
        action: ActivityDefinition,
        *,
        implementation: Callable[..., Any] | None = None,
        simulate_hang: AsyncCallback | None = None,
        middleware: AttemptMiddleware | None = None,
    ) -> Callable[..., Any]:
        """Return a function that runs and records one attempt of `action`.

        Args:
            action: The step or the compensation to run.
            implementation: A replacement for `action.fn`. A mock takes precedence over it.
            simulate_hang: The callback to await for a failure from `Harness.hang`. By default the
                attempt blocks until it is cancelled.
            middleware: A wrapper for the attempt, including its mock and its injected failure.
        """
        self._known_actions.add(action.original if isinstance(action, Step) else action)

        async def run_attempt(*args: Any, **kwargs: Any) -> Any:
            is_compensation = isinstance(action, Compensation)
            call = Call.from_context(current(), args, kwargs, is_undo=is_compensation)
            self.calls.append(call)

            def run_action() -> Awaitable[Any]:
                # The code may mutate its arguments, which must not affect `call` or a duplicate
                # delivery.
                invoke_action = partial(
                    self._invoke_action, action, implementation, *copy.deepcopy((args, kwargs))
                )
                return self._apply_failure(
                    action, call, invoke_action, simulate_hang or asyncio.Event().wait
                )

            try:
                call.result = await (middleware(call, run_action) if middleware else run_action())
            except BaseException as error:
                call.error = error
                raise
            return call.result

        return run_attempt

    async def _apply_failure(
        self,
        action: ActivityDefinition,
        call: Call,
        invoke_action: AsyncCallback,
        simulate_hang: AsyncCallback,
    ) -> Any:
        """Inject the oldest remaining failure of `action`, or only invoke it if there is none."""
        matching_failures = (
            failure
            for failure in self._failures
            if failure.remaining_count and _is_match(failure.target, action)
        )
        failure = next(matching_failures, None)
        if failure is None:
            return await invoke_action()
        failure.remaining_count -= 1
        if failure.timing == "after":
            await invoke_action()
        call.injected = True
        if failure.error is None:
            return await simulate_hang()
        raise failure.error.with_traceback(None)

    async def _invoke_action(
        self,
        action: ActivityDefinition,
        implementation: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call the mock of `action`, or else `implementation`, or else `action.fn`."""
        mock = self._find_mock(action)
        await self._resources.open_dependencies(mock or action.fn)
        if mock:
            result = mock(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result
        if isinstance(action, SagaBodyStep):
            require_saga_code(action.saga)
            raise UsageError(
                f"when='after' needs a mock of saga {action.name}; mock it, or fail its steps"
            )
        if isinstance(action, Step) and implementation is None:
            require_implementation(action)
        return await invoke_function(implementation or action.fn, args, kwargs)

    def _find_mock(self, action: ActivityDefinition) -> Callable[..., Any] | None:
        return next((mock for target, mock in self._mocks if _is_match(target, action)), None)

    def _list_targets(self) -> list[Target]:
        mock_targets = [target for target, _ in self._mocks]
        return mock_targets + [failure.target for failure in self._failures]

    def _list_active_targets(self) -> list[Target]:
        failures = [failure.target for failure in self._failures if failure.remaining_count]
        return [target for target, _ in self._mocks] + failures

    def _validate_target(self, target: Target) -> None:
        if not (isinstance(target, Step | SagaDefinition | str) or inspect.isroutine(target)):
            raise InvalidValue(
                f"target={target!r} is not a step or a compensation; pass a step, a child saga, "
                "a compensation function, or the name of one"
            )
        for action in self._known_actions:
            # An existing activity that is a compensation is also a step of the same name.
            is_inline = isinstance(action, Compensation) and action.is_inline
            if is_inline and _is_match(target, action) and resolve_step(action.fn) is action.fn:
                raise UsageError(
                    f"target {action.name} is an inline compensation (undo_with) or a saga's "
                    "compensation, which is workflow code; mock or fail the steps that it calls"
                )


def list_actions(saga: SagaDefinition[..., Any]) -> list[ActivityDefinition]:
    """Return each step that `saga` references and its compensation, then those of the sagas."""
    steps = dict.fromkeys(
        reference.original for reference in saga.references if isinstance(reference, Step)
    )
    actions = [action for step in steps for action in (step, step.compensation_definition)]
    actions += [
        other.step.compensation_definition for other in _list_sagas(saga) if not other.is_stub
    ]
    return list(dict.fromkeys(filter(None, actions)))


def _list_sagas(saga: SagaDefinition[..., Any]) -> list[SagaDefinition[..., Any]]:
    return [reference for reference in saga.references if isinstance(reference, SagaDefinition)]


def _is_saga_match(target: Target | None, saga: SagaDefinition[..., Any]) -> bool:
    """Return whether `target` identifies `saga`. A name that one of its steps has is the step's."""
    if isinstance(target, SagaDefinition):
        return target.fn is saga.fn
    return target == saga.name and all(action.name != target for action in list_actions(saga))


def _is_match(target: Target, action: ActivityDefinition) -> bool:
    """Return whether `target` identifies `action`, as a step, a saga, a name or a function."""
    if isinstance(action, SagaBodyStep):
        return _is_saga_match(target, action.saga)
    if isinstance(step := resolve_step(target), Step):
        return isinstance(action, Step) and action.original is step.original
    return target in (action.name, action.fn)
