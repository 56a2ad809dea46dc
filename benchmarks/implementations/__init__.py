"""Implementations of the benchmark saga.

Each implementation has an async context manager `start_worker(address, variant)`, which yields a
`RunSaga`.
"""

from collections.abc import Awaitable, Callable

from benchmarks.workloads import Job

type RunSaga = Callable[[str, Job], Awaitable[bool]]
"""Takes a saga id and a job. Returns True if the saga completed and False if it rolled back."""
