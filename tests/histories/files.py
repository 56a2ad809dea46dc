"""The locations and the file format of the saved histories and their expected reports."""

import dataclasses
import json
import re
from base64 import b64decode
from pathlib import Path

from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

from tests.histories.codec import XorCodec, apply_xor
from tests.histories.release import VERSION

DIRECTORY = Path(__file__).parent
HISTORY_DIRECTORY = DIRECTORY / "releases" / VERSION / "histories"
REPORT_DIRECTORY = DIRECTORY / "releases" / VERSION / "reports"

# An absolute path, a traceback line, or a host other than example.com in `user@host` or `pid@host`.
MACHINE_DETAIL = re.compile(
    rb"/(?:home|root|tmp|usr|opt|var|work|Users)/|site-packages|\.whl|\.py\b"
    rb"|\w@(?!example\.com)[A-Za-z][\w.-]+"
)


def list_history_files() -> list[Path]:
    return sorted([*DIRECTORY.glob("*.json"), *HISTORY_DIRECTORY.glob("*.json")])


def list_snapshots() -> dict[str, list[Path]]:
    """Return, by report name, a saga's history file followed by those of its recoveries."""
    snapshots: dict[str, list[Path]] = {}
    for path in list_history_files():
        snapshots.setdefault(path.stem.partition(".recovery-")[0], []).append(path)
    snapshots["recovery"].insert(0, DIRECTORY / "terminated.json")
    return snapshots


def has_codec(path: Path) -> bool:
    return path.name.startswith("codec-")


def get_data_converter(path: Path) -> DataConverter:
    codec = XorCodec() if has_codec(path) else None
    return dataclasses.replace(pydantic_data_converter, payload_codec=codec)


def load_history(path: Path) -> WorkflowHistory:
    data = json.loads(path.read_text())
    workflow_id = data["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"]
    return WorkflowHistory.from_json(workflow_id, data)


def format_history(history: WorkflowHistory) -> str:
    """Return `history` as JSON with one event per line and no stack traces, which hold paths."""

    def remove_stack_trace(fields: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in fields.items() if name != "stackTrace"}

    events = json.loads(history.to_json(), object_hook=remove_stack_trace)["events"]
    lines = ",\n".join(map(json.dumps, events))
    return f'{{"events": [\n{lines}\n]}}\n'


def find_machine_details(text: str) -> list[bytes]:
    """Return the host names and paths in the JSON `text`, including its encoded payloads."""
    contents = [text.encode()]
    for payload_data in map(b64decode, re.findall(r'"data": "([^"]*)"', text)):
        contents.append(apply_xor(payload_data) if is_encoded(payload_data) else payload_data)
    return [match for content in contents for match in MACHINE_DETAIL.findall(content)]


def is_encoded(payload_data: bytes) -> bool:
    """Return whether `XorCodec` wrote `payload_data`, which then holds a payload's metadata."""
    return apply_xor(b"encoding") in payload_data
