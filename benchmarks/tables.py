"""Format benchmark results as the Markdown tables used in the documentation."""

from collections.abc import Iterable, Sequence
from statistics import median


def format_number(value: float) -> str:
    """Format `value` as an integer from 100 up, and with three significant digits below that."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_median_and_range(values: Sequence[float]) -> str:
    """Format `values` as `median (minimum to maximum)`."""
    return (
        f"{format_number(median(values))} "
        f"({format_number(min(values))} to {format_number(max(values))})"
    )


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for row in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
