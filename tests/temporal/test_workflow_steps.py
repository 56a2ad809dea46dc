"""`step(AWorkflow.run)`, and child sagas in a `transaction()` block."""

import uuid

import pytest
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus

import sagas
from sagas import DefinitionError, RolledBack, Status, saga, step
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import TWO_ATTEMPTS, Declined
from tests.temporal import child_workflows
from tests.temporal.child_workflows import OrderItems, Shipment, ShipOrder
from tests.temporal.test_recovery import terminate_workflow


class Shipping:
    """A saga whose one step is `ShipOrder`. Each run of that workflow takes one of `behaviors`."""

    def __init__(self, temporal, *behaviors, **options):
        self.temporal, self.behaviors, self.recalls = temporal, list(behaviors), []
        self.step = ship_order = step(ShipOrder.run, settle=0, **options)
        recalls = self.recalls

        @ship_order.compensation
        async def recall_order(shipment: Shipment | None, address: str) -> None:
            recalls.append((shipment, address))

        @saga
        async def place_order(is_declined: bool) -> str:
            shipment = await ship_order("Elm Street")
            if is_declined:
                raise Declined
            return shipment.address

        self.saga = place_order

    async def start_saga(self, *args, saga=None):
        @activity.defn
        async def get_behavior() -> str:
            return self.behaviors.pop(0)

        saga = saga or self.saga
        await self.temporal.start_worker(saga, workflows=[ShipOrder], activities=[get_behavior])
        return await self.temporal.start_saga(saga, *args)

    async def wait_until_waiting(self, handle):
        """Return the child workflow, once it has received its behavior."""
        report = await wait_for_report(handle, lambda report: report.steps)
        child = self.temporal.client.get_workflow_handle(report.steps[0].child)

        async def is_waiting():
            if "wait" in self.behaviors:
                return False
            pending = (await child.describe()).raw_description
            return not (pending.pending_activities or pending.HasField("pending_workflow_task"))

        await wait_until(is_waiting)
        return child


async def test_compensation_receives_typed_result(temporal):
    shipping = Shipping(temporal, "ship")
    await wait_for_error(RolledBack, await shipping.start_saga(True))
    assert shipping.recalls == [(Shipment("Elm Street"), "Elm Street")]


async def test_listed_error_is_definite_rejection(temporal):
    shipping = Shipping(temporal, "NoCarrier", rejects={"NoCarrier": Declined}, retry=TWO_ATTEMPTS)
    error = await wait_for_error(RolledBack, await shipping.start_saga(False))
    assert isinstance(error.__cause__, Declined) and not shipping.recalls


async def test_failed_workflow_is_compensated_and_not_repeated_by_default(temporal):
    shipping = Shipping(temporal, "Outage", "ship")
    await wait_for_error(RolledBack, await shipping.start_saga(False))
    assert shipping.recalls == [(None, "Elm Street")] and shipping.behaviors == ["ship"]


async def test_retry_option_repeats_workflow(temporal):
    shipping = Shipping(temporal, "Outage", "ship", retry=TWO_ATTEMPTS)
    handle = await shipping.start_saga(False)
    assert await handle.result() == "Elm Street"
    (report,) = (await handle.report(include_values=True)).steps
    assert (report.attempts, report.result) == (2, {"address": "Elm Street"})


@pytest.mark.parametrize("options", [{"timeout": 1}, {"retry": sagas.Retry(within=1)}])
async def test_time_limit_ends_workflow_that_has_no_worker(temporal, options):
    shipping = Shipping(temporal, task_queue=f"unpolled-{uuid.uuid4()}", **options)
    error = await wait_for_error(RolledBack, await shipping.start_saga(False))
    assert "timed out" in str(error) and shipping.recalls == [(None, "Elm Street")]


async def test_cancel_reaches_workflow_before_compensation(temporal):
    shipping = Shipping(temporal, "wait")
    handle = await shipping.start_saga(False)
    child = await shipping.wait_until_waiting(handle)
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert (await child.describe()).status is WorkflowExecutionStatus.CANCELED
    assert shipping.recalls == [(None, "Elm Street")]


async def test_recovery_compensates_completed_workflow(temporal):
    shipping = Shipping(temporal, "ship")
    ship_order, approval = shipping.step, sagas.Signal[None]("approval")

    @saga
    async def ship_and_wait() -> None:
        await ship_order("Oak Street")
        await approval.wait()

    handle = await shipping.start_saga(saga=ship_and_wait)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await terminate_workflow(temporal, handle.id)
    assert (await handle.recover()).status is Status.COMPENSATED
    assert shipping.recalls == [(Shipment("Oak Street"), "Oak Street")]


async def test_resume_restarts_workflow_that_stopped_with_its_saga(temporal, monkeypatch):
    monkeypatch.setattr("sagas.engine.dispatcher.DEFAULT_HEARTBEAT_TIMEOUT", 0.1)
    shipping = Shipping(temporal, "wait", "ship")
    handle = await shipping.start_saga(False)
    child = await shipping.wait_until_waiting(handle)
    await terminate_workflow(temporal, handle.id)

    async def is_child_closed():
        return (await child.describe()).close_time

    await wait_until(is_child_closed)
    await handle.resume()
    assert await handle.result(60) == "Elm Street" and not shipping.recalls


async def test_inline_compensation_retries_workflow_until_it_succeeds(temporal, ledger):
    shipping = Shipping(temporal, "Outage", "ship")
    ship_order, apply_effect = shipping.step, ledger.define_step("A", compensation=False)

    @apply_effect.undo_with
    async def ship_back(result: str | None, item: int = 0) -> None:
        await ship_order("Warehouse")

    @saga(compensation_retry=sagas.Retry(base=0.01))
    async def apply_and_fail() -> None:
        await apply_effect()
        raise Declined

    await wait_for_error(RolledBack, await shipping.start_saga(saga=apply_and_fail))
    assert not shipping.behaviors and not shipping.recalls


@pytest.mark.parametrize("options", [{"local": True}, {"heartbeat_timeout": 5}, {"name": "Other"}])
def test_option_that_cannot_apply_to_workflow_is_refused(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        step(ShipOrder.run, **options)


@pytest.mark.parametrize("is_terminated", [False, True])
async def test_transaction_compensates_its_children(temporal, is_terminated):
    items = [f"item-{uuid.uuid4()}" for _ in range(2)]
    await temporal.start_worker(child_workflows.order_item, workflows=[OrderItems])
    workflow = await temporal.client.start_workflow(
        OrderItems.run, items, id=f"orders-{uuid.uuid4()}", task_queue=temporal.queue
    )
    handle = sagas.attach(temporal.client, workflow.id)
    await wait_for_report(handle, lambda report: report.waiting_for)
    assert child_workflows.reserved_items >= set(items)
    if is_terminated:
        await workflow.terminate()
        await handle.recover()
    else:
        await handle.cancel()
    await wait_for_report(handle, Status.COMPENSATED)
    assert child_workflows.reserved_items.isdisjoint(items)
