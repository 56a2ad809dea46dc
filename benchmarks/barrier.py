"""Measure the latency of a SQL transaction with and without the barrier."""

import argparse
import asyncio
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable
from statistics import median

from sqlalchemy import Column, Integer, MetaData, Table
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from benchmarks.postgres import start_postgres_server
from benchmarks.tables import print_table
from sagas import barrier

metadata = MetaData()
barrier.table(metadata)
accounts = Table(
    "accounts", metadata, Column("id", Integer, primary_key=True), Column("balance", Integer)
)
entries = Table(
    "entries", metadata, Column("id", Integer, primary_key=True), Column("amount", Integer)
)
_CREDIT_ACCOUNT = accounts.update().values(balance=accounts.c.balance + 1)
_INSERT_ENTRY = entries.insert().values(amount=1).returning(entries.c.id)

type Variant = Callable[[AsyncConnection, str], Awaitable[object]]
"""A transaction body. Takes the connection and an idempotency key."""


async def post_entry(tx: AsyncConnection) -> int:
    """Execute one update and one insert in `tx`, and return the id of the inserted row."""
    await tx.execute(_CREDIT_ACCOUNT)
    entry_id: int = (await tx.execute(_INSERT_ENTRY)).scalar_one()
    return entry_id


BASELINE = "No barrier"
# Order matters: the variants share idempotency keys, and each depends on the barrier rows that
# the previous variant wrote.
VARIANTS: dict[str, Variant] = {
    BASELINE: lambda tx, key: post_entry(tx),
    "`once`": lambda tx, key: barrier.once(tx, post_entry, key=key),
    "Repeated `once`": lambda tx, key: barrier.once(tx, post_entry, key=key),
    "`undo`": lambda tx, key: barrier.undo(tx, post_entry, key=key),
}
HEADERS = [
    "Database",
    *(f"{name} ({'ms' if name == BASELINE else 'latency ratio'})" for name in VARIANTS),
]


async def measure_mean_latency(
    engine: AsyncEngine, variant: Variant, idempotency_keys: list[str]
) -> float:
    """Run `variant` in one transaction per idempotency key, and return the mean in seconds."""
    start_time = time.perf_counter()
    for key in idempotency_keys:
        async with engine.begin() as tx:
            await variant(tx, key)
    return (time.perf_counter() - start_time) / len(idempotency_keys)


async def measure_variants(url: str, round_count: int, transaction_count: int) -> list[str]:
    """Measure every variant on the database at `url`, and return one table cell per variant."""
    engine = create_async_engine(url)
    async with engine.begin() as tx:
        await tx.run_sync(metadata.create_all)
        await tx.execute(accounts.insert().values(balance=0))
    latencies: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for _ in range(round_count + 1):
        idempotency_keys = [str(uuid.uuid4()) for _ in range(transaction_count)]
        for name, variant in VARIANTS.items():
            latencies[name].append(await measure_mean_latency(engine, variant, idempotency_keys))
    await engine.dispose()
    # Discard the first round, which warms the caches.
    baseline, *barrier_variants = (samples[1:] for samples in latencies.values())
    return [
        f"{median(baseline) * 1e3:.2f}",
        *(format_latency_ratio(samples, baseline) for samples in barrier_variants),
    ]


def format_latency_ratio(samples: list[float], baseline: list[float]) -> str:
    """Format the median and range of `samples` / `baseline` per round, and the median latency."""
    ratios = [sample / reference for sample, reference in zip(samples, baseline, strict=True)]
    return (
        f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{median(samples) * 1e3:.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.barrier", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="number of measured rounds")
    parser.add_argument(
        "--transactions", type=int, default=200, help="transactions per round and variant"
    )
    args = parser.parse_args()
    if min(args.rounds, args.transactions) < 1:
        parser.error(
            "--rounds and --transactions must be at least 1; "
            f"got --rounds {args.rounds} --transactions {args.transactions}"
        )
    with (
        tempfile.TemporaryDirectory() as directory,
        start_postgres_server(durable=True) as postgres_url,
    ):
        urls = {"SQLite": f"sqlite+aiosqlite:///{directory}/bank.db", "PostgreSQL": postgres_url}
        rows = [
            [database_name, *asyncio.run(measure_variants(url, args.rounds, args.transactions))]
            for database_name, url in urls.items()
        ]
    print_table("An update, an insert and a durable commit", HEADERS, rows)


if __name__ == "__main__":
    main()
