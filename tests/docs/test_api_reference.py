"""Every public name is in the API reference, and every public callable is fully documented."""

import inspect
import pkgutil
import re
import textwrap
from annotationlib import Format
from typing import get_overloads

import pytest

import sagas.barrier
import sagas.testing
from tests.docs.pages import ROOT

PUBLIC_NAMES = [
    *(
        f"{module.__name__}.{name}"
        for module in (sagas, sagas.barrier, sagas.testing)
        for name in module.__all__
    ),
    "sagas.telemetry.logs.configure_logging",
    "sagas.telemetry.logs.saga_filter",
]
FIXTURE_NAMES = ["sagas.pytest_plugin.harness", "sagas.pytest_plugin.temporal_harness"]
NO_RESULT_ANNOTATIONS = {"None", "Never", "NoReturn"}


def is_library_function(member):
    """Return True if `member` is written in `sagas`, and not inherited or generated."""
    if not inspect.isfunction(member):
        return False
    return inspect.unwrap(member).__code__.co_filename.startswith(sagas.__path__[0])


def discover_callables():
    """Yield a pytest parameter for each public function, class, method and property."""
    seen_members = set()
    for public_name in PUBLIC_NAMES:
        value = pkgutil.resolve_name(public_name)
        yield pytest.param(value, id=public_name)
        for name, member in inspect.getmembers_static(value) if inspect.isclass(value) else ():
            if isinstance(member, classmethod | staticmethod):
                member = member.__func__
            function = member.fget if isinstance(member, property) else member
            is_public = not name.startswith("_") or name == "__call__"
            if is_public and is_library_function(function) and member not in seen_members:
                seen_members.add(member)
                yield pytest.param(member, id=f"{public_name}.{name}")


def read_section(docstring, heading):
    """Return the dedented body of the Google-style section `heading`, or "" if it is absent."""
    match = re.search(rf"^{heading}:\n((?:[ ]+.*\n|\n)*)", f"{docstring}\n", re.MULTILINE)
    return textwrap.dedent(match[1]).strip() if match else ""


def find_docstring_problems(value):
    """Return what the docstring of `value`, a function, class or property, fails to document.

    A constructor may be documented on its class. A generated constructor needs no `Args:`,
    because its parameters are the documented attributes.
    """
    # `inspect.getdoc` would give a class the docstring of its base class.
    docstring = inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else None
    docstring = inspect.getdoc(value) if docstring is None else docstring
    if not docstring:
        return ["no docstring"]
    function = value
    if inspect.isclass(value):
        function = vars(value).get("__init__")
        if not is_library_function(function):
            return []
        docstring += f"\n\n{inspect.cleandoc(function.__doc__ or '')}"
    elif isinstance(value, property):
        return []

    signatures = [
        inspect.signature(variant, annotation_format=Format.STRING)
        for variant in (function, *get_overloads(function))
    ]
    arguments = read_section(docstring, "Args")
    documented_names = re.findall(r"^\*{0,2}(\w+)(?: \(.*\))?:\s+\S", arguments, re.MULTILINE)
    problems = [
        f"Args: lacks {name}"
        for name in signatures[0].parameters
        if name not in ("self", "cls", *documented_names)
    ]
    has_result = any(
        signature.return_annotation not in NO_RESULT_ANNOTATIONS for signature in signatures
    )
    if has_result and not (read_section(docstring, "Returns") or read_section(docstring, "Yields")):
        problems.append("no Returns: or Yields:")
    return problems


def test_api_reference_lists_exactly_the_public_names():
    page = (ROOT / "docs/reference/api.md").read_text()
    listed_names = re.findall(r"^::: (\S+)$", page, re.MULTILINE)
    assert sorted(listed_names) == sorted(PUBLIC_NAMES + FIXTURE_NAMES)


@pytest.mark.parametrize("value", list(discover_callables()))
def test_public_callable_documents_parameters_and_result(value):
    assert find_docstring_problems(value) == []


def test_docstring_check_reports_each_omission():
    def format_order(order_id: str, *items: str, width: int, **options: object) -> str:
        """Format an order.

        Args:
            order_id: The id. This description continues on a line that starts with
                width: which is not an entry.
            *items: The items.

        Raises:
            options: Not in the Args section.
        """

    assert find_docstring_problems(format_order) == [
        "Args: lacks width",
        "Args: lacks options",
        "no Returns: or Yields:",
    ]
    assert find_docstring_problems(lambda: None) == ["no docstring"]
