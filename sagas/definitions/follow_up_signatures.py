"""The signatures of compensations and confirmations, which derive from that of their step."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any, Concatenate, Protocol

from sagas.definitions.serialization import Json, Signature, ValueType, get_parameters
from sagas.definitions.wrappers import is_method


class ConfirmationSignature(Signature):
    """A confirmation takes its step's result, then its step's arguments, and has no result."""

    def __init__(self, name: str, fn: Callable[..., Any], step_signature: Signature) -> None:
        super().__init__(name, fn)
        self._step_signature = step_signature

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [Parameter("result", Parameter.POSITIONAL_ONLY), *self._step_signature.parameters]

    @cached_property
    def parameter_types(self) -> list[ValueType]:
        return [self._step_signature.result_type, *self._step_signature.parameter_types]

    @cached_property
    def result_type(self) -> ValueType:
        return ValueType(type(None), f"{self._name}: the result")

    def deserialize_arguments(self, data: Sequence[Json]) -> tuple[Sequence[Any], dict[str, Any]]:
        args, kwargs = self._step_signature.deserialize_arguments(data[1:])
        return [self._step_signature.result_type.deserialize(data[0]), *args], kwargs

    def find_problems(self, *, has_external_callers: bool = False) -> list[str]:
        return []  # The step's signature reports them.


class CompensationDecorator[**P, R](Protocol):
    def __call__[T](
        self, fn: Callable[Concatenate[R | None, P], T], /
    ) -> Callable[Concatenate[R | None, P], T]: ...


class ConfirmationDecorator[**P, R](Protocol):
    def __call__[T](
        self, fn: Callable[Concatenate[R, P], T], /
    ) -> Callable[Concatenate[R, P], T]: ...


def find_parameter_mismatches(
    signature: Signature, fn: Callable[..., Any], *, is_method_step: bool
) -> list[str]:
    """Return a problem unless `fn` takes the result, then the parameters of `signature`."""
    parameters = signature.parameters
    args = [None for param in parameters if param.kind <= param.POSITIONAL_OR_KEYWORD]
    kwargs = {param.name: None for param in parameters if param.kind is param.KEYWORD_ONLY}
    args += [None] * (is_method(fn) and is_method_step)
    try:
        inspect.Signature(list(get_parameters(fn).values())).bind(None, *args, **kwargs)
    except TypeError:
        expected = ", ".join(["result", *(param.name for param in parameters)])
        return [f"it must take the result, then the step's parameters: {fn.__name__}({expected})"]
    return []
