"""`Handle.compensate` on a completed saga, on both runtimes."""

import asyncio
import uuid

import pytest

import sagas
from sagas import Refused, RolledBack, Status, Stuck, pivot, saga
from tests.support.backends import wait_for_error, wait_for_report
from tests.support.ledger import ONE_ATTEMPT, define_sequence

approval = sagas.Signal[None]("approval")


async def test_concurrent_calls_compensate_once_with_recorded_values(backend, ledger):
    handle = await backend.start_saga(define_sequence(*ledger.define_steps("AB")))
    await handle.result()
    reports = await asyncio.gather(*(handle.compensate(reason="refund") for _ in range(3)))
    assert {report.status for report in [*reports, await handle.compensate()]} == {"COMPENSATED"}
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.compensation_results == {"A": "A result", "B": "B result"}
    await wait_for_error(RolledBack, handle)


async def test_failed_compensation_is_stuck_until_repaired(backend, ledger):
    flaky = ledger.define_step(
        "B", compensation=[OSError()], compensation_options={"retry": ONE_ATTEMPT}
    )
    handle = await backend.start_saga(define_sequence(ledger.define_step("A"), flaky))
    await handle.result()
    with pytest.raises(Stuck) as stuck:
        await handle.compensate()
    assert [step.name for step in stuck.value.report.owed] == ["B", "A"]
    await handle.retry()
    assert (await handle.compensate()).status is Status.COMPENSATED and not ledger.effects


async def test_pivoted_saga_without_compensation_is_refused_and_stays_completed(backend, ledger):
    reserve = ledger.define_step("A")

    @saga
    async def place_order() -> str:
        result = await reserve()
        await pivot()
        return result

    handle = await backend.start_saga(place_order)
    await handle.result()
    for _ in range(2):
        with pytest.raises(Refused, match=r"@place_order\.compensation"):
            await handle.compensate()
    assert (await handle.report()).status is Status.COMPLETED
    assert await handle.result() == "A result" and ledger.remaining_effects == ["A"]


async def test_open_parent_and_its_child_are_refused_until_parent_completes(backend, ledger):
    child, child_id = define_sequence(ledger.define_step("A")), f"child-{uuid.uuid4()}"

    @saga
    async def run_parent() -> None:
        await child.run_child(child_id)
        await approval.wait()

    handle = await backend.start_saga(run_parent)
    await wait_for_report(handle, lambda report: report.waiting_for)
    with pytest.raises(Refused, match="use cancel"):
        await handle.compensate()
    with pytest.raises(Refused, match=handle.id):
        await backend.get_handle(child, child_id).compensate()
    await handle.send(approval)
    await handle.result()
    await backend.get_handle(child, child_id).compensate()
    assert (await handle.compensate()).status is Status.COMPENSATED
    assert ledger.applied_entries == ["A", "compensate A"]
