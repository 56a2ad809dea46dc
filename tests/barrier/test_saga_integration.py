"""The barrier with the default idempotency keys of a running saga."""

import asyncio
from contextlib import suppress

import pytest

from sagas import Retry, RolledBack, Stuck, barrier, current, saga, step
from tests.barrier.database import create_writer

ONE_ATTEMPT = Retry(attempts=1)


@pytest.mark.parametrize("use_barrier", [True, False])
async def test_write_arriving_after_compensation_takes_effect_only_without_barrier(
    backend, postgres, use_barrier
):
    rollback_finished, in_flight_requests = asyncio.Event(), []

    async def handle_delayed_request(key):
        await rollback_finished.wait()
        with suppress(barrier.AlreadyUndone):
            async with postgres.begin_transaction() as tx:
                await (
                    barrier.once(tx, create_writer("B"), key=key)
                    if use_barrier
                    else create_writer("B")(tx)
                )

    @step
    async def write_a() -> None:
        await postgres.run_in_transaction(barrier.once, create_writer("A"))

    @write_a.compensation
    async def compensate_a(_: None) -> None:
        await postgres.run_in_transaction(barrier.undo, create_writer("compensate A"))

    @step(timeout=0.2, retry=ONE_ATTEMPT)
    async def request_b() -> None:
        in_flight_requests.append(asyncio.create_task(handle_delayed_request(current().key)))
        await asyncio.shield(in_flight_requests[0])

    @request_b.compensation
    async def compensate_b(_: None) -> None:
        await postgres.run_in_transaction(barrier.undo, create_writer("compensate B"))

    @saga
    async def write_both() -> None:
        await write_a()
        await request_b()

    await backend.run_expecting_error(RolledBack, write_both)
    rollback_finished.set()
    await in_flight_requests[0]
    assert postgres.read_effects() == ["A", "compensate A"] + ([] if use_barrier else ["B"])


async def test_synchronous_step_with_lost_response_has_one_effect_per_call(backend, database):
    @step(retry=Retry(base=0.01))
    def add_row() -> int:
        def insert_row() -> int:
            create_writer("add")(tx)
            return current().attempt

        with database.sync_engine.begin() as tx:
            attempt = barrier.once(tx, insert_row)
        if current().attempt == 1:
            raise ConnectionError("the response was lost")
        return attempt

    @saga(policy="off")
    async def add_two_rows() -> list[int]:
        return [await add_row(), await add_row()]

    assert await backend.run_saga(add_two_rows) == [1, 1]
    assert database.read_effects() == ["add", "add"]


async def test_once_in_compensation_and_undo_in_step_raise_usage_error(backend, sqlite):
    @step(retry=ONE_ATTEMPT)
    async def call_undo() -> None:
        await sqlite.run_in_transaction(barrier.undo, create_writer("forward"))

    @call_undo.compensation(retry=ONE_ATTEMPT)
    async def call_once(_: None) -> None:
        await sqlite.run_in_transaction(barrier.once, create_writer("backward"))

    @saga
    async def misuse_barrier() -> None:
        await call_undo()

    [step_report] = (await backend.run_expecting_error(Stuck, misuse_barrier)).report.steps
    assert "call_undo is a step" in step_report.error
    assert "call_once is a compensation" in step_report.undo_error
    assert sqlite.read_barrier_rows() == []


async def test_confirmation_with_lost_response_has_one_effect(backend, postgres):
    @step
    async def hold_seat() -> None:
        await postgres.run_in_transaction(barrier.once, create_writer("hold"))

    @hold_seat.compensation
    async def release_seat(_: None) -> None:
        await postgres.run_in_transaction(barrier.undo, create_writer("release"))

    @hold_seat.confirmation(retry=Retry(base=0.01))
    async def sell_seat(_: None) -> None:
        await postgres.run_in_transaction(barrier.once, create_writer("sell"))
        if current().attempt == 1:
            raise ConnectionError("the response was lost")

    @saga
    async def book_seat() -> None:
        await hold_seat()

    await backend.run_saga(book_seat)
    assert postgres.read_effects() == ["hold", "sell"]
