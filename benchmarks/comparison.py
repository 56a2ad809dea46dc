"""Compare this library with a hand-written saga and DBOS, in alternating rounds on one server."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from statistics import median
from urllib.parse import urlsplit

import psutil
from temporalio.client import Client

from benchmarks.driver import ImplementationConfig, start_implementation
from benchmarks.postgres import start_postgres_server
from benchmarks.tables import format_median_and_range, print_table
from benchmarks.workloads import WORKLOADS, Job, Workload
from sagas.client.dev_server import start_dev_server

BASELINE = "Hand-written"
DBOS = "DBOS"
IN_PROCESS = "sagas, in process"
IMPLEMENTATIONS = {
    BASELINE: ImplementationConfig("hand_written", "regular"),
    "sagas": ImplementationConfig("library", "regular"),
    "sagas, uvloop": ImplementationConfig("library", "regular", uses_uvloop=True),
    "Hand-written, local": ImplementationConfig("hand_written", "local"),
    "sagas, local": ImplementationConfig("library", "local"),
    "sagas, local, uvloop": ImplementationConfig("library", "local", uses_uvloop=True),
    DBOS: ImplementationConfig("dbos_workflow"),
    IN_PROCESS: ImplementationConfig("library", "process"),
}
HEADERS = [
    "Implementation",
    "Latency (ms)",
    "Latency speedup",
    "Throughput (sagas/s)",
    "Throughput ratio",
    "Worker CPU (ms)",
    "Server CPU (ms)",
    "History events",
    "Memory (MB)",
]


@dataclass
class Samples:
    """The metrics of one implementation, with one list element per round."""

    latency_ms: list[float] = field(default_factory=list)
    throughput: list[float] = field(default_factory=list)
    worker_cpu_ms: list[float] = field(default_factory=list)
    server_cpu_ms: list[float] = field(default_factory=list)
    event_count: list[int] = field(default_factory=list)
    """Empty for an implementation that does not run on Temporal."""
    memory_mb: list[float] = field(default_factory=list)


def get_server_cpu_seconds(postgres_url: str) -> float:
    """Return the total CPU time of the Temporal and PostgreSQL servers started by this process."""
    # `pg_ctl` daemonizes PostgreSQL, so it is identified by the port on its command line.
    port = str(urlsplit(postgres_url).port)
    servers = [child for child in psutil.Process().children() if child.name() == "temporal"]
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "postgres" and port in (process.info["cmdline"] or ()):
            servers += [process, *process.children()]
    cpu_seconds = 0.0
    for server in servers:
        with suppress(psutil.NoSuchProcess):
            cpu_seconds += sum(server.cpu_times()[:4])
    return cpu_seconds


async def compare_implementations(workload_names: Iterable[str], round_count: int) -> None:
    """Run each workload in `workload_names` on every implementation, and print its table."""
    with start_postgres_server() as postgres_url:
        for name in workload_names:
            workload = WORKLOADS[name]
            # A server slows down as its database grows, so each workload uses a new server.
            async with await start_dev_server() as server:
                results = await _measure_workload(
                    workload, round_count, server.client, postgres_url
                )
            rows = [
                _format_row(label, samples, results[BASELINE]) for label, samples in results.items()
            ]
            print_table(workload.title, HEADERS, rows)


async def _measure_workload(
    workload: Workload, round_count: int, client: Client, postgres_url: str
) -> dict[str, Samples]:
    """Run `workload` for `round_count` rounds, and return the samples by implementation label."""
    temporal_address = client.service_client.config.target_host
    results = {label: Samples() for label in IMPLEMENTATIONS}
    with ExitStack() as stack:
        processes = {
            label: stack.enter_context(
                start_implementation(config, postgres_url if label == DBOS else temporal_address)
            )
            for label, config in IMPLEMENTATIONS.items()
        }
        for process in processes.values():
            process.measure_sagas(Job(), saga_count=32, concurrency=8)  # Warm-up.
        for round_index in range(round_count):
            for label in reversed(processes) if round_index % 2 else processes:
                process, samples = processes[label], results[label]
                multiplier = 10 if label == IN_PROCESS else 1
                start_cpu_seconds = get_server_cpu_seconds(postgres_url)
                latency_run = throughput_run = process.measure_sagas(
                    workload.job, workload.latency_saga_count * multiplier
                )
                if workload.throughput_saga_count:
                    start_cpu_seconds = get_server_cpu_seconds(postgres_url)
                    throughput_run = process.measure_sagas(
                        workload.job,
                        workload.throughput_saga_count * multiplier,
                        workload.concurrency,
                    )
                server_cpu_seconds = get_server_cpu_seconds(postgres_url) - start_cpu_seconds
                saga_count = len(throughput_run.latencies)
                samples.latency_ms.append(median(latency_run.latencies) * 1e3)
                samples.throughput.append(saga_count / throughput_run.elapsed_seconds)
                samples.worker_cpu_ms.append(throughput_run.cpu_seconds / saga_count * 1e3)
                samples.server_cpu_ms.append(server_cpu_seconds / saga_count * 1e3)
                samples.memory_mb.append(throughput_run.rss_bytes / 1e6)
                if label not in (DBOS, IN_PROCESS):
                    handle = client.get_workflow_handle(latency_run.last_saga_id)
                    samples.event_count.append((await handle.describe()).history_length)
    return results


def _format_row(label: str, samples: Samples, baseline: Samples) -> list[str]:
    return [
        label,
        format_median_and_range(samples.latency_ms),
        f"{median(baseline.latency_ms) / median(samples.latency_ms):.2f}x",
        format_median_and_range(samples.throughput),
        f"{median(samples.throughput) / median(baseline.throughput):.2f}x",
        f"{median(samples.worker_cpu_ms):,.1f}",
        f"{median(samples.server_cpu_ms):,.1f}",
        f"{median(samples.event_count):,.0f}" if samples.event_count else "",
        f"{max(samples.memory_mb):.0f}",
    ]
