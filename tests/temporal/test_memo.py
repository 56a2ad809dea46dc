"""The memo, which anyone who can list workflows reads, has no user value."""

import pytest
from temporalio import workflow

from sagas import Rejected, RolledBack, Signal, Stuck, pivot, saga, step
from sagas.runtimes.temporal.history.names import FORMAT_MEMO_KEY, RECORD_MEMO_KEY
from tests.support.backends import wait_for_error, wait_for_report, wait_until

CARD = "4111-1111"

proceed = Signal[int]("proceed")
card_changed = Signal[str]("card_changed")


class CardDeclined(Rejected):
    def __init__(self, card: str) -> None:
        super().__init__(f"declined {card}")
        self.card = card


@step(read_only=True)
async def check_card(card: str) -> str:
    raise CardDeclined(card)


async def assert_memo_has_no_card(client, saga_id):
    description = await client.get_workflow_handle(saga_id).describe()
    assert CARD.encode() not in description.raw_info.memo.SerializeToString()

    async def list_runs_once_indexed():
        runs = [run async for run in client.list_workflows(f"WorkflowId = '{saga_id}'")]
        states = [(run.run_id, run.status) for run in runs]
        return (description.run_id, description.status) in states and runs

    for run in await wait_until(list_runs_once_indexed):
        assert CARD.encode() not in run.raw_info.SerializeToString()


async def test_rejection_is_in_history_but_not_in_memo(temporal):
    @saga
    async def place_order(card: str) -> None:
        await check_card(card)

    handle = await temporal.start_saga(place_order, CARD)
    error = await wait_for_error(RolledBack, handle)

    assert (error.__cause__.card, error.report.cause) == (CARD, f"CardDeclined: declined {CARD}")
    await assert_memo_has_no_card(temporal.client, handle.id)


async def test_incident_and_repair_are_in_history_but_not_in_memo(temporal):
    @saga
    async def place_order(card: str) -> str:
        await pivot()
        return await check_card(card)

    handle = await temporal.start_saga(place_order, CARD)
    error = await wait_for_error(Stuck, handle)
    assert CARD in error.report.incidents[0].reason
    await assert_memo_has_no_card(temporal.client, handle.id)

    await handle.resolve(CARD, reason=f"checked {CARD}")
    assert await handle.result() == CARD
    assert (await handle.report()).repairs[0].reason == f"checked {CARD}"
    await assert_memo_has_no_card(temporal.client, handle.id)


async def test_record_with_values_costs_one_upsert_whose_second_key_is_deleted(temporal):
    @saga
    async def place_order(card: str) -> None:
        await pivot()
        await check_card(card)

    handle = await temporal.start_saga(place_order, CARD)
    await wait_for_error(Stuck, handle)

    upserts = [
        event.workflow_properties_modified_event_attributes.upserted_memo
        for event in (await temporal.fetch_history(handle.id)).events
        if event.HasField("workflow_properties_modified_event_attributes")
    ]
    assert [CARD.encode() in memo.SerializeToString() for memo in upserts] == [True]
    description = await temporal.client.get_workflow_handle(handle.id).describe()
    assert set(description.raw_info.memo.fields) == {RECORD_MEMO_KEY, FORMAT_MEMO_KEY}


@pytest.mark.parametrize("run_count", [2, 3])
async def test_carried_signal_reaches_next_run_but_not_its_memo(temporal, run_count):
    @saga
    async def bill_monthly(month: int) -> str:
        if month == 1:
            await proceed.wait()
        if month < run_count:
            workflow.continue_as_new(month + 1)
        return await card_changed.wait()

    handle = await temporal.start_saga(bill_monthly, 1)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await handle.send(card_changed, CARD)
    await handle.send(proceed, 1)

    assert await handle.result() == CARD
    await assert_memo_has_no_card(temporal.client, handle.id)
