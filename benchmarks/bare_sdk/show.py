"""The requests of `sagas show` for a completed saga. Arguments: the address and the saga id."""

import asyncio
import sys
from contextlib import suppress

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError


async def show_workflow(address: str, workflow_id: str) -> None:
    client = await Client.connect(address)
    await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    handle = client.get_workflow_handle(workflow_id)
    description, history = await handle.describe(), await handle.fetch_history()
    with suppress(RPCError):
        await client.get_workflow_handle(f"recover:{workflow_id}").describe()
    runs = [run async for run in client.list_workflows(f"WorkflowId = '{workflow_id}'")]
    print(description.status, len(runs))
    for event in history.events:
        if event.HasField("activity_task_scheduled_event_attributes"):
            print(event.activity_task_scheduled_event_attributes.activity_type.name)


if __name__ == "__main__":
    asyncio.run(show_workflow(*sys.argv[1:]))
