"""`sagas compensate`, and children in `sagas show`."""

from sagas import Status

SOURCE = """
import sagas, shop

@sagas.saga
async def reserve_only(order: shop.Order) -> None:
    await shop.reserve_stock(order)

@sagas.saga
async def reserve_in_child(order: shop.Order) -> None:
    await reserve_only.run_child(f"child-{order.name}", order)

@sagas.saga
async def reserve_finally(order: shop.Order) -> None:
    await shop.reserve_stock(order)
    await sagas.pivot()
"""


async def test_completed_sagas_are_compensated_by_id_and_in_bulk(idle_shop):
    shop, name = idle_shop, idle_shop.task_queue
    (shop.directory / "refunds.py").write_text(SOURCE)
    await shop.start_worker("refunds", SAGAS_TASK_QUEUE=shop.task_queue)
    parent, other, final = [
        await shop.start_order(Status.COMPLETED, saga=saga, listed_as=name)
        for saga in ("reserve_in_child", "reserve_only", "reserve_finally")
    ]
    await shop.wait_until_listed(3, saga=name, status=Status.COMPLETED)

    (await shop("compensate", "--saga", name)).assert_error(2, "--yes")
    results = (await shop("compensate", "--saga", name, "--yes", "--json")).json
    assert {result["id"]: (result["outcome"], result["status"]) for result in results} == {
        parent.id: ("accepted", "COMPENSATED"),
        other.id: ("accepted", "COMPENSATED"),
        final.id: ("skipped", "COMPLETED"),
    }
    refused = await shop("compensate", final.id)
    assert refused.exit_code == 1 and "@reserve_finally.compensation" in refused.stderr
    repeated = await shop("compensate", parent.id)
    assert repeated.exit_code == 0 and f"child-{parent.name}" in repeated.stdout
    assert parent.effects == other.effects == ["reserve", "release"]
    assert final.effects == ["reserve"]
