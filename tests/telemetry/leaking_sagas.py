"""Sagas that pass a card number to each mechanism that writes to a worker's output."""

import asyncio
import gc
import logging
import os
import threading
import warnings

from temporalio import activity

from sagas import Retry, StepFailed, pivot, saga, step

TASK_QUEUE = os.environ.get("TEST_QUEUE", "sagas")


class UnraisableCard:
    def __init__(self, card):
        self.card = card

    def __del__(self):
        int(self.card)


async def parse_in_background(card: str) -> None:
    int(card)


@step(read_only=True)
async def trigger_interpreter_output(card: str) -> None:
    warnings.warn(f"unusual card {card}", stacklevel=1)
    warnings.warn("a literal warning", stacklevel=1)
    thread = threading.Thread(target=int, args=[card])
    thread.start()
    thread.join()
    UnraisableCard(card)
    asyncio.get_running_loop().call_soon(int, card)
    await asyncio.wait([asyncio.create_task(parse_in_background(card))])
    gc.collect()
    logging.getLogger("shop").info("%d", card)
    logging.getLogger("shop").info("ratio", extra={"ratio": float("nan")})


@activity.defn
async def parse_in_activity(card: str) -> int:
    return int(card)


parse_card = step(parse_in_activity, read_only=True, retry=Retry(attempts=1))


@saga(task_queue=TASK_QUEUE)
async def charge_card(card: str) -> int:
    await trigger_interpreter_output(card)
    try:
        await parse_card(card)
    except StepFailed:
        await pivot()
    return int(card)


@saga(task_queue=TASK_QUEUE)
async def parse_after_pivot(card: str) -> int:
    await pivot()
    return int(card)
