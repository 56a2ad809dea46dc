"""Sagas with raw Temporal commands. A comment marks each line that has a finding."""

import asyncio

from temporalio import workflow
from temporalio.workflow import execute_local_activity

from sagas import pivot, saga, step, transaction


@step
async def reserve_stock() -> None: ...


@reserve_stock.undo_with
async def release_stock(result: None) -> None:
    await workflow.execute_activity("release")


@saga
async def issue_every_command() -> None:
    await reserve_stock()
    await workflow.execute_activity("charge")  # ! error
    workflow.start_activity("charge")  # ! error
    await asyncio.gather(execute_local_activity("charge"))  # ! error
    await workflow.execute_child_workflow("Child")  # ! error
    handle = workflow.get_external_workflow_handle("other")
    await handle.signal("ping")  # ! error
    await workflow.get_external_workflow_handle("other").cancel()  # ! error
    nexus_client = workflow.create_nexus_client(service="billing", endpoint="billing")
    await nexus_client.execute_operation("charge", None)  # ! error
    await workflow.signal_with_start_workflow("C", id="a", task_queue="a", signal="a")  # ! error
    async with transaction(policy="warn"):
        await workflow.execute_activity("charge")  # ! warning
    async with transaction(policy="off"):
        await workflow.execute_activity("charge")
    notification = workflow.execute_activity("notify")
    await pivot()
    await notification
    await handle.signal("ping")


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity("charge")
        async with transaction():
            await workflow.execute_activity("charge")  # ! error
        await workflow.execute_activity("charge")
