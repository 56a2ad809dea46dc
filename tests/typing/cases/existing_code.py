"""Types of external steps and of `transaction()`."""

from typing import assert_type

from temporalio import activity

from sagas import method_step, remote_step, step, transaction
from tests.typing.cases.shop import Hold, Order


@activity.defn
async def hold_stock(order: Order) -> Hold:
    return Hold(id=1)


class Billing:
    @activity.defn
    async def charge_card(self, cents: int) -> str:
        return "paid"


@remote_step(name="PrintLabel", task_queue="shipping")
async def print_label(order: Order) -> bytes:
    raise NotImplementedError


hold_stock_step = step(hold_stock, rejects=["OutOfStock"])
charge_card_step = method_step(Billing.charge_card)


async def check_valid_calls(order: Order) -> None:
    async with transaction(deadline=60):
        assert_type(await hold_stock_step(order), Hold)
        assert_type(await charge_card_step(100), str)
        assert_type(await print_label(order), bytes)


async def check_invalid_calls(billing: Billing) -> None:
    await hold_stock_step("kettle")  # type: ignore[arg-type]
    await charge_card_step(billing)  # type: ignore[arg-type]
    await print_label()  # type: ignore[call-arg]
    transaction(task_queue="other")  # type: ignore[call-arg]


@activity.defn
async def release_stock(order: Order) -> None: ...


hold_stock_step.compensation(step(release_stock))


class Payments:
    @step
    async def charge_card(self, cents: int) -> str:
        return "paid"

    @charge_card.compensation
    async def refund_card(self, result: str | None, cents: int) -> None: ...

    @step(read_only=True)
    def get_limit(self) -> int:
        return 100


async def check_method_steps(payments: Payments) -> None:
    assert_type(await payments.charge_card(100), str)
    assert_type(await payments.get_limit(), int)
    await payments.charge_card("100")  # type: ignore[arg-type]
