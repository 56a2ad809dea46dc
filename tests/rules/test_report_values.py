"""`report(include_values=True)`, and the result type of an incident."""

from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

import pytest
from pydantic import BaseModel

from sagas import Stuck, pivot, saga, step
from sagas.definitions.type_description import describe_type
from tests.support.backends import wait_for_error
from tests.support.ledger import Declined


@dataclass
class Parcel:
    code: str
    grams: int = 0


class Shipment(BaseModel):
    parcels: list[Parcel]
    replaces: Shipment | None = None


class Label(TypedDict):
    host: Literal["a.example", "b.example"]
    note: NotRequired[str]


@pytest.mark.parametrize("is_local", [False, True])
async def test_values_are_included_only_on_request_and_cover_a_resolved_step(backend, is_local):
    @step(read_only=True)
    async def pack_parcel(code: str, grams: int = 5) -> Parcel:
        return Parcel(f"{code}-packed", grams)

    @step
    async def ship_parcel(parcel: Parcel) -> Shipment:
        raise Declined

    @saga(local=is_local)
    async def ship_order(code: str) -> None:
        parcel = await pack_parcel(code, grams=7)
        await pivot()
        await ship_parcel(parcel)

    handle = await backend.start_saga(ship_order, "secret")
    (incident,) = (await wait_for_error(Stuck, handle)).report.incidents
    assert incident.result_type.startswith("Shipment = {parcels: list[Parcel], ")
    assert (await handle.report(include_values=True)).steps[1].result is None
    await handle.resolve({"parcels": []})
    await handle.result()

    report, parcel = await handle.report(include_values=True), {"code": "secret-packed", "grams": 7}
    assert report.input == ["secret"]
    assert [(call.args, call.result) for call in report.steps] == [
        (["secret", 7], parcel),
        ([parcel], {"parcels": []}),
    ]
    assert "secret" not in (await handle.report()).model_dump_json()


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (None, "None"),
        (int | None, "int | None"),
        (dict[str, Parcel], "dict[str, Parcel]; Parcel = {code: str, grams?: int}"),
        (Label, "Label = {host: Literal['a.example', 'b.example'], note?: NotRequired[str]}"),
        (
            Shipment,
            "Shipment = {parcels: list[Parcel], replaces?: Shipment | None}; "
            "Parcel = {code: str, grams?: int}",
        ),
    ],
)
def test_type_description_lists_the_fields_of_each_class(annotation, expected):
    assert describe_type(annotation) == expected
