"""The requests of `sagas list`. Arguments: the address, a query and the limit, or 0 for none.

For each workflow that has not completed, it reads the history, which has the cause.
"""

import asyncio
import sys
from itertools import batched

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus


async def list_workflows(address: str, query: str, limit: str) -> None:
    client = await Client.connect(address)
    await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    iterator = client.list_workflows(query, limit=int(limit) or None, page_size=int(limit) or 1_000)
    rows, semaphore = [row async for row in iterator], asyncio.Semaphore(20)

    async def read_cause(row: WorkflowExecution) -> None:
        async with semaphore:
            await client.get_workflow_handle(row.id).fetch_history()

    unfinished = [row for row in rows if row.status is not WorkflowExecutionStatus.COMPLETED]
    # A later run or a recovery would change the status of a closed workflow.
    for ids in batched((f"'{row.id}'" for row in unfinished if row.close_time), 100, strict=False):
        await client.list_workflows(f"WorkflowId IN ({', '.join(ids)})").fetch_next_page()
    await asyncio.gather(*map(read_cause, unfinished))
    for row in rows:
        print(row.status, row.start_time, row.workflow_type, row.id)


if __name__ == "__main__":
    asyncio.run(list_workflows(*sys.argv[1:]))
