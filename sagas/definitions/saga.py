"""The definition of a saga: its function, name and options."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, Concatenate, Protocol, Self, Unpack

from sagas.definitions.context import get_saga_body, require_saga_body
from sagas.definitions.errors import DefinitionError, UsageError
from sagas.definitions.references import (
    find_references,
    get_child_saga_names,
    get_referenced_names,
    has_empty_body,
)
from sagas.definitions.request_options import REQUEST_VALIDATORS
from sagas.definitions.resource import Resource
from sagas.definitions.saga_ids import validate_saga_id
from sagas.definitions.saga_options import (
    SAGA_VALIDATORS,
    SagaOptions,
    SagaSettings,
    StartOptions,
)
from sagas.definitions.step import Step, StepOrigin, find_function_problems
from sagas.definitions.step_options import StepSettings
from sagas.definitions.validation import validate_options


class SagaCaller(Protocol):
    """The engine's interface for calling a nested saga or a child saga."""

    async def call_child(
        self, step: SagaStep, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any: ...

    async def call_saga(
        self, saga: SagaDefinition[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any: ...

    def uses_rule(self, rule: str) -> bool: ...


class SagaStep(Step[..., Any]):
    """A saga in the role of a step. Its inline compensation is `@a_saga.compensation`.

    Attributes:
        saga: The saga, with the options of this call.
        child_id: In the copy for one call of `run_child`, the id of the child.
    """

    def __init__(self, saga: SagaDefinition[..., Any]) -> None:
        super().__init__(saga.fn, saga.name, StepSettings(), StepOrigin.SAGA)
        self.saga, self.child_id = saga, ""


class SagaDefinition[**P, R]:
    """The base class of `Saga`, without the methods that need a client or a runtime.

    Args:
        fn: The saga body.
        options: The options of `@saga`.

    Attributes:
        fn: The undecorated function.
        name: The workflow type.
    """

    def __init__(
        self, fn: Callable[P, Coroutine[Any, Any, R]], options: Mapping[str, object]
    ) -> None:
        name = getattr(fn, "__name__", repr(fn))
        problems = find_function_problems(fn)
        if not problems and not inspect.iscoroutinefunction(fn):
            problems.append("it must be an `async def`")
        self.explicit_options = validate_options(
            f"saga {name}", options, SagaOptions, SAGA_VALIDATORS, problems
        )
        self.fn = fn
        self.name: str = self.explicit_options.pop("name", name)
        self.settings = SagaSettings(**self.explicit_options)
        # The options set by `options()`, which the start request must pass to the worker.
        self.overrides: dict[str, Any] = {}
        # The `RequestOptions` set by `options()`.
        self.request_options: dict[str, Any] = {}
        self.step = SagaStep(self)
        self.signature = self.step.signature
        self._original = self
        self.__doc__ = fn.__doc__

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run as a nested saga: a savepoint on the compensation stack of the calling saga.

        Args:
            *args: The body's positional arguments.
            **kwargs: The body's keyword arguments.

        Returns:
            The body's result.

        Raises:
            UsageError: The caller is not in a saga, or this saga has one of Temporal's start
                options.
            TimeoutError: This saga's `deadline` passed.
        """
        body: SagaCaller | None = get_saga_body()
        if body is None:
            raise UsageError(
                f"saga {self.name} was called directly, outside any saga; use "
                f"{self.fn.__name__}.run(client, id, ...) or {self.fn.__name__}.run_in_process(...)"
            )
        if self.is_stub and body.uses_rule("nested-stub"):
            raise UsageError(
                f"saga {self.name} is a stub, which has no body to run as a nested saga; "
                f"use {self.fn.__name__}.run_child(id, ...)"
            )
        if self.request_options:
            raise UsageError(
                f"saga {self.name} was called as a nested saga, which has no start request; "
                f"remove {', '.join(self.request_options)} from its .options(...)"
            )
        result: R = await body.call_saga(self, args, kwargs)
        return result

    async def run_child(self, id: str, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run as a child saga: a child workflow that is one step of the calling saga.

        If the caller rolls back, it cancels the child, or compensates it if it has completed.

        Args:
            id: The child's saga id, which is an idempotency key. If another caller has started
                that id with the same input, this call waits for it and never compensates it.
            *args: The body's positional arguments.
            **kwargs: The body's keyword arguments.

        Returns:
            The body's result.

        Raises:
            Rejected: The child rolled back because of this rejection.
            StepFailed: The child rolled back for another reason, or `id` was used with different
                input, or an argument or a limit prevented the child from starting.
            InvalidValue: `id` is not a string of 1 to 210 bytes.
            UsageError: The caller is not in a saga, or this saga has a `start_delay`.
        """
        body: SagaCaller = require_saga_body("run_child()")
        validate_saga_id(id, f'{self.fn.__name__}.run_child("order-42", ...)')
        if "start_delay" in self.request_options:
            raise UsageError(
                f"child saga {self.name} cannot have a start_delay; call asyncio.sleep() before it"
            )
        step = copy.copy(self.step)
        step.saga, step.child_id = self, id
        result: R = await body.call_child(step, args, kwargs)
        return result

    def compensation[T](
        self, fn: Callable[Concatenate[R, P], Awaitable[T]], /
    ) -> Callable[Concatenate[R, P], Awaitable[T]]:
        """Declare how to compensate this saga after it has completed. Use as a decorator.

        It replaces the compensations of the saga's steps, for `Handle.compensate` and for the
        rollback of a parent, so it also works after the pivot. A nested call, `await a_saga(...)`,
        shares its caller's stack and pivot, and is compensated by its steps' compensations.

        Args:
            fn: An async function that takes the saga's result, then its arguments. It is workflow
                code, and the steps that it calls are retried until they succeed.

        Returns:
            `fn` unchanged.

        Raises:
            DefinitionError: The saga is a stub or already has a compensation, or `fn` is not such
                a function.
        """
        if self.is_stub:
            raise DefinitionError(
                [f"saga {self.name} is a stub; declare its compensation where it is implemented"]
            )
        untyped: Any = fn
        self.step.undo_with(untyped)
        return fn

    def options(self, **options: Unpack[StartOptions]) -> Self:
        """Return a copy of the saga with other options.

        Args:
            **options: Any option of `saga` except `name`, and Temporal's start options:
                `start_delay`, `priority`, `search_attributes` and `memo`.

        Returns:
            The copy, which has the same name.

        Raises:
            DefinitionError: An option is unknown or invalid.
        """
        validated = validate_options(f"saga {self.name}", options, StartOptions, SAGA_VALIDATORS)
        variant = copy.copy(self)
        variant.request_options = self.request_options | {
            name: validated.pop(name) for name in REQUEST_VALIDATORS if name in validated
        }
        variant.overrides = self.overrides | validated
        variant.explicit_options = self.explicit_options | validated
        variant.settings = SagaSettings(
            **variant.explicit_options, declared_task_queue=self._original.settings.task_queue
        )
        for cached_name in ("references", "own_references", "resources"):
            vars(variant).pop(cached_name, None)
        return variant

    @cached_property
    def references(self) -> list[object]:
        """The objects that the body refers to, through nested sagas and inline compensations."""
        if self._original is self:
            return _collect_references(self)
        # A copy is created inside each workflow run, where a traversal would be too slow.
        return _collect_references(self.settings.dead_letter, (self, *self._original.references))

    def find_served_references(self) -> list[object]:
        """Find the `references` that a worker of this saga serves.

        Returns:
            All of them, except the child sagas on other task queues and what only they refer to.
        """
        if not self._starts_children():
            return self.references
        remote_sagas = [
            value
            for value in self.references
            if isinstance(value, SagaDefinition) and value.get_child_task_queue(self.settings)
        ]
        return _collect_references(self, remote_sagas)[len(remote_sagas) :]

    @cached_property
    def is_stub(self) -> bool:
        """Whether this only declares the signature of a saga that another service implements."""
        return "task_queue" in self._original.explicit_options and has_empty_body(self.fn)

    def get_child_task_queue(self, parent: SagaSettings) -> str | None:
        """Return this saga's task queue as a child of `parent`, or `None` for the parent's.

        Args:
            parent: The settings of the parent saga.

        Returns:
            `None` if this saga declares no task queue, or the same one as its parent.
        """
        task_queue = self.explicit_options.get("task_queue")
        return None if task_queue in (parent.task_queue, parent.declared_task_queue) else task_queue

    def find_children(self) -> list[SagaDefinition[..., Any]]:
        """Find the child sagas that a worker serves together with this saga.

        Returns:
            The sagas that may run as its descendants on its own task queue.
        """
        return [
            value._original
            for value in (self.find_served_references() if self._starts_children() else ())
            # An empty body may declare a saga that another worker of this task queue implements.
            if isinstance(value, SagaDefinition) and not has_empty_body(value.fn)
        ]

    @cached_property
    def resources(self) -> list[Resource[Any]]:
        """The resources that the saga's steps and compensations refer to."""
        resources = [
            resource
            for step in self.references
            if isinstance(step, Step)
            for definition in (step, step.compensation_definition)
            if definition
            for resource in definition.resources
        ]
        return list(dict.fromkeys(resources))

    @cached_property
    def own_references(self) -> list[object]:
        """The `references`, except the child sagas and what only they refer to."""
        if self._original is not self:
            originals = (self, *self._original.own_references)
            return _collect_references(self.settings.dead_letter, originals)
        functions = [value for value in self.references if isinstance(value, FunctionType)]
        names = {name for fn in functions for name in get_child_saga_names(fn.__code__)}
        children = [
            value
            for value in self.references
            if isinstance(value, SagaDefinition)
            and value.fn.__name__ in names
            and value.fn is not self.fn
        ]
        return _collect_references(self, children)[len(children) :] if children else self.references

    def __repr__(self) -> str:
        return f"<saga {self.name}>"

    def _starts_children(self) -> bool:
        return any(
            isinstance(value, FunctionType) and "run_child" in get_referenced_names(value.__code__)
            for value in self.references
        )


def _collect_references(root: object, visited: Sequence[object] = ()) -> list[object]:
    """Return `visited`, then what is reachable from `root` without passing through them."""
    references, unvisited = {id(value): value for value in visited}, [root]
    while unvisited:
        value = unvisited.pop()
        if id(value) in references:
            continue
        references[id(value)] = value
        if isinstance(value, SagaDefinition):
            unvisited += [value.settings.dead_letter, *find_references(value.fn)]
            value = value.step
        elif isinstance(value, Step) and not value.is_unbound_method:
            unvisited += filter(None, [value.confirmation_definition])
        compensation = value.compensation_definition if isinstance(value, Step) else None
        if compensation and compensation.is_inline:
            unvisited += find_references(compensation.fn)
    return list(references.values())
