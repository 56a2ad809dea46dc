"""The memo in which a start request stores the options of `a_saga.options(...)`."""

import json
import math
from dataclasses import fields
from types import SimpleNamespace

import pytest
from temporalio import workflow

import sagas
from sagas.definitions.saga_options import SagaSettings
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.workflow.overrides import apply_overrides, build_overrides_memo
from tests.stored_format.golden_files import load_section

GOLDEN_MEMOS = {name: table["stored"].encode() for name, table in load_section("options").items()}
CASES = {
    "full": {
        "deadline": 1.5,
        "timeout": 2.5,
        "retry": sagas.Retry(attempts=3, base=4.5, cap=5.5, within=6.5),
        "compensation_retry": sagas.Retry(attempts=math.inf),
        "roll_forward": sagas.Retry(within=7.5),
        "policy": "warn",
        "when_stuck": "fail",
        "keep_compensating": True,
        "local": True,
    },
    "minimal": {"retry": sagas.Retry()},
}
# The start request has its own task queue, and a dead letter step cannot be serialized.
UNSTORED_OPTIONS = {"task_queue", "dead_letter", "when_interrupted"}
DERIVED_SETTINGS = {"declared_task_queue", "nested_task_queue", "nested_dead_letters"}


@sagas.saga
async def place_order() -> None: ...


@pytest.mark.parametrize("name", CASES)
def test_options_serialize_to_stored_bytes(name):
    memo = build_overrides_memo(place_order.options(**CASES[name]))
    assert memo == {"sagas.options": wrap_json(GOLDEN_MEMOS[name])}


@pytest.mark.parametrize("name", GOLDEN_MEMOS)
def test_stored_memo_deserializes_to_expected_settings(name, monkeypatch):
    raw_memo = {"sagas.options": wrap_json(GOLDEN_MEMOS[name]).payload}
    monkeypatch.setattr(workflow, "info", lambda: SimpleNamespace(raw_memo=raw_memo))

    expected = SagaSettings(**CASES[name], declared_task_queue="sagas")
    assert apply_overrides(place_order).settings == expected


def test_saga_without_overrides_has_no_memo():
    assert build_overrides_memo(place_order) is None


def test_every_stored_option_has_golden_value():
    covered_options = {option for memo in GOLDEN_MEMOS.values() for option in json.loads(memo)}
    assert (
        covered_options
        == {field.name for field in fields(SagaSettings)} - UNSTORED_OPTIONS - DERIVED_SETTINGS
    )
