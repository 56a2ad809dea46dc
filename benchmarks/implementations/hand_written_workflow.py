"""The workflow of the hand-written saga.

It has a separate module with pass-through imports, as Temporal recommends for sandbox performance.
"""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from benchmarks.workloads import Item, Job

ACTIVITY_TIMEOUT = timedelta(seconds=30)


@workflow.defn
class HandWrittenSaga:
    @workflow.run
    async def run(self, job: Job, is_local: bool) -> int:
        execute_activity: Any = (
            workflow.execute_local_activity if is_local else workflow.execute_activity
        )
        compensation_stack: list[tuple[Item, Item]] = []

        async def execute_step(item: Item) -> None:
            result = await execute_activity(
                "process_item", item, result_type=Item, start_to_close_timeout=ACTIVITY_TIMEOUT
            )
            compensation_stack.append((result, item))
            if job.pivot_index is not None and item.index >= job.pivot_index:
                compensation_stack.clear()

        try:
            if job.is_parallel:
                await asyncio.gather(*map(execute_step, job.build_items()))
            else:
                for item in job.build_items():
                    await execute_step(item)
        except Exception:
            for arguments in reversed(compensation_stack):
                await execute_activity(
                    "compensate_item", args=arguments, start_to_close_timeout=ACTIVITY_TIMEOUT
                )
            raise
        return job.step_count
