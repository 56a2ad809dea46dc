"""The workflow sandbox, which is enabled by default and needs no configuration."""

import asyncio
import functools
import gc
import os
import random
import subprocess
import sys
import time as aliased_time
import uuid
from datetime import datetime
from os import getenv
from random import randint

import pytest

from sagas import Status, saga
from tests.support.backends import wait_for_report
from tests.temporal import single_file_app

EXPECTED_OUTPUT = "2027-01-04\nTrue datetime.date(2027, 1, 3)\n"


async def test_single_file_app_runs_when_imported(address, queue, capsys):
    await single_file_app.main(address, queue)
    assert capsys.readouterr().out == EXPECTED_OUTPUT


async def test_single_file_app_runs_as_script(address, queue):
    command = [sys.executable, "-W", "error", single_file_app.__file__, address, queue]
    process = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert process.stdout == EXPECTED_OUTPUT, process.stderr


def get_timestamp():
    return datetime.now()


def wrap_function(fn):
    @functools.wraps(fn)
    async def call_wrapped(*args):
        return await fn(*args)

    return call_wrapped


RESTRICTED_CALLS = [
    "now",
    "indirect_now",
    "time",
    "random",
    "randint",
    "uuid",
    "open",
    "getenv",
    "environ",
]


async def test_nondeterministic_call_blocks_saga_without_compensating(temporal, ledger):
    step_a = ledger.define_step("A")

    @saga
    @wrap_function
    async def make_restricted_call(call_name: str) -> None:
        await step_a()
        {
            "now": lambda: datetime.now(),
            "indirect_now": get_timestamp,
            "time": lambda: aliased_time.time(),
            "random": lambda: random.random(),
            "randint": lambda: randint(1, 6),
            "uuid": lambda: uuid.uuid4(),
            "open": lambda: open(__file__),  # noqa: PTH123, SIM115
            "getenv": lambda: getenv("HOME"),
            "environ": lambda: os.environ["HOME"],
        }[call_name]()

    temporal.replay_on_exit = False
    for handle in [
        await temporal.start_saga(make_restricted_call, call_name) for call_name in RESTRICTED_CALLS
    ]:
        report = await wait_for_report(
            handle, lambda report: report.status.needs_person or report.cause
        )
        assert (report.status, "Cannot access" in report.cause) == (Status.BLOCKED, True)
        await temporal.client.get_workflow_handle(handle.id).terminate()
    assert ledger.applied_entries == ["A"] * len(RESTRICTED_CALLS)


@pytest.mark.parametrize("max_cached_workflows", [0, 1000])
async def test_cache_eviction_does_not_fail_saga(temporal, ledger, max_cached_workflows):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def place_order() -> None:
        try:
            await asyncio.gather(step_a(), asyncio.sleep(0.01))
        finally:
            await step_b()

    await temporal.start_worker(place_order, max_cached_workflows=max_cached_workflows)
    await temporal.run_saga(place_order)
    assert ledger.log == [">A", "A", ">B", "B"]


async def test_garbage_collecting_saga_after_worker_shutdown_runs_no_step(temporal, ledger):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def place_order() -> None:
        try:
            await step_a()
            await asyncio.sleep(3600)
        finally:
            await step_b()

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.steps and report.steps[0].finished_at)
    await temporal.stop_worker()
    gc.collect()
    assert ledger.log == [">A", "A"]
