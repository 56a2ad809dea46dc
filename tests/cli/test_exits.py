"""The commands for sagas that are retrying or blocked."""

from sagas import Status

SOURCE = """
import sagas, shop
from sagas.engine import dispatcher
from sagas.engine.failures import Blocked

dispatcher.OVERDUE_SECONDS = 0.5

@sagas.saga(roll_forward=sagas.Retry(base=900))
async def pay_slowly(order: shop.Order) -> None:
    await shop.reserve_stock(order)
    await sagas.pivot(shop.charge_card(order))

@sagas.saga
async def reserve_and_block(order: shop.Order) -> None:
    await shop.reserve_stock(order)
    raise Blocked("a defect")
"""


async def start_worker(shop):
    (shop.directory / "troubled.py").write_text(SOURCE)
    await shop.start_worker("troubled", SAGAS_TASK_QUEUE=shop.task_queue)


async def test_overdue_pivot_step_is_listed_and_retried_in_bulk(idle_shop):
    shop, name = idle_shop, idle_shop.task_queue
    await start_worker(shop)
    order = await shop.start_order(saga="pay_slowly", listed_as=name, charge="down")
    await shop.wait_until_listed(1, saga=name, overdue=True)

    assert "RUNNING (overdue)" in (await shop("list", "--needs-person", "--saga", name)).stdout
    assert (await shop("abandon", "--saga", name, "--yes", "--json")).json == []
    details = (await shop("show", order.id)).stdout
    assert "`resolve --result` takes None" in details and "sagas resolve" in details
    cancel_result = await shop("cancel", order.id)
    assert cancel_result.exit_code == 0 and "unless its pivot step" in cancel_result.stdout
    order.set_faults(charge="")
    assert (await shop("retry", "--saga", name, "--wait")).exit_code == 0

    await order.wait_for_report(Status.COMPLETED)
    assert order.effects == ["reserve", "charge"]


async def test_forced_cancel_of_blocked_saga_needs_confirmation(idle_shop):
    await start_worker(idle_shop)
    order = await idle_shop.start_order(Status.BLOCKED, saga="reserve_and_block")

    assert "--force" in (await idle_shop("show", order.id)).stdout
    assert (await idle_shop("cancel", order.id)).exit_code == 0
    (await idle_shop("cancel", order.id, "--force")).assert_error(2, "--yes")
    for _ in range(2):
        assert (await idle_shop("cancel", order.id, "--force", "--yes", "--wait")).exit_code == 0

    await order.wait_for_report(Status.COMPENSATED)
    assert order.effects == ["reserve", "release"]
