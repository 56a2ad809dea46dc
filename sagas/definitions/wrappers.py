"""Looks through decorators that use `functools.wraps`."""

import inspect
from types import FunctionType


def unwrap_function(value: object) -> object:
    """Return what the function `value` wraps, such as a step. Other values are unchanged."""
    return inspect.unwrap(value) if isinstance(value, FunctionType) else value


def is_method(fn: object) -> bool:
    """Return whether `fn` is a function that is defined in a class and takes `self`."""
    code = getattr(unwrap_function(fn), "__code__", None)
    if not (isinstance(fn, FunctionType) and code and code.co_argcount):
        return False
    owner = fn.__qualname__.rpartition(".")[0]
    return code.co_varnames[0] == "self" and bool(owner) and not owner.endswith("<locals>")
