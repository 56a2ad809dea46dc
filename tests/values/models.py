"""The classes that the tests of values send."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID, uuid4

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, RootModel


@dataclass(frozen=True)
class Approved:
    reason: str


@dataclass(frozen=True)
class Declined:
    reason: str


class Payment(BaseModel):
    cents: int


class CardPayment(Payment):
    authorization_id: str


@dataclass
class Shipment:
    weight: float


@dataclass
class AirShipment(Shipment):
    flight: str


class Account(BaseModel):
    limit: float | None
    balance: float = 0.0


class UserPatch(BaseModel):
    name: str | None = None
    email: str | None = None


class Booking(BaseModel):
    room: str
    id: UUID = Field(default_factory=uuid4)
    _cache: int = PrivateAttr(0)


class Attachment(BaseModel):
    content: bytes


class StrictEvent(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)
    created_at: datetime
    tags: tuple[str, ...] = ()


class OpenModel(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = ""


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Order(BaseModel):
    patches: list[UserPatch] = []
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    payment: Payment | None = None
    parent: Order | None = None
    details: dict[str, Any] = {}


class InvalidDefault(BaseModel):
    name: str = None


class ExcludedField(BaseModel):
    token: str = Field("", exclude=True)


class Fee(BaseModel):
    cents: Annotated[int, AfterValidator(lambda cents: cents + 30)]


class AliasedOrder(BaseModel):
    order_id: int = Field(0, serialization_alias="orderId")
    note: str = Field("", alias="Note")


class Patches(RootModel[list[UserPatch]]): ...


class Color(StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: float
    payment: Payment


class Address(TypedDict, total=False):
    city: str
    patch: UserPatch


@dataclass(slots=True)
class Box[T]:
    item: T
    labels: list[str] = field(default_factory=list)
