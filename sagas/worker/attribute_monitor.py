"""Checks for the search attributes when a worker starts, and again until they exist."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from sagas.runtimes.temporal.history.names import DELAY_SIGNAL, RECORD_MEMO_KEY
from sagas.runtimes.temporal.history.search_attributes import (
    SAGA_ATTRIBUTE,
    ensure_search_attributes,
    format_registration_command,
)
from sagas.runtimes.temporal.history.visibility import IS_OPEN, is_searchable, quote_string
from sagas.runtimes.temporal.throttling import is_transient
from sagas.runtimes.temporal.worker_context import WorkerContext

logger = logging.getLogger("sagas")

_CHECK_TIMEOUT = 30.0
_CHECK_INTERVAL = 10.0


async def check_search_attributes(client: Client) -> bool | None:
    """Register the attributes if possible. Return whether they exist, or `None` if unknown."""
    try:
        async with asyncio.timeout(_CHECK_TIMEOUT):
            return await ensure_search_attributes(client)
    except (RPCError, TimeoutError) as error:
        logger.warning(
            "the search attribute check in namespace %r failed, and will be retried: %s",
            client.namespace,
            str(error) or f"throttled or unavailable for {_CHECK_TIMEOUT:g} s",
        )
        return None


@asynccontextmanager
async def monitor_search_attributes(
    worker: Worker,
    context: WorkerContext,
    report_gauges: Callable[[], AbstractAsyncContextManager[None]],
) -> AsyncIterator[None]:
    """Once the attributes exist, set `context.has_search_attributes` and enter `report_gauges`."""
    client, has_warned = worker.client, False

    async def update_context() -> None:
        nonlocal has_warned
        exists = await check_search_attributes(client)
        context.has_search_attributes = bool(exists)
        context.lacks_search_attributes = exists is False
        if exists:
            await cleanup.enter_async_context(report_gauges())
        elif exists is False and not has_warned:
            has_warned = True
            logger.warning(
                "sagas will run, but cannot be listed until the namespace has their search "
                "attributes: %s",
                format_registration_command(client),
            )

    async def repeat_check() -> None:
        while not context.has_search_attributes:
            await asyncio.sleep(_CHECK_INTERVAL)
            await update_context()
        while not await _signal_unlisted_sagas(worker, context):
            await asyncio.sleep(_CHECK_INTERVAL)

    async with AsyncExitStack() as cleanup:
        await update_context()
        task = asyncio.create_task(repeat_check())
        try:
            yield
        finally:
            task.cancel()


async def _signal_unlisted_sagas(worker: Worker, context: WorkerContext) -> bool:
    """Make the sagas that ran without the attributes add them. Return False to try again.

    A stuck saga has no workflow task until it is repaired, so it would stay unlisted.
    """
    client, saga_names = worker.client, list(filter(is_searchable, context.sagas))
    if not (saga_names and is_searchable(worker.task_queue)):
        return True
    query = (
        f"{IS_OPEN} AND TaskQueue = {quote_string(worker.task_queue)} "
        f"AND WorkflowType IN ({', '.join(map(quote_string, saga_names))}) "
        f"AND {SAGA_ATTRIBUTE.name} IS NULL"
    )
    try:
        async for row in client.list_workflows(query):
            # A saga without a record is not stuck, and adds the attributes at its next status.
            if RECORD_MEMO_KEY in row.raw_info.memo.fields:
                await _signal_open_run(client, row)
    except RPCError as error:
        if is_transient(error):
            return False
        logger.warning("sagas without search attributes may stay unlisted: %s", error.message)
    return True


async def _signal_open_run(client: Client, run: WorkflowExecution) -> None:
    try:
        await client.get_workflow_handle(run.id, run_id=run.run_id).signal(DELAY_SIGNAL)
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
