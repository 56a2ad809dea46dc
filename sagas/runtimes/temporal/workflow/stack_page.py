"""The workflow whose input stores one page of a compensation stack.

Retention deletes only closed workflows, so it stays open for as long as its saga may need the page.
"""

from pydantic_core import from_json
from temporalio import workflow
from temporalio.common import RawValue

from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.workflow.scheduling import execute_internal_activity

FIRST_CHECK_DELAY = 60.0
_MAX_CHECK_DELAY = 86_400.0


@workflow.defn(name=names.PAGE_WORKFLOW)
class PageWorkflow:
    @workflow.run
    async def run(self, page: RawValue, owner_ids: RawValue) -> None:
        delay, is_needed = FIRST_CHECK_DELAY, True
        while is_needed:
            await workflow.sleep(delay, summary="check whether the saga has closed")
            is_needed = from_json(
                await execute_internal_activity(names.CHECK_OWNER_ACTIVITY, owner_ids)
            )
            delay = min(delay * 2, _MAX_CHECK_DELAY)
