"""A saga that the release closes unfinished, and the current code resumes.

As a program, it starts the sagas. Their ids begin with the name of the task queue.
"""

import asyncio
import sys

import sagas

calls: list[tuple[str, str, str]] = []
"""The saga id, the step name and the idempotency key of each attempt in this process."""
is_carrier_down = __name__ == "__main__"
approval = sagas.Signal[None]("approval")
CASES = ("terminated", "abandoned")


def record_call() -> None:
    context = sagas.current()
    calls.append((context.saga_id, context.step, context.key))


@sagas.step(local=True)
async def reserve_stock() -> None:
    record_call()


@reserve_stock.compensation
async def release_stock(result: None) -> None:
    record_call()


@sagas.step
async def ship_order() -> None:
    record_call()
    if is_carrier_down:
        raise ConnectionError


@sagas.saga(roll_forward=sagas.Retry(attempts=1))
async def place_order(needs_approval: bool) -> None:
    await reserve_stock()
    if needs_approval:
        await approval.wait()
    await sagas.pivot()
    await ship_order()


async def close_sagas(address: str, task_queue: str) -> None:
    from tests.histories.release import assert_release_is_imported

    assert_release_is_imported()
    client, saga = await sagas.connect(address), place_order.options(task_queue=task_queue)

    async def wait_until(handle, condition):
        while not condition(await handle.report()):
            await asyncio.sleep(0.05)

    async with sagas.Worker(client, place_order, task_queue=task_queue):
        terminated, abandoned = [
            await saga.start(client, f"{task_queue}-{case}", case == "terminated") for case in CASES
        ]
        await wait_until(terminated, lambda report: report.waiting_for)
        await client.get_workflow_handle(terminated.id).terminate()
        await wait_until(abandoned, lambda report: report.incidents)
        await abandoned.abandon()
        await wait_until(abandoned, lambda report: report.closed_at)


if __name__ == "__main__":
    asyncio.run(close_sagas(*sys.argv[1:]))
