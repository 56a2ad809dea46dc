"""Adds a saga's input and its steps' arguments and results to a `Report`."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sagas.definitions.errors import InvalidValue
from sagas.definitions.report import Phase, RepairAction, Report
from sagas.definitions.serialization import Json, ValueType
from sagas.engine.events import Event, IncidentOpened, IncidentRepaired

_JSON_VALUE = ValueType(Any, "the value")


def add_values(
    report: Report,
    events: Iterable[Event],
    saga_args: Sequence[Json],
    args_by_call: Mapping[int, Sequence[Json]],
    results_by_call: Mapping[int, Json],
) -> None:
    """Set the values of `report`. A `resolve` in `events` replaces the result of its step."""
    results = {**results_by_call, **_collect_resolved_results(events)}
    report.input = list(map(parse_value, saga_args))
    for step in report.steps:
        if step.call in args_by_call:
            step.args = list(map(parse_value, args_by_call[step.call]))
        if step.call in results:
            step.result = parse_value(results[step.call])


def _collect_resolved_results(events: Iterable[Event]) -> dict[int, Json]:
    calls_by_incident: dict[str, int] = {}
    results: dict[int, Json] = {}
    for event in events:
        match event:
            case IncidentOpened(phase=Phase.STEP, call_number=int(call_number)):
                calls_by_incident[event.incident_id] = call_number
            case IncidentRepaired(action=RepairAction.RESOLVE):
                if event.incident_id in calls_by_incident:
                    results[calls_by_incident[event.incident_id]] = event.result.encode()
    return results


def parse_value(data: Json) -> Any:
    try:
        return _JSON_VALUE.deserialize(data)
    except InvalidValue:  # An external step may use a binary encoding, such as protobuf.
        return b64encode(data).decode()
