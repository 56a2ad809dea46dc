"""The `step` decorator, for functions and for methods."""

from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import cached_property
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack, overload
from weakref import WeakValueDictionary

from sagas.definitions.errors import UsageError
from sagas.definitions.step import (
    AsyncFunction,
    Compensation,
    Step,
    StepOrigin,
    build_confirmation,
    define_step,
    get_activity_name,
    get_workflow_name,
)
from sagas.definitions.step_options import StepOptions
from sagas.definitions.wrappers import is_method


class MethodStep[**P, R](Step[P, R]):
    """`@step` on a method. Each instance of the class has its own `Step`, which a worker serves."""

    is_unbound_method = True

    # These decorate methods, which take `self` before the result.
    compensation: Callable[..., Any]
    confirmation: Callable[..., Any]
    undo_with: Callable[..., Any]

    def __get__(self, instance: object, owner: type | None = None) -> Step[P, R]:
        if instance is None:
            return self
        # A bound step keeps its instance alive, so the id is not reused while the entry exists.
        if (bound := self._bound_steps.get(id(instance))) is None:
            bound = Step(MethodType(self.fn, instance), self.name, self.settings, self.origin)
            bound.signature, bound.call_retries = self.signature, self.call_retries
            bound._unbound = self
            self._bound_steps[id(instance)] = bound
        return bound

    # Type checkers cannot tell a method from `AWorkflow.run`, whose step takes no instance.
    if not TYPE_CHECKING:

        async def __call__(self, /, *args: Any, **kwargs: Any) -> R:
            """Run the step of the instance that is the first argument, as a decorator does."""
            class_name = self.fn.__qualname__.split(".")[-2]
            if not (args and any(cls.__name__ == class_name for cls in type(args[0]).__mro__)):
                raise UsageError(f"{self.name} is a method; call it on an instance of {class_name}")
            return await self.__get__(args[0])(*args[1:], **kwargs)

    def __copy__(self) -> Self:
        variant = super().__copy__()
        vars(variant).pop("_bound_steps", None)
        return variant

    def bind_compensation(self, bound: Step[..., Any]) -> Compensation | None:
        """Return the compensation of `bound`, which is this step on one instance."""
        if (compensation := self.compensation_definition) is None:
            return None
        return replace(compensation, fn=_bind_function(compensation.fn, bound), step=bound)

    def bind_confirmation(self, bound: Step[..., Any]) -> Step[..., None] | None:
        """Return the confirmation of `bound`, which is this step on one instance."""
        if (confirmation := self.confirmation_definition) is None:
            return None
        fn = _bind_function(confirmation.fn, bound)
        return build_confirmation(bound, fn, confirmation.name, confirmation.settings)

    @cached_property
    def _bound_steps(self) -> WeakValueDictionary[int, Step[P, R]]:
        return WeakValueDictionary()


def _bind_function(fn: Callable[..., Any], bound: Step[..., Any]) -> Callable[..., Any]:
    return MethodType(fn, getattr(bound.fn, "__self__", None)) if is_method(fn) else fn


class _Method[**P, R](Protocol):
    """A function whose first parameter is named `self`."""

    def __call__(_, /, self: Any, *args: P.args, **kwargs: P.kwargs) -> R: ...


class StepDecorator(Protocol):
    """The decorator that `step(**options)` and `remote_step(...)` return."""

    @overload
    def __call__[**P, R](self, fn: _Method[P, Coroutine[Any, Any, R]], /) -> MethodStep[P, R]: ...
    @overload
    def __call__[**P, R](self, fn: _Method[P, R], /) -> MethodStep[P, R]: ...
    @overload
    def __call__[**P, R](self, fn: AsyncFunction[P, R], /) -> Step[P, R]: ...
    @overload
    def __call__[**P, R](self, fn: Callable[P, R], /) -> Step[P, R]: ...


@overload
def step[**P, R](
    fn: _Method[P, Coroutine[Any, Any, R]], /, **options: Unpack[StepOptions]
) -> MethodStep[P, R]: ...
@overload
def step[**P, R](fn: _Method[P, R], /, **options: Unpack[StepOptions]) -> MethodStep[P, R]: ...
@overload
def step[**P, R](fn: AsyncFunction[P, R], /, **options: Unpack[StepOptions]) -> Step[P, R]: ...
@overload
def step[**P, R](fn: Callable[P, R], /, **options: Unpack[StepOptions]) -> Step[P, R]: ...
@overload
def step(**options: Unpack[StepOptions]) -> StepDecorator: ...
def step(fn: Any = None, /, **options: Any) -> Any:
    """Declare a step. Use as a decorator, with or without options.

    Args:
        fn: An async function, a synchronous function, which runs in a thread, an
            `@activity.defn` function, or a workflow's `run` method, as `AWorkflow.run`.
        **options: `name` (the activity type), `timeout` (per attempt), `heartbeat_timeout`,
            `retry`, `read_only`, `task_queue`, `on_doubt`, `settle`, `local`, `raises` and, for an
            activity or a workflow, `rejects`.

    Returns:
        The `Step`, or a decorator if `fn` is omitted.

    Raises:
        DefinitionError: `fn` is not a function, or an option is unknown or invalid.
    """
    if fn is None:
        return lambda fn: step(fn, **options)
    if get_workflow_name(fn):
        return define_step(fn, options, StepOrigin.WORKFLOW)
    if get_activity_name(fn):
        return define_step(fn, options, StepOrigin.ACTIVITY)
    return define_step(fn, options, StepOrigin.MANAGED, MethodStep if is_method(fn) else Step)
