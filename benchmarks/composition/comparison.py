"""Run the batches of each composition benchmark, and print its table."""

from collections.abc import Iterable
from statistics import median

from benchmarks.composition.batch import Batch
from benchmarks.composition.measurement import Measurement, measure_batch
from benchmarks.tables import format_median_and_range, format_number, print_table

BASELINE, LIBRARY = "Hand-written", "sagas"
MODULE_NAMES = {BASELINE: "hand_written", LIBRARY: "library"}
DEFAULT_SIZES = {"children": 300, "children-rollback": 10_000, "steps-rollback": 30_000}
_SIZE_RATIO = 10


async def run_benchmark(name: str, size: int | None, round_count: int, full_baseline: bool) -> None:
    """Run the benchmark `name`, a key of `DEFAULT_SIZES`.

    Args:
        name: The benchmark.
        size: The number of children or steps, or `None` for the benchmark's default.
        round_count: The number of rounds of `children`. A rollback runs once at each size.
        full_baseline: Whether the hand-written rollback also runs at `size`, not only at a tenth.
    """
    size = size or DEFAULT_SIZES[name]
    if name == "children":
        await _compare_throughput(Batch(size=size, uses_children=True), round_count)
        return
    uses_children = name == "children-rollback"
    batch = Batch(size=size, uses_children=uses_children, is_local=True, should_reject=True)
    await _compare_rollbacks(batch, MODULE_NAMES if full_baseline else [LIBRARY])


async def _compare_throughput(batch: Batch, round_count: int) -> None:
    results: dict[str, list[Measurement]] = {label: [] for label in MODULE_NAMES}
    for round_index in range(round_count):
        for label in reversed(results) if round_index % 2 else results:
            results[label].append(await measure_batch(MODULE_NAMES[label], batch))
    throughputs = {
        label: [1e3 / measurement.forward_ms for measurement in measurements]
        for label, measurements in results.items()
    }
    rows = [
        [
            label,
            format_median_and_range(throughputs[label]),
            f"{median(throughputs[label]) / median(throughputs[BASELINE]):.2f}x",
            format_number(median(measurement.worker_cpu_ms for measurement in measurements)),
            format_number(median(measurement.server_cpu_ms for measurement in measurements)),
        ]
        for label, measurements in results.items()
    ]
    headers = ["Throughput (children/s)", "Throughput ratio", "Worker CPU (ms)", "Server CPU (ms)"]
    print_table(f"Forward throughput, {batch.size:,} children", ["Implementation", *headers], rows)


async def _compare_rollbacks(batch: Batch, full_size_labels: Iterable[str]) -> None:
    small_batch = batch.model_copy(update={"size": max(batch.size // _SIZE_RATIO, 1)})
    rows = []
    for label, module_name in MODULE_NAMES.items():
        small = await measure_batch(module_name, small_batch)
        rows.append(_format_rollback_row(label, small_batch.size, small, small))
        if label in full_size_labels:
            large = await measure_batch(module_name, batch)
            rows.append(_format_rollback_row(label, batch.size, large, small))
    item_name = "Children" if batch.uses_children else "Steps"
    headers = [
        "Implementation",
        item_name,
        "Compensated",
        "Forward (ms)",
        "Rollback (ms)",
        "Total (ms)",
        "Time ratio",
        "Worker CPU (ms)",
        "Server CPU (ms)",
        "Peak memory (MB)",
    ]
    print_table(f"{item_name} across `continue_as_new`, then a rejection", headers, rows)


def _format_rollback_row(
    label: str, size: int, measurement: Measurement, reference: Measurement
) -> list[str]:
    return [
        label,
        f"{size:,}",
        f"{measurement.compensated_count:,}",
        format_number(measurement.forward_ms),
        format_number(measurement.rollback_ms),
        format_number(measurement.total_ms),
        f"{measurement.total_ms / reference.total_ms:.2f}x",
        format_number(measurement.worker_cpu_ms),
        format_number(measurement.server_cpu_ms),
        f"{measurement.peak_rss_bytes / 1e6:.0f}",
    ]
