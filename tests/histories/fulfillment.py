"""The sagas of `scenarios`. They run on both the released wheel and the current code.

The histories in `releases/` store this module's path and its saga, step, signal and exception
names, so those must not change, and neither may the order of the step calls.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace

from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from sagas import (
    Rejected,
    Report,
    Retry,
    Signal,
    current,
    method_step,
    pivot,
    resource,
    saga,
    savepoint,
    step,
)
from tests.histories.ledger import Call, Fault, Ledger

approval = Signal[bool]("approval")

# Selects the defective or the fixed version of `fulfill_order_with_defect`.
deployment = SimpleNamespace(has_defect=False)


class Order(BaseModel):
    sku: str
    amount: Decimal


class Receipt(BaseModel):
    reference: str


@dataclass
class Declined(Rejected):
    activity_name: str
    limit: Decimal = Decimal("9.99")


@resource
async def shared_ledger():
    raise AssertionError("pass the ledger as Worker(resources={shared_ledger: ledger})")
    yield


def build_call(arguments: tuple[object, ...], **fields: str) -> Call:
    """Describe the current attempt. `fields` sets the optional attributes of `Call`."""
    context = current()
    keys = context.key, context.undo_key
    return Call(context.saga_id, context.step, *keys, context.attempt, repr(arguments), **fields)


def raise_injected_error(fault: Fault | None, call: Call) -> None:
    """Raise the exception that `fault` injects before the side effect of `call`, if any."""
    if fault is Fault.REJECTION:
        raise Declined(call.name)
    if fault is Fault.ERROR or (fault is Fault.FIRST_ATTEMPT_ERROR and call.attempt == 1):
        raise ConnectionError("the service is unavailable")
    if fault is Fault.NON_RETRYABLE_ERROR:
        raise ValueError("the request is invalid")


async def apply_effect(ledger: Ledger, call: Call) -> Receipt:
    row_id, fault = ledger.add_call(call), ledger.get_fault(call)
    raise_injected_error(fault, call)
    ledger.add_effect(call)
    if fault is Fault.LOST_RESPONSE:
        raise ConnectionError("the response was lost")
    while ledger.get_fault(call) is Fault.HANG:
        await asyncio.sleep(0.05)
    receipt = Receipt(reference=f"{call.name}/{call.key}")
    ledger.set_result(row_id, receipt)
    return receipt


async def run_step(*arguments: object) -> Receipt:
    return await apply_effect(shared_ledger.get(), build_call(arguments))


def run_compensation(key: str, receipt: Receipt | None, *arguments: object) -> None:
    """Remove the side effect that has the idempotency key `key`."""
    ledger = shared_ledger.get()
    call = build_call(arguments, result=repr(receipt), compensated_key=key)
    ledger.add_call(call)
    raise_injected_error(ledger.get_fault(call), call)
    ledger.remove_effect(key)


@step
async def reserve_stock(order: Order, quantity: int) -> Receipt:
    return await run_step(order, quantity)


# There is no attempt limit, so a fault keeps the saga COMPENSATING.
@reserve_stock.compensation(retry=Retry(base=0.5, cap=1))
async def release_stock(receipt: Receipt | None, order: Order, quantity: int) -> None:
    run_compensation(current().key, receipt, order, quantity)


@step
async def authorize_payment(order: Order) -> Receipt:
    return await run_step(order)


# There is one attempt, so a fault makes the saga STUCK.
@authorize_payment.compensation(retry=Retry(attempts=1))
async def void_authorization(receipt: Receipt | None, order: Order) -> None:
    run_compensation(current().key, receipt, order)


@step
async def capture_payment(order: Order) -> Receipt:
    return await run_step(order)


@step
async def ship_order(order: Order) -> Receipt:
    return await run_step(order)


@step(on_doubt="hold", retry=Retry(attempts=1))
async def transfer_funds(order: Order) -> Receipt:
    return await run_step(order)


@transfer_funds.compensation
async def return_funds(receipt: Receipt | None, order: Order) -> None:
    run_compensation(current().key, receipt, order)


@step(
    timeout=45,
    settle=0.1,
    retry=Retry(attempts=1_000, base=0.25, cap=1, within=1_800, unless=ValueError),
)
async def print_label(order: Order) -> Receipt:
    return await run_step(order)


@print_label.compensation(timeout=50)
async def discard_label(receipt: Receipt | None, order: Order) -> None:
    run_compensation(current().key, receipt, order)


def is_invalid_request(error: Exception) -> bool:
    return isinstance(error, ValueError)


@step(read_only=True, retry=Retry(base=0.05, unless=is_invalid_request))
async def check_address(order: Order) -> None:
    ledger, call = shared_ledger.get(), build_call((order,))
    ledger.add_call(call)
    raise_injected_error(ledger.get_fault(call), call)


@step
async def issue_coupon(order: Order) -> Receipt:
    return await run_step(order)


@step
async def revoke_coupon(coupon_key: str, receipt: Receipt | None, order: Order) -> None:
    run_compensation(coupon_key, receipt, order)


@issue_coupon.undo_with
async def withdraw_coupon(receipt: Receipt | None, order: Order) -> None:
    await revoke_coupon(current().key, receipt, order)


@step
async def notify_operator(report: Report) -> None:
    incident_names = [incident.name for incident in report.incidents]
    shared_ledger.get().add_call(build_call((report.status.value, incident_names)))


class Warehouse:
    """An external activity, which takes its idempotency key from the activity id."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @activity.defn
    async def book_dock(self, order: Order) -> Receipt:
        info = activity.info()
        call = Call(
            info.workflow_id, "book_dock", info.activity_id, None, info.attempt, repr((order,))
        )
        try:
            return await apply_effect(self._ledger, call)
        except Declined:
            raise ApplicationError("no dock is free", type="DockUnavailable") from None


book_dock = method_step(Warehouse.book_dock, rejects=["DockUnavailable"])


@book_dock.compensation
async def release_dock(receipt: Receipt | None, order: Order) -> None:
    run_compensation(current().key, receipt, order)


async def ship_after_approval(order: Order) -> Receipt:
    await approval.wait()
    await pivot(capture_payment(order))
    return await ship_order(order)


@saga
async def fulfill_order(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    await authorize_payment(order)
    return await ship_after_approval(order)


@saga(local=True)
async def fulfill_local_order(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    await authorize_payment(order)
    return await ship_after_approval(order)


@saga(dead_letter=notify_operator)
async def fulfill_monitored_order(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    await authorize_payment(order)
    return await ship_after_approval(order)


@saga
async def fulfill_parallel_order(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    await asyncio.gather(authorize_payment(order), transfer_funds(order))
    return await ship_after_approval(order)


@saga
async def fulfill_prepaid_order(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    await transfer_funds(order)
    return await ship_after_approval(order)


@saga
async def fulfill_discounted_order(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    await issue_coupon(order)
    return await ship_after_approval(order)


@saga
async def fulfill_labeled_order(order: Order) -> Receipt:
    await check_address(order)
    # A predicate in `.options()` runs in the workflow, which then schedules every attempt.
    retry = Retry(base=0.05, unless=is_invalid_request)
    await reserve_stock.options(retry=retry)(order, quantity=3)
    await print_label(order)
    return await ship_after_approval(order)


@saga(deadline=3_600)
async def prepare_parcel(order: Order) -> None:
    await print_label(order)


@saga
async def fulfill_nested_order(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    with suppress(Declined):
        async with savepoint():
            await transfer_funds(order)
            await authorize_payment(order)
    await prepare_parcel(order)
    return await ship_after_approval(order)


@saga
async def fulfill_routed_order(order: Order) -> Receipt:
    # A step with its own `task_queue` stores that queue for its compensation.
    await reserve_stock.options(task_queue=workflow.info().task_queue)(order, quantity=3)
    await authorize_payment(order)
    raise ExceptionGroup("the checks failed", [Declined("fraud_check"), ValueError("no address")])


@saga
async def fulfill_order_with_defect(order: Order) -> Receipt:
    await reserve_stock(order, quantity=3)
    await pivot()
    await capture_payment(order)
    if deployment.has_defect:
        raise KeyError(order.sku)
    return await ship_order(order)
