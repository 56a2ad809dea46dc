"""The saga that the `sagas worker` subprocess runs. `scenario` selects the fault to inject."""

import asyncio
import logging
import os

from opentelemetry import trace

from sagas import Rejected, Retry, Signal, current, pivot, saga, step

TASK_QUEUE = os.environ.get("TEST_QUEUE", "sagas")

proceed = Signal[int]("proceed")


@step(retry=Retry(base=0.01), heartbeat_timeout=8)
async def reserve_funds(card: str, scenario: str) -> str:
    with trace.get_tracer("shop").start_as_current_span("query"):
        logging.getLogger("shop").info("reserving")
    if current().attempt == 1 and scenario == "flaky":
        raise ConnectionError(f"cannot reach the bank of {card}")
    if current().attempt == 1 and scenario == "hang":
        await asyncio.Event().wait()
    return card


@reserve_funds.compensation(retry=Retry(attempts=1))
async def release_funds(hold_id: str | None, card: str, scenario: str) -> None:
    if scenario == "stuck":
        raise OSError(card)


@step
async def capture_payment(card: str, scenario: str) -> None:
    if scenario in ("declined", "stuck"):
        raise Rejected(card)


@saga(task_queue=TASK_QUEUE)
async def place_order(card: str, scenario: str) -> str:
    hold_id = await reserve_funds(card, scenario)
    if scenario == "wait":
        await proceed.wait()
    await pivot(capture_payment(card, scenario))
    return hold_id
