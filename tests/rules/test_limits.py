"""Limits on payload size and step count, and the release of payload memory."""

import asyncio
import gc
import tracemalloc

import pytest

from sagas import RolledBack, saga, step
from sagas.engine import limits
from tests.support.backends import TemporalBackend


@pytest.mark.parametrize(
    ("input_size", "result_size", "message", "expected_results"),
    [
        (0, 3_000_000, "the result of copy is too large: 3,000,002 bytes", [None]),
        (1_200_000, 1_200_000, "the result of copy is too large: 1,200,002 bytes", [None]),
        (3_000_000, 0, "step copy was not started: its input is too large", []),
    ],
)
async def test_oversized_input_or_result_fails_step_and_rolls_back(
    backend, ledger, input_size, result_size, message, expected_results
):
    step_a, compensation_results = ledger.define_step("A"), []

    @step(name="copy")
    async def copy_data(data: str, size: int) -> str:
        return "x" * size

    @copy_data.compensation
    async def delete_copy(result: str | None, data: str, size: int) -> None:
        compensation_results.append(result)

    @saga
    async def process_large_values(input_size: int, result_size: int) -> None:
        await step_a()
        await copy_data("x" * input_size, result_size)

    error = await backend.run_expecting_error(
        RolledBack, process_large_values, input_size, result_size
    )
    assert message in error.report.cause
    assert (ledger.remaining_effects, compensation_results) == ([], expected_results)


async def test_completed_saga_frees_payloads_without_garbage_collector(backend):
    @step(read_only=True)
    async def copy_data(data: str) -> str:
        return data

    @saga
    async def process_large_values() -> int:
        return sum([len(await copy_data("x" * 500_000)) for _ in range(8)])

    gc.disable()
    tracemalloc.start()
    try:
        if isinstance(backend, TemporalBackend):
            assert await backend.run_saga(process_large_values) == 4_000_000
        else:  # A saga that has a handle keeps its values, for `report()` and `compensate()`.
            assert await process_large_values.run_in_process() == 4_000_000
        large_allocations = [
            trace for trace in tracemalloc.take_snapshot().traces if trace.size > 499_999
        ]
    finally:
        tracemalloc.stop()
        gc.enable()
    # The Temporal SDK may still reference the payloads of the last call.
    assert len(large_allocations) < 8


async def test_concurrent_steps_with_large_inputs_run_and_are_compensated(backend):
    compensation_results = []

    @step
    async def store_data(data: str) -> int:
        return len(data)

    @store_data.compensation
    async def delete_data(result: int | None, data: str) -> None:
        compensation_results.append(result)

    @saga
    async def process_large_values() -> None:
        await asyncio.gather(*(store_data("x" * 700_000) for _ in range(8)))
        raise ValueError("trigger a rollback")

    await backend.run_expecting_error(RolledBack, process_large_values)
    assert compensation_results == [700_000] * 8


async def test_exceeding_in_flight_limit_fails_before_any_step_runs(backend, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def exceed_in_flight_limit() -> None:
        await asyncio.gather(*(step_a(item) for item in range(limits.MAX_IN_FLIGHT + 1)))

    error = await backend.run_expecting_error(RolledBack, exceed_in_flight_limit)
    assert "1,000 steps are in flight, the limit; use an asyncio.Semaphore" in error.report.cause
    assert ledger.log == []


async def test_exceeding_step_call_limit_rolls_back(backend, ledger, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 5)
    backend.replay_on_exit = False
    step_a = ledger.define_step("A")

    @saga
    async def call_step_forever() -> None:
        while True:
            await step_a()

    error = await backend.run_expecting_error(RolledBack, call_step_forever)
    assert "has made 5 step calls, the limit" in error.report.cause
    assert ledger.applied_entries == ["A"] * 5 + ["compensate A"] * 5
