"""Run generated sagas under generated faults. Exit with code 1 if the guarantee is violated."""

import argparse
import asyncio
import shutil
import sys
import tempfile
from itertools import batched
from pathlib import Path

from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig

from benchmarks.chaos.processes import cancel_on_sigterm
from tests.model.mechanisms import MONKEYPATCHES
from tests.model.runner import BATCH_SIZE, run_batch


def main() -> int:
    args = _parse_arguments()
    # The client logs many warnings at every server restart.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=LoggingConfig("ERROR"))))
    violation_count = 0
    for indexes in batched(args.only or range(args.count), BATCH_SIZE, strict=False):
        output_directory = Path(tempfile.mkdtemp(prefix="sagas-model-"))
        print(
            f"seed {args.seed}, cases {indexes[0]} to {indexes[-1]}: {output_directory}", flush=True
        )
        batch = run_batch(args.seed, indexes, output_directory, args.disable)
        result = asyncio.run(cancel_on_sigterm(batch))
        for counts in (result.fault_counts, result.status_counts):
            print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
        for violation in result.violations:
            print(violation, flush=True)
        violation_count += len(result.violations)
        if not result.violations:
            shutil.rmtree(output_directory)
    print(f"{violation_count} sagas violate the guarantee")
    return 1 if violation_count else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tests.model", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="seed for the plans and schedules")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--count", type=int, default=BATCH_SIZE, help="number of sagas")
    selection.add_argument(
        "--only", type=int, nargs="+", metavar="INDEX", help="run only these cases of the seed"
    )
    parser.add_argument(
        "--disable",
        action="append",
        default=[],
        choices=MONKEYPATCHES,
        help="disable a mechanism of the library, to show that the test detects its absence",
    )
    args = parser.parse_args()
    if args.count < 1:
        parser.error(f"--count {args.count} runs no saga; use 1 or more")
    return args


if __name__ == "__main__":
    sys.exit(main())
