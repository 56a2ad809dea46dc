"""Tests for `sagas replay`, with open sagas on a Temporal server and with saved histories."""

import asyncio
import json
import shutil
import subprocess
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec

import sagas
from sagas import DefinitionError, InvalidValue, Status, Stuck
from sagas.client.dev_server import find_temporal
from sagas.worker.replay import SagaReplayer
from tests.analysis.command import run_sagas_command
from tests.analysis.deployments import Deployment
from tests.histories import recorded
from tests.support.backends import wait_for_error, wait_for_report, wait_until

HISTORIES = Path(recorded.__file__).parent
TWO_STEPS = "await step_a(); await step_b()"
LOCAL = {"options": "local=True"}


async def test_removed_step_fails_replay_and_blocks_sagas_until_restored(
    deployment, client, address
):
    old_module, new_module = (
        deployment.write_version(TWO_STEPS),
        deployment.write_version("await step_a()"),
    )
    async with deployment.run_worker(old_module):
        handles = [
            await deployment.start_waiting_saga(old_module),
            await deployment.start_waiting_saga(old_module),
        ]
    saga_ids = {handle.id for handle in handles}

    unchanged_result = await run_sagas_command(
        "replay", old_module.__file__, "--open", "--address", address, "--json"
    )
    assert (
        unchanged_result.exit_code,
        unchanged_result.json["replayed"],
        unchanged_result.json["problems"],
    ) == (0, 2, [])
    changed_result = await run_sagas_command(
        "replay", new_module.__file__, "--open", "--address", address
    )
    assert (changed_result.exit_code, changed_result.stderr) == (1, "")
    for saga_id in saga_ids:
        reason = "call 2 is B in the history, but this code omits"
        assert f"{saga_id} ({deployment.name}) would block: {reason}" in changed_result.stdout

    async def are_all_listed_as_blocked():
        summaries = sagas.find(client, saga=deployment.name, needs_person=True)
        return {(summary.id, summary.status) async for summary in summaries} == {
            (saga_id, "BLOCKED") for saga_id in saga_ids
        }

    async with deployment.run_worker(new_module):
        for handle in handles:
            await handle.send(old_module.approval, True)
        for error in await asyncio.gather(*(wait_for_error(Stuck, handle) for handle in handles)):
            assert error.report.status is Status.BLOCKED
            assert "Nondeterminism" in error.report.cause
            assert [step.state for step in error.report.steps] == ["DONE", "DONE"]
        await wait_until(are_all_listed_as_blocked)
    assert (new_module.ledger.log, old_module.ledger.remaining_effects) == (
        [],
        ["A", "A", "B", "B"],
    )
    assert [result.outcome for result in await deployment.replay_task_queue(old_module)] == [
        "ok",
        "ok",
    ]

    async with deployment.run_worker(old_module):
        for handle in handles:
            assert await handle.result(timeout=90, wait_for_repair=True) == "done"
    assert sorted(old_module.ledger.applied_entries) == ["A", "A", "B", "B", "D", "D"]


# Each scenario is (deployed body, template overrides, changes). Each change is (new body, template
# overrides, substring of the expected reason). An empty reason means that the change is compatible.
CODE_CHANGES = {
    "regular steps": (TWO_STEPS, {}, [
        ("await step_b()", {}, "call 1 is A in the history, but B in this code"),
        ("await step_b(); await step_a()", {},
            "call 1 is A in the history, but B in this code"),
        (TWO_STEPS + "; await step_c()", {}, "in the history, but not in this code"),
        (TWO_STEPS, {"definitions": "step_b = ledger.define_step('B2')"},
            "is B in the history, but B2 in this code"),
        (TWO_STEPS, LOCAL, "Nondeterminism"),
        (TWO_STEPS, {"options": "deadline=999"}, "Nondeterminism"),
        (TWO_STEPS, {"name": "renamed"}, "the code has no saga 'order on"),
        ("await step_a(5); await step_b()", {},
            "call 1, A, has a different value for argument item"),
        (TWO_STEPS, {"definitions": "step_b = ledger.define_step('B', read_only=True)"},
            "has compensation compensate B in the history, but none"),
        (TWO_STEPS, {"definitions": "approval = Signal[bool]('review')"},
            "but for review in this code"),
        ("await step_a(); await pivot(); await step_b()", {},
            "call 2, B, runs before the pivot in the history, but after the pivot in this code"),
        (TWO_STEPS + "; await pivot()", {},
            "approval before the pivot in the history, but after the pivot in this code"),
        (TWO_STEPS, {"after_signal": "await step_c(); await pivot()"}, ""),
        (TWO_STEPS, {"options": "timeout=9, when_stuck='fail'"}, ""),
    ]),
    "local steps": (TWO_STEPS, LOCAL, [
        ("await step_a()", LOCAL, "call 2 is B in the history"),
        ("await step_b(); await step_a()", LOCAL, "call 1 is A in the history"),
        ("await step_a(5); await step_b()", LOCAL,
            "call 1, A, has a different value for argument item"),
        (TWO_STEPS, {}, "Nondeterminism"),
        (TWO_STEPS, LOCAL, ""),
    ]),
    "pivot step": ("await step_a(); await pivot(step_b())", {}, [
        (TWO_STEPS, {},
            "call 2, B, runs as the pivot step in the history, but before the pivot in this code"),
        ("await step_a(); await pivot(step_b()); 1 / 0", {}, "ZeroDivisionError"),
    ]),
    "local pivot step": ("await step_a(); await pivot(step_b())", LOCAL, [
        (TWO_STEPS, LOCAL, "as the pivot step"),
    ]),
    "pivot without a step": (TWO_STEPS + "; await pivot()", {}, [
        (TWO_STEPS, {}, "the pivot is passed in the history"),
    ]),
}  # fmt: skip


@pytest.mark.parametrize("scenario", CODE_CHANGES)
async def test_replay_reports_reason_for_each_incompatible_change(deployment, scenario):
    body, overrides, changes = CODE_CHANGES[scenario]
    handle = await deployment.create_waiting_saga(deployment.write_version(body, **overrides))
    for body, overrides, reason in changes:
        (result,) = await deployment.replay_task_queue(deployment.write_version(body, **overrides))
        assert (result.id, result.outcome == "ok") == (handle.id, not reason), (body, overrides)
        assert reason in result.reason, (body, overrides)


async def test_blocked_saga_fails_replay_until_code_is_fixed(deployment):
    failing_module = deployment.write_version("await pivot()", after_signal="1 / 0")
    async with deployment.run_worker(failing_module):
        handle = await deployment.start_waiting_saga(failing_module)
        await handle.send(failing_module.approval, True)
        await wait_for_report(handle, "BLOCKED")
    (result,) = await deployment.replay_task_queue(failing_module)
    assert (result.outcome, "ZeroDivisionError" in result.reason) == ("blocked", True)
    for after_signal in ("pass", "await step_d()", "await step_d.options(local=True)()"):
        fixed_module = deployment.write_version("await pivot()", after_signal=after_signal)
        assert [result.outcome for result in await deployment.replay_task_queue(fixed_module)] == [
            "ok"
        ], after_signal
        assert fixed_module.ledger.log == []


async def test_sandbox_validation_error_names_workflow(write_module):
    module = write_module(
        TRANSACTION_TEMPLATE.format(name="Unsafe", second_call="reserve_stock('')"),
        "import random; random.random()",
    )
    with pytest.raises(DefinitionError, match=r"workflow Unsafe .*random"):
        await SagaReplayer([module], pydantic_data_converter).replay_saved_histories(HISTORIES)


async def test_pending_saga_replays_with_any_body_but_requires_same_name(deployment, client):
    handle = await deployment.write_version(TWO_STEPS).place_order.start(
        client, deployment.queue, 1
    )
    await deployment.wait_until_listed(handle.id)
    assert [
        result.outcome
        for result in await deployment.replay_task_queue(deployment.write_version("await step_c()"))
    ] == ["ok"]
    renamed = deployment.write_version(TWO_STEPS, name="renamed")
    assert [result.outcome for result in await deployment.replay_task_queue(renamed)] == ["blocked"]


async def test_sagas_on_undeclared_task_queue_are_reported_as_unpolled_or_skipped(
    deployment, client
):
    await deployment.create_waiting_saga(deployment.write_version(TWO_STEPS))
    counter_key = deployment.name, deployment.queue

    async def replay_with_overrides(**overrides):
        return await SagaReplayer(
            [deployment.write_version(TWO_STEPS, **overrides)], pydantic_data_converter
        ).replay_open_sagas(client)

    assert [
        result.outcome for result in (await replay_with_overrides(name="renamed")).replayed
    ] == ["blocked"]
    moved_summary = await replay_with_overrides(queue="moved")
    assert ([result.outcome for result in moved_summary.replayed], moved_summary.unpolled) == (
        ["ok"],
        {counter_key: 1},
    )
    renamed_summary = await replay_with_overrides(name="renamed", queue="moved")
    assert (renamed_summary.replayed, renamed_summary.skipped[counter_key]) == ([], 1)
    assert (renamed_summary.unchecked[counter_key], renamed_summary.is_ok) == (1, False)


async def test_renamed_saga_without_attributes_or_steps_fails_replay(deployment, client, queue):
    await client.start_workflow(
        deployment.name, 1, id=queue, task_queue=queue, memo={"sagas.format": 2}
    )
    await deployment.wait_until_listed(queue)
    renamed = deployment.write_version(TWO_STEPS, name="renamed")
    summary = await SagaReplayer([renamed], pydantic_data_converter).replay_open_sagas(client)
    assert [(result.id, result.outcome) for result in summary.replayed] == [(queue, "blocked")]
    await client.get_workflow_handle(queue).terminate()


async def test_replay_command_exits_0_with_message_for_empty_namespace(client, address):
    request = RegisterNamespaceRequest(
        namespace=str(uuid.uuid4()), workflow_execution_retention_period=timedelta(days=1)
    )
    await client.workflow_service.register_namespace(request)
    command_result = await run_sagas_command(
        "replay", recorded.__name__, "--address", address, "-n", request.namespace
    )
    assert (command_result.exit_code, command_result.stdout) == (
        0,
        "There is no open saga for this code, so nothing was replayed.\n",
    )


TRANSACTION_TEMPLATE = """
from temporalio import workflow
from sagas import transaction

with workflow.unsafe.imports_passed_through():
    from tests.histories.recorded import authorize_payment, reserve_stock

@workflow.defn(name={name!r})
class Checkout:
    @workflow.run
    async def run(self) -> None:
        async with transaction():
            await reserve_stock("")
        async with transaction():
            await {second_call}
            await workflow.wait_condition(lambda: False)
"""


async def test_open_transaction_is_replayed(deployment, client, queue, write_module):
    old_module, changed_step_module, changed_argument_module = (
        write_module(TRANSACTION_TEMPLATE.format(name=queue, second_call=second_call))
        for second_call in ("authorize_payment('')", "reserve_stock('')", "authorize_payment('x')")
    )
    steps = recorded.reserve_stock, recorded.authorize_payment
    async with sagas.Worker(client, *steps, task_queue=queue, workflows=[old_module.Checkout]):
        await client.start_workflow(old_module.Checkout.run, id=queue, task_queue=queue)
        await wait_for_report(
            sagas.attach(client, queue),
            lambda report: [step.state for step in report.steps] == ["DONE"] * 2,
        )
    await deployment.wait_until_listed(queue)
    for module, outcome in {
        old_module: "ok",
        changed_step_module: "blocked",
        changed_argument_module: "blocked",
    }.items():
        summary = await SagaReplayer([module], pydantic_data_converter).replay_open_sagas(client)
        assert [(result.id, result.outcome) for result in summary.replayed] == [(queue, outcome)]


async def test_open_recovery_is_replayed_and_requires_its_saga_definition(deployment, client):
    failing_compensation = (
        "step_a = ledger.define_step("
        "'A', compensation=OSError(), compensation_options={'retry': ONE_ATTEMPT})"
    )
    old_module = deployment.write_version(TWO_STEPS, definitions=failing_compensation)
    async with deployment.run_worker(old_module):
        handle = await deployment.start_waiting_saga(old_module)
        await client.get_workflow_handle(handle.id).terminate()
        with pytest.raises(Stuck):
            await handle.recover()
    recovery_id = (await handle.fetch_snapshot()).latest.workflow_id
    await deployment.wait_until_listed(recovery_id)
    await deployment.wait_until_listed(handle.id, "ExecutionStatus = 'Terminated'")
    assert [
        (result.id, result.outcome) for result in await deployment.replay_task_queue(old_module)
    ] == [(recovery_id, "ok")]
    (result,) = await deployment.replay_task_queue(
        deployment.write_version(TWO_STEPS, name="renamed")
    )
    assert (result.saga, result.outcome) == (deployment.name, "blocked")


class ReversingCodec(PayloadCodec):
    async def encode(self, payloads):
        metadata = {"encoding": b"binary/reversed"}
        return [
            Payload(metadata=metadata, data=payload.SerializeToString()[::-1])
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(payload.data[::-1])
            if payload.metadata["encoding"] == b"binary/reversed"
            else payload
            for payload in payloads
        ]


async def test_encoded_history_from_temporal_cli_replays_only_with_codec(
    address, queue, write_module, tmp_path
):
    deployment = Deployment(
        await sagas.connect(address, codec=ReversingCodec()), queue, write_module
    )
    module = deployment.write_version(TWO_STEPS)
    handle = await deployment.create_waiting_saga(module)
    show_command = [
        find_temporal(),
        "workflow",
        "show",
        "-w",
        handle.id,
        "-o",
        "json",
        "--address",
        address,
    ]
    (tmp_path / "saved.json").write_bytes(
        subprocess.run(show_command, capture_output=True, check=True).stdout
    )

    codec = f"{__name__}:ReversingCodec"
    command_result = await run_sagas_command(
        "replay", module.__file__, "--histories", tmp_path, "--codec", codec
    )
    assert (command_result.exit_code, command_result.stdout) == (
        0,
        "Replayed 1 saga: all are compatible with this code.\n",
    )
    (result,) = await deployment.replay_task_queue(module)
    assert (result.id, result.outcome) == (handle.id, "unreadable")
    assert "'binary/reversed'" in result.reason
    assert "--codec" in result.reason


def load_events():
    return json.loads((HISTORIES / "going-forward.json").read_text())["events"]


async def replay_path(path):
    return (
        await SagaReplayer([recorded], pydantic_data_converter).replay_saved_histories(path)
    ).replayed


async def test_history_files_load_in_each_encoding_and_layout(tmp_path):
    text = json.dumps({"events": load_events()}, indent=2)
    (tmp_path / "nested").mkdir()
    contents_by_name = {
        "nested/01a2e6db_events.JSON": text.encode(),
        "powershell.json": text.replace("\n", "\r\n").encode("utf-16"),
        "notepad.json": text.encode("utf-8-sig"),
        "bare-list.json": json.dumps(load_events()).encode(),
        "newest-first.json": json.dumps({"events": load_events()[::-1]}).encode(),
    }
    for name, data in contents_by_name.items():
        (tmp_path / name).write_bytes(data)
    results = await replay_path(tmp_path)
    assert [(result.id, result.outcome) for result in results] == [("going-forward", "ok")] * len(
        contents_by_name
    )


async def test_invalid_history_files_are_unreadable_and_valid_files_still_replay(tmp_path):
    invalid_contents = [
        "",
        "{",
        "{}",
        "null",
        '{"events": []}',
        '{"events": [1]}',
        '{"events": [{"eventId": "x"}]}',
    ]
    invalid_contents += [
        json.dumps(load_events()[1:]),
        json.dumps(load_events()[:3] + load_events()[4:]),
    ]
    for index, text in enumerate(invalid_contents):
        (tmp_path / f"{index}.json").write_text(text)
    shutil.copy(HISTORIES / "completed.json", tmp_path)
    outcomes = [result.outcome for result in await replay_path(tmp_path)]
    assert outcomes == ["unreadable"] * len(invalid_contents) + ["ok"]


@pytest.mark.parametrize(
    ("name", "problem"), [(".", "has no .json file"), ("absent", "cannot be read")]
)
async def test_empty_or_missing_history_directory_raises_invalid_value(tmp_path, name, problem):
    with pytest.raises(InvalidValue, match=problem):
        await replay_path(tmp_path / name)
