"""`sagas show` and `sagas list` spend most of their time on imports, so they import little."""

import re

import pytest

from sagas.runtimes.temporal.history.search_attributes import ensure_search_attributes
from tests.support.backends import wait_until

SLOW_MODULES = {
    "grpc",
    "opentelemetry",
    "rich",
    "sagas.analysis",
    "sagas.cli.commands.repair",
    "sagas.client.handle",
    "sagas.definitions.saga",
    "sagas.definitions.step",
    "sagas.engine.execution",
    "sagas.engine.lifecycle",
    "sagas.runtimes.temporal.workflow",
    "sagas.worker",
    "temporalio.worker",
}


@pytest.mark.parametrize("command", ["show", "list"])
async def test_reading_command_imports_neither_worker_nor_engine(idle_shop, command):
    await ensure_search_attributes(idle_shop.client)
    order = await idle_shop.start_order()
    arguments = [order.id] if command == "show" else ["--status", "pending", "--limit", "5"]
    # `idle_shop(...)` would fork a process that has already imported the worker.
    process = idle_shop.start_process(command, *arguments, PYTHONVERBOSE="1")
    await wait_until(lambda: process.poll() is not None)

    assert process.returncode == 0, process.output[-2_000:]
    imported = set(re.findall(r"^import '([\w.]+)'", process.output, re.MULTILINE))
    assert "sagas.runtimes.temporal.history.reader" in imported
    assert not imported & SLOW_MODULES
