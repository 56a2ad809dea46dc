"""Savepoints, nested sagas, signals, and the deterministic `now`, `uuid4` and `patched`."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from pydantic import BaseModel

from sagas import (
    InvalidValue,
    Refused,
    RolledBack,
    Signal,
    UsageError,
    now,
    patched,
    pivot,
    saga,
    savepoint,
    uuid4,
)
from tests.support.backends import wait_for_report
from tests.support.ledger import Declined, block_forever, define_sequence


async def test_savepoint_compensates_only_its_own_steps_and_tasks(backend, ledger):
    step_a, step_b, step_d = ledger.define_steps("ABD")
    step_c = ledger.define_step("C", after=block_forever)
    step_w = ledger.define_step("W", before=lambda: ledger.wait_for_entry("C"), read_only=True)

    @saga
    async def place_order() -> None:
        await step_a()
        with suppress(Declined):
            async with savepoint():
                await step_b()
                asyncio.create_task(step_c())  # noqa: RUF006
                await step_w()
                raise Declined
        await step_d()

    await backend.run_saga(place_order)
    assert ledger.applied_entries == ["A", "B", "C", "W", "compensate C", "compensate B", "D"]


async def test_steps_of_successful_savepoint_stay_on_compensation_stack(backend, ledger):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def place_order() -> None:
        async with savepoint():
            await step_a()
        await step_b()
        raise Declined

    await backend.run_expecting_error(RolledBack, place_order)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


async def test_nested_saga_acts_as_savepoint(backend, ledger):
    step_a, step_b, step_d = ledger.define_steps("ABD")
    inner_saga = define_sequence(step_b, ledger.define_step("C", before=Declined()), name="inner")

    @saga
    async def run_outer_saga() -> None:
        await step_a()
        with suppress(Declined):
            await inner_saga()
        await step_d()
        raise Declined

    await backend.run_expecting_error(RolledBack, run_outer_saga)
    assert ledger.applied_entries == ["A", "B", "compensate B", "D", "compensate D", "compensate A"]


async def test_nested_saga_enforces_its_own_deadline(backend, ledger):
    step_a = ledger.define_step("A")

    @saga(deadline=0.5)
    async def run_inner_saga() -> None:
        await step_a()
        await asyncio.sleep(3600)

    @saga
    async def run_outer_saga() -> str:
        with suppress(TimeoutError):
            await run_inner_saga()
        return "continued"

    assert await backend.run_saga(run_outer_saga) == "continued"
    assert (ledger.remaining_effects, ledger.applied_entries[-1]) == ([], "compensate A")


@pytest.mark.parametrize(
    ("nesting", "is_allowed"),
    [("direct", False), ("savepoint", False), ("as_pivot", True), ("after_pivot", True)],
)
async def test_nested_pivot_is_allowed_only_as_or_after_outer_pivot(
    backend, ledger, nesting, is_allowed
):
    step_a, step_b, pivot_step, step_c = ledger.define_steps("ABPC")

    @saga
    async def run_inner_saga() -> None:
        await step_b()
        await pivot(pivot_step())
        await step_c()

    @saga
    async def run_outer_saga(nesting: str) -> None:
        await step_a()
        if nesting == "after_pivot":
            await pivot()
        async with savepoint() if nesting == "savepoint" else asyncio.timeout(None):
            await (
                pivot(run_inner_saga())
                if nesting in ("as_pivot", "savepoint")
                else run_inner_saga()
            )

    if is_allowed:
        await backend.run_saga(run_outer_saga, nesting)
    else:
        assert isinstance(
            (await backend.run_expecting_error(RolledBack, run_outer_saga, nesting)).__cause__,
            UsageError,
        )
    assert ledger.remaining_effects == (["A", "B", "C", "P"] if is_allowed else [])


async def test_outer_saga_rolls_back_when_nested_saga_passed_to_pivot_fails(backend, ledger):
    step_a = ledger.define_step("A")
    inner_saga = define_sequence(
        ledger.define_step("B"), ledger.define_step("C", before=Declined()), name="inner"
    )

    @saga
    async def run_outer_saga() -> None:
        await step_a()
        await pivot(inner_saga())

    await backend.run_expecting_error(RolledBack, run_outer_saga)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


class Approval(BaseModel):
    limit: int


approval_signal = Signal[Approval]("approval")


async def test_signals_are_validated_and_buffered_in_order(backend, ledger):
    release_event = asyncio.Event()
    step_a = ledger.define_step("A", before=release_event.wait)

    @saga
    async def collect_approvals() -> list[int]:
        await step_a()
        return [(await approval_signal.wait(timedelta(days=3))).limit for _ in range(3)]

    handle = await backend.start_saga(collect_approvals)
    await ledger.wait_for_entry(">A")
    with pytest.raises(InvalidValue, match="limit"):
        await handle.send(approval_signal, {"limit": "lots"})
    with pytest.raises(Refused, match="limit"):
        await handle.send("approval", {"limit": "lots"})
    with pytest.raises(Refused, match="its signals are: approval"):
        await handle.send("aproval", {"limit": 1})
    await handle.send(approval_signal, Approval(limit=1))
    await handle.send("approval", {"limit": 2})
    release_event.set()
    await wait_for_report(handle, lambda report: report.waiting_for == ["approval"])
    await handle.send(approval_signal, Approval(limit=3))
    assert await handle.result() == [1, 2, 3]
    with pytest.raises(Refused):
        await handle.send(approval_signal, Approval(limit=4))


async def test_signal_wait_timeout_rolls_back(backend, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def wait_for_approval() -> None:
        await step_a()
        await approval_signal.wait(timeout=0.1)

    error = await backend.run_expecting_error(RolledBack, wait_for_approval)
    assert error.report.cause == "TimeoutError: no approval signal within 0.1 s"
    assert ledger.remaining_effects == []


async def test_now_uuid4_and_patched_work_in_saga_body(backend):
    @saga
    async def call_workflow_api() -> tuple[timedelta, bool, bool]:
        started_at = now()
        await asyncio.sleep(0.1)
        return now() - started_at, uuid4() != uuid4(), patched("new")

    elapsed, has_distinct_ids, is_patched = await backend.run_saga(call_workflow_api)
    assert (elapsed >= timedelta(seconds=0.099), has_distinct_ids, is_patched) == (True, True, True)
