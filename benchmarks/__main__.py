"""Run the benchmarks and print the results as Markdown tables. Invoked by `make bench`."""

import argparse
import asyncio
import logging
import os
import platform
from importlib.metadata import version

from benchmarks import (
    comparison,
    cost,
    dev_server,
    early_return,
    locks,
    operations,
    scaling,
    workers,
)
from benchmarks.composition import comparison as composition
from benchmarks.workloads import WORKLOADS

# These have fixed repeat counts, so `--rounds` does not apply to them.
STANDALONE_BENCHMARKS = {
    "cost": cost.benchmark_cost,
    "steps": scaling.benchmark_step_cost,
    "memory": scaling.benchmark_worker_memory,
    "workers": workers.benchmark_workers,
    "operations": operations.benchmark_operations,
    "events": early_return.benchmark_early_return,
    "locks": locks.benchmark_locks,
    "explore": operations.benchmark_explore,
}


async def main(
    benchmark_names: list[str], round_count: int, size: int | None, full_baseline: bool
) -> None:
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"temporalio {version('temporalio')}, dbos {version('dbos')}"
    )
    if workload_names := [name for name in benchmark_names if name in WORKLOADS]:
        await comparison.compare_implementations(workload_names, round_count)
    if "dev" in benchmark_names:
        await dev_server.compare_dev_servers(round_count)
    for name in benchmark_names:
        if name in STANDALONE_BENCHMARKS:
            await STANDALONE_BENCHMARKS[name]()
        elif name in composition.DEFAULT_SIZES:
            await composition.run_benchmark(name, size, round_count, full_baseline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        choices=[*WORKLOADS, "dev", *STANDALONE_BENCHMARKS, *composition.DEFAULT_SIZES],
        help=f"benchmarks to run (default: {' '.join(WORKLOADS)} dev)",
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="number of rounds for a workload, dev and children"
    )
    default_sizes = [f"{size:,} for {name}" for name, size in composition.DEFAULT_SIZES.items()]
    parser.add_argument(
        "--size",
        type=int,
        help=f"number of children or steps (default: {', '.join(default_sizes)})",
    )
    parser.add_argument(
        "--full-baseline",
        action="store_true",
        help="run the hand-written rollback at --size too, not only at a tenth of it",
    )
    arguments = parser.parse_args()
    for option in ("rounds", "size"):
        if (value := getattr(arguments, option)) is not None and value < 1:
            parser.error(f"--{option} must be at least 1, not {value}")
    logging.disable(logging.ERROR)
    names = arguments.names or [*WORKLOADS, "dev"]
    asyncio.run(main(names, arguments.rounds, arguments.size, arguments.full_baseline))
