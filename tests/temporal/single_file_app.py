"""Models, a step and a saga in one module, with import-time calls that the sandbox restricts."""

import asyncio
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import httpx
from pydantic import BaseModel

import sagas
from sagas import Rejected, RolledBack, saga, step

MODULE_PATH, IMPORTED_AT = Path(__file__).resolve(), datetime.now(UTC)
rates_client = httpx.AsyncClient(
    transport=httpx.MockTransport(lambda _: httpx.Response(200, text="1.5"))
)
requested_days = []


class Quote(BaseModel):
    rate: Decimal
    day: date


class MarketClosed(Rejected):
    def __init__(self, day: date):
        super().__init__(f"closed on {day}")
        self.day = day


@step(read_only=True)
async def fetch_quote(day: date) -> Quote:
    if day.weekday() > 4:
        raise MarketClosed(day)
    return Quote(rate=(await rates_client.get("http://localhost/rate")).text, day=day)


@saga
async def get_exchange_rate(day: date) -> Quote:
    requested_days.append(day)
    assert len(requested_days) == 1, "requested_days is shared between workflow runs"
    try:
        result = await fetch_quote(day)
    except MarketClosed as rejection:
        result = await fetch_quote(date(2027, 1, rejection.day.day + 1))
    assert isinstance(result, Quote)
    return result


async def main(address, task_queue):
    client = await sagas.connect(address)
    configured_saga = get_exchange_rate.options(task_queue=task_queue)
    async with sagas.Worker(client, configured_saga):
        print((await configured_saga.run(client, f"{task_queue}-sunday", date(2027, 1, 3))).day)
        try:
            await configured_saga.run(client, f"{task_queue}-saturday", date(2027, 1, 2))
        except RolledBack as error:
            print(isinstance(error.__cause__, MarketClosed), repr(error.__cause__.day))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
