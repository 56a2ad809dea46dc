"""An oracle for equality that is independent of the library's comparison."""

from collections import deque
from dataclasses import fields, is_dataclass

from pydantic import BaseModel


def describe_value(value):
    """Return text that has the class and value of each part of `value`, and its set fields."""
    if isinstance(value, BaseModel):
        parts = [f"{name}={describe_value(item)}" for name, item in value]
        parts.append(repr(sorted(value.model_fields_set)))
    elif is_dataclass(value):
        parts = [describe_value(getattr(value, field.name)) for field in fields(value)]
    elif isinstance(value, dict):
        parts = sorted(map(describe_value, value.items()))
    elif isinstance(value, set | frozenset):
        parts = sorted(map(describe_value, value))
    elif isinstance(value, list | tuple | deque):
        parts = list(map(describe_value, value))
    else:
        parts = [ascii(str(value))]
    return f"{type(value).__name__}({', '.join(parts)})"
