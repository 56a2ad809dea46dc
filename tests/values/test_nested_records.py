"""The fast path for nested records gives the results of the general traversal."""

from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from sagas import InvalidValue
from sagas.definitions.serialization import ValueType
from tests.values.comparison import describe_value
from tests.values.generators import TypeGenerator


class Line(BaseModel):
    sku: str = Field(alias="SKU")
    price: Decimal = Decimal(1)
    weight: float = 0
    stock: dict[str, int] = {}
    token: str = Field("", exclude=True)


class GiftLine(Line):
    message: str = ""


class ClosedLine(BaseModel):
    model_config = ConfigDict(extra="forbid")
    sku: str = ""


@dataclass
class Parcel:
    line: Line | None


class Order(BaseModel):
    lines: list[Line] = []
    parcels: dict[int, Parcel] = {}
    default_line: Line = Line(SKU="default")


class Category(BaseModel):
    children: list[Category] = []


type Nested = list[Nested]


def get_outcome(convert, value):
    try:
        return describe_value(convert(value))
    except InvalidValue as error:
        return str(error)


def build_value_types(annotation):
    fast, general = ValueType(annotation, "value"), ValueType(annotation, "value")
    general._round_trip._layout = None
    return fast, general


def assert_same_round_trip(annotation, values):
    fast, general = build_value_types(annotation)
    for value in values:
        assert get_outcome(fast.serialize, value) == get_outcome(general.serialize, value)
        try:
            data = fast.serialize(value)
        except InvalidValue:
            continue
        assert get_outcome(fast.deserialize, data) == get_outcome(general.deserialize, data)


def test_nested_values_have_the_same_json():
    lines = [
        Line(SKU="a"),
        Line(SKU="a", weight=float("inf")),
        Line(SKU="a", weight=float("nan")),
        Line(SKU="a", weight=1e22),
        Line(SKU="a", token="lost"),
        Line(SKU='"__sagas__":'),
        GiftLine(SKU="a", message="hello"),
    ]
    orders = [Order(), *(Order(lines=[line], parcels={1: Parcel(line)}) for line in lines)]
    assert ValueType(Order, "value")._round_trip._layout
    assert_same_round_trip(Order, [*orders, Order(parcels={2: Parcel(None)}), {"lines": []}])
    assert_same_round_trip(list[Line], [lines[:1], tuple(lines[:1]), lines, [{"SKU": "a"}]])
    assert_same_round_trip(list[ClosedLine], [[ClosedLine()]])
    assert_same_round_trip(Category, [Category(children=[Category()])])
    assert_same_round_trip(Nested, [[[], [[]]]])


def test_generated_values_have_the_same_json():
    for seed in range(150):
        generated = TypeGenerator(seed).generate_type()
        values = [generated.create_value() for _ in range(3)]
        assert_same_round_trip(list[generated.annotation], [values])


@pytest.mark.parametrize(
    "fields",
    [
        '"__sagas__":{"unset":"sku"}',
        '"__sagas__":{"unset":[1]}',
        '"__sagas__":{"unset":["price"],"class":"GiftLine"}',
        '"stock":{"__sagas__":1}',
    ],
)
def test_other_metadata_is_left_to_the_general_traversal(fields):
    fast, general = build_value_types(list[Line])
    data = f'[{{"sku":"a",{fields}}}]'.encode()
    assert get_outcome(fast.deserialize, data) == get_outcome(general.deserialize, data)
