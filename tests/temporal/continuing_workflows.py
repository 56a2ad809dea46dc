"""Workflows that use `transaction()` and `continue_as_new`."""

import asyncio
from contextlib import suppress

from temporalio import workflow
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes
from temporalio.exceptions import ApplicationError

from sagas import Failed, Rejected, Retry, Signal, pivot, step, transaction

item_signal = Signal[str]("item")
proceed_signal = Signal[None]("proceed")
reserved_items = []


@step
async def reserve_item(item: str) -> None:
    if item == "rejected":
        raise Rejected(item)
    reserved_items.append(item)


@reserve_item.compensation(retry=Retry(attempts=1))
async def release_item(result: None, item: str) -> None:
    if item == "unreleasable":
        raise OSError(item)
    reserved_items.remove(item)


@workflow.defn
class ScriptedWorkflow:
    """Each run executes the first action of `actions`, and passes the others to the next run."""

    def __init__(self) -> None:
        self.is_block_open = False

    @workflow.run
    async def run(self, actions: list[str]) -> list[str]:
        action, *self.next_actions = actions
        options = {}
        match action:
            case "continue inside":
                async with transaction():
                    await reserve_item("first")
                    await pivot()
                    await proceed_signal.wait()
                    workflow.continue_as_new(self.next_actions)
            case "continue after":
                async with transaction():
                    await reserve_item("first")
                    await proceed_signal.wait()
            case "continue beside":
                self.block_task = asyncio.create_task(self.reserve_two_items())
                await workflow.wait_condition(lambda: self.is_block_open)
            case "continue from handler":
                async with transaction():
                    await reserve_item("first")
                    await pivot()
                    await asyncio.Event().wait()
            case "abandon":
                with suppress(Failed):
                    async with transaction(when_stuck="fail"):
                        await reserve_item("unreleasable")
                        await reserve_item("rejected")
            case "replace attributes":
                pair = SearchAttributePair(SearchAttributeKey.for_keyword("Saga"), "other")
                options["search_attributes"] = TypedSearchAttributes([pair])
            case "reject":
                async with transaction():
                    await reserve_item("second")
                    await reserve_item("rejected")
            case "collect" | "collect and retry":
                items = await collect_items_in_block()
                if action == "collect and retry" and workflow.info().attempt == 1:
                    raise ApplicationError(f"attempt 1 received {items}")
                return items
            case "fail":
                raise ApplicationError("the run failed outside a block")
        if self.next_actions:
            workflow.continue_as_new(self.next_actions, **options)
        return []

    @workflow.signal
    def restart_run(self) -> None:
        workflow.continue_as_new(self.next_actions)

    async def reserve_two_items(self) -> None:
        async with transaction():
            await reserve_item("first")
            self.is_block_open = True
            await reserve_item("second")


async def collect_items():
    """Return the values of `item_signal` that have already arrived."""
    items = []
    with suppress(TimeoutError):
        while True:
            items.append(await item_signal.wait(timeout=0.001))
    return items


async def collect_items_in_block():
    async with transaction():
        return await collect_items()
