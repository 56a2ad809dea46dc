"""The worker process for the remote step tests. It uses the Temporal SDK, and not `sagas`."""

import asyncio
import sys
from dataclasses import dataclass

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

charges = {}


@dataclass
class ChargeRequest:
    card: str
    cents: int


@activity.defn(name="Charge")
async def charge_card(request: ChargeRequest) -> str:
    if request.card == "empty":
        raise ApplicationError("no funds", type="InsufficientFunds")
    idempotency_key = activity.info().activity_id
    is_retry, charges[idempotency_key] = idempotency_key in charges, request.cents
    if request.card == "flaky":
        raise ApplicationError("again", type="InsufficientFunds") if is_retry else OSError("lost")
    return idempotency_key


@activity.defn(name="Refund")
async def refund_charge(idempotency_key: str) -> None:
    charges.pop(idempotency_key, None)


@activity.defn(name="Balance")
async def get_balance(prefix: bytes) -> bytes:
    assert "sagas" not in sys.modules
    return prefix + b"%d" % sum(charges.values())


async def main(address, task_queue):
    client = await Client.connect(address)
    await Worker(
        client, task_queue=task_queue, activities=[charge_card, refund_charge, get_balance]
    ).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
