"""The current code reads and writes the golden JSON, which must cover every stored field."""

import dataclasses
import json
import os
import subprocess
import sys
from typing import get_args, get_type_hints

import pytest
from pydantic import BaseModel

from sagas.engine.events import Event, StackRestored, UpdateHandled
from sagas.engine.runtime import Findings
from sagas.runtimes.temporal.history import composition, schema
from tests.histories.release import ROOT, WHEEL
from tests.stored_format.cases import CASES, FORMAT_2_CASES, SERIALIZERS
from tests.stored_format.golden_files import GOLDEN_DIRECTORY, load_section

GOLDEN_VALUES = load_section("values")
RECORD_NAMES = [name for name, value in CASES.items() if isinstance(value, schema.Record)]
REQUIRED = object()


def get_stored_json(name):
    return GOLDEN_VALUES[name]["stored"].encode()


def get_explicit_json(name):
    return GOLDEN_VALUES[name].get("explicit", GOLDEN_VALUES[name]["stored"]).encode()


def get_field_defaults(cls):
    """Return the default, or `REQUIRED`, of each field if `cls` is a dataclass or a model."""
    if dataclasses.is_dataclass(cls):
        return {field.name: get_dataclass_default(field) for field in dataclasses.fields(cls)}
    if isinstance(cls, type) and issubclass(cls, BaseModel):
        return {
            name: REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
            for name, field in cls.model_fields.items()
        }
    return {}


def get_dataclass_default(field):
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def find_stored_classes():
    """Return the dataclasses and models that are reachable from the serialized types."""
    classes, annotations = set(), [*SERIALIZERS, Event.__value__]
    while annotations:
        annotation = annotations.pop()
        annotations += get_args(getattr(annotation, "__value__", annotation))
        if get_field_defaults(annotation) and annotation not in classes:
            classes.add(annotation)
            annotations += get_type_hints(annotation).values()
    return classes - {StackRestored, UpdateHandled}  # They are never stored.


def iterate_covered_fields(value, data):
    """Yield `(class, field name, is_default)` for each field of `value` that is in `data`."""
    if isinstance(value, list):
        for element, element_data in zip(value, data, strict=True):
            yield from iterate_covered_fields(element, element_data)
    elif isinstance(value, dict):
        for key, element in value.items():
            yield from iterate_covered_fields(element, data[str(key)])
    for name, default in get_field_defaults(type(value)).items():
        key = name if isinstance(value, BaseModel) else schema.STORED_KEYS[name]
        # A model omits a `None` or empty field that it has gained since format 1.
        if key not in data and isinstance(value, BaseModel) and default in (None, {}):
            yield type(value), name, True
        elif key in data:
            yield type(value), name, getattr(value, name) == default
            yield from iterate_covered_fields(getattr(value, name), data[key])


@pytest.mark.parametrize("name", CASES)
def test_stored_json_deserializes_to_expected_attributes(name):
    expected = CASES[name]
    assert SERIALIZERS[type(expected)].deserialize(get_stored_json(name)) == expected


@pytest.mark.parametrize("name", CASES)
def test_value_serializes_to_stored_bytes(name):
    value = CASES[name]
    data = SERIALIZERS[type(value)].serialize(value)
    if isinstance(value, Findings) and name not in FORMAT_2_CASES:
        # `Findings` writes its defaults, and so also those of the fields of format 2.
        data = data.replace(b',"earlier_calls":null,"read_error":""', b"")
    if name not in FORMAT_2_CASES:
        data = data.replace(b',"resumed_at":0.0,"finished_calls":{}', b"")
        data = data.replace(b',"clock":{}', b"")
        data = data.replace(b',"has_later_transaction":false', b"")
        data = data.replace(b',"should_roll_back":false,"lost_rollback_task":false', b"")
        data = data.replace(b',"task_repeatable":false,"task_interrupted":false', b"")
        data = data.replace(b',"is_resumption":false', b"")
        data = data.replace(b',"saved_stack":null', b"")
    assert data == get_stored_json(name)


@pytest.mark.parametrize("name", CASES)
def test_omitted_fields_have_golden_defaults(name):
    expected = CASES[name]
    assert SERIALIZERS[type(expected)].deserialize(get_explicit_json(name)) == expected


@pytest.mark.parametrize("name", RECORD_NAMES)
def test_record_functions_read_and_write_stored_payload(name):
    record = CASES[name]
    payload = schema.write_record(record.get_events(), record.policy, record.status).payload

    assert payload.data.replace(b',"format":2}', b"}") == get_stored_json(name).replace(
        b',"format":2}', b"}"
    )
    assert payload.data.endswith(b',"format":2}')
    assert dict(payload.metadata) == {"encoding": b"json/plain"}
    assert schema.read_record(get_stored_json(name)) == record


def test_every_golden_value_has_case():
    assert CASES.keys() == GOLDEN_VALUES.keys()


def test_every_stored_type_has_cases():
    stored_types = {
        value
        for value in (vars(schema) | vars(composition)).values()
        if isinstance(value, schema.StoredType)
    }
    assert stored_types - {schema.LOCAL_RESULT} <= set(SERIALIZERS.values())
    assert set(map(type, CASES.values())) == SERIALIZERS.keys()


def test_every_stored_field_has_golden_value_and_golden_default():
    covered_fields = {
        covered_field
        for name, value in CASES.items()
        for covered_field in iterate_covered_fields(value, json.loads(get_explicit_json(name)))
    }
    missing_cases = [
        f"{cls.__name__}.{name} with {'its default' if is_default else 'a non-default value'}"
        for cls in find_stored_classes()
        for name, default in get_field_defaults(cls).items()
        for is_default in ([False] if default is REQUIRED else [False, True])
        if (cls, name, is_default) not in covered_fields
    ]
    assert not missing_cases, f"add to cases.py and to a golden file: {sorted(missing_cases)}"


def test_format_1_file_equals_output_of_released_wheel():
    # Without -P the working directory, which has the current `sagas`, would precede the wheel.
    output = subprocess.check_output(
        [sys.executable, "-P", "-X", "utf8", "-m", "tests.stored_format.generate_format_1"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(WHEEL), str(ROOT)])},
    )
    assert output == (GOLDEN_DIRECTORY / "format_1.toml").read_bytes()


def test_envelopes_have_stored_keys():
    stack = b'{"saga":"pay","id":"pay-1","run_id":"run-1"}'
    result = b'{"sagas.stack":%b,"sagas.result":[1]}' % stack
    assert composition.write_child_result(*composition.read_child_result(result)) == result
    assert composition.read_child_result(result)[0] == b"[1]"
    state = b'{"sagas.state":{"status":"COMPLETED"},"sagas.result":[1]}'
    assert composition.write_child_state(composition.read_child_state(state)) == state
    continued = b'{"stack":%b,"call_count":1,"requested_at":1.5,"digest":"d"}' % stack
    values = [b"1", b'{"sagas.continued":%b}' % continued]
    args, continued_state = composition.read_continued_input(values, "run-1")
    assert args == [b"1"] and composition.write_continued_input(args, continued_state) == values
