"""Measure client calls and CLI commands against the simplest Temporal call for the same data."""

import asyncio
import compileall
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from temporalio.client import Client

import sagas
from benchmarks.implementations import hand_written, library
from benchmarks.implementations.library import run_job
from benchmarks.implementations.library_worker import resume_signal, run_single_step
from benchmarks.tables import format_number, print_table
from benchmarks.timing import measure_duration, measure_min_duration, run_concurrently
from benchmarks.workloads import Job
from sagas import Rejected, Stuck, saga, step
from sagas.client.dev_server import start_dev_server

SAGAS_EXECUTABLE = str(Path(sys.executable).with_name("sagas"))
REPORT_JOBS = {
    "5 steps": Job(),
    "1,000 steps": Job(step_count=1_000),
    "20 steps of 100 KB": Job(step_count=20, payload="x" * 100_000),
}
REPLAY_JOBS = [(200, Job()), (1, Job(step_count=1_000))]
"""The number of sagas, and their job."""
BARE_SCRIPT_LABEL = "A script on the SDK"
REPAIR_SAGA_COUNT = 200
LIST_SAGA_COUNT = 10_000
HEADERS = ["Operation", "Time (ms)", "Baseline", "Baseline time (ms)", "Time ratio"]

type Row = list[str]

should_fail_compensation = True


@step
async def reserve_item() -> None: ...


@reserve_item.compensation
async def release_item(result: None) -> None:
    if should_fail_compensation:
        raise Rejected("simulated outage")


@saga
async def reserve_then_fail(should_wait: bool) -> None:
    await reserve_item()
    if should_wait:
        await resume_signal.wait()
    raise Rejected("rollback requested")


async def run_command(*argv: str) -> None:
    await asyncio.to_thread(subprocess.run, argv, check=True, capture_output=True)


async def count_items(items: AsyncIterable[object]) -> int:
    return len([item async for item in items])


def format_row(label: str, seconds: float, baseline_label: str, baseline_seconds: float) -> Row:
    return [
        label,
        format_number(seconds * 1e3),
        baseline_label,
        format_number(baseline_seconds * 1e3),
        f"{seconds / baseline_seconds:.2f}x",
    ]


async def compare_commands(
    label: str, argv: list[str], baseline_label: str, baseline_argv: list[str]
) -> Row:
    """Time the commands `argv` and `baseline_argv`, and return their table row."""
    seconds = await measure_min_duration(lambda: run_command(*argv))
    baseline_seconds = await measure_min_duration(lambda: run_command(*baseline_argv))
    return format_row(label, seconds, baseline_label, baseline_seconds)


async def benchmark_operations() -> None:
    """Print the time of imports, reports, replays, listings and bulk repairs, with baselines."""
    rows = await _measure_startup()
    async with await start_dev_server() as server:
        address = server.client.service_client.config.target_host
        client = await sagas.connect(address)
        async with sagas.Worker(client, run_job, reserve_then_fail, run_single_step):
            for label, job in REPORT_JOBS.items():
                rows += await _measure_report(client, address, label, job)
            for saga_count, job in REPLAY_JOBS:
                rows.append(await _measure_replay(client, address, saga_count, job))
            await _create_sagas_to_repair(client)
            rollback_seconds = await _measure_bulk_rollback(client)
            rows += await _measure_listing(client, address)
            rows += await _measure_bulk_repairs(address, rollback_seconds)
    print_table("Calls and commands", HEADERS, rows)


async def _measure_startup() -> list[Row]:
    # Installing a wheel compiles the bytecode, so compilation is excluded from the timings.
    compileall.compile_dir(Path(sagas.__file__).parent, quiet=1)
    python = [sys.executable, "-c"]
    import_sdk = [*python, "import temporalio.client, temporalio.worker, pydantic"]
    import_decorators = [*python, "from sagas import saga, step"]
    import_worker = [*python, "from sagas import Worker, connect"]
    comparisons = [
        (
            "`sagas --help`",
            [SAGAS_EXECUTABLE, "--help"],
            "`import typer`",
            [*python, "import typer"],
        ),
        ("Import `saga`, `step`", import_decorators, "Import the SDK", import_sdk),
        ("Import `Worker`, `connect`", import_worker, "Import the SDK", import_sdk),
        (
            "`sagas check`",
            [SAGAS_EXECUTABLE, "check", "workers.orders"],
            "Import the module",
            [*python, "import workers.orders"],
        ),
    ]
    return [await compare_commands(*comparison) for comparison in comparisons]


async def _measure_report(client: Client, address: str, label: str, job: Job) -> list[Row]:
    """Time `report()` and `sagas show` for a completed saga that ran `job`."""
    saga_id = str(uuid.uuid4())
    await run_job.run(client, saga_id, job)
    seconds = await measure_min_duration(run_job.handle(client, saga_id).report)
    baseline_seconds = await measure_min_duration(client.get_workflow_handle(saga_id).fetch_history)
    return [
        format_row(f"`report()`, {label}", seconds, "`fetch_history()`", baseline_seconds),
        await compare_commands(
            f"`sagas show`, {label}",
            [SAGAS_EXECUTABLE, "show", saga_id, "--address", address],
            BARE_SCRIPT_LABEL,
            _build_bare_command("show", address, saga_id),
        ),
    ]


async def _measure_replay(client: Client, address: str, saga_count: int, job: Job) -> Row:
    """Time `sagas replay` on the saved histories of `saga_count` sagas that ran `job`."""
    with TemporaryDirectory() as library_directory, TemporaryDirectory() as baseline_directory:
        for module, directory in (library, library_directory), (hand_written, baseline_directory):
            async with module.start_worker(address, "regular") as run_saga:
                saga_ids = [str(uuid.uuid4()) for _ in range(saga_count)]
                await run_concurrently(saga_ids, partial(run_saga, job=job))
            for saga_id in saga_ids:
                history = await client.get_workflow_handle(saga_id).fetch_history()
                Path(directory, f"{saga_id}.json").write_text(history.to_json())
        return await compare_commands(
            f"`sagas replay`, {saga_count:,} of {job.step_count:,} steps",
            [SAGAS_EXECUTABLE, "replay", library.__name__, "--histories", library_directory],
            "The SDK's `Replayer`, hand-written",
            _build_bare_command("replay", baseline_directory),
        )


async def _create_sagas_to_repair(client: Client) -> None:
    """Create `REPAIR_SAGA_COUNT` stuck sagas and as many terminated ones."""
    global should_fail_compensation

    async def create_stuck_saga(saga_id: str) -> None:
        with suppress(Stuck):
            await reserve_then_fail.run(client, saga_id, False)

    async def create_terminated_saga(saga_id: str) -> None:
        handle = await reserve_then_fail.start(client, saga_id, True)
        while not (await handle.report()).waiting_for:
            await asyncio.sleep(0.1)
        await client.get_workflow_handle(saga_id).terminate()

    await run_concurrently(_generate_saga_ids("stuck"), create_stuck_saga)
    await run_concurrently(_generate_saga_ids("terminated"), create_terminated_saga)
    should_fail_compensation = False


async def _measure_bulk_rollback(client: Client) -> float:
    """Return the seconds to run and roll back `REPAIR_SAGA_COUNT` sagas that need no repair."""

    async def run_and_roll_back(saga_id: str) -> None:
        with suppress(sagas.RolledBack):
            await reserve_then_fail.run(client, saga_id, False)

    return await measure_duration(
        run_concurrently(_generate_saga_ids("baseline"), run_and_roll_back)
    )


async def _measure_listing(client: Client, address: str) -> list[Row]:
    """Complete `LIST_SAGA_COUNT` sagas, then time `find()` and `sagas list`."""
    await run_concurrently(
        map(str, range(LIST_SAGA_COUNT)),
        lambda saga_id: run_single_step.run(client, saga_id, False),
    )
    seconds = await measure_min_duration(lambda: count_items(sagas.find(client)))
    baseline_seconds = await measure_min_duration(lambda: count_items(client.list_workflows()))
    needs_operator_query = "SagaStatus = 'STUCK' OR ExecutionStatus = 'Terminated'"
    return [
        format_row(
            f"`find()`, {LIST_SAGA_COUNT:,} sagas", seconds, "`list_workflows()`", baseline_seconds
        ),
        await compare_commands(
            f"`sagas list --limit 50`, of {LIST_SAGA_COUNT:,}",
            [SAGAS_EXECUTABLE, "list", "--status=completed", "--limit=50", "--address", address],
            BARE_SCRIPT_LABEL,
            _build_bare_command("list_workflows", address, "ExecutionStatus = 'Completed'", "50"),
        ),
        await compare_commands(
            f"`sagas list --needs-person`, {2 * REPAIR_SAGA_COUNT} of {LIST_SAGA_COUNT:,}",
            [SAGAS_EXECUTABLE, "list", "--needs-person", "--address", address],
            BARE_SCRIPT_LABEL,
            _build_bare_command("list_workflows", address, needs_operator_query, "0"),
        ),
    ]


async def _measure_bulk_repairs(address: str, baseline_seconds: float) -> list[Row]:
    """Time `sagas retry` and `sagas recover`. Each runs once, because it changes the sagas."""
    rows, baseline_label = [], f"Run and roll back {REPAIR_SAGA_COUNT}"
    for command, filter_options in (("retry", ["--status", "stuck"]), ("recover", ["--all"])):
        seconds = await measure_duration(
            run_command(SAGAS_EXECUTABLE, command, *filter_options, "--address", address)
        )
        label = f"`sagas {command}`, {REPAIR_SAGA_COUNT} sagas"
        rows.append(format_row(label, seconds, baseline_label, baseline_seconds))
    return rows


def _generate_saga_ids(prefix: str) -> list[str]:
    return [f"{prefix}-{index}" for index in range(REPAIR_SAGA_COUNT)]


def _build_bare_command(script_name: str, *args: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.bare_sdk.{script_name}", *args]


async def benchmark_explore() -> None:
    """Print the time of `explore` on the order example: the first run, and the best of three."""
    from tests.examples.order_scenario import explore_order

    start_time = time.perf_counter()
    exploration = await explore_order()
    cold_seconds = time.perf_counter() - start_time
    warm_seconds = await measure_min_duration(explore_order)
    row = [
        str(exploration.schedules),
        format_number(cold_seconds * 1e3),
        format_number(warm_seconds * 1e3),
    ]
    headers = ["Schedules", "Cold run (ms)", "Warm run (ms)"]
    print_table("`explore` on the order example", headers, [row])
