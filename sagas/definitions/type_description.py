"""Describes a type annotation for an operator who does not have the application's code."""

import dataclasses
import re
from annotationlib import type_repr
from typing import Any, get_args, is_typeddict

from pydantic import BaseModel

_MAX_LENGTH = 400
_QUALIFIER = re.compile(r"('[^']*')|(?:[A-Za-z_]\w*\.|<locals>\.)+")


def describe_type(annotation: Any) -> str:
    """Return the name of `annotation`, followed by the fields of the classes that it refers to.

    An example is `list[Parcel]; Parcel = {id: str, grams?: int}`, where `?` marks a default.
    """
    parts, remaining = [_format_name(annotation)], [annotation]
    visited: list[Any] = []
    while remaining and sum(map(len, parts)) <= _MAX_LENGTH:
        if (current := remaining.pop(0)) in visited:
            continue
        visited.append(current)
        fields = _get_fields(current)
        remaining += [*get_args(current), *fields.values()]
        if fields:
            members = ", ".join(f"{name}: {_format_name(cls)}" for name, cls in fields.items())
            parts.append(f"{_format_name(current)} = {{{members}}}")
    text = "; ".join(parts[1:] if _get_fields(annotation) and len(parts) > 1 else parts)
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}…"


def _format_name(annotation: Any) -> str:
    if annotation is type(None):
        return "None"
    text = annotation if isinstance(annotation, str) else type_repr(annotation)
    return _QUALIFIER.sub(lambda match: match[1] or "", text)


def _get_fields(cls: Any) -> dict[str, Any]:
    """Return the annotation of each field of `cls`. An optional field's name ends with `?`."""
    if not isinstance(cls, type):
        return {}
    if issubclass(cls, BaseModel):
        return {
            name + "?" * (not field.is_required()): field.annotation
            for name, field in cls.model_fields.items()
        }
    if dataclasses.is_dataclass(cls):
        return {
            field.name + "?" * (field.default is not field.default_factory): field.type
            for field in dataclasses.fields(cls)
        }
    if is_typeddict(cls):
        optional_keys = getattr(cls, "__optional_keys__", ())
        return {
            name + "?" * (name in optional_keys): annotation
            for name, annotation in cls.__annotations__.items()
        }
    return {}
