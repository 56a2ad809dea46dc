"""Concurrent steps in a saga body: `gather`, `TaskGroup`, timeouts, semaphores and tasks."""

import asyncio

from sagas import RolledBack, Status, StepFailed, saga
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever, ignore_cancel


async def test_failure_in_gather_cancels_other_branch(backend, ledger):
    step_a, step_d = ledger.define_steps("AD")
    step_b = ledger.define_step("B", before=lambda: reject_after_entry(ledger, ">C"))
    step_c = ledger.define_step("C", before=ignore_cancel)

    async def run_branch():
        await step_c()
        await step_d()

    @saga
    async def gather_branches() -> None:
        await step_a()
        await asyncio.gather(step_b(), run_branch())

    await backend.run_expecting_error(RolledBack, gather_branches)
    assert ledger.applied_entries == ["A", "C", "compensate C", "compensate A"]
    assert ledger.compensation_results["C"] == "C result"


async def reject_after_entry(ledger, entry):
    """Raise `Declined` once the log of `ledger` contains `entry`."""
    await ledger.wait_for_entry(entry)
    raise Declined(f"after {entry}")


async def test_two_failures_in_task_group_cause_one_rollback(backend, ledger):
    step_a = ledger.define_step("A")
    step_b = ledger.define_step("B", before=lambda: reject_after_entry(ledger, ">C"))

    async def reject_when_cancelled():
        await ignore_cancel()
        raise Declined("too")

    step_c = ledger.define_step("C", before=reject_when_cancelled)

    @saga
    async def run_task_group() -> None:
        await step_a()
        async with asyncio.TaskGroup() as group:
            group.create_task(step_b())
            group.create_task(step_c())

    report = (await backend.run_expecting_error(RolledBack, run_task_group)).report
    assert [step_report.error for step_report in report.steps] == [
        None,
        "Declined: after >C",
        "Declined: too",
    ]
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_task_group_with_pending_timers_rolls_back_and_replays(backend, ledger):
    step_a = ledger.define_step("A", after=block_forever)
    step_b = ledger.define_step("B", before=lambda: reject_after_entry(ledger, "A"))

    @saga
    async def run_task_group() -> None:
        async with asyncio.TaskGroup() as group:
            for seconds in range(100, 112):
                group.create_task(asyncio.sleep(seconds))
            group.create_task(step_a())
            group.create_task(step_b())

    error = await backend.run_expecting_error(RolledBack, run_task_group)
    assert isinstance(error.__cause__, Declined)
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_concurrent_steps_are_compensated_concurrently(backend, ledger):
    step_a, step_d = ledger.define_steps("AD")
    step_b = ledger.define_step("B", compensation=lambda: ledger.wait_for_entry(">compensate C"))
    step_c = ledger.define_step("C", compensation=lambda: ledger.wait_for_entry(">compensate B"))

    @saga
    async def fork_and_join() -> None:
        await step_a()
        await asyncio.gather(step_b(), step_c())
        await step_d()
        raise Declined

    await backend.run_expecting_error(RolledBack, fork_and_join)
    compensations = ledger.applied_entries[4:]
    assert (compensations[0], sorted(compensations[1:3]), compensations[3]) == (
        "compensate D",
        ["compensate B", "compensate C"],
        "compensate A",
    )


async def test_step_cancelled_by_timeout_is_compensated_before_saga_body_continues(backend, ledger):
    slow_step, fallback_step = ledger.define_step("A", after=block_forever), ledger.define_step("B")

    @saga
    async def run_with_timeout() -> str:
        try:
            async with asyncio.timeout(1.5):
                return await slow_step()
        except TimeoutError:
            return await fallback_step()

    assert await backend.run_saga(run_with_timeout) == "B result"
    assert ledger.applied_entries[-2:] == ["compensate A", "B"]
    assert ledger.remaining_effects == ["B"]


async def test_cancelled_step_is_compensated_even_if_it_succeeds(backend, ledger):
    fast_step = ledger.define_step("A", before=lambda: ledger.wait_for_entry(">B"))
    slow_step = ledger.define_step("B", before=ignore_cancel)

    @saga
    async def wait_for_first_step() -> None:
        tasks = [asyncio.create_task(next_step()) for next_step in (fast_step, slow_step)]
        _, pending_tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending_tasks:
            task.cancel()

    await backend.run_saga(wait_for_first_step)
    assert ledger.applied_entries == ["A", "B", "compensate B"]


async def test_rejection_among_200_semaphore_limited_steps_rolls_back(backend, ledger):
    step_a, rejected_step = ledger.define_step("A"), ledger.define_step("B", before=Declined())

    @saga
    async def process_items() -> None:
        semaphore = asyncio.Semaphore(10)

        async def process_item(item):
            async with semaphore:
                await (rejected_step if item == 150 else step_a)(item)

        await asyncio.gather(*map(process_item, range(200)))

    report = (await backend.run_expecting_error(RolledBack, process_items)).report
    assert 150 < len(report.steps) < 200
    assert (ledger.remaining_effects, report.owed) == ([], [])


async def test_unawaited_task_finishes_before_saga_completes(backend, ledger):
    step_a, step_b = ledger.define_steps("AB")

    async def run_background_steps():
        await step_a()
        await step_b()

    @saga
    async def start_unawaited_task() -> None:
        asyncio.create_task(run_background_steps())  # noqa: RUF006

    await backend.run_saga(start_unawaited_task)
    assert ledger.applied_entries == ["A", "B"]


async def test_failure_in_unawaited_task_rolls_back(backend, ledger):
    rejected_step = ledger.define_step("B", before=Declined("unseen"))
    step_a = ledger.define_step("A", after=lambda: ledger.wait_for_entry(">B"))

    @saga
    async def start_unawaited_task(delay_seconds: float) -> None:
        asyncio.create_task(rejected_step())  # noqa: RUF006
        await step_a()
        await asyncio.sleep(delay_seconds)

    for delay_seconds in (0, 0.3):
        error = await backend.run_expecting_error(RolledBack, start_unawaited_task, delay_seconds)
        assert (error.report.cause, ledger.remaining_effects) == ("Declined: unseen", [])


async def test_failure_returned_by_gather_does_not_roll_back(backend, ledger):
    step_a, step_b = (
        ledger.define_step("A"),
        ledger.define_step("B", after=OSError(), retry=ONE_ATTEMPT),
    )

    @saga
    async def gather_with_exceptions() -> bool:
        _, failure = await asyncio.gather(step_a(), step_b(), return_exceptions=True)
        return isinstance(failure, StepFailed)

    handle = await backend.start_saga(gather_with_exceptions)
    assert await handle.result()
    assert (ledger.remaining_effects, (await handle.report()).status) == (["A"], Status.COMPLETED)


async def test_saga_rolls_back_when_background_task_is_pending_at_return(backend, ledger):
    step_a, step_b = ledger.define_steps("AB")

    async def run_background_steps():
        await step_a()
        await asyncio.sleep(3600)
        await step_b()

    @saga
    async def start_unawaited_task() -> None:
        asyncio.create_task(run_background_steps())  # noqa: RUF006

    assert (
        "await that task"
        in (await backend.run_expecting_error(RolledBack, start_unawaited_task)).report.cause
    )
    assert ledger.applied_entries == ["A", "compensate A"]
