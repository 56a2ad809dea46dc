"""Child sagas, on both runtimes."""

import asyncio
from contextlib import suppress

import pytest

import sagas
from sagas import Conflict, Refused, RolledBack, Status, StepFailed, Stuck, pivot, saga, savepoint
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence

approval, review = sagas.Signal[None]("approval"), sagas.Signal[None]("review")


def define_parent(child, child_id, *later_steps, **options):
    @saga(**options)
    async def run_parent() -> list[str]:
        results = await child.run_child(child_id)
        return results + [await next_step() for next_step in later_steps]

    return run_parent


async def test_parent_receives_result_of_child_that_has_its_own_report(backend, ledger, child_id):
    child = define_sequence(*ledger.define_steps("AB"))
    handle = await backend.start_saga(define_parent(child, child_id, ledger.define_step("C")))
    assert await handle.result() == ["A result", "B result", "C result"]
    steps = (await handle.report()).steps
    assert [(step.name, step.child) for step in steps] == [("run_sequence", child_id), ("C", None)]
    child_handle = backend.get_handle(child, child_id)
    assert await child_handle.result() == ["A result", "B result"]
    assert [step.name for step in (await child_handle.report()).steps] == ["A", "B"]


async def test_rollback_compensates_completed_child_in_stack_order(backend, ledger, child_id):
    first, last = ledger.define_steps("AD")
    child = define_sequence(*ledger.define_steps("BC"))
    rejected = ledger.define_step("E", before=Declined())

    @saga
    async def run_parent() -> None:
        await first()
        await child.run_child(child_id)
        await last()
        await rejected()

    error = await backend.run_expecting_error(RolledBack, run_parent)
    assert ledger.applied_entries == [*"ABCD", *(f"compensate {name}" for name in "DCBA")]
    assert ledger.compensation_results["B"] == "B result" and not error.report.owed
    child_error = await wait_for_error(RolledBack, backend.get_handle(child, child_id))
    assert child_error.report.status is Status.COMPENSATED
    assert [step.state for step in child_error.report.steps] == ["UNDONE", "UNDONE"]


@pytest.mark.parametrize(
    ("fault", "expected"), [(Declined("no funds"), Declined), (OSError("down"), StepFailed)]
)
async def test_rolled_back_child_raises_its_cause(backend, ledger, child_id, fault, expected):
    child = define_sequence(
        ledger.define_step("A"), ledger.define_step("B", before=fault, retry=ONE_ATTEMPT)
    )

    @saga
    async def run_parent() -> str:
        try:
            await child.run_child(child_id)
        except expected as error:
            return str(error)
        return ""

    assert str(fault) in await backend.run_saga(run_parent)
    assert not ledger.effects and ledger.log.count("compensate A") == 1


async def test_cancel_rolls_back_running_child_before_earlier_steps(backend, ledger, child_id):
    first, second = ledger.define_steps("AB")

    @saga
    async def wait_for_approval() -> None:
        await second()
        await approval.wait()

    @saga
    async def run_parent() -> None:
        await first()
        await wait_for_approval.run_child(child_id)

    handle = await backend.start_saga(run_parent)
    await ledger.wait_for_entry("B")
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


async def test_cancel_reaches_child_that_has_continued_as_new(backend, ledger, child_id):
    apply_effect = ledger.define_step("A")

    @saga
    async def repeat_step(count: int) -> None:
        await apply_effect()
        if count:
            await sagas.continue_as_new(count - 1)
        await approval.wait()

    @saga
    async def run_parent() -> None:
        await repeat_step.run_child(child_id, 2)

    handle = await backend.start_saga(run_parent)
    await ledger.wait_for_entry("A", times=3)
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert not ledger.effects


def define_pivoting_child(ledger):
    reserve, capture = ledger.define_step("A"), ledger.define_step("B", compensation=False)

    @saga
    async def pay_order(amount: int = 7) -> list[str]:
        return [await reserve(), await pivot(capture())]

    return pay_order


async def test_child_without_compensation_is_refused_before_its_pivot(backend, ledger, child_id):
    child = define_pivoting_child(ledger)

    @saga
    async def run_parent() -> None:
        # Looked up by name, so that static analysis does not refuse it when the worker starts.
        await getattr(child, "run_child")(child_id)  # noqa: B009

    parent = run_parent
    await backend.serve(parent, child)
    error = await backend.run_expecting_error(RolledBack, parent)
    assert "@pay_order.compensation" in str(error)
    assert ledger.applied_entries == ["A", "compensate A"]


@pytest.mark.parametrize("is_pivot_step", [True, False])
async def test_child_may_pivot_at_or_after_parent_pivot(backend, ledger, child_id, is_pivot_step):
    child = define_pivoting_child(ledger)

    @saga
    async def run_parent() -> list[str]:
        if is_pivot_step:
            return await pivot(child.run_child(child_id))
        await pivot()
        return await child.run_child(child_id)

    handle = await backend.start_saga(run_parent)
    assert await handle.result() == ["A result", "B result"]
    assert (await handle.report()).pivoted and ledger.remaining_effects == ["A", "B"]


async def test_saga_compensation_replaces_stack_of_child(backend, ledger, child_id):
    child, refund = define_pivoting_child(ledger), ledger.define_step("refund", compensation=False)

    @child.compensation
    async def cancel_order(results: list[str], amount: int = 7) -> None:
        assert (results, amount) == (["A result", "B result"], 7)
        await refund()

    parent = define_parent(child, child_id, ledger.define_step("C", before=Declined()))
    await backend.run_expecting_error(RolledBack, parent)
    assert ledger.applied_entries == ["A", "B", "refund"]
    assert (await backend.get_handle(child, child_id).report()).status is Status.COMPENSATED


@pytest.mark.parametrize("repaired_saga", ["parent", "child"])
async def test_stuck_grandchild_is_repaired_through_any_ancestor(
    backend, ledger, child_id, repaired_saga
):
    flaky = ledger.define_step(
        "A", compensation=[OSError("down")], compensation_options={"retry": ONE_ATTEMPT}
    )
    grandchild = define_sequence(flaky)
    child = define_parent(grandchild, f"grand{child_id}", name="run_child")
    parent = define_parent(child, child_id, ledger.define_step("B", before=Declined()))
    handle = await backend.start_saga(parent)
    (incident,) = (await wait_for_error(Stuck, handle)).report.incidents
    assert f"grand{child_id}" in incident.reason and incident.name == "compensate A"
    target = handle if repaired_saga == "parent" else backend.get_handle(child, child_id)
    await target.retry(reason="the service is back")
    await wait_for_error(RolledBack, handle)
    assert not ledger.effects


async def test_parent_continues_when_stuck_child_is_resolved(backend, ledger, child_id):
    held = ledger.define_step("A", after=OSError(), on_doubt="hold", retry=ONE_ATTEMPT)
    child = define_sequence(held)
    handle = await backend.start_saga(define_parent(child, child_id))
    await wait_for_error(Stuck, handle)
    with pytest.raises(Refused):
        await handle.resolve(5)
    await backend.get_handle(child, child_id).resolve("by hand")
    assert await handle.result() == ["by hand"]


async def test_abandoned_child_makes_parent_stuck(backend, ledger, child_id):
    held = ledger.define_step("A", after=OSError(), on_doubt="hold", retry=ONE_ATTEMPT)
    handle = await backend.start_saga(define_parent(define_sequence(held), child_id))
    await wait_for_error(Stuck, handle)
    await handle.abandon()
    report = await wait_for_report(
        handle, lambda report: report.incidents and not report.incidents[0].child
    )
    assert "COMPENSATION_FAILED" in report.incidents[0].reason and ledger.effects


async def test_parent_never_compensates_saga_of_another_caller(backend, ledger, child_id):
    child = define_sequence(ledger.define_step("A"))
    owner = define_parent(child, child_id, name="run_owner")
    parent = define_parent(child, child_id, ledger.define_step("B", before=Declined()))
    await backend.serve(owner, parent)
    await backend.run_saga(owner)
    error = await backend.run_expecting_error(RolledBack, parent)
    assert ledger.applied_entries == ["A"] and not error.report.owed
    assert (await backend.get_handle(child, child_id).report()).status is Status.COMPLETED


async def test_repeated_child_id_runs_once_and_conflicts_on_other_input(backend, ledger, child_id):
    apply_effect = ledger.define_step("A")

    @saga
    async def pay_amount(amount: int) -> int:
        await apply_effect(amount)
        return amount

    @saga
    async def run_parent() -> None:
        calls = [pay_amount.run_child(child_id, 5) for _ in range(2)]
        assert await asyncio.gather(*calls) == [5, 5]
        await pay_amount.run_child(child_id, 6)

    error = await backend.run_expecting_error(RolledBack, run_parent)
    assert isinstance(error.__cause__.__cause__, Conflict)
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_savepoint_compensates_child_with_stack_larger_than_its_result(
    backend, ledger, child_id
):
    child = define_sequence(*[ledger.define_step("A")] * 20)

    @saga
    async def run_parent() -> None:
        try:
            async with savepoint():
                await child.run_child(child_id)
                raise Declined
        except Declined:
            pass

    await backend.run_saga(run_parent)
    assert ledger.log.count("compensate A") == 20 and not ledger.effects
    assert ledger.get_keys("compensate A") == ledger.get_keys("A")[::-1]


async def test_retry_after_pivot_runs_rolled_back_child_again(backend, ledger, child_id):
    child = define_sequence(ledger.define_step("A"), ledger.define_step("B", before=[Declined()]))

    @saga
    async def run_parent() -> list[str]:
        await pivot()
        return await child.run_child(child_id)

    handle = await backend.start_saga(run_parent)
    await wait_for_error(Stuck, handle)
    await handle.retry()
    assert await handle.result() == ["A result", "B result"]
    assert ledger.remaining_effects == ["A", "B"]


async def test_invalid_child_id_rolls_back_before_child_starts(backend, ledger):
    parent = define_parent(define_sequence(ledger.define_step("A")), " ")
    assert "run_child(" in str(await backend.run_expecting_error(RolledBack, parent))
    assert not ledger.log


async def test_second_call_with_id_of_stuck_child_keeps_its_incident(backend, ledger, child_id):
    held = ledger.define_step("A", after=OSError(), on_doubt="hold", retry=ONE_ATTEMPT)
    child = define_sequence(held)

    @saga
    async def run_parent() -> None:
        first_call = asyncio.create_task(child.run_child(child_id))
        await approval.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(child.run_child(child_id), 0.5)
        await review.wait()
        await first_call

    handle = await backend.start_saga(run_parent)
    await wait_for_error(Stuck, handle)
    await handle.send(approval)
    report = await wait_for_report(handle, lambda report: report.waiting_for == ["review"])
    assert [incident.child for incident in report.incidents] == [child_id]


async def test_retry_of_child_restarts_the_descendants_that_it_compensated(
    backend, ledger, child_id
):
    leaf = define_sequence(ledger.define_step("A"), name="leaf")
    grandchild = define_parent(leaf, f"{child_id}-leaf", name="grandchild")
    flaky = ledger.define_step("B", before=[Declined()])
    child = define_parent(grandchild, f"{child_id}-grandchild", flaky, name="child")

    @saga
    async def run_root() -> list[str]:
        await pivot()
        return await child.run_child(child_id)

    handle = await backend.start_saga(run_root)
    await wait_for_error(Stuck, handle)
    await handle.retry()
    assert await handle.result(60, wait_for_repair=True) == ["A result", "B result"]
    assert ledger.applied_entries == ["A", "compensate A", "A", "B"]
    assert (await backend.get_handle(leaf, f"{child_id}-leaf").report()).status is Status.COMPLETED


async def test_saga_does_not_restart_its_own_compensated_child(backend, ledger, child_id):
    child = define_sequence(ledger.define_step("A"))

    @saga
    async def run_twice(is_second_run: bool) -> None:
        if not is_second_run:
            with suppress(Declined):
                async with savepoint():
                    await child.run_child(child_id)
                    raise Declined
            await sagas.continue_as_new(True)
        await child.run_child(child_id)

    await backend.run_expecting_error(RolledBack, run_twice, False)
    assert ledger.applied_entries == ["A", "compensate A"]
