"""Inspects the function that is passed to `once` or `undo`."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

from sagas.definitions.errors import UsageError
from sagas.definitions.serialization import get_parameters


def get_annotation(fn: Callable[..., object], name: str) -> Any:
    """Return the annotation of parameter `name` (or `"return"`), or `Any` if it is unavailable."""
    while isinstance(fn, partial):
        fn = fn.func
    try:
        return get_type_hints(fn, include_extras=True).get(name, Any)
    except NameError, TypeError:
        return Any


def get_required_parameters(fn: Callable[..., object], max_count: int) -> list[str]:
    """Return the names of the required positional parameters of `fn`.

    Raises:
        UsageError: `fn` is not callable, or has more than `max_count` such parameters.
    """
    if not callable(fn):
        raise UsageError(
            f"barrier: fn must be callable, got {type(fn).__name__}; "
            "write `lambda: work(...)` instead of `work(...)`"
        )
    names = [
        parameter.name
        for parameter in get_parameters(fn).values()
        if parameter.default is parameter.empty
        and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    if len(names) > max_count:
        raise UsageError(
            f"barrier: cannot supply the required parameter {names[max_count]} of fn; "
            "bind it with a lambda or functools.partial"
        )
    return names
