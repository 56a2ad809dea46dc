"""Run bank transfers under fault injection. Exit with code 1 if an invariant is violated."""

import argparse
import asyncio
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig

from benchmarks.chaos.plan import Mode
from benchmarks.chaos.processes import cancel_on_sigterm
from benchmarks.chaos.runner import ChaosResult, run_chaos_test

_MIN_TRANSFER_COUNT = 10


def main() -> int:
    args = _parse_arguments()
    # The client logs many warnings at every server restart.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=LoggingConfig("ERROR"))))
    output_directory = Path(tempfile.mkdtemp(prefix="sagas-chaos-"))
    print(
        f"{', '.join(args.modes) or 'sagas'}, seed {args.seed}, {args.transfers:,} transfers",
        flush=True,
    )
    print(f"log directory (kept on failure): {output_directory}", flush=True)
    chaos_test = run_chaos_test(set(args.modes), args.seed, args.transfers, output_directory)
    result = asyncio.run(cancel_on_sigterm(chaos_test))
    _print_result(result, args.transfers)
    if result.violations:
        return 1
    shutil.rmtree(output_directory)
    return 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="seed for the transfers and faults")
    parser.add_argument("--transfers", type=int, default=1_000, help="number of transfers")
    for mode, help_text in {
        Mode.LOCAL: "run the saga with local steps",
        Mode.AUTO_RECOVER: 'set when_interrupted="recover", and end the faults before the audit',
        Mode.COMPOSED: "use child sagas, continue_as_new and a lock",
        Mode.HAND_WRITTEN: "run the saga that uses only the Temporal SDK",
    }.items():
        parser.add_argument(
            f"--{mode}", dest="modes", action="append_const", const=mode, default=[], help=help_text
        )
    args = parser.parse_args()
    if Mode.HAND_WRITTEN in args.modes and len(set(args.modes)) > 1:
        parser.error("--hand-written cannot be combined with another mode")
    if args.transfers < _MIN_TRANSFER_COUNT:
        parser.error(
            f"--transfers {args.transfers} is too few to schedule the faults; "
            f"use {_MIN_TRANSFER_COUNT} or more"
        )
    return args


def _print_result(result: ChaosResult, transfer_count: int) -> None:
    print("faults:", _format_counts(result.fault_counts))
    for phase, audit in [
        ("before repairs", result.before_repairs),
        ("after repairs", result.after_repairs),
    ]:
        print(
            f"{phase}: {audit.whole_count} whole, {audit.absent_count} absent, "
            f"{audit.listed_count} need an operator, "
            f"total balance discrepancy {audit.balance_discrepancy}"
        )
    listed_count = result.before_repairs.listed_count
    print(f"needed an operator: {listed_count} ({listed_count / transfer_count:.1%})")
    print("causes:", _format_counts(result.cause_counts))
    print("repairs:", _format_counts(result.command_counts))
    for violation in result.violations:
        print(f"VIOLATION {violation.subject}: {violation.message}")
    subjects = {violation.subject for violation in result.violations}
    violated_count = sum(subject.startswith("transfer") for subject in subjects)
    print(f"{len(result.violations)} violations, in {violated_count} transfers")


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


if __name__ == "__main__":
    sys.exit(main())
