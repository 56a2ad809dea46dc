"""Pytest plugin that provides the harness fixtures and runs unmarked async saga tests.

Pytest loads this module in every project, so it imports the library only inside the fixtures.
"""

import functools
import inspect
import sys
from collections.abc import Generator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sagas.testing import Harness

_HARNESS_FIXTURE_NAMES = ("harness", "temporal_harness")
_HARNESSES_KEY = pytest.StashKey[list["Harness"]]()


@pytest.fixture
def harness(request: pytest.FixtureRequest) -> Harness:
    """Provide a `Harness`, which runs sagas in process on a virtual clock.

    Args:
        request: The pytest request of the test that uses the fixture.

    Returns:
        A new `Harness`, which is closed when the async test function ends.
    """
    from sagas.testing import Harness

    return _register_harness(request, Harness())


@pytest.fixture
def temporal_harness(request: pytest.FixtureRequest) -> Harness:
    """Provide a `TemporalHarness`, which runs sagas on a Temporal dev server of its own.

    Args:
        request: The pytest request of the test that uses the fixture.

    Returns:
        A new `TemporalHarness`, which is closed when the async test function ends.
    """
    from sagas.testing.temporal_harness import TemporalHarness

    return _register_harness(request, TemporalHarness())


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Add the `asyncio` marker, which pytest-asyncio's strict mode requires, to saga tests."""
    collected = yield
    if collector.config.pluginmanager.has_plugin("asyncio"):
        for item in collected if isinstance(collected, list) else [collected]:
            if _is_saga_test_without_runner(item):
                item.add_marker(pytest.mark.asyncio)
    return collected


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Close the harnesses of `item` on the event loop that runs the test.

    An async saga test that no other plugin runs is run with `asyncio.run`.
    """
    needs_runner = _is_saga_test_without_runner(item)
    harnesses = item.stash.get(_HARNESSES_KEY, [])
    if not (
        isinstance(item, pytest.Function) and (needs_runner or (harnesses and _is_async_test(item)))
    ):
        return (yield)
    import asyncio

    test_function = item.obj

    @functools.wraps(test_function)
    async def run_test_and_close_harnesses(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return await test_function(*args, **kwargs)
        finally:
            while harnesses:
                await harnesses.pop().aclose()

    if needs_runner:
        item.obj = lambda **kwargs: asyncio.run(run_test_and_close_harnesses(**kwargs))
    else:
        item.obj = run_test_and_close_harnesses
    try:
        return (yield)
    finally:
        item.obj = test_function


def _register_harness(request: pytest.FixtureRequest, new_harness: Harness) -> Harness:
    """Store `new_harness` on the test item, so that `pytest_runtest_call` closes it."""
    request.node.stash.setdefault(_HARNESSES_KEY, []).append(new_harness)
    return new_harness


def _is_async_test(item: pytest.Function) -> bool:
    return inspect.iscoroutinefunction(item.obj)


def _is_saga_test_without_runner(item: object) -> bool:
    """Return whether `item` is an async test that uses `sagas` and selects no async runner."""
    if not (isinstance(item, pytest.Function) and _is_async_test(item)):
        return False
    if "anyio_backend" in item.fixturenames or any(
        item.get_closest_marker(name) for name in ("asyncio", "anyio", "trio")
    ):
        return False
    if isinstance(item.parent, pytest.Class) and hasattr(item.parent.obj, "setUp"):
        return False  # unittest has its own runner for async test methods.
    return any(name in item.fixturenames for name in _HARNESS_FIXTURE_NAMES) or (
        "sagas" in sys.modules and _has_sagas_global(item.module)
    )


@functools.cache
def _has_sagas_global(module: ModuleType) -> bool:
    """Return whether a global of `module`, or the type of one, is defined in `sagas`."""
    return any(
        _get_defining_module_name(value).partition(".")[0] == "sagas"
        for value in vars(module).values()
    )


def _get_defining_module_name(value: object) -> str:
    if type(value) is ModuleType:
        return value.__name__
    is_class_or_function = issubclass(type(value), type) or type(value) is FunctionType
    return str((value if is_class_or_function else type(value)).__module__)
