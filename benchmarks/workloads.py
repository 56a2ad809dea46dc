"""The workloads that every implementation runs."""

from dataclasses import dataclass

from pydantic import BaseModel


class Item(BaseModel):
    """The argument of a step, which the step also returns as its result."""

    index: int
    payload: str = ""
    should_reject: bool = False
    seconds: float = 0


class Job(BaseModel):
    """The input of a benchmark saga. `reject_index` and `pivot_index` are zero-based."""

    step_count: int = 5
    is_parallel: bool = False
    reject_index: int | None = None
    pivot_index: int | None = None
    step_seconds: float = 0
    payload: str = ""

    def build_items(self) -> list[Item]:
        return [
            Item(
                index=index,
                payload=self.payload,
                should_reject=index == self.reject_index,
                seconds=self.step_seconds,
            )
            for index in range(self.step_count)
        ]


@dataclass(frozen=True)
class Workload:
    """A job, and the number of sagas that run it in each round."""

    title: str
    job: Job
    latency_saga_count: int = 20
    """Sagas that run one at a time, to measure latency."""
    throughput_saga_count: int = 128
    """Sagas that then run `concurrency` at a time. If 0, the latency run gives the throughput."""
    concurrency: int = 32


WORKLOADS = {
    "five": Workload("Five steps", Job(), latency_saga_count=30, throughput_saga_count=192),
    "fail": Workload(
        "Three steps, a rejection and three compensations",
        Job(step_count=4, reject_index=3),
        latency_saga_count=10,
        throughput_saga_count=128,
    ),
    "pivot": Workload(
        "Pivot at step 3", Job(pivot_index=2), latency_saga_count=10, throughput_saga_count=64
    ),
    "parallel": Workload(
        "40 parallel steps",
        Job(step_count=40, is_parallel=True),
        latency_saga_count=3,
        throughput_saga_count=24,
        concurrency=8,
    ),
    "long": Workload(
        "1,000 sequential steps",
        Job(step_count=1_000),
        latency_saga_count=1,
        throughput_saga_count=0,
    ),
    "large": Workload(
        "100 KB payloads",
        Job(payload="x" * 100_000),
        latency_saga_count=5,
        throughput_saga_count=32,
        concurrency=8,
    ),
}
