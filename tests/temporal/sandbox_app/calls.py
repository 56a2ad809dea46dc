"""Restricted and allowed calls, in the constructs that a saga body reaches indirectly."""

import asyncio
import dataclasses
import glob
import logging
import os
import platform
import random
import secrets
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from datetime import date, datetime
from functools import partial
from os import environ, getenv
from pathlib import Path
from random import randint

from pydantic import BaseModel, Field, PrivateAttr, TypeAdapter, field_validator
from temporalio import workflow

from tests.temporal.sandbox_app import settings

with workflow.unsafe.imports_passed_through():
    import httpx

logger = logging.getLogger(__name__)


class Booking(BaseModel):
    room: int = 1
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Receipt(BaseModel):
    issued_at: float = Field(default_factory=time.time)


class Invoice(BaseModel):
    receipts: list[Receipt]


class PartialFactory(BaseModel):
    issued_at: float = Field(default_factory=partial(time.time))


class LambdaFactory(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)


class PrivateFactory(BaseModel):
    _id: uuid.UUID = PrivateAttr(default_factory=uuid.uuid4)


class Deadline(BaseModel):
    at: float

    @field_validator("at")
    @classmethod
    def limit_to_present(cls, value):
        return min(value, time.time())


@dataclasses.dataclass
class Ticket:
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
    issued_at: float = dataclasses.field(default_factory=time.time)


class Order:
    def __init__(self, clock=float):
        self.clock = clock

    def generate_id(self):
        return uuid.uuid4()

    async def generate_id_in_task(self):
        return uuid.uuid4()

    def read_clock(self):
        return self.clock()

    @property
    def age(self):
        return datetime.now()

    @staticmethod
    def get_discount():
        return random.random()


def read_two_clocks():
    return [Order(clock).read_clock() for clock in (float, int, time.monotonic)]


def import_and_generate_id():
    from uuid import uuid1

    return uuid1()


def build_multipart_request():
    """httpx generates the boundary with `os.urandom`. The request is not sent."""
    return httpx.Request("POST", "http://localhost", files={"file": ("a", b"", "text/plain")})


def call_unrestricted():
    with workflow.unsafe.sandbox_unrestricted():
        return Order().generate_id(), Booking(), Receipt(), os.environ.get("HOME")


RESTRICTED_CALLS = {
    "method": ("uuid.uuid4", lambda: Order().generate_id()),
    "task": ("uuid.uuid4", lambda: asyncio.gather(Order().generate_id_in_task())),
    "property": ("datetime.datetime.now", lambda: Order().age),
    "static method": ("random.random", lambda: Order.get_discount()),
    "variable callee": ("time.monotonic", read_two_clocks),
    "local import": ("uuid.uuid1", import_and_generate_id),
    "today": ("datetime.date.today", lambda: date.today()),
    "randint": ("random.randint", lambda: randint(1, 6)),
    "choice": ("random.choice", lambda: random.choice([1, 2])),
    "token": ("secrets.token_hex", lambda: secrets.token_hex()),
    "sleep": ("time.sleep", lambda: time.sleep(0)),
    "environ item": ("os.environ", lambda: os.environ["PATH"]),
    "environ membership": ("os.environ", lambda: "PATH" in environ),
    "getenv": ("os.getenv", lambda: getenv("PATH")),
    "getpid": ("os.getpid", lambda: os.getpid()),
    "os.name": ("os.name", lambda: os.name),
    "open": ("open", lambda: open(__file__)),  # noqa: PTH123, SIM115
    "path": ("pathlib.Path.exists", lambda: Path(__file__).exists()),
    "glob": ("glob.glob", lambda: glob.glob(__file__)),  # noqa: PTH207
    "platform": ("platform.node", lambda: platform.node()),
    "tempfile": ("tempfile.gettempdir", lambda: tempfile.gettempdir()),
    "thread": ("threading.Thread", lambda: threading.Thread()),
    "as_completed": ("asyncio.as_completed", lambda: asyncio.as_completed([])),
    "defaultdict": ("uuid.uuid4", lambda: defaultdict(uuid.uuid4)["key"]),
    "model uuid": ("uuid.uuid4", lambda: Booking(room=2)),
    "model time": ("time.time", lambda: Receipt()),
    "model partial": ("time.time", lambda: PartialFactory()),
    "model lambda": ("uuid.uuid4", lambda: LambdaFactory()),
    "model private attribute": ("uuid.uuid4", lambda: PrivateFactory()),
    "model validator": ("time.time", lambda: Deadline(at=1)),
    "nested model": ("time.time", lambda: Invoice(receipts=[{}])),
    "model_validate": ("time.time", lambda: Receipt.model_validate({})),
    "type adapter": ("time.time", lambda: TypeAdapter(Receipt).validate_json("{}")),
    "dataclass uuid": ("uuid.uuid4", lambda: Ticket(issued_at=0)),
    "dataclass time": ("time.time", lambda: Ticket(id=uuid.UUID(int=1))),
    "custom call": ("settings.get_rate", lambda: settings.get_rate()),
    "custom access": ("settings.REGION", lambda: settings.REGION),
}
"""The name that the error contains, and the function, of each case."""

ALLOWED_CALLS = {
    "unrestricted": call_unrestricted,
    "logging": lambda: (logger.warning("reserved"), workflow.logger.warning("reserved")),
    "workflow.uuid4": lambda: Booking(id=workflow.uuid4()),
    "workflow.time": lambda: Invoice(receipts=[Receipt(issued_at=workflow.time())]),
    "workflow.random": lambda: workflow.random().randint(1, 6),
    "seeded random": lambda: (random.Random(1).randint(1, 6), random.Random(1).random()),
    "third party": build_multipart_request,
    "explicit fields": lambda: Ticket(uuid.uuid5(uuid.NAMESPACE_URL, "a"), 0),
    "pure functions": lambda: (date(2027, 1, 1), Path("a").name, time.gmtime(0), os.sep),
    "aliases": lambda: (OSError("alias of os.error"), TimeoutError("alias of socket.timeout")),
    "branch not taken": lambda: os.environ["PATH"] if Order().read_clock() else None,
    "custom exemption": lambda: time.process_time(),
}


async def run_case(name):
    result = (ALLOWED_CALLS.get(name) or RESTRICTED_CALLS[name][1])()
    if asyncio.isfuture(result):
        await result
