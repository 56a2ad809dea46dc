"""Adapts an existing activity to the parameters of a compensation."""

import inspect
from collections.abc import Awaitable, Callable
from inspect import Parameter
from typing import Any

from sagas.definitions.errors import InvalidValue
from sagas.definitions.serialization import Signature, ValueType


def build_activity_compensation(
    step_signature: Signature, target: Callable[..., Awaitable[Any]], target_signature: Signature
) -> Callable[..., Awaitable[None]]:
    """Return an inline compensation that calls the external step `target`.

    Parameters are never matched by position: two strings may be an order id and a charge id, and a
    compensation that got the wrong one would succeed without an effect.

    Raises:
        ValueError: A required parameter of `target` has no source.
    """
    sources: dict[str, str | None] = {}
    for parameter, value_type in zip(
        target_signature.parameters, target_signature.parameter_types, strict=True
    ):
        if source := _find_argument(step_signature, parameter.name, value_type.annotation):
            sources[parameter.name] = source
        elif parameter.default is not Parameter.empty and parameter.name != "result":
            continue
        elif None not in sources.values() and _accepts_result(
            step_signature, parameter.name, value_type
        ):
            sources[parameter.name] = None
        else:
            names = ", ".join(parameter.name for parameter in step_signature.parameters)
            raise ValueError(
                f"its parameter {parameter.name} is neither one of the step's ({names}) nor its "
                "result, whose type must allow None for an unknown outcome; call the activity "
                "from an undo_with function"
            )
    step_parameters = inspect.Signature(step_signature.parameters)
    target_defaults = {
        parameter.name: parameter.default for parameter in target_signature.parameters
    }

    async def call_activity(result: object, /, *args: object, **kwargs: object) -> None:
        arguments = step_parameters.bind(*args, **kwargs).arguments
        values = {name: arguments[source] if source else result for name, source in sources.items()}
        await target(*(target_defaults | values).values())

    # Workers and the analyzer find `target` through this attribute.
    vars(call_activity)["__wrapped__"] = target
    return call_activity


def _find_argument(step_signature: Signature, name: str, annotation: object) -> str | None:
    """Return the step's parameter of that name, or its only value of that application class."""
    annotations = {
        parameter.name: value_type.annotation
        for parameter, value_type in zip(
            step_signature.parameters, step_signature.parameter_types, strict=True
        )
    }
    if name in annotations:
        return name
    is_model = isinstance(annotation, type) and any(
        hasattr(annotation, marker)
        for marker in ("__dataclass_fields__", "__pydantic_fields__", "DESCRIPTOR")
    )
    matches = [other for other in annotations if annotations[other] == annotation]
    is_unique = len(matches) == 1 and step_signature.result_type.annotation != annotation
    return matches[0] if is_model and is_unique else None


def _accepts_result(step_signature: Signature, name: str, value_type: ValueType) -> bool:
    try:
        value_type.serialize(None)
    except InvalidValue:
        return False
    annotation = step_signature.result_type.annotation
    is_typed = annotation not in (Any, None, type(None))
    return name == "result" or (is_typed and value_type.annotation == annotation | None)
