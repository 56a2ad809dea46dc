"""Collects the definitions that a worker serves from sagas, steps and modules."""

from collections.abc import Iterable
from types import MethodType, ModuleType
from typing import Any

from sagas.definitions.errors import DefinitionError
from sagas.definitions.module_globals import get_globals
from sagas.definitions.references import (
    bind_method_steps,
    find_references,
    find_resources,
    is_application_code,
)
from sagas.definitions.resource import Resource
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_options import DEFAULT_TASK_QUEUE
from sagas.definitions.signal import Message
from sagas.definitions.step import ActivityDefinition, Step, StepOrigin
from sagas.definitions.step_decorator import MethodStep
from sagas.definitions.wrappers import unwrap_function

type Servable = SagaDefinition[..., Any] | Step[..., Any] | Resource[Any] | ModuleType

_DEFINITION_TYPES = (SagaDefinition, Step, Resource)


class Registry:
    """Sagas, steps and resources by name. `problems` lists their definition errors."""

    def __init__(self, items: Iterable[Servable]) -> None:
        self.sagas: dict[str, SagaDefinition[..., Any]] = {}
        self.steps: dict[str, Step[..., Any]] = {}
        self.resources: list[Resource[Any]] = []
        self.problems: list[str] = []
        self._explicit_steps: list[Step[..., Any]] = []
        self._name_owners: dict[tuple[str, str], tuple[object, Any]] = {}
        self._method_steps: list[Step[..., Any]] = []
        for item in items:
            self._add_item(item)
        self._check_children()
        # A nested saga on another task queue may have inline compensations, which run here.
        self._unserved_steps = {
            step.name: step.original
            for saga in self.sagas.values()
            for step in saga.references
            if isinstance(step, Step) and not isinstance(step, MethodStep)
            if step.name not in self.steps and step.origin is not StepOrigin.REMOTE
        }
        self.steps |= self._unserved_steps
        self.problems += [
            f"step {step.name} is a method, and no instance has it; create the instance at module "
            f"level, or pass its step to the Worker: an_instance.{step.fn.__name__}"
            for step in self._method_steps
            if step.name not in self.steps
        ]

    def get_task_queues(self) -> list[str]:
        """Return the task queues of the sagas and steps passed, or defined in a module passed.

        A step that a saga only imports is excluded: its task queue may be another service's.
        """
        saga_queues = [saga.settings.task_queue for saga in self.sagas.values()]
        default_queue = None if saga_queues else DEFAULT_TASK_QUEUE
        step_queues = [
            step.settings.task_queue or default_queue
            for step in self._explicit_steps
            if step.origin not in (StepOrigin.REMOTE, StepOrigin.WORKFLOW)
        ]
        return list(dict.fromkeys(filter(None, saga_queues + step_queues))) or [DEFAULT_TASK_QUEUE]

    def get_activities(self, task_queue: str) -> list[ActivityDefinition]:
        """Return the steps and compensations that run on `task_queue`."""
        activities: list[ActivityDefinition] = []
        for name, step in self.steps.items():
            if name in self._unserved_steps:
                continue
            is_on_queue = step.settings.task_queue in (None, task_queue)
            if is_on_queue and step.origin in (StepOrigin.MANAGED, StepOrigin.ACTIVITY):
                activities.append(step)
            compensation = step.compensation_definition
            is_remote = step.origin in (StepOrigin.REMOTE, StepOrigin.WORKFLOW)
            if compensation and not compensation.is_inline and (is_on_queue or is_remote):
                activities.append(compensation)
        return activities

    def _add_item(self, item: object) -> None:
        item = resolve_step(item)
        if isinstance(item, SagaDefinition) and item.is_stub:
            self.problems.append(
                f"saga {item.name} has a task_queue and an empty body, so it is a stub for another "
                "service's saga; do not pass it to the worker"
            )
        elif isinstance(item, SagaDefinition):
            self._add_saga(item)
        elif isinstance(item, Step):
            self._explicit_steps.append(item)
            self._add_step(item)
        elif isinstance(item, Resource):
            self.resources += [*find_resources(item.fn), item]
        elif isinstance(item, ModuleType):
            self._add_module(item)
        else:
            self.problems.append(
                f"{item!r} is not a saga, a step, a resource or a module; "
                "decorate it with @saga or @step, or import it and pass the module"
            )

    def _add_module(self, module: ModuleType) -> None:
        values = list(map(resolve_step, get_globals(vars(module))))
        members = [value for value in values if isinstance(value, _DEFINITION_TYPES)]
        for value in values:
            if is_application_code(type(value), module.__name__):
                members += [step for step in bind_method_steps(value) if isinstance(step, Step)]
        if not members:
            self.problems.append(
                f"module {module.__name__} has no saga and no step; "
                "pass the module that defines them"
            )
        has_saga = any(isinstance(member, SagaDefinition) for member in members)
        for member in members:
            if isinstance(member, Step) and has_saga and member.fn.__module__ != module.__name__:
                self._add_step(member)
            elif not (isinstance(member, SagaDefinition) and member.is_stub):
                self._add_item(member)

    def _add_saga(self, saga: SagaDefinition[..., Any]) -> None:
        if not self._register_name("saga", saga.name, saga.fn, saga.fn):
            return
        self.sagas[saga.name] = saga
        self.problems += saga.signature.find_problems(has_external_callers=True)
        dead_letter = saga.settings.dead_letter
        if dead_letter and len(dead_letter.signature.parameters) != 1:
            self.problems.append(
                f"saga {saga.name}: dead_letter={dead_letter.name} must take one argument, "
                "the Report"
            )
        for reference in saga.find_served_references():
            if isinstance(reference, Step):
                self._add_step(reference)
            elif isinstance(reference, Message):
                try:
                    self.problems += reference.find_problems()
                except DefinitionError as error:
                    self.problems += error.problems
            elif isinstance(reference, SagaDefinition):
                self._add_steps(get_globals(reference.fn.__globals__))

    def _check_children(self) -> None:
        for saga in self.sagas.values():
            for child in saga.find_children():
                if self._register_name("saga", child.name, child.fn, child.fn):
                    self.problems += child.signature.find_problems()

    def _add_steps(self, values: Iterable[object]) -> None:
        for value in map(resolve_step, values):
            if isinstance(value, Step):
                self._add_step(value)

    def _add_step(self, step: Step[..., Any]) -> None:
        step = step.original
        if isinstance(step, MethodStep):
            self._method_steps.append(step)
            return
        # Stubs of different services may share a name, and so may wrappers of one activity.
        is_remote = step.origin is StepOrigin.REMOTE
        namespace = f"step on {step.settings.task_queue}" if is_remote else "step"
        owner = step.fn if step.is_external else step
        if not self._register_name(namespace, step.name, step.fn, owner):
            return
        self.steps[f"{step.name} {namespace}" if is_remote else step.name] = step
        self.problems += step.signature.find_problems()
        if confirmation := step.confirmation_definition:
            self._add_step(confirmation)
        compensation = step.compensation_definition
        if compensation and compensation.is_inline:
            self._add_steps(find_references(compensation.fn))
        elif compensation:
            self._register_name("step", compensation.name, compensation.fn, compensation)

    def _register_name(self, namespace: str, name: str, fn: Any, owner: object) -> bool:
        """Register `name` for `owner`. Return False if it is already registered."""
        if (namespace, name) not in self._name_owners:
            self._name_owners[namespace, name] = owner, fn
            return True
        first_owner, first_fn = self._name_owners[namespace, name]
        is_same_method = isinstance(fn, MethodType) and fn.__code__ is first_fn.__code__
        if first_owner is not owner and is_same_method:
            self.problems.append(
                f"{fn.__qualname__} is a {namespace} of two instances, but a worker serves the "
                f"name {name!r} once; use one instance, and pass what differs as an argument"
            )
        elif first_owner is not owner:
            self.problems.append(
                f"the {namespace} name {name!r} is used by both {_format_location(first_fn)} and "
                f'{_format_location(fn)}; give one of them name="..."'
            )
        return False


def resolve_step(item: object) -> object:
    """Return the step under the decorators of a function or a bound method, or else `item`."""
    inner = unwrap_function(item.__func__ if isinstance(item, MethodType) else item)
    if isinstance(item, MethodType) and isinstance(inner, MethodStep):
        return inner.__get__(item.__self__)
    return inner if isinstance(inner, Step) else item


def _format_location(fn: Any) -> str:
    return f"{fn.__module__}.{fn.__qualname__} (line {fn.__code__.co_firstlineno})"
