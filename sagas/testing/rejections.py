"""Inference of the rejections that a step can raise, so that `explore` covers each `except`."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sagas.definitions.errors import InvalidValue, Rejected
from sagas.definitions.references import find_references
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step

type RejectionsByStep = Mapping[Step[..., Any], Sequence[Rejected] | Rejected]

_PLACEHOLDER_MESSAGE = "rejected by explore"


class RejectionFinder:
    """Finds the `Rejected` instances to inject at each step, and caches the code analysis."""

    def __init__(self, explicit_rejections: RejectionsByStep) -> None:
        self._explicit_rejections: dict[Step[..., Any], list[Rejected]] = {}
        for step, value in explicit_rejections.items():
            errors = list(value) if isinstance(value, Sequence) else [value]
            if not (
                isinstance(step, Step) and all(isinstance(error, Rejected) for error in errors)
            ):
                raise InvalidValue(
                    f"explore: rejections has the entry {step!r}: {value!r}, but must map a step "
                    "to instances of Rejected, as in {capture: [CardDeclined('no funds')]}"
                )
            self._explicit_rejections[step.original] = errors
        self._classes_by_function: dict[object, list[type[Rejected]]] = {}
        self._instances_by_class: dict[type[Rejected], Rejected] = {}

    def find_rejections(
        self, step: Step[..., Any], saga: SagaDefinition[..., Any]
    ) -> list[Rejected]:
        """Return the rejections to inject when `saga` calls `step`.

        Explicit rejections take precedence. Otherwise there is one instance of each class that
        `step` references, and of each class that `saga` references and none of its steps does.
        """
        if step.original in self._explicit_rejections:
            return self._explicit_rejections[step.original]
        step_classes = [
            *self._find_step_classes(step),
            *step.settings.raises,
            *step.settings.rejects.values(),
        ]
        classes = dict.fromkeys([*step_classes, *self._find_saga_only_classes(saga)] or [Rejected])
        if step.is_external:
            # For an external step, an error that `rejects=` does not map is an unknown outcome.
            classes = dict.fromkeys(step.settings.rejects.values())
        for rejection_class in classes.keys() - self._instances_by_class.keys():
            self._instances_by_class[rejection_class] = _build_rejection(rejection_class)
        return [self._instances_by_class[rejection_class] for rejection_class in classes]

    def _find_step_classes(self, step: Step[..., Any]) -> list[type[Rejected]]:
        if step.fn not in self._classes_by_function:
            self._classes_by_function[step.fn] = _filter_rejection_classes(find_references(step.fn))
        return self._classes_by_function[step.fn]

    def _find_saga_only_classes(self, saga: SagaDefinition[..., Any]) -> list[type[Rejected]]:
        if saga.fn not in self._classes_by_function:
            steps = [reference for reference in saga.references if isinstance(reference, Step)]
            step_classes = {cls for step in steps for cls in self._find_step_classes(step)}
            self._classes_by_function[saga.fn] = [
                cls for cls in _filter_rejection_classes(saga.references) if cls not in step_classes
            ]
        return self._classes_by_function[saga.fn]


def _filter_rejection_classes(references: Iterable[object]) -> list[type[Rejected]]:
    """Return the subclasses of `Rejected` in `references`, excluding `Rejected` itself."""
    return [
        cls
        for cls in references
        if isinstance(cls, type) and issubclass(cls, Rejected) and cls is not Rejected
    ]


def _build_rejection(rejection_class: type[Rejected]) -> Rejected:
    """Instantiate `rejection_class` with a placeholder for each required parameter."""
    if not inspect.isfunction(rejection_class.__init__):
        return rejection_class(_PLACEHOLDER_MESSAGE)
    with suppress(Exception):
        parameters = inspect.signature(rejection_class, eval_str=True).parameters.values()
        placeholders = {
            parameter.name: _build_placeholder(parameter.annotation)
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.default is parameter.empty
        }
        return rejection_class(**placeholders)
    return rejection_class.__new__(rejection_class, _PLACEHOLDER_MESSAGE)


def _build_placeholder(annotation: Any) -> object:
    """Return a message for `str` or no annotation, else `annotation()`, or `None` if that fails."""
    if annotation in (str, inspect.Parameter.empty):
        return _PLACEHOLDER_MESSAGE
    with suppress(Exception):
        return annotation()
    return None
