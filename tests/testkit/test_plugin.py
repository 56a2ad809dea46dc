"""The pytest plugin, in a project with no pytest configuration."""

import subprocess
import sys

import pytest

SAGA_TEST_SOURCE = """
import asyncio
import pytest
from sagas import resource, saga, step
from sagas.testing import explore

closed_on_same_loop = []

@resource
async def database():
    loop = asyncio.get_running_loop()
    yield "rows"
    closed_on_same_loop.append(asyncio.get_running_loop() is loop)

@step(read_only=True)
async def read_database() -> str:
    return database.get()

@saga
async def place_order() -> str:
    return await read_database()

@pytest.mark.parametrize("repetition", [1, 2])
async def test_harness_fixture_runs_saga(harness, repetition):
    assert await harness.run(place_order) == "rows"

def test_resources_were_closed_on_their_own_event_loop():
    assert closed_on_same_loop == [True, True]

class TestMethods:
    async def test_explore_runs_without_fixture(self):
        assert (await explore(lambda harness: harness.start(place_order))).schedules > 1

async def test_failed_assertion_is_reported(harness):
    assert await harness.run(place_order) == "wrong"
"""


def run_pytest(project_directory, source, *options):
    """Run `source` as the only test module in `project_directory`, and return pytest's output."""
    (project_directory / "test_example.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *options]
    return subprocess.run(command, cwd=project_directory, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "options", [[], ["--asyncio-mode=auto"], ["-p", "no:asyncio"]], ids=["strict", "auto", "absent"]
)
def test_unmarked_async_tests_run_in_every_pytest_asyncio_mode(tmp_path, options):
    output = run_pytest(tmp_path, SAGA_TEST_SOURCE, *options)
    assert "1 failed, 4 passed in" in output
    assert "assert 'rows' == 'wrong'" in output


def test_harness_fixture_works_under_anyio(tmp_path):
    source = f"{SAGA_TEST_SOURCE}\npytestmark = pytest.mark.anyio\n"
    source += "@pytest.fixture\ndef anyio_backend():\n    return 'asyncio'\n"
    assert "1 failed, 4 passed" in run_pytest(tmp_path, source)


def test_plugin_ignores_unrelated_tests_and_imports_no_dependencies(tmp_path):
    source = """
import sys

def test_library_and_dependencies_are_not_imported():
    module_names = {name for name in sys.modules if name.startswith("sagas")}
    assert module_names == {"sagas", "sagas.pytest_plugin"}
    assert not {"pydantic", "temporalio"} & sys.modules.keys()

async def test_unmarked_coroutine():
    pass
"""
    output = run_pytest(tmp_path, source)
    assert "1 failed, 1 passed" in output
    assert "async def functions are not natively supported" in output
