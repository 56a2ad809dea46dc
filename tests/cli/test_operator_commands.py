"""Tests of the commands that an operator runs without access to the application's code."""

import asyncio
import subprocess
import uuid

import pytest

from sagas import Status

MALICIOUS_TEXT = "' OR \"1\"='1 \\ [/bold] :smile: $(id) `id` \x1b]0;x\x07\x1b[2J\x9b\u202e\nFAKE é"


def parse_suggested_command(result, verb):
    """Return the arguments of the suggested `sagas <verb>` command, as Bash splits them."""
    (command,) = [
        line for line in result.stdout.splitlines() if line.startswith(f"  sagas {verb} ")
    ]
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"]).decode()
    return words.split("\0")[1:-1]


async def test_stuck_compensation_is_listed_diagnosed_and_retried(shop, operator):
    saga_name = f"saga-{uuid.uuid4()}"
    order = await shop.start_order(
        Status.STUCK, listed_as=saga_name, charge="reject: no funds", release="503"
    )
    await shop.start_order(Status.COMPLETED, listed_as=saga_name)
    await shop.wait_until_listed(1, saga=saga_name, needs_person=True)

    list_result = await operator("list", "--needs-person", "--saga", saga_name)
    assert [line.split()[::3] for line in list_result.stdout.splitlines()[1:]] == [
        ["STUCK", order.id]
    ]
    assert f"sagas show {order.id}" in list_result.stderr
    show_result = await operator("show", order.id)
    pending_line = "Pending  release_stock, to compensate reserve_stock"
    for fragment in ("no funds", "ConnectionError: 503", pending_line):
        assert fragment in show_result.stdout

    assert (await operator(*parse_suggested_command(show_result, "retry"), "--wait")).exit_code == 4
    order.set_faults(release="")
    assert (
        await operator(
            *parse_suggested_command(show_result, "retry"), "--reason", "service restored", "--wait"
        )
    ).exit_code == 0
    assert order.effects == ["reserve", "release"]
    assert "service restored" in (await operator("show", order.id)).stdout
    repeated_result = await operator("retry", order.id)
    assert repeated_result.exit_code == 1
    assert "retry requires status STUCK, but the saga is COMPENSATED" in repeated_result.stderr


@pytest.mark.parametrize("id_prefix", ["", "-"])
async def test_control_characters_in_ids_and_errors_are_escaped(shop, operator, id_prefix):
    saga_name = f"{uuid.uuid4()}{MALICIOUS_TEXT}"
    order = await shop.start_order(
        Status.STUCK, saga_id=id_prefix + saga_name, listed_as=saga_name, ship=MALICIOUS_TEXT
    )
    await shop.wait_until_listed(1, saga=saga_name, needs_person=True)
    show_result = await operator("show", "--", order.id)
    list_result = await operator("list", "--saga", saga_name, "--json")
    assert [entry["id"] for entry in list_result.json] == [order.id]
    results = [
        show_result,
        list_result,
        await operator("list", "--saga", saga_name),
        await operator("list", "--saga", saga_name, FORCE_COLOR="1"),
        await operator("show", "--mermaid", "--", order.id),
        await operator("retry", "--saga", saga_name, "--dry-run"),
        await operator("reject", "--call", MALICIOUS_TEXT, "--", order.id),
        await operator("show", MALICIOUS_TEXT),
    ]
    for result in results:
        output = result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        assert not any(sequence in output for sequence in ("\x1b]", "\x1b[2J", "\x07", "\x9b"))
        assert not any(sequence in output for sequence in ("\u202e", "\nFAKE"))
    assert show_result.stdout.count("[/bold] :smile:") >= 2

    order.set_faults(ship="")
    assert (await operator(*parse_suggested_command(show_result, "retry"))).exit_code == 0
    await order.wait_for_report(Status.COMPLETED)


async def test_resolve_validates_result_and_saga_continues_with_it(shop, operator):
    order = await shop.start_order(Status.STUCK, ship="reject: no van")
    invalid_result = await operator("resolve", order.id, "--result", "7")
    assert invalid_result.exit_code == 1 and "valid string" in invalid_result.stderr
    result = await operator("resolve", order.id, "--result", "-", "--wait", stdin=b'"by bike"')
    assert result.exit_code == 0
    assert await shop.client.get_workflow_handle(order.id).result() == "by bike"
    assert order.effects == ["reserve", "charge"]


async def test_pivot_with_unknown_outcome_shows_idempotency_key_and_rolls_back_on_reject(
    shop, operator
):
    order = await shop.start_order(charge="no reply")
    report = await order.wait_for_report(Status.STUCK)
    show_result = await operator("show", order.id)
    assert f"The outcome is unknown. Idempotency key: {report.steps[1].key}" in show_result.stdout
    result = await operator(*parse_suggested_command(show_result, "reject"), "--wait", "--json")
    assert [(entry["outcome"], entry["status"]) for entry in result.json] == [
        ("accepted", "COMPENSATED")
    ]
    assert order.effects == ["reserve", "release"]


async def test_abandoned_saga_shows_pending_compensations(shop, operator):
    order = await shop.start_order(Status.STUCK, charge="reject", release="gone")
    assert (await operator("abandon", order.id, "--wait")).exit_code == 0
    diagnosis = (await operator("show", order.id, "--json")).json
    assert (diagnosis["status"], diagnosis["owed"]) == ("COMPENSATION_FAILED", [1])
    assert order.effects == ["reserve"]


async def test_call_option_selects_one_of_several_stuck_steps(shop, operator):
    order = await shop.start_order(saga="fulfil_order", ship="down", notify="down")
    await order.wait_for_report(lambda report: len(report.incidents) == 2)
    order.set_faults(ship="", notify="")
    ambiguous_result = await operator("retry", order.id)
    assert (
        ambiguous_result.exit_code == 1
        and "--call" in ambiguous_result.stderr
        and "2 (notify_customer)" in ambiguous_result.stderr
    )
    assert (await operator("retry", order.id, "--call", "2")).exit_code == 0
    assert (
        await operator("resolve", order.id, "--call", "ship_order", "--result", '"x"')
    ).exit_code == 0
    await order.wait_for_report(Status.COMPLETED)
    assert order.effects == ["notify"]


async def test_cancel_rolls_back_before_pivot_and_is_refused_after_pivot(shop, operator):
    unpivoted_order = await shop.start_order(
        lambda report: report.waiting_for, saga="approve_order"
    )
    pivoted_order = await shop.start_order(lambda report: report.pivoted, ship="hang")
    result = await operator("cancel", unpivoted_order.id, pivoted_order.id, "--wait", "--json")
    assert (result.exit_code, [entry["outcome"] for entry in result.json]) == (
        1,
        ["accepted", "failed"],
    )
    assert "passed its pivot" in result.json[1]["detail"]
    assert unpivoted_order.effects == ["reserve", "release"]
    pivoted_order.set_faults(ship="")
    await pivoted_order.wait_for_report(Status.COMPLETED)


async def test_send_validates_signal_and_records_reason(shop, operator):
    order = await shop.start_order(lambda report: report.waiting_for, saga="approve_order")
    assert f"sagas send {order.id} approval" in (await operator("show", order.id)).stdout
    assert "its signals are: approval" in (await operator("send", order.id, "aproval", "1")).stderr
    assert "boolean" in (await operator("send", order.id, "approval", '"maybe"')).stderr
    assert (await operator("send", order.id, "approval", "false", "--dry-run")).exit_code == 0
    assert (
        await operator("send", order.id, "approval", "true", "--reason", "by phone")
    ).exit_code == 0
    workflow_handle = shop.client.get_workflow_handle(order.id)
    assert await workflow_handle.result() is True
    assert "by phone" in (await workflow_handle.fetch_history()).to_json()


async def test_show_reports_step_task_queue_without_pollers(shop, operator):
    run_result = await shop("run", "shop:audit_stock", "--no-wait", "--json")
    order = shop.create_order()
    order.id = run_result.json["id"]
    await order.wait_for_report(lambda report: report.steps)
    show_result = await operator("show", order.id, "--json")
    assert show_result.json["blocked_by"] == [
        f"no worker polls task queue '{shop.task_queue}-warehouse'"
    ]


async def test_profile_selects_server_and_is_repeated_in_suggested_command(shop, operator):
    order = await shop.start_order(Status.STUCK, ship="down")
    config_path = operator.directory / "temporal.toml"
    config_path.write_text(f'[profile.prod]\naddress = "{operator.env.pop("TEMPORAL_ADDRESS")}"\n')
    show_result = await operator(
        "show", order.id, "--profile", "prod", TEMPORAL_CONFIG_FILE=str(config_path)
    )
    assert parse_suggested_command(show_result, "retry") == ["retry", order.id, "--profile", "prod"]


async def test_codec_option_decodes_payloads_that_history_stores_encoded(idle_shop):
    idle_shop.env["SAGAS_CODEC"] = "shop:Base85Codec"
    await idle_shop.start_worker("shop")
    order = idle_shop.create_order(charge="reject: secret", release="down")
    order.id = f"encoded-{uuid.uuid4()}"
    assert (await idle_shop("run", "shop:place_order", *order.run_arguments)).exit_code == 4
    del idle_shop.env["SAGAS_CODEC"]
    (await idle_shop("show", order.id)).assert_error(1, "binary/base85", "--codec")
    show_result = await idle_shop("show", order.id, "--codec", "shop:Base85Codec")
    assert "secret" in show_result.stdout
    order.set_faults(release="")
    assert (
        await idle_shop(*parse_suggested_command(show_result, "retry"), "--wait")
    ).exit_code == 0
    assert order.effects == ["reserve", "release"]
    history = await idle_shop.client.get_workflow_handle(order.id).fetch_history()
    serialized_history = b"".join(event.SerializeToString() for event in history.events)
    assert order.name.encode() not in serialized_history and b"secret" not in serialized_history


async def test_list_applies_status_filter_age_filter_and_limit(shop, operator):
    saga_name = f"saga-{uuid.uuid4()}"
    completed_order, compensated_order, stuck_order = await asyncio.gather(
        shop.start_order(Status.COMPLETED, listed_as=saga_name),
        shop.start_order(Status.COMPENSATED, listed_as=saga_name, charge="reject"),
        shop.start_order(Status.STUCK, listed_as=saga_name, ship="down"),
    )
    await shop.wait_until_listed(3, saga=saga_name, status=["completed", "compensated", "stuck"])

    async def list_ids(*options):
        result = await operator("list", "--json", "--saga", saga_name, *options)
        return {entry["id"] for entry in result.json}

    assert await list_ids() == {completed_order.id, compensated_order.id, stuck_order.id}
    assert await list_ids("--status", "Stuck, compensated") == {
        compensated_order.id,
        stuck_order.id,
    }
    assert await list_ids("--status", "COMPLETED", "--status", "stuck") == {
        completed_order.id,
        stuck_order.id,
    }
    assert await list_ids("--older-than", "1h") == set()
    assert len(await list_ids("--older-than", "0s", "--limit", "2")) == 2


async def test_doctor_reports_failed_checks_until_worker_starts(isolated_shop):
    def get_check_outcomes(result):
        return {check["name"]: check["outcome"] for check in result.json["checks"]}

    initial_result = await isolated_shop("doctor", "--json")
    assert (
        initial_result.exit_code == 1
        and "temporal operator search-attribute create" in initial_result.stdout
    )
    failed_checks = [
        check
        for check, outcome in get_check_outcomes(initial_result).items()
        if outcome == "failed"
    ]
    assert failed_checks == ["search attributes", "pollers"]
    (await isolated_shop("list")).assert_error(1, "lacks the search attributes")
    unknown_namespace_result = await isolated_shop("doctor", "--json", "--namespace", "nowhere")
    assert get_check_outcomes(unknown_namespace_result) == {"server": "ok", "namespace": "failed"}

    await isolated_shop.start_worker("shop")
    await isolated_shop.start_order(Status.STUCK, ship="down")
    await isolated_shop.wait_until_listed(1, needs_person=True)
    final_result = await isolated_shop("doctor")
    assert (
        final_result.exit_code == 0
        and isolated_shop.task_queue in final_result.stdout
        and "--needs-person" in final_result.stdout
    )


async def test_blocked_saga_shows_exception_and_resumes_on_fixed_code(idle_shop):
    source_path = idle_shop.directory / "buggy.py"
    source_prefix = (
        "import sagas\n@sagas.saga\nasync def get_ratio() -> int:\n    await sagas.pivot()\n"
    )
    source_path.write_text(source_prefix + "    return 1 // 0\n")
    idle_shop.env["SAGAS_TASK_QUEUE"], order = idle_shop.task_queue, idle_shop.create_order()
    worker = await idle_shop.start_worker("buggy")
    result = await idle_shop("run", "buggy", "--id", order.id)
    assert result.exit_code == 4
    assert all(
        fragment in result.stdout for fragment in ("BLOCKED", "ZeroDivisionError", "sagas replay")
    )
    worker.terminate()
    await worker.wait_for_exit()
    source_path.write_text(source_prefix + "    return 1\n")
    await idle_shop.start_worker("buggy")
    await order.wait_for_report(Status.COMPLETED)
