"""Steps under decorators, steps on methods, and existing activities as compensations."""

import functools
import inspect
from dataclasses import dataclass

import pytest
from temporalio import activity

from sagas import DefinitionError, Plugin, Rejected, RolledBack, UsageError, saga, step
from sagas.testing import Harness, explore


def wrap_call(fn):
    if inspect.iscoroutinefunction(fn):

        @functools.wraps(fn)
        async def await_function(*args, **kwargs):
            return await fn(*args, **kwargs)

        return await_function
    return wrap_synchronously(fn)


def wrap_synchronously(fn):
    @functools.wraps(fn)
    def call_function(*args, **kwargs):
        return fn(*args, **kwargs)

    return call_function


@step(read_only=True)
async def reject_order() -> None:
    raise Rejected


@pytest.mark.parametrize("decorate", [wrap_call, wrap_synchronously])
async def test_decorators_work_above_and_below_step(backend, decorate):
    log = []

    @decorate
    @step
    @wrap_synchronously
    async def reserve_item(item: str) -> str:
        log.append(f"reserve {item}")
        return item

    @reserve_item.compensation
    async def release_item(result: str | None, item: str) -> None:
        log.append(f"release {result}")

    @saga
    async def place_order() -> None:
        await reserve_item("a")
        await reserve_item.options(timeout=60)("b")
        await reject_order()

    await backend.run_expecting_error(RolledBack, place_order)
    assert await reserve_item("c") == "c"
    assert log == ["reserve a", "reserve b", "release b", "release a", "reserve c"]
    assert list(Plugin(reserve_item).registry.steps) == ["reserve_item"]
    assert list(inspect.signature(reserve_item).parameters) == ["item"]


class Payments:
    def __init__(self):
        self.log = []

    @step
    async def charge_card(self, cents: int) -> str:
        self.log.append(f"charge {cents}")
        return "charge-1"

    @charge_card.compensation
    def refund_card(self, charge_id: str | None, cents: int) -> None:
        self.log.append(f"refund {charge_id}")

    @wrap_call
    @step(read_only=True)
    def check_limit(self, cents: int) -> None:
        self.log.append("check")
        raise Rejected


def define_payment_saga(payments):
    @saga
    async def pay_order() -> None:
        await payments.charge_card(5)
        await payments.check_limit(5)

    return pay_order


async def test_method_step_and_its_compensation_run_on_instance(backend):
    payments = Payments()
    await backend.run_expecting_error(RolledBack, define_payment_saga(payments))
    assert payments.log == ["charge 5", "check", "refund charge-1"]


async def test_method_step_can_be_mocked_and_explored():
    payments = Payments()
    pay_order = define_payment_saga(payments)
    async with Harness() as harness:
        harness.mock(payments.check_limit, lambda cents: None)
        await harness.run(pay_order)
    assert payments.log == ["charge 5"]

    async def run_scenario(harness):
        harness.mock(payments.check_limit, lambda cents: None)
        return await harness.start(pay_order)

    await explore(run_scenario)
    assert "refund charge-1" in payments.log


async def test_method_step_requires_exactly_one_instance():
    with pytest.raises(DefinitionError, match="no instance"):
        Plugin(Payments.charge_card)
    with pytest.raises(DefinitionError, match="two instances"):
        Plugin(Payments().charge_card, Payments().charge_card)
    with pytest.raises(UsageError, match="instance of Payments"):
        await Payments.charge_card(5)


@dataclass
class Order:
    id: str


def define_charge_step():
    @activity.defn
    async def charge_order(order: Order, account: str) -> str:
        return "charge-1"

    return step(charge_order)


async def test_existing_activity_is_compensation(backend):
    log, by_argument, by_result = [], define_charge_step(), step(name="B")(define_hold())

    @activity.defn
    async def refund_order(account: str, request: Order, reason: str = "rollback") -> None:
        log.append((account, request, reason))

    @activity.defn
    async def release_hold(hold_id: int | None) -> None:
        log.append(hold_id)

    by_argument.compensation(refund_order, timeout=60)
    by_result.compensation(step(release_hold))

    @saga
    async def place_order() -> None:
        await by_argument(Order("order-1"), "ann")
        await by_result()
        await reject_order()

    await backend.run_expecting_error(RolledBack, place_order)
    assert log == [7, ("ann", Order("order-1"), "rollback")]
    async with Harness() as harness:
        harness.mock("refund_order", lambda *args: log.append("mock"))
        with pytest.raises(RolledBack):
            await harness.run(place_order)
    assert log[2:] == [7, "mock"]


def define_hold():
    async def hold_funds() -> int:
        return 7

    return hold_funds


def test_activity_whose_parameter_has_no_certain_source_is_refused():
    @activity.defn
    async def refund_charge(charge_id: str) -> None: ...

    with pytest.raises(DefinitionError, match=r"parameter charge_id is neither.*undo_with"):
        define_charge_step().compensation(refund_charge)
