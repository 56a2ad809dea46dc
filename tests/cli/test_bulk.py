import asyncio
import uuid
from collections import Counter

from sagas import Status, connect, pivot, saga
from tests.cli.terminal import Terminal
from tests.support.backends import TemporalBackend, wait_for_report
from tests.temporal.test_codec import XorCodec
from tests.temporal.test_recovery import (
    proceed_signal,
    terminate_workflow,
    wait_for_listed_statuses,
)


def is_waiting_for_signal(report):
    return bool(report.waiting_for)


def count_outcomes(*results):
    return Counter(entry["outcome"] for result in results for entry in result.json)


async def create_terminated_order(
    shop, wait_for=is_waiting_for_signal, saga="approve_order", **options
):
    order = await shop.start_order(wait_for, saga=saga, **options)
    await order.terminate_workflow()
    return order


async def test_bulk_retry_applies_filters_and_dry_run_changes_nothing(shop, operator):
    saga_name = f"saga-{uuid.uuid4()}"
    orders = await asyncio.gather(
        *(shop.start_order(Status.STUCK, listed_as=saga_name, ship="down") for _ in range(5)),
        shop.start_order(
            lambda report: len(report.incidents) == 2,
            saga="fulfil_order",
            listed_as=saga_name,
            ship="down",
            notify="down",
        ),
    )
    unmatched_order = await shop.start_order(Status.STUCK, ship="down")
    await shop.wait_until_listed(6, saga=saga_name, needs_person=True)
    for order in [*orders, unmatched_order]:
        order.set_faults(ship="", notify="")

    assert count_outcomes(await operator("retry", "--saga", saga_name, "--dry-run", "--json")) == {
        "planned": 6
    }
    assert not any("ship" in order.effects for order in orders)
    result = await operator("retry", "--saga", saga_name, "--concurrency", "2", "--wait")
    assert (result.exit_code, result.stdout.count("COMPLETED"), result.stderr) == (
        0,
        6,
        "6 sagas: 6 accepted.\n",
    )
    assert [order.effects.count("ship") for order in [*orders, unmatched_order]] == [1] * 6 + [0]


async def test_irreversible_bulk_change_requires_yes_option(shop, operator):
    saga_name = f"saga-{uuid.uuid4()}"
    order = await shop.start_order(Status.STUCK, listed_as=saga_name, ship="down")
    await shop.wait_until_listed(1, saga=saga_name, needs_person=True)
    (await operator("abandon", "--saga", saga_name)).assert_error(2, "abandon 1 saga", "--yes")
    assert not (await order.wait_for_report(Status.STUCK)).repairs
    assert (await operator("abandon", "--saga", saga_name, "--yes")).exit_code == 0
    await order.wait_for_report(Status.FAILED)


async def test_recover_compensates_terminated_saga_once(shop, operator):
    order = await create_terminated_order(shop)
    assert f"sagas recover {order.id}" in (await operator("show", order.id)).stdout
    for _ in range(2):
        result = await operator("recover", order.id)
        assert result.exit_code == 0 and "COMPENSATED" in result.stdout
    assert order.effects == ["reserve", "release"]


async def test_suggested_resume_completes_saga_terminated_after_pivot(shop, operator):
    order = await create_terminated_order(
        shop,
        lambda report: any(step.past_pivot for step in report.steps),
        "place_order",
        ship="hang",
    )
    recover_result = await operator("recover", order.id)
    assert recover_result.exit_code == 1 and "passed its pivot" in recover_result.stderr
    order.set_faults(ship="")
    suggestions = (await operator("show", order.id, "--json")).json["next"]
    commands = [suggestion["command"] for suggestion in suggestions]
    assert commands == [f"sagas resume {order.id}", f"sagas acknowledge {order.id}"]
    result = await operator("resume", order.id, "--wait", "--reason", "the carrier is back")
    assert result.exit_code == 0 and "the carrier is back" in result.stdout
    await order.wait_for_report(Status.COMPLETED)
    assert order.effects[:3] == ["reserve", "charge", "ship"] and "release" not in order.effects


async def test_concurrent_recover_all_compensates_once_and_skips_pivoted_saga(isolated_shop):
    await isolated_shop.start_worker("shop")
    orders = await asyncio.gather(*(create_terminated_order(isolated_shop) for _ in range(4)))
    pivoted_order = await create_terminated_order(
        isolated_shop, lambda report: report.pivoted, "place_order", ship="hang"
    )
    await isolated_shop.wait_until_listed(5, status="interrupted")

    results = await asyncio.gather(*(isolated_shop("recover", "--all", "--json") for _ in range(2)))
    assert [result.exit_code for result in results] == [0, 0]
    assert [order.effects for order in orders] == [["reserve", "release"]] * 4
    await isolated_shop.wait_until_listed(1, status="interrupted")
    final_result = await isolated_shop("recover", "--all", "--json")
    assert (final_result.exit_code, count_outcomes(final_result), final_result.json[0]["id"]) == (
        0,
        {"skipped": 1},
        pivoted_order.id,
    )
    assert pivoted_order.effects == ["reserve", "charge"]


async def test_retry_fails_and_recovery_stays_queued_without_worker(isolated_shop):
    worker = await isolated_shop.start_worker("shop")
    stuck_order, interrupted_order = (
        await isolated_shop.start_order(Status.STUCK, ship="down"),
        await create_terminated_order(isolated_shop),
    )
    await worker.kill_tree()
    await isolated_shop.restart_server()  # A restart clears the server's list of pollers.
    show_result = await isolated_shop("show", stuck_order.id)
    assert "STUCK" in show_result.stdout and "no worker polls" in show_result.stdout

    retry_result, recover_result = await asyncio.gather(
        isolated_shop("retry", stuck_order.id), isolated_shop("recover", interrupted_order.id)
    )
    assert retry_result.exit_code == 1 and "nothing was changed" in retry_result.stderr
    assert recover_result.exit_code == 5 and interrupted_order.effects == ["reserve"]
    await isolated_shop.start_worker("shop")
    await interrupted_order.wait_for_report(Status.COMPENSATED)


async def test_bulk_acknowledge_empties_the_list(shop, operator):
    saga_name = f"saga-{uuid.uuid4()}"
    orders = [await create_terminated_order(shop, listed_as=saga_name) for _ in range(2)]
    await shop.wait_until_listed(2, saga=saga_name, needs_person=True)
    (await operator("acknowledge", "--saga", saga_name)).assert_error(2, "--yes")
    result = await operator("acknowledge", "--saga", saga_name, "--yes", "--json")
    assert (result.exit_code, count_outcomes(result)) == (0, {"accepted": 2})
    await shop.wait_until_listed(0, saga=saga_name, needs_person=True)
    result = await operator("acknowledge", orders[0].id, "--json")
    assert (result.exit_code, count_outcomes(result)) == (0, {"skipped": 1})


async def test_recover_by_filter_needs_no_codec(address, queue, ledger, tmp_path):
    step_a, step_b = ledger.define_steps("AB")

    @saga(name=f"saga-{uuid.uuid4()}")
    async def place_order(is_pivot_passed: bool) -> None:
        await (pivot(step_b()) if is_pivot_passed else step_a())
        await proceed_signal.wait()

    async with TemporalBackend(await connect(address, codec=XorCodec()), queue) as temporal:
        handles = [await temporal.start_saga(place_order, value) for value in (False, True)]
        for handle in handles:
            await wait_for_report(handle, is_waiting_for_signal)
            await terminate_workflow(temporal, handle.id)
            await wait_for_listed_statuses(temporal, handle, ["INTERRUPTED"], needs_person=True)
        operator = Terminal(tmp_path, TEMPORAL_ADDRESS=address)
        result = await operator("recover", "--saga", place_order.name, "--json")
    assert result.exit_code == 0
    assert [(entry["outcome"], entry["status"]) for entry in result.json] == [
        ("skipped", "INTERRUPTED"),
        ("accepted", "COMPENSATED"),
    ]
    assert ledger.remaining_effects == ["B"]
