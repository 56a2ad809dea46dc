"""A worker process for the checkout, whose loss Temporal detects after 8 s."""

import asyncio
import sys

import sagas
from sagas.engine import settling
from sagas.runtimes.temporal.heartbeats import heartbeats_per_timeout
from workers.checkout import check_out


async def main(address):
    heartbeats_per_timeout.set(8)
    settling.DEFAULT_HEARTBEAT_TIMEOUT = 8.0
    await sagas.Worker(await sagas.connect(address), check_out).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
