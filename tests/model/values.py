"""The arguments and results of the steps, in the version of the code that this process runs."""

import math
import os
from dataclasses import dataclass
from uuid import UUID, uuid4

from pydantic import BaseModel, Field

from tests.model.plans import Behavior, Node, ValueType

VERSION_VARIABLE = "MODEL_CODE_VERSION"
IS_VERSION_2 = os.environ.get(VERSION_VARIABLE) == "2"


class Call(BaseModel):
    """The first argument of every step."""

    node_id: int
    behavior: Behavior
    value_type: ValueType
    start_count: int
    amount: int
    tags: frozenset[str]
    """The order of its serialized members differs between processes."""
    if IS_VERSION_2:
        note: str = ""


@dataclass
class Approved:
    code: int


@dataclass
class Declined:
    code: int


class Payment(BaseModel):
    limit: float | None = None
    email: str | None = None


class CardPayment(Payment):
    authorization_id: str


class Booking(BaseModel):
    id: UUID = Field(default_factory=uuid4)


def create_argument(node: Node) -> object:
    """Return the second argument of the step for `node`."""
    if node.is_value_in_argument:
        return create_value(node.value_type)
    if node.value_type in (ValueType.PLAIN, ValueType.TIMESTAMP):
        return "ok"
    return Approved(0) if node.value_type is ValueType.UNION else Payment(limit=0, email="a")


def create_result(call: Call, argument: object) -> object:
    """Return the result of a step, which is the same in every attempt."""
    return argument if isinstance(argument, Booking) else create_value(call.value_type)


def create_value(value_type: ValueType) -> object:
    match value_type:
        case ValueType.UNION:
            return Declined(51)
        case ValueType.SUBCLASS:
            return CardPayment(limit=1, email="a", authorization_id="authorization-1")
        case ValueType.INFINITY:
            return Payment(limit=math.inf, email="a")
        case ValueType.UNSET_FIELD:
            return Payment(limit=1)
        case ValueType.DEFAULT_FACTORY:
            return Booking()
    return "ok"


def format_value(value: object) -> str:
    """Return the class and the fields of `value`. For a `Payment`, only the fields that are set."""
    if isinstance(value, Payment):
        fields = {name: getattr(value, name) for name in sorted(value.model_fields_set)}
        return f"{type(value).__name__}({fields})"
    return repr(value)


def format_arguments(call: Call, value: object) -> str:
    """Return a text form of a step's arguments that is the same in both versions of the code."""
    tags = "".join(sorted(call.tags))
    return f"({call.start_count}, {call.amount}, {tags}, {format_value(value)})"
