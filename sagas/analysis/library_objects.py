"""Identifies the objects of libraries without importing them."""

import sys


def is_library_object(obj: object) -> bool:
    """Return True if `obj` belongs to the standard library, `sagas` or `temporalio`.

    Such code calls only the steps that are passed to it, and never raises `Rejected`.
    """
    package = get_package_name(obj)
    return package in sys.stdlib_module_names or package in ("sagas", "temporalio")


def has_qualified_name(obj: object, package: str, qualified_name: str) -> bool:
    """Identify `obj` by `package` and `qualified_name`, which avoids importing the SDK."""
    return get_package_name(obj) == package and getattr(obj, "__qualname__", "") == qualified_name


def get_package_name(obj: object) -> str:
    owner = getattr(obj, "__objclass__", obj)
    return str(getattr(owner, "__module__", None) or "builtins").partition(".")[0]
