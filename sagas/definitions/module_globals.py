"""Reads the globals of a module, including the lazy imports of Python 3.15."""

import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)


def get_global(namespace: dict[str, Any], name: str, default: object = None) -> Any:
    """Return the global `name`. A lazy import is resolved and stored, as on its first use.

    One that raises `ImportError` stays unresolved, because the module may never use it.
    """
    value: Any = namespace.get(name, default)
    if type(value) is _LAZY_IMPORT_TYPE:
        with suppress(ImportError):
            value = namespace[name] = value.resolve()
    return value


def get_globals(namespace: dict[str, Any], names: Iterable[str] | None = None) -> list[Any]:
    """Return the values of those `names` that `namespace` defines, or of all its globals."""
    names = list(namespace) if names is None else names
    return [get_global(namespace, name) for name in names if name in namespace]
