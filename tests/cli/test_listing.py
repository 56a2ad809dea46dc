"""Causes, groups, values, retention warnings, `--watch` and completion in `list` and `show`."""

import json
import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from temporalio import activity

from sagas import Retry, Status, connect, find, saga, step
from sagas.cli import retention
from sagas.cli.causes import CauseReader
from sagas.client.start import start_listed_workflow
from sagas.runtimes.temporal.history import pending_runs
from tests.cli.shop import Base85Codec
from tests.support.backends import TemporalBackend, wait_for_report, wait_until


def split_rows(result):
    return [line.split() for line in result.stdout.splitlines()[1:]]


async def test_list_prints_causes_and_groups_one_outage_into_one_row(shop, operator):
    name = f"saga-{uuid.uuid4()}"
    stuck_orders = [
        await shop.start_order(
            Status.STUCK, listed_as=name, charge="reject", release=f"503 #{index}"
        )
        for index in range(3)
    ]
    declined = await shop.start_order(Status.COMPENSATED, listed_as=name, charge="reject: no funds")
    completed = await shop.start_order(Status.COMPLETED, listed_as=name)
    await shop.wait_until_listed(3, saga=name, status="stuck")
    await shop.wait_until_listed(2, saga=name, status=["compensated", "completed"])

    assert {row[3]: row[4:] for row in split_rows(await operator("list", "--saga", name))} == {
        **{order.id: ["release_stock:", "ConnectionError"] for order in stuck_orders},
        declined.id: ["charge_card:", "Declined"],
        completed.id: [],
    }
    (entry,) = (await operator("list", "--saga", name, "--status", "compensated", "--json")).json
    assert (entry["step"], entry["error"]) == ("charge_card", "Declined")
    assert entry["cause"] == "Declined: reject: no funds"

    result = await operator("list", "--saga", name, "--group-by", "saga,step,error", "--limit", "1")
    ((*group, _, oldest_id),) = split_rows(result)
    assert (group, oldest_id) == (
        ["3", name, "release_stock", "ConnectionError"],
        stuck_orders[0].id,
    )
    assert "Showing the first 1" in result.stderr
    groups = (await operator("list", "--saga", name, "--group-by", "error", "--json")).json
    counts = {group["error"]: group["count"] for group in groups}
    assert counts == {"ConnectionError": 3, "Declined": 1, None: 1}
    (await operator("list", "--group-by", "colour")).assert_error(2, "'colour'", "saga, step")


async def test_causes_distinguish_no_worker_start_delay_and_unknown_name(shop, monkeypatch):
    monkeypatch.setattr(pending_runs, "START_THRESHOLD", timedelta(0))
    name = f"saga-{uuid.uuid4()}"
    await start_listed_workflow(shop.client, name, name, id=name, task_queue=name)
    delay = {"id": f"{name}-delayed", "task_queue": name, "start_delay": timedelta(days=1)}
    await start_listed_workflow(shop.client, name, name, **delay)
    unknown = await shop.start_order(Status.BLOCKED, saga=name)
    await shop.wait_until_listed(2, saga=name, needs_person=True)
    await shop.wait_until_listed(3, saga=name)

    rows = [row async for row in find(shop.client, saga=name)]
    causes = await CauseReader(shop.client).read_causes(rows)
    await unknown.terminate_workflow()

    errors = {row.id: cause.error for row, cause in zip(rows, causes, strict=True)}
    assert (errors[name], errors[f"{name}-delayed"]) == ("no worker", "start delay")
    # The history has no error if the first workflow task timed out.
    assert errors[unknown.id] in ("NotFoundError", "Blocked")


async def test_retention_warning_covers_only_pending_compensations_near_deletion(
    shop, operator, monkeypatch
):
    name = f"saga-{uuid.uuid4()}"
    owing = await shop.start_order(
        lambda report: report.waiting_for, saga="approve_order", listed_as=name
    )
    await owing.terminate_workflow()
    await shop.wait_until_listed(1, saga=name, status="interrupted")
    pivoted = await shop.start_order(Status.STUCK, listed_as=name, ship="down")
    await pivoted.terminate_workflow()
    await shop.wait_until_listed(2, saga=name, status="interrupted")

    # The development server retains workflows for one day. The limit hides the row of `owing`.
    result = await operator("list", "--saga", name, "--limit", "1")
    assert f"delete 1 saga with pending compensations, starting with {owing.id!r}" in result.stderr
    checks = (await operator("doctor", "--task-queue", shop.task_queue, "--json")).json["checks"]
    assert {check["name"]: check["outcome"] for check in checks}["retention"] == "warning"

    monkeypatch.setattr(retention, "_MIN_WARNING_PERIOD", timedelta(hours=1))
    rows = [row async for row in find(shop.client, saga=name)]
    assert await retention.build_retention_warning(CauseReader(shop.client), rows) is None


async def test_show_prints_values_and_result_type_and_truncates_only_text(shop, operator):
    order = await shop.start_order(Status.STUCK, ship="down")
    text = (await operator("show", order.id)).stdout
    assert f'Input    {{"name": "{order.name}"}}' in text
    assert f'args    {{"name": "{order.name}"' in text
    assert "`resolve --result` takes str" in text

    parcel = "\x1b[2J\u202e" + "x" * 1_000
    await operator("resolve", order.id, "--result", json.dumps(parcel), "--wait")
    text = (await operator("show", order.id)).stdout
    assert 'result  "\\u001b[2J\\u202exxx' in text and "x" * 300 not in text
    assert (await operator("show", order.id, "--json")).json["steps"][2]["result"] == parcel


async def test_values_and_causes_are_decoded_with_codec(client, address, queue, idle_shop):
    @step(read_only=True, retry=Retry(attempts=1))
    async def check_card(card: str) -> None:
        raise ValueError(card)

    @saga(name=queue)
    async def pay_order(card: str) -> None:
        await check_card(card)

    converter = replace(client.data_converter, payload_codec=Base85Codec())
    async with TemporalBackend(await connect(address, data_converter=converter), queue) as backend:
        handle = await backend.start_saga(pay_order, "4111")
        await wait_for_report(handle, Status.COMPENSATED)
    await idle_shop.wait_until_listed(1, saga=queue, status="compensated")

    codec = ("--codec", "shop:Base85Codec")
    assert split_rows(await idle_shop("list", "--saga", queue))[0][4:] == ["needs", "--codec"]
    decoded_rows = split_rows(await idle_shop("list", "--saga", queue, *codec))
    assert decoded_rows[0][4:] == ["check_card:", "ValueError"]
    assert 'args    "4111"' in (await idle_shop("show", handle.id, *codec)).stdout


@pytest.mark.parametrize("is_external", [False, True])
async def test_show_prints_time_of_next_attempt(temporal, operator, is_external):
    async def read_stock() -> None:
        raise ConnectionError

    declare_step = step(read_only=True, retry=Retry(attempts=5, base=600, cap=600, within=86_400))
    failing_step = declare_step(activity.defn(read_stock) if is_external else read_stock)

    @saga
    async def audit_stock() -> None:
        await failing_step()

    started_at = datetime.now(UTC)
    await temporal.start_worker(audit_stock, failing_step)
    handle = await temporal.start_saga(audit_stock)

    async def get_next_attempts():
        return (await operator("show", handle.id, "--json")).json["next_attempts"]

    await wait_for_report(handle, lambda report: report.steps and report.steps[0].error)
    (attempt,) = await wait_until(get_next_attempts)
    assert (attempt["name"], attempt["call"]) == ("read_stock", 1)
    assert datetime.fromisoformat(attempt["at"]) > started_at + timedelta(minutes=4)
    text = (await operator("show", handle.id)).stdout
    assert "Retry    read_stock (call 1): next attempt at " in text


async def test_watch_prints_each_change_and_show_exits_when_saga_closes(shop, operator):
    name = f"saga-{uuid.uuid4()}"
    order = await shop.start_order(Status.STUCK, listed_as=name, ship="down")
    await shop.wait_until_listed(1, saga=name, status="stuck")
    async with operator:
        list_process = operator.start_process("list", "--saga", name, "--watch", "--json")
        show_process = operator.start_process("show", order.id, "--watch", TTY_INTERACTIVE="0")
        await list_process.wait_for_output('"STUCK"')
        await show_process.wait_for_output("STUCK")
        order.set_faults(ship="")
        await operator("retry", order.id)

        assert await show_process.wait_for_exit() == 0
        await list_process.wait_for_output('"COMPLETED"')
    assert 'result  "parcel for 100"' in show_process.output
    assert json.loads(list_process.output.splitlines()[0])[0]["step"] == "ship_order"


@pytest.mark.parametrize(
    ("words", "expected"), [("sagas sh", "show"), ("sagas list --status st", "stuck")]
)
async def test_bash_completes_commands_and_statuses(idle_shop, words, expected):
    variables = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    result = await idle_shop(_SAGAS_COMPLETE="complete_bash", **variables)
    assert result.stdout.split() == [expected]
