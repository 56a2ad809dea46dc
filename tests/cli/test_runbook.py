"""Follows the runbook: each test causes one section's problem and runs that section's commands."""

import re
import shlex
from itertools import pairwise

import pytest

from sagas import Status, connect
from sagas.client.dev_server import start_dev_server
from tests.cli.conftest import Shop
from tests.docs.pages import ROOT, parse_page

RUNBOOK = "docs/how-to/runbook.md"
SOURCE = """
from pathlib import Path
from temporalio import workflow
import sagas, shop
from sagas.engine import dispatcher
from sagas.engine.failures import Blocked
from shop import approve_order, place_order

dispatcher.OVERDUE_SECONDS = 0.5

@sagas.saga(roll_forward=sagas.Retry(base=900))
async def ship_slowly(order: shop.Order) -> None:
    await sagas.pivot()
    await shop.ship_order(order)

@sagas.saga
async def reserve_with_defect(order: shop.Order) -> None:
    await shop.reserve_stock(order)
    with workflow.unsafe.sandbox_unrestricted():
        if Path(f"{order.name}.defect").read_text():
            raise Blocked("a defect")
"""


def read_commands():
    """Return the arguments of each `sagas` command of the runbook, by section title."""
    commands, title = {}, None
    for previous, token in pairwise(parse_page(RUNBOOK)):
        if previous.type == "heading_open":
            title = token.content
        elif token.type == "fence":
            lines = re.findall(r"^\$ sagas (.*)", token.content, re.MULTILINE)
            commands.setdefault(title, []).extend(map(shlex.split, lines))
    return commands


COMMANDS = read_commands()


@pytest.fixture(scope="module")
async def shop(tmp_path_factory):
    """The application on a server of its own, because the commands select every saga."""
    async with await start_dev_server() as server:
        client = await connect(server.client.service_client.config.target_host)
        async with Shop(tmp_path_factory.mktemp("runbook"), client) as shop:
            (shop.directory / "troubled.py").write_text(SOURCE)
            await shop.start_worker("troubled", SAGAS_TASK_QUEUE=shop.task_queue)
            yield shop


async def run_commands(shop, commands, exit_codes=(0,)):
    results = [await shop(*arguments) for arguments in commands]
    assert all(result.exit_code in exit_codes for result in results), results
    return [result.stdout for result in results]


@pytest.fixture(autouse=True)
async def check_list_is_emptied(shop):
    yield
    await shop.wait_until_listed(0, needs_person=True)


def test_every_alert_has_an_action_and_every_section_has_a_test():
    (rules_path,) = ROOT.glob("deploy/**/alerts.yml")
    for alert in re.findall(r"alert: (\w+)", rules_path.read_text()):
        assert f"`{alert}`" in (ROOT / RUNBOOK).read_text()
    assert len(COMMANDS) == 8


async def test_outage_is_one_row_and_one_retry(shop):
    orders = [
        await shop.start_order(Status.STUCK, saga_id=saga_id, charge="reject", release="down")
        for saga_id in ("order-1", None)
    ]
    await shop.wait_until_listed(2, needs_person=True)
    groups, details = await run_commands(shop, COMMANDS["Triage"])
    assert re.search(r"2 +place_order +release_stock +ConnectionError +\S+ +order-1", groups)
    assert "sagas retry order-1" in details
    for order in orders:
        order.set_faults(release="")
    await run_commands(shop, COMMANDS["STUCK"][:1])
    assert [order.effects for order in orders] == [["reserve", "release"]] * 2


async def test_stuck_sagas_are_resolved_rejected_and_abandoned(shop):
    resolved = await shop.start_order(Status.STUCK, saga_id="order-2", ship="down")
    rejected = await shop.start_order(Status.STUCK, saga_id="order-3", charge="down")
    abandoned = await shop.start_order(Status.STUCK, saga_id="order-4", ship="down")
    await run_commands(shop, COMMANDS["STUCK"][1:])
    await resolved.wait_for_report(Status.COMPLETED)
    await rejected.wait_for_report(Status.COMPENSATED)
    await abandoned.wait_for_report(Status.FAILED)
    assert (resolved.effects, rejected.effects) == (["reserve", "charge"], ["reserve", "release"])
    await run_commands(shop, [["acknowledge", abandoned.id]])


async def test_overdue_step_is_retried(shop):
    order = await shop.start_order(saga="ship_slowly", ship="down")
    await shop.wait_until_listed(1, overdue=True)
    assert "`resolve --result` takes str" in (await shop("show", order.id)).stdout
    order.set_faults(ship="")
    listing, _ = await run_commands(shop, COMMANDS["Overdue"])
    assert order.id in listing and order.effects == ["ship"]


async def test_blocked_sagas_continue_or_roll_back(shop):
    fixed, broken = [
        await shop.start_order(Status.BLOCKED, "reserve_with_defect", saga_id, defect="yes")
        for saga_id in ("order-5", "order-6")
    ]
    fixed.set_faults(defect="")
    retry, cancel = COMMANDS["BLOCKED"]
    # Temporal may retry the workflow task first, and the command is then refused.
    await run_commands(shop, [retry], exit_codes=(0, 1, 4))
    await run_commands(shop, [cancel])
    await fixed.wait_for_report(Status.COMPLETED)
    report = await broken.wait_for_report(Status.COMPENSATED)
    assert [repair.reason for repair in report.repairs] == ["the code cannot be fixed"]
    assert (fixed.effects, broken.effects) == (["reserve"], ["reserve", "release"])


async def test_interrupted_sagas_are_recovered_or_resumed(shop):
    before_pivot = await shop.start_order(lambda report: report.waiting_for, "approve_order")
    past_pivot = await shop.start_order(Status.STUCK, ship="down")
    for order in (before_pivot, past_pivot):
        await order.terminate_workflow()
    past_pivot.set_faults(ship="")
    await shop.wait_until_listed(2, status=Status.INTERRUPTED)
    assert "retention is about to delete" in (await shop("list", "--needs-person")).stderr
    await run_commands(shop, COMMANDS["INTERRUPTED"])
    assert before_pivot.effects == ["reserve", "release"]
    assert past_pivot.effects == ["reserve", "charge", "ship"]


async def test_failed_sagas_are_resumed_or_acknowledged(shop):
    resumed = await shop.start_order(Status.STUCK, saga_id="order-7", ship="down")
    acknowledged = await shop.start_order(
        Status.STUCK, saga_id="order-8", charge="reject", release="down"
    )
    await run_commands(shop, [["abandon", resumed.id, acknowledged.id, "--wait"]])
    resumed.set_faults(ship="")
    await run_commands(shop, COMMANDS["FAILED or COMPENSATION_FAILED"])
    assert (resumed.effects, acknowledged.effects) == (["reserve", "charge", "ship"], ["reserve"])
    assert (await acknowledged.wait_for_report(Status.COMPENSATION_FAILED)).acknowledged
    await shop.wait_until_listed(0, needs_person=True)
    assert "COMPENSATION_FAILED (acknowledged)" in (await shop("list")).stdout


async def test_unstarted_saga_is_found_and_cancelled(shop, tmp_path):
    async with Shop(tmp_path, shop.client) as unserved_shop:
        order = await unserved_shop.start_order(saga_id="order-9")
        await shop.wait_until_listed(1, status=Status.PENDING)
        listing, doctor, cancel = COMMANDS["Not started"]
        assert order.id in (await shop(*listing)).stdout
        assert unserved_shop.task_queue in (await shop(*doctor)).stdout
        await run_commands(shop, [cancel])
        await unserved_shop.start_worker("shop")
        await order.wait_for_report(Status.COMPENSATED)
        assert order.effects == []
        await shop.wait_until_listed(0, status=[status for status in Status if status.is_open])
        await run_commands(shop, COMMANDS["Nothing is listed, but nothing moves"])
