"""The hand-written workflow of the memory benchmark: one local activity, then an optional wait."""

from datetime import timedelta

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from benchmarks.workloads import Item


@workflow.defn
class SingleStepWorkflow:
    def __init__(self) -> None:
        self._is_resumed = False

    @workflow.signal
    def resume(self) -> None:
        self._is_resumed = True

    @workflow.run
    async def run(self, should_wait: bool) -> None:
        await workflow.execute_local_activity(
            "process_item",
            Item(index=0),
            result_type=Item,
            start_to_close_timeout=timedelta(seconds=30),
        )
        if should_wait:
            await workflow.wait_condition(lambda: self._is_resumed)
