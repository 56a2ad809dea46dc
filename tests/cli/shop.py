"""The application under test. The fixtures copy it into the command's working directory.

Each step of the order named `x` appends the name of its effect to the file `x.effects`. The file
`x.EFFECT` injects a fault: `hang` blocks until the file changes, text that starts with `reject`
raises `Declined`, and any other text raises `ConnectionError`.
"""

import asyncio
import base64
import os
from pathlib import Path

from pydantic import BaseModel
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from sagas import Rejected, Retry, Signal, pivot, saga, step

SINGLE_ATTEMPT = Retry(attempts=1)
TASK_QUEUE = os.environ.get("SHOP_QUEUE", "sagas")
SAGA_OPTIONS = {
    "task_queue": TASK_QUEUE,
    "retry": SINGLE_ATTEMPT,
    "compensation_retry": SINGLE_ATTEMPT,
    "roll_forward": SINGLE_ATTEMPT,
}


class Order(BaseModel):
    name: str
    cents: int = 100


class Declined(Rejected): ...


async def apply_effect(order: Order, effect: str) -> None:
    fault_file = Path(f"{order.name}.{effect}")
    Path(f"{fault_file}.started").touch()
    while (fault := fault_file.read_text() if fault_file.exists() else "") == "hang":
        await asyncio.sleep(0.02)
    if fault.startswith("reject"):
        raise Declined(fault)
    if fault:
        raise ConnectionError(fault)
    with Path(f"{order.name}.effects").open("a") as effects_file:
        print(effect, file=effects_file)


@step
async def reserve_stock(order: Order) -> None:
    await apply_effect(order, "reserve")


@reserve_stock.compensation
async def release_stock(result: None, order: Order) -> None:
    await apply_effect(order, "release")


@step
async def charge_card(order: Order) -> None:
    await apply_effect(order, "charge")


@step
async def ship_order(order: Order) -> str:
    await apply_effect(order, "ship")
    return f"parcel for {order.cents}"


@step
async def notify_customer(order: Order) -> None:
    await apply_effect(order, "notify")


@step(read_only=True, task_queue=f"{TASK_QUEUE}-warehouse")
async def count_stock() -> int:
    return 3


approval = Signal[bool]("approval")


@saga(**SAGA_OPTIONS)
async def place_order(order: Order) -> str:
    await reserve_stock(order)
    await pivot(charge_card(order))
    return await ship_order(order)


@saga(**SAGA_OPTIONS)
async def fulfil_order(order: Order) -> None:
    await pivot()
    await asyncio.gather(ship_order(order), notify_customer(order))


@saga(**SAGA_OPTIONS)
async def approve_order(order: Order) -> bool:
    await reserve_stock(order)
    return await approval.wait()


@saga(**SAGA_OPTIONS)
async def audit_stock() -> int:
    return await count_stock()


@saga(**SAGA_OPTIONS)
async def repeat_name(name: str, times: int = 1, suffix: str = "!") -> str:
    return name * times + suffix


class Base85Codec(PayloadCodec):
    async def encode(self, payloads):
        metadata = {"encoding": b"binary/base85"}
        return [
            Payload(metadata=metadata, data=base64.b85encode(payload.SerializeToString()))
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(base64.b85decode(payload.data))
            if payload.metadata["encoding"] == b"binary/base85"
            else payload
            for payload in payloads
        ]
