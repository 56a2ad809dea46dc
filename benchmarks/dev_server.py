"""Compare `sagas dev` with an untuned `temporal server start-dev` plus a `sagas worker`."""

import asyncio
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from temporalio.client import Client

import sagas
from benchmarks.driver import measure_sagas
from benchmarks.implementations import library
from benchmarks.tables import format_median_and_range, print_table
from benchmarks.workloads import Job
from sagas.client.dev_server import find_free_port, start_dev_server

BASELINE = "Untuned"
SAGAS_PER_ROUND = 15


@contextmanager
def run_cli_process(command: str, *options: str) -> Iterator[None]:
    """Run `sagas <command>` on the benchmark saga's module until the context exits."""
    argv = [sys.executable, "-m", "sagas.cli", command, library.__name__, *options]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


async def connect_with_retry(address: str) -> Client:
    """Connect to `address`, retrying for up to 30 seconds while the server starts."""
    async with asyncio.timeout(30):
        while True:
            try:
                return await sagas.connect(address)
            except sagas.Unreachable:
                await asyncio.sleep(0.2)


async def run_saga(client: Client, saga_id: str, job: Job) -> bool:
    """Run `job` as a saga, and return whether its result is the expected step count."""
    return await library.run_job.run(client, saga_id, job) == job.step_count


async def compare_dev_servers(round_count: int) -> None:
    """Print the latency of a five-step saga on each server, over `round_count` rounds."""
    async with await start_dev_server(tuned=False) as server:
        untuned_address, dev_port = (
            server.client.service_client.config.target_host,
            find_free_port(),
        )
        port_options = ["--port", str(dev_port), "--ui-port", str(find_free_port())]
        with (
            tempfile.TemporaryDirectory() as directory,
            run_cli_process("worker", "--address", untuned_address),
            run_cli_process("dev", *port_options, "--db", f"{directory}/temporal.db"),
        ):
            clients = {
                BASELINE: await sagas.connect(untuned_address),
                "`sagas dev`": await connect_with_retry(f"127.0.0.1:{dev_port}"),
            }
            latencies_ms: dict[str, list[float]] = {label: [] for label in clients}
            for _ in range(round_count):
                for label, client in clients.items():
                    measurement = await measure_sagas(
                        partial(run_saga, client), Job(), SAGAS_PER_ROUND, concurrency=1
                    )
                    latencies_ms[label].append(median(measurement.latencies) * 1e3)
    baseline_ms = median(latencies_ms[BASELINE])
    rows = [
        [label, format_median_and_range(samples), f"{baseline_ms / median(samples):.1f}x"]
        for label, samples in latencies_ms.items()
    ]
    print_table("The development server", ["Server", "Latency (ms)", "Latency speedup"], rows)
