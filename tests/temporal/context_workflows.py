"""A workflow that reads a context variable in a child workflow and after continuing as new."""

from temporalio import workflow

import sagas

tenant = sagas.ContextVar[str]("tenant")


@workflow.defn
class ReadTenant:
    @workflow.run
    async def run(self, actions: list[str]) -> str:
        if not actions:
            return tenant.get()
        action, *remaining = actions
        if action == "child":
            return await workflow.execute_child_workflow(ReadTenant.run, remaining)
        if action == "set":
            tenant.set(f"{tenant.get()}!")
        return workflow.continue_as_new(remaining, memo={"note": 1} if action == "memo" else None)
