"""Steps and their compensations."""

import copy
import inspect
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from types import FunctionType
from typing import Any, Concatenate, Protocol, Self, Unpack, overload

from sagas.definitions.activity_compensation import build_activity_compensation
from sagas.definitions.context import StepContext, get_saga_body, is_in_workflow, running_step
from sagas.definitions.errors import DefinitionError, UsageError
from sagas.definitions.external_values import ExternalSignature
from sagas.definitions.follow_up_signatures import (
    CompensationDecorator,
    ConfirmationDecorator,
    ConfirmationSignature,
    find_parameter_mismatches,
)
from sagas.definitions.invocation import invoke_function
from sagas.definitions.references import find_resources
from sagas.definitions.resource import Resource, active_resources, open_resources
from sagas.definitions.retry import Retry
from sagas.definitions.serialization import NULL, Json, Signature, get_parameters
from sagas.definitions.step_options import (
    STEP_VALIDATORS,
    CallOptions,
    CompensationOptions,
    StepOptions,
    StepSettings,
    find_option_conflicts,
)
from sagas.definitions.validation import validate_options
from sagas.definitions.wrappers import unwrap_function

type AsyncFunction[**P, R] = Callable[P, Coroutine[Any, Any, R]]
type ActivityDefinition = Step[..., Any] | Compensation


class StepOrigin(Enum):
    """How a step is implemented. All but `MANAGED` and `SAGA` are external Temporal code."""

    MANAGED = auto()
    """A function that this library wraps in an activity."""
    ACTIVITY = auto()
    """An `@activity.defn` function."""
    METHOD = auto()
    """An `@activity.defn` method, registered by the application's worker."""
    REMOTE = auto()
    """A stub for an activity of another service."""
    WORKFLOW = auto()
    """A `@workflow.run` method, which runs as a child workflow."""
    SAGA = auto()
    """A child saga."""


class StepCaller(Protocol):
    """The engine's interface for calling a step."""

    async def call_step(
        self, step: Step[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any: ...


@dataclass(frozen=True, eq=False)
class Compensation:
    """The compensation of `step`. If `is_inline`, `fn` is workflow code that calls steps."""

    name: str
    fn: Callable[..., Any]
    settings: StepSettings
    step: Step[..., Any]
    is_inline: bool = False

    @cached_property
    def resources(self) -> list[Resource[Any]]:
        return find_resources(self.fn)


def deserialize_activity_arguments(
    definition: ActivityDefinition, data: Sequence[Json]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return `(args, kwargs)` for `definition.fn`.

    A compensation takes the step's result, or `None` if it is unknown, then the step's arguments.
    """
    if isinstance(definition, Step):
        return definition.signature.deserialize_arguments(data)
    signature = definition.step.signature
    args, kwargs = signature.deserialize_arguments(data[1:])
    result = None if data[0] == NULL else signature.result_type.deserialize(data[0])
    return [result, *args], kwargs


class Step[**P, R]:
    """A step of a saga. Create one with `@step`, `method_step` or `@remote_step`.

    Args:
        fn: The decorated function.
        name: The activity type.
        settings: The validated options.
        origin: How the step is implemented.

    Attributes:
        fn: The undecorated function.
        name: The activity type.
    """

    is_unbound_method = False

    def __init__(
        self, fn: Callable[..., Any], name: str, settings: StepSettings, origin: StepOrigin
    ) -> None:
        self.fn = fn
        self.name = name
        self.settings = settings
        self.origin = origin
        self.is_external = origin not in (StepOrigin.MANAGED, StepOrigin.SAGA)
        self.is_workflow = origin in (StepOrigin.WORKFLOW, StepOrigin.SAGA)
        self.signature: Signature = (ExternalSignature if self.is_external else Signature)(
            name,
            fn,
            is_external=self.is_external,
            is_method=origin in (StepOrigin.METHOD, StepOrigin.WORKFLOW) or self.is_unbound_method,
        )
        # `options()` returns copies, which refer to the decorated step through this attribute.
        self.original = self
        self.call_retries: tuple[Retry, ...] = ()
        self._compensation: Compensation | None = None
        self._confirmation: Step[..., None] | None = None
        self.is_confirmation = False
        self._unbound: Any = None  # The `MethodStep`, if this is that step on one instance.
        # A decorator above `@step` sees an async function, and `functools.wraps` copies these.
        inspect.markcoroutinefunction(self)
        for attribute in ("__doc__", "__module__", "__name__", "__qualname__"):
            setattr(self, attribute, getattr(fn, attribute, None))
        vars(self).update({name: getattr(self, name) for name in _STEP_METHOD_NAMES})

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(list(get_parameters(self.fn).values()))

    def __copy__(self) -> Self:
        variant = object.__new__(type(self))
        vars(variant).update(vars(self))
        for name in _STEP_METHOD_NAMES:
            vars(variant).pop(name, None)
        return variant

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the step. Outside a saga, call its function once, with new idempotency keys.

        Args:
            *args: The function's positional arguments.
            **kwargs: The function's keyword arguments.

        Returns:
            The function's result.

        Raises:
            Rejected: The step raised `Rejected`.
            StepFailed: The step failed in any other way, or an argument or a limit prevented it
                from starting.
            UsageError: The step has no compensation and is called before the pivot, or is called
                from workflow code outside a saga.
        """
        body: StepCaller | None = get_saga_body()
        result: R = await (
            body.call_step(self, args, kwargs) if body else self._run_standalone(args, kwargs)
        )
        return result

    def options(self, **options: Unpack[CallOptions]) -> Self:
        """Return a copy of the step with other options, typically for one call.

        Args:
            **options: Any option of `step` except `name` and `rejects`.

        Returns:
            The copy, which has the same name and compensation.

        Raises:
            DefinitionError: An option is unknown or invalid, or conflicts with the step's options.
        """
        label = f"step {self.name}"
        validated = validate_options(label, options, CallOptions, STEP_VALIDATORS)
        if conflicts := find_option_conflicts(
            validated,
            self.settings,
            is_managed=self.origin is StepOrigin.MANAGED,
            is_workflow=self.origin is StepOrigin.WORKFLOW,
        ):
            body = get_saga_body()
            if body is None or body.uses_rule("option-conflicts"):
                raise DefinitionError(f"{label}: {conflict}" for conflict in conflicts)
        variant = copy.copy(self)
        if "retry" in validated:
            variant.call_retries = (validated.pop("retry"), *self.call_retries)
        variant.settings = replace(self.settings, **validated)
        return variant

    @overload
    def compensation[**Q, T](
        self, fn: Step[Q, T], /, **options: Unpack[CompensationOptions]
    ) -> Step[Q, T]: ...
    @overload
    def compensation[T](
        self, fn: Callable[Concatenate[R | None, P], T], /
    ) -> Callable[Concatenate[R | None, P], T]: ...
    @overload
    def compensation(
        self, /, **options: Unpack[CompensationOptions]
    ) -> CompensationDecorator[P, R]: ...
    def compensation(self, fn: Any = None, /, **options: Any) -> Any:
        """Declare the step's compensation. Use as a decorator, with or without options.

        Args:
            fn: An async or synchronous function. It takes the step's result, or `None` if the
                outcome is unknown, then the step's arguments. Or an existing activity, or a step
                for one, whose parameters have the names of the step's.
            **options: `name`, `timeout`, `heartbeat_timeout` and `retry`, as for `step`.

        Returns:
            `fn` unchanged, or a decorator if `fn` is omitted.

        Raises:
            DefinitionError: The step already has a compensation, the parameters of `fn` do not
                match, or an option is invalid.
        """
        if fn is None:
            return lambda fn: self._set_compensation(fn, options, is_inline=False)
        return self._set_compensation(fn, options, is_inline=False)

    def undo_with[T](
        self, fn: Callable[Concatenate[R | None, P], Awaitable[T]], /
    ) -> Callable[Concatenate[R | None, P], Awaitable[T]]:
        """Declare an inline compensation: workflow code that compensates by calling steps.

        Args:
            fn: An async function with the parameters of a compensation.

        Returns:
            `fn` unchanged.

        Raises:
            DefinitionError: The step already has a compensation, or `fn` is not such a function.
        """
        self._set_compensation(fn, {}, is_inline=True)
        return fn

    @overload
    def confirmation[T](
        self, fn: Callable[Concatenate[R, P], T], /
    ) -> Callable[Concatenate[R, P], T]: ...
    @overload
    def confirmation(
        self, /, **options: Unpack[CompensationOptions]
    ) -> ConfirmationDecorator[P, R]: ...
    def confirmation(self, fn: Any = None, /, **options: Any) -> Any:
        """Declare the step's confirmation. Use as a decorator, with or without options.

        It runs under `roll_forward` when the saga passes its pivot or its body returns, for each
        call that succeeded and was not compensated. It has its own idempotency key.

        Args:
            fn: An async or synchronous function. It takes the step's result, then the step's
                arguments.
            **options: `name`, `timeout`, `heartbeat_timeout` and `retry`, as for `step`.

        Returns:
            `fn` unchanged, or a decorator if `fn` is omitted.

        Raises:
            DefinitionError: The step is read-only or already has a confirmation, the parameters of
                `fn` do not match, or an option is invalid.
        """
        if fn is None:
            return lambda fn: self._set_confirmation(fn, options)
        return self._set_confirmation(fn, options)

    @property
    def confirmation_definition(self) -> Step[..., None] | None:
        """The declared confirmation, if any, as the step that runs it."""
        original = self.original
        if original._unbound and original._confirmation is None:
            original._confirmation = original._unbound.bind_confirmation(original)
        return original._confirmation

    @property
    def compensation_definition(self) -> Compensation | None:
        """The declared compensation, if any."""
        original = self.original
        if original._compensation is None and original._unbound:
            original._compensation = original._unbound.bind_compensation(original)
        return original._compensation

    @cached_property
    def resources(self) -> list[Resource[Any]]:
        """The resources that the step's function refers to."""
        return find_resources(self.fn)

    @property
    def _is_on_class(self) -> bool:
        return self.is_unbound_method or self._unbound is not None

    def __repr__(self) -> str:
        return f"<step {self.name}>"

    def _set_confirmation(self, fn: Any, options: dict[str, Any]) -> Any:
        if get_activity_name(fn) or isinstance(unwrap_function(fn), Step):
            problems = ["it is a step or an activity; decorate a plain function that does its work"]
        else:
            problems = find_function_problems(fn) or find_parameter_mismatches(
                self.signature, fn, is_method_step=self._is_on_class
            )
        if existing := self.confirmation_definition:
            problems.append(f"the step already has the confirmation {existing.name}; remove one")
        if self.settings.read_only:
            problems.append("a read-only step has nothing to confirm; remove read_only=True")
        label = f"confirmation of {self.name}"
        validated = validate_options(label, options, CompensationOptions, STEP_VALIDATORS, problems)
        name, owner = validated.pop("name", fn.__name__), self._unbound or self.original
        owner._confirmation = build_confirmation(owner, fn, name, StepSettings(**validated))
        return fn

    def _set_compensation(self, fn: Any, options: dict[str, Any], *, is_inline: bool) -> Any:
        label = f"compensation of {self.name}"
        if get_activity_name(fn) or (isinstance(fn, Step) and fn.is_external):
            self._set_activity_compensation(label, fn, options)
            return fn
        if isinstance(inner := unwrap_function(fn), Step):
            raise DefinitionError([f"{label}: {inner.name} is a step; call it from an undo_with"])
        problems = find_function_problems(fn) or find_parameter_mismatches(
            self.signature, fn, is_method_step=self._is_on_class
        )
        self._store_compensation(label, fn, options, problems, is_inline=is_inline)
        return fn

    def _set_activity_compensation(self, label: str, fn: Any, options: dict[str, Any]) -> None:
        validated = validate_options(label, options, CompensationOptions, STEP_VALIDATORS)
        name = validated.pop("name", None)
        task_queue = None if self.origin is StepOrigin.REMOTE else self.settings.task_queue
        target = (
            fn
            if isinstance(fn, Step)
            else define_step(fn, {"task_queue": task_queue}, StepOrigin.ACTIVITY)
        )
        target = target.options(**validated)
        try:
            function = build_activity_compensation(self.signature, target, target.signature)
        except ValueError as error:
            raise DefinitionError([f"{label}: {target.name}: {error}"]) from None
        self._store_compensation(label, function, {"name": name or target.name}, [], is_inline=True)

    def _store_compensation(
        self, label: str, fn: Any, options: dict[str, Any], problems: list[str], *, is_inline: bool
    ) -> None:
        if existing := self.compensation_definition:
            problems.append(f"the step already has the compensation {existing.name}; remove one")
        if is_inline and not inspect.iscoroutinefunction(fn):
            problems.append("undo_with requires an `async def`")
        validated = validate_options(label, options, CompensationOptions, STEP_VALIDATORS, problems)
        name = validated.pop("name", fn.__name__)
        settings = StepSettings(**validated)
        owner = self._unbound or self.original
        owner._compensation = Compensation(name, fn, settings, self, is_inline)

    async def _run_standalone(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        if is_in_workflow():
            raise UsageError(
                f"step {self.name} was called from workflow code outside a saga, where it cannot "
                "be compensated; call it inside `async with transaction():`"
            )
        require_implementation(self)
        new_context = StepContext(str(uuid.uuid4()), str(uuid.uuid4()), "", 1, self.name)
        context = running_step.get() or new_context
        # Each call in a test's `step_context()` is a separate attempt.
        with running_step.set(replace(context) if context.undoing is None else context):
            async with open_resources(self.resources, active_resources.get()):
                return await invoke_function(self.fn, args, kwargs)


_STEP_METHOD_NAMES = [
    name
    for name, member in vars(Step).items()
    if isinstance(member, FunctionType) and not name.startswith("_")
]


def build_confirmation(
    step: Step[..., Any], fn: Callable[..., Any], name: str, settings: StepSettings
) -> Step[..., None]:
    """Return the step that runs `fn` to confirm a call of `step`."""
    settings = replace(
        settings,
        heartbeat_timeout=settings.heartbeat_timeout or step.settings.heartbeat_timeout,
        task_queue=get_own_task_queue(step),
        local=False,  # A regular activity records the pivot before the confirmation runs.
    )
    confirmation: Step[..., None] = Step(fn, name, settings, StepOrigin.MANAGED)
    confirmation.signature = ConfirmationSignature(name, fn, step.signature)
    confirmation.call_retries = (settings.retry,) if settings.retry else ()
    confirmation.is_confirmation = True
    return confirmation


def get_own_task_queue(step: Step[..., Any]) -> str | None:
    """Return the task queue of the step's compensation and confirmation, if it declares one."""
    # A remote step's task queue belongs to another service, which does not have them.
    is_remote = step.origin in (StepOrigin.REMOTE, StepOrigin.WORKFLOW)
    return None if is_remote else step.settings.task_queue


def define_step(
    fn: Any, options: dict[str, Any], origin: StepOrigin, step_class: type[Step[..., Any]] = Step
) -> Step[..., Any]:
    """Validate `fn` and `options` and return the step, or raise `DefinitionError`."""
    name = get_activity_name(fn) or get_workflow_name(fn) or getattr(fn, "__name__", repr(fn))
    problems = find_function_problems(fn)
    if origin is StepOrigin.MANAGED and options.get("rejects"):
        problems.append("rejects= applies only to external activities; raise Rejected instead")
    problems += find_option_conflicts(
        options,
        StepSettings(),
        is_managed=origin is StepOrigin.MANAGED,
        is_workflow=origin is StepOrigin.WORKFLOW,
    )
    is_named = get_activity_name(fn) or get_workflow_name(fn)
    if is_named and options.get("name", name) not in (name, None):
        problems.append(
            f"the activity or workflow is already named {name!r}; remove name={options['name']!r}"
        )
    if origin is StepOrigin.ACTIVITY and next(iter(get_parameters(fn)), None) == "self":
        problems.append(f"it is a method; use method_step({fn.__qualname__})")
    validated = validate_options(f"step {name}", options, StepOptions, STEP_VALIDATORS, problems)
    return step_class(fn, validated.pop("name", name), StepSettings(**validated), origin)


def require_implementation(step: Step[..., Any]) -> None:
    """Raise `UsageError` if `step.fn` is a stub or an unbound method, which cannot be called."""
    if step.origin in (StepOrigin.METHOD, StepOrigin.REMOTE, StepOrigin.WORKFLOW):
        code_type = "a workflow" if step.is_workflow else "an activity"
        raise UsageError(
            f"step {step.name} refers to {code_type} that only its own worker can run; "
            f"in a test, mock it: harness.mock({step.fn.__name__}, ...)"
        )


def get_activity_name(fn: object) -> str | None:
    """Return the name that `@activity.defn` gave to `fn`. The SDK has no public accessor."""
    return getattr(getattr(fn, "__temporal_activity_definition", None), "name", None)


def get_workflow_name(fn: object) -> str | None:
    """Return the workflow type whose `@workflow.run` method is `fn`, if there is one."""
    return getattr(getattr(fn, "__temporal_workflow_definition", None), "name", None)


def find_function_problems(fn: object) -> list[str]:
    """Return the reasons why `fn` cannot be a step, a compensation or a saga body."""
    if isinstance(inner := unwrap_function(fn), Step):
        return [f"{inner.name} is already a step; use its .options(...)"]
    if isinstance(fn, classmethod):
        return ["it is a classmethod; use a function, a staticmethod or an instance method"]
    if not inspect.isroutine(fn):
        return [f"{fn!r} is not a function; pass options by keyword, as in (name=...)"]
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        return ["it is a generator; return a value instead of yielding"]
    return []
