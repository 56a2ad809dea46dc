"""Histories that a release wrote must replay on the current code and produce the same reports."""

import json
import shutil
import subprocess
import sys
from base64 import b64encode
from itertools import pairwise

import pytest
from temporalio.worker import Replayer

import sagas
from tests.histories import files, fulfillment, recorded
from tests.histories.checkout import Checkout
from tests.histories.codec import apply_xor
from tests.histories.internals import read_report
from tests.histories.release import ROOT, run_released_code
from tests.histories.scenarios import SCENARIOS

SNAPSHOTS = files.list_snapshots()
SAGA_MODULES = [f"tests.histories.{name}" for name in ("recorded", "fulfillment", "checkout")]

ROLLED_BACK = "reserve UNDONE, authorize UNDONE, capture REJECTED"
CAPTURED = "reserve DONE, authorize DONE, capture DONE"
DECLINED = "Declined: no funds"
TERMINATED = "InterruptedError: the workflow was terminated: by mistake"
EXPECTED_SUMMARIES = {
    "going-forward": ("RUNNING", None, "reserve DONE, authorize DONE"),
    "completed": ("COMPLETED", None, f"{CAPTURED}, ship DONE"),
    "rolling-back": (
        "COMPENSATING",
        DECLINED,
        "reserve UNDOING, authorize UNDONE, capture REJECTED",
    ),
    "rolled-back": ("COMPENSATED", DECLINED, ROLLED_BACK),
    "stuck-rolling-back": (
        "STUCK",
        DECLINED,
        "reserve UNDO_FAILED, authorize UNDONE, capture REJECTED",
    ),
    "stuck-past-the-pivot": ("STUCK", "ship: Declined: no courier", f"{CAPTURED}, ship REJECTED"),
    "repaired": ("COMPLETED", None, f"{CAPTURED}, ship DONE"),
    "parallel": ("COMPENSATED", DECLINED, ROLLED_BACK),
    "cancelled": (
        "COMPENSATED",
        "CancelledError: the saga was cancelled",
        "reserve UNDONE, authorize UNDONE",
    ),
    "local": ("COMPLETED", None, CAPTURED),
    "local-rolled-back": ("COMPENSATED", DECLINED, ROLLED_BACK),
    "transaction": ("COMPENSATED", DECLINED, "book_seat UNDONE, capture REJECTED"),
    "terminated": ("INTERRUPTED", TERMINATED, "reserve DONE, authorize DONE"),
    "recovery": ("COMPENSATED", TERMINATED, "reserve UNDONE, authorize UNDONE"),
}


async def read_saved_report(name):
    return await read_report(SNAPSHOTS[name])


def load_expected_report(name):
    return json.loads((files.REPORT_DIRECTORY / f"{name}.json").read_text())


def list_history_files(has_codec):
    return [path for path in files.list_history_files() if files.has_codec(path) == has_codec]


def assert_replay_command_passes(paths, directory):
    """Copy `paths` to `directory`, and assert that `sagas replay` finds no problem there."""
    for path in paths:
        shutil.copy(path, directory)
    command = [sys.executable, "-m", "sagas.cli", "replay", *SAGA_MODULES, "--json"]
    command += ["--histories", str(directory), "--namespace", "default"]
    if files.has_codec(paths[0]):
        command += ["--codec", "tests.histories.codec:XorCodec"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    output = json.loads(process.stdout)
    assert (output["problems"], output["replayed"]) == ([], len(paths))


@pytest.mark.parametrize("has_codec", [False, True], ids=["plain", "codec"])
async def test_every_saved_history_replays(has_codec):
    paths = list_history_files(has_codec)

    async def load_histories():
        for path in paths:
            yield files.load_history(path)

    replayer = Replayer(
        workflows=[recorded.Booking, Checkout],
        plugins=[sagas.Plugin(recorded, fulfillment)],
        data_converter=files.get_data_converter(paths[0]),
        namespace="default",
    )
    async with replayer.workflow_replay_iterator(load_histories()) as results:
        failures = [result.replay_failure async for result in results]
    file_names = [path.name for path in paths]
    assert dict(zip(file_names, failures, strict=True)) == dict.fromkeys(file_names)


@pytest.mark.parametrize("has_codec", [False, True], ids=["plain", "codec"])
def test_replay_command_finds_no_change_in_saved_histories(tmp_path, has_codec):
    """Unlike Temporal's replayer, the command also compares arguments, signals and the pivot."""
    assert_replay_command_passes(list_history_files(has_codec), tmp_path)


@pytest.mark.parametrize("name", SNAPSHOTS)
async def test_report_equals_released_report(name):
    assert (await read_saved_report(name)).model_dump(mode="json") == load_expected_report(name)


async def test_expected_reports_are_output_of_released_wheel():
    names = [path.stem for path in files.REPORT_DIRECTORY.glob("*.json")]
    expected = {name: load_expected_report(name) for name in names}
    assert await run_released_code("read-saved-reports") == expected


def test_every_scenario_is_saved_at_handover_and_in_final_state():
    for scenario in SCENARIOS:
        statuses = [
            load_expected_report(f"{scenario.name}.{stage}")["status"]
            for stage in ("handover", "final")
        ]
        assert statuses == [scenario.handover_status, scenario.final_status], scenario.name


def test_saved_files_contain_no_host_name_or_path():
    for path in files.DIRECTORY.rglob("*.json"):
        assert files.find_machine_details(path.read_text()) == [], path.name


@pytest.mark.parametrize("detail", [b"1234@build-host", b"/home/user/project"])
def test_host_name_or_path_is_detected_in_encoded_payload(detail):
    for payload_data in (detail, apply_xor(b"encoding " + detail)):
        assert files.find_machine_details(json.dumps({"data": b64encode(payload_data).decode()}))


@pytest.mark.parametrize("name", EXPECTED_SUMMARIES)
async def test_report_has_expected_status_cause_and_step_states(name):
    report = await read_saved_report(name)
    steps = ", ".join(f"{step.name} {step.state}" for step in report.steps)
    assert (report.status, report.cause, steps) == EXPECTED_SUMMARIES[name]
    assert report.pivoted == ("capture DONE" in steps)


async def test_report_has_operator_and_reason_of_repair():
    (repair,) = (await read_saved_report("repaired")).repairs
    assert (repair.name, repair.by, repair.reason) == (
        "ship",
        "operator@example.com",
        "sent by post",
    )


async def test_local_steps_do_not_overlap_in_report():
    steps = (await read_saved_report("local")).steps
    is_sequential = [earlier.finished_at <= later.started_at for earlier, later in pairwise(steps)]
    assert is_sequential == [True, True]
