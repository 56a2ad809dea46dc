"""The workflows of the hand-written batch, in a separate module for the sandbox's performance."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from benchmarks.composition.batch import CONCURRENCY, ITEMS_PER_RUN, Batch

TIMEOUT = timedelta(seconds=30)


@workflow.defn
class ProcessItem:
    @workflow.run
    async def run(self, index: int, is_local: bool) -> int:
        execute: Any = workflow.execute_local_activity if is_local else workflow.execute_activity
        return await execute("apply_effect", index, start_to_close_timeout=TIMEOUT)


@workflow.defn
class CompensateItem:
    @workflow.run
    async def run(self, index: int) -> None:
        await workflow.execute_activity("compensate_effect", index, start_to_close_timeout=TIMEOUT)


@workflow.defn
class ProcessBatch:
    """Passes its compensation stack to the next run as an argument, which is limited to 2 MB."""

    @workflow.run
    async def run(self, batch: Batch, stack: list[int], is_rolling_back: bool) -> None:
        workflow_id = workflow.info().workflow_id

        async def process_index(index: int) -> None:
            if batch.uses_children:
                await workflow.execute_child_workflow(
                    ProcessItem.run, args=[index, batch.is_local], id=f"{workflow_id}-{index}"
                )
            else:
                await ProcessItem().run(index, is_local=False)
            stack.append(index)

        async def compensate_index(index: int) -> None:
            if batch.uses_children:
                await workflow.execute_child_workflow(
                    CompensateItem.run, index, id=f"{workflow_id}-{index}-compensation"
                )
            else:
                await CompensateItem().run(index)

        if is_rolling_back:
            await _run_concurrently(compensate_index, reversed(stack[-ITEMS_PER_RUN:]))
            del stack[-ITEMS_PER_RUN:]
            if not stack:
                raise ApplicationError("batch rolled back")
        else:
            await _run_concurrently(process_index, batch.get_run_indexes(len(stack)))
            if len(stack) == batch.size:
                try:
                    await workflow.execute_activity(
                        "check_batch", batch.should_reject, start_to_close_timeout=TIMEOUT
                    )
                    return
                except ActivityError:
                    is_rolling_back = True
        workflow.continue_as_new(args=[batch, stack, is_rolling_back])


async def _run_concurrently(
    operation: Callable[[int], Awaitable[None]], indexes: Iterable[int]
) -> None:
    semaphore = asyncio.Semaphore(CONCURRENCY)

    async def run_operation(index: int) -> None:
        async with semaphore:
            await operation(index)

    await asyncio.gather(*map(run_operation, indexes))
