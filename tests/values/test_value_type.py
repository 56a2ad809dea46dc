"""`ValueType`: a value is deserialized equal or is refused, and JSON is compared by value."""

import json
import math
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    Base64Bytes,
    BaseModel,
    Field,
    HttpUrl,
    JsonValue,
    SecretStr,
    TypeAdapter,
    model_serializer,
    model_validator,
)
from pydantic_core import to_json

from sagas import InvalidValue
from sagas.definitions.serialization import ValueType
from sagas.definitions.values.shapes import build_type_adapter
from tests.values.comparison import describe_value
from tests.values.models import (
    Account,
    Address,
    AirShipment,
    AliasedOrder,
    Approved,
    Attachment,
    Booking,
    Box,
    CardPayment,
    Cat,
    Color,
    Declined,
    Dog,
    ExcludedField,
    Fee,
    InvalidDefault,
    OpenModel,
    Order,
    Patches,
    Payment,
    Point,
    Shipment,
    StrictEvent,
    UserPatch,
)

CARD = CardPayment(cents=1, authorization_id="auth")
PATCH = UserPatch(name="a")
EVENT = StrictEvent(created_at=datetime(2030, 1, 2, tzinfo=UTC))
type NestedList = list[NestedList]


class Page[T](BaseModel):
    items: list[T]
    cursor: str = ""


class Endpoint(BaseModel):
    url: HttpUrl
    path: Path
    address: IPv4Address
    token: Base64Bytes
    port: int = 80


class Money(BaseModel):
    cents: int
    currency: str = "EUR"

    @model_serializer
    def serialize_text(self) -> str:
        return f"{self.cents} {self.currency}"

    @model_validator(mode="before")
    @classmethod
    def parse_text(cls, data):
        if isinstance(data, str):
            return dict(zip(["cents", "currency"], data.split(), strict=True))
        return data


class Settings(BaseModel, use_enum_values=True):
    color: Color = Color.RED
    path: Path = "/tmp"


@dataclass
class CachedQuote:
    cents: int
    _cache: int = field(default=0, init=False)


class SecretPayment(Payment):
    pin: SecretStr


def mutate_value(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def send_value(annotation, value, **options):
    value_type = ValueType(annotation, "value", **options)
    return value_type.deserialize(value_type.serialize(value))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Approved | Declined, Declined("fraud")),
        (dict[int, frozenset[Approved | Declined]], {1: frozenset([Approved(""), Declined("")])}),
        (Payment, CARD),
        (Shipment | None, AirShipment(math.inf, "LH1")),
        (Account, Account(limit=math.inf, balance=math.nan)),
        (UserPatch, PATCH),
        (UserPatch, UserPatch()),
        (UserPatch | None, UserPatch(name="a", email=None)),
        (Booking, Booking(room="1")),
        (Attachment, Attachment(content=b"\xff")),
        (list[Attachment], [Attachment(content=b"abcd"), Attachment(content=b"\xff")]),
        (StrictEvent, EVENT),
        (set[StrictEvent], {EVENT}),
        (tuple[StrictEvent, Payment], (EVENT, CARD)),
        (OpenModel, OpenModel(other=[1])),
        (Order, Order(patches=[PATCH], pet=Dog(), parent=Order(pet=Cat()))),
        (Order, Order(patches=[PATCH], pet=Dog(), payment=CARD, details={"limit": math.inf})),
        (InvalidDefault, InvalidDefault()),
        (AliasedOrder, AliasedOrder(order_id=1, Note="a")),
        (Patches, Patches([PATCH])),
        (Point, Point(math.inf, CARD)),
        (Address, {"patch": PATCH, "city": "Oslo"}),
        (Box[Payment], Box(CARD)),
        (Page[Payment], Page[Payment](items=[CARD])),
        (Sequence[Payment], [CARD]),
        (Mapping[UUID, UserPatch], {UUID(int=1): PATCH}),
        (deque[UserPatch], deque([PATCH])),
        (OrderedDict[str, float], OrderedDict(b=1.0, a=math.inf)),
        (Color | str, Color.RED),
        (list[str | Decimal | date], [Decimal(1), "1", date(2030, 1, 2)]),
        (float | str, math.inf),
        (Payment | dict[str, int], Payment(cents=1)),
        (set[float], {math.nan, 1.0}),
        (NestedList, [[], [[]]]),
        (JsonValue, {"a": [1, None]}),
        (Endpoint, Endpoint(url="http://a.test", path="/a", address="10.0.0.1", token=b"YQ==")),
        (Money, Money(cents=1, currency="USD")),
    ],
)
def test_value_is_deserialized_with_same_classes_values_and_set_fields(annotation, value):
    assert describe_value(send_value(annotation, value)) == describe_value(value)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float, 1, 1.0),
        (Decimal, 0.1, Decimal("0.1")),
        (str, Color.RED, "red"),
        (UUID, str(UUID(int=1)), UUID(int=1)),
        (Sequence[int], (1,), [1]),
        (UserPatch, {"name": "a"}, PATCH),
        (Shipment, Shipment(1), Shipment(1.0)),
        (Box[Payment], Box({"cents": 1}, ("a",)), Box(Payment(cents=1), ["a"])),
        (Page[int], Page(items=[1]), Page[int](items=[1])),
        (Money, Money(cents=1), Money(cents=1, currency="EUR")),
    ],
)
def test_lossless_conversion_to_annotated_type_is_accepted(annotation, value, expected):
    assert describe_value(send_value(annotation, value)) == describe_value(expected)


def test_private_attribute_time_zone_name_and_iterator_are_not_refused():
    assert send_value(Booking, mutate_value(Booking(room="1"), _cache=1)).room == "1"
    assert send_value(CachedQuote, mutate_value(CachedQuote(1), _cache=1)).cents == 1
    repeated_time = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))
    assert send_value(datetime, repeated_time).timestamp() == repeated_time.timestamp()
    assert list(send_value(Iterable[int], iter([1, 2]))) == [1, 2]
    assert send_value(Any, {"items": iter([1, 2])}) == {"items": [1, 2]}


def test_default_that_validation_would_convert_is_not_refused():
    assert send_value(Settings, Settings()) == Settings()


@pytest.mark.parametrize("annotation", [Any, dict, dict[str, Any]])
def test_untyped_value_has_json_form_of_sdk_converter(annotation):
    value = {"a": (b"text", math.inf, Decimal(1)), "b": AliasedOrder(), "c": {1: CARD}}
    assert send_value(annotation, value) == json.loads(to_json(value))


@pytest.mark.parametrize(
    ("annotation", "value", "expected_message"),
    [
        (list[ExcludedField], [ExcludedField(token="hunter2")], r"0\.token: .* exclude=True"),
        (Fee, Fee(cents=1), "cents: it would arrive with a different value"),
        (Payment, mutate_value(Payment(cents=1), cents="hunter2"), "cents: .* valid integer"),
        (Payment, {"cents": 1, "pin": "hunter2"}, "pin: the type has no such field"),
        (Payment, SecretPayment(cents=1, pin="hunter2"), "pin: it would arrive with a different"),
        (Address, {"town": "hunter2"}, "town: the type has no such field"),
        (Approved | Declined, {"reason": "hunter2"}, "pass an instance"),
        (float, 2**53 + 1, "int would arrive as float"),
        (bytes, "hunter22", "str would arrive as bytes"),
        (set[int], [1, 1], "remove the duplicates"),
        (list[int] | set[int], {1}, "set would arrive as list"),
        (dict[int | str, int], {1: 1}, "different value"),
        (dict, {1: "a", "1": "hunter2"}, "different value"),
        (dict[str, int], {"__sagas__": 1}, "reserved key"),
        (Any, b"\xff", "would not arrive unchanged"),
        pytest.param(int, 10**5000, "would not arrive unchanged", id="long integer"),
    ],
)
def test_value_that_would_change_is_refused_without_revealing_it(
    annotation, value, expected_message
):
    with pytest.raises(InvalidValue, match=expected_message) as exc_info:
        send_value(annotation, value)
    assert "hunter2" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Payment, Payment(cents=1)),
        (Attachment, Attachment(content=b"text")),
        (list[Shipment], [Shipment(1.5)]),
        (Cat | Dog, Dog(kind="dog")),
        (dict[str, Any], {"a": [1, None]}),
    ],
)
def test_ordinary_value_has_plain_json(annotation, value):
    expected = TypeAdapter(annotation).dump_json(value)
    assert ValueType(annotation, "value").serialize(value) == expected


def test_unset_fields_keep_their_values_and_untyped_reader_receives_no_metadata():
    data = ValueType(UserPatch, "value").serialize(PATCH)
    assert data == b'{"name":"a","email":null,"__sagas__":{"unset":["email"]}}'
    assert ValueType(Any, "value").deserialize(data) == {"name": "a", "email": None}
    assert UserPatch.model_validate_json(data).name == "a"


@pytest.mark.parametrize("value", [PATCH, AliasedOrder(order_id=7), Order(patches=[PATCH])])
def test_external_value_has_default_json(value):
    value_type = ValueType(type(value), "value", is_external=True)
    data = value_type.serialize(value)
    assert data == to_json(value)
    assert value_type.deserialize(value_type.replace_aliases(data)) == value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(Payment, CARD), (Account, Account(limit=math.inf)), (Approved | Declined, Declined(""))],
)
def test_external_value_that_needs_metadata_is_refused(annotation, value):
    with pytest.raises(InvalidValue, match="would arrive as"):
        send_value(annotation, value, is_external=True)


@pytest.mark.parametrize("path", ["this:Zen", "tests.values.models:Account"])
def test_class_in_payload_must_be_loaded_subclass(path):
    with pytest.raises(InvalidValue, match="not the annotated class or a loaded subclass"):
        ValueType(Payment, "value").deserialize(to_json({"cents": 1, "__sagas__": {"class": path}}))
    assert "this" not in sys.modules


@pytest.mark.parametrize("metadata", [1, {"unset": 1}, {"unset": [[]]}, {"class": []}])
def test_malformed_metadata_raises_invalid_value(metadata):
    with pytest.raises(InvalidValue):
        ValueType(Payment, "value").deserialize(to_json({"cents": 1, "__sagas__": metadata}))


@pytest.mark.parametrize(
    ("annotation", "first", "second", "expected"),
    [
        (set[str], b'["a","b"]', b'["b","a"]', True),
        (Box[set[float]], b'{"item":["NaN",1]}', b'{"item":[1.0,"NaN"]}', True),
        (Shipment, b'{"weight":"NaN"}', b'{"weight":NaN}', True),
        (Account, b'{"limit":1}', b'{"limit":1.0,"balance":0.0}', True),
        (dict[str, Any], b'{"a":1,"b":2}', b'{"b":2,"a":1}', True),
        (Payment, b'{"other":1}', b'{"other": 1}', True),
        (Account, b'{"limit":1}', b'{"limit":1,"balance":2}', False),
        (list[str], b'["a","b"]', b'["b","a"]', False),
        (Any, b"1", b"true", False),
        (int | bool, b"1", b"true", False),
        (set[int | bool], b"[1]", b"[true]", False),
        (dict[str, Any], b'{"a":[0]}', b'{"a":[false]}', False),
        (OpenModel, b'{"other":1}', b'{"other":true}', False),
        (Iterable[int], b"[1]", b"[2]", False),
        (Color, b'"red"', b'"blue"', False),
        (Payment, b'{"cents":1}', b"{", False),
    ],
)
def test_json_is_equivalent_only_without_real_difference(annotation, first, second, expected):
    value_type = ValueType(annotation, "value")
    assert value_type.are_equivalent(first, second) is expected
    assert value_type.are_equivalent(second, first) is expected


@pytest.mark.parametrize(
    ("annotation", "first", "second"),
    [
        (Approved | Declined, Approved(""), Declined("")),
        (Payment, Payment(cents=1), CARD),
        (Account, Account(limit=None), Account(limit=math.inf)),
        (UserPatch, UserPatch(), UserPatch(email=None)),
    ],
)
def test_different_class_value_or_set_fields_are_not_equivalent(annotation, first, second):
    value_type = ValueType(annotation, "value")
    assert not value_type.are_equivalent(*map(value_type.serialize, [first, second]))


@pytest.mark.parametrize(
    ("annotation", "value", "has_format_1"),
    [
        (UserPatch, PATCH, None),
        (Order, Order(patches=[PATCH], pet=Dog()), None),
        (Approved | Declined, Declined(""), True),
        (Payment, CARD, True),
        (Account, Account(limit=math.inf), True),
    ],
)
def test_format_1_json_is_equivalent_to_json_of_same_value(annotation, value, has_format_1):
    value_type = ValueType(annotation, "value")
    released, current = value_type.serialize_unchecked(value), value_type.serialize(value)
    assert value_type.are_equivalent(released, current, has_format_1=has_format_1)


def test_set_fields_are_compared_with_plain_json_if_neither_is_format_1():
    value_type = ValueType(UserPatch, "value")
    data = map(value_type.serialize, [PATCH, UserPatch(name="a", email=None)])
    assert not value_type.are_equivalent(*data, has_format_1=False)


def test_untyped_set_is_serialized_in_same_order_in_every_process():
    assert ValueType(Any, "value").serialize([set("dcba")]) == b'[["a","b","c","d"]]'


@pytest.mark.parametrize(
    ("annotation", "data", "expected_path"),
    [
        (UserPatch, {"emial": "a"}, "emial"),
        (Order, {"parent": {"patches": [{}, {"nmae": "a"}]}}, "parent.patches.1.nmae"),
        (Order, {"pet": {"kind": "dog", "age": 1}}, "pet.age"),
        (dict[int, Shipment], {"1": {"weight": 1, "wieght": 1}}, "1.wieght"),
        (Address, {"patch": {"emial": "a"}}, "patch.emial"),
        (Patches, [{"emial": "a"}], "0.emial"),
        (frozenset[Approved], [{"reason": "", "raeson": ""}], "0.raeson"),
        (Annotated[list[UserPatch], Field(min_length=1)], [{"emial": "a"}], "0.emial"),
    ],
)
def test_input_with_unknown_key_is_refused(annotation, data, expected_path):
    with pytest.raises(InvalidValue, match=f"invalid: {expected_path}: the type has no such field"):
        ValueType(annotation, "value").deserialize_input(to_json(data))


@pytest.mark.parametrize(
    ("annotation", "data"),
    [
        (OpenModel, {"other": 1}),
        (AliasedOrder, {"Note": "a"}),
        (AliasedOrder, {"note": "a"}),
        (Order, {"details": {"other": 1}}),
        (Money, "1 EUR"),
        (Approved | Declined, {"reason": "", "__sagas__": {"class": "Declined"}}),
    ],
)
def test_input_with_key_that_type_accepts_is_valid(annotation, data):
    ValueType(annotation, "value").deserialize_input(to_json(data))


def test_external_values_with_aliases_are_equivalent_in_any_set_order():
    class Room(BaseModel):
        extras: set[str] = Field(serialization_alias="roomExtras")

    value_type = ValueType(Room, "room", is_external=True)
    first, second, third = (
        b'{"roomExtras":[%b]}' % items for items in (b'"a","b"', b'"b","a"', b'"a"')
    )
    assert value_type.are_equivalent(first, second, has_format_1=False)
    assert not value_type.are_equivalent(first, third, has_format_1=False)


def test_recursive_model_gets_second_adapter_when_alias_address_is_reused(monkeypatch):
    monkeypatch.setattr("pydantic._internal._type_refs.id", lambda _: 1, raising=False)

    class Node(BaseModel):
        parent: Node | None = None

    for _ in range(2):
        adapter = build_type_adapter(Node, None)
        assert adapter.validate_json(b'{"parent": {}}') == Node(parent=Node())
