"""The early return of Temporal's samples: an update that waits for the first activity."""

from datetime import timedelta
from typing import Any

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from benchmarks.workloads import Item, Job

ACTIVITY_TIMEOUT = timedelta(seconds=30)


@workflow.defn
class EarlyReturn:
    def __init__(self) -> None:
        self.first_result: Item | None = None

    @workflow.run
    async def run(self, job: Job) -> int:
        for item in job.build_items():
            result: Any = await workflow.execute_activity(
                "process_item", item, result_type=Item, start_to_close_timeout=ACTIVITY_TIMEOUT
            )
            self.first_result = self.first_result or result
        return job.step_count

    @workflow.update
    async def wait_for_first_result(self) -> Item:
        await workflow.wait_condition(lambda: self.first_result is not None)
        assert self.first_result
        return self.first_result
