"""Child sagas, continued runs and saga compensations under the harnesses and `explore`."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import workflow

import sagas
from sagas import Conflict, NotFound, RolledBack, Status, Stuck, UsageError, pivot, saga, step
from sagas.testing import explore
from tests.support.backends import wait_for_error
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence

approval = sagas.Signal[None]("approval")


@pytest.fixture(params=["harness", "temporal_harness"])
def any_harness(request):
    return request.getfixturevalue(request.param)


@saga(task_queue="shipping")
async def ship_order(count: int) -> str: ...


@workflow.defn(sandboxed=False)
class Invoice:
    @workflow.run
    async def run(self, count: int) -> str:
        return "served"


create_invoice = step(Invoice.run, read_only=True)


def define_parent(child, *later_steps):
    @saga
    async def run_parent() -> list[str]:
        return await child.run_child("child") + [await next_step() for next_step in later_steps]

    return run_parent


async def test_mocks_and_failures_apply_in_child_and_its_compensation(any_harness, ledger):
    capture, refund = (ledger.define_step(name, compensation=False) for name in ("A", "refund"))
    notify = ledger.define_step("B")

    @saga(task_queue="payments")
    async def pay_order() -> list[str]:
        return [await pivot(capture())]

    @pay_order.compensation
    async def cancel_payment(results: list[str]) -> None:
        assert results == ["mocked"]
        await refund()

    any_harness.mock(capture, lambda *_: "mocked")
    any_harness.fail(notify, Declined())
    any_harness.fail(refund, OSError(), times=1)
    parent = await any_harness.start(define_parent(pay_order, notify), id="parent")
    await wait_for_error(RolledBack, parent)
    calls = [(call.name, call.saga_id) for call in any_harness.calls]
    assert calls == [("A", "child"), ("B", "parent"), ("refund", "child"), ("refund", "child")]
    assert ledger.applied_entries == ["refund"]
    assert (await any_harness.get_handle(pay_order, "child").report()).status is Status.COMPENSATED
    assert (await (await any_harness.start(pay_order, id="child")).report()).status == "COMPENSATED"
    with pytest.raises(Conflict):
        await any_harness.start(define_sequence(notify), id="child")
    with pytest.raises(UsageError, match="mock or fail the steps"):
        any_harness.mock(cancel_payment, print)


async def test_stub_child_and_workflow_step_are_mocked_or_refused(any_harness, ledger):
    child, last_step = define_sequence(ledger.define_step("A")), ledger.define_step("B")

    @saga
    async def place_order(name: str) -> list[str]:
        results = [await ship_order.run_child(f"ship-{name}", 2), await create_invoice(3)]
        return [*results, *await child.run_child(f"child-{name}"), await last_step()]

    with pytest.raises(RolledBack, match=r"harness\.mock\(ship_order"):
        await any_harness.run(place_order, "unmocked stub")
    any_harness.mock(ship_order, lambda count: f"{count} parcels")
    with pytest.raises(RolledBack, match="mock it"):
        await any_harness.run(place_order, "unmocked workflow")
    any_harness.mock(create_invoice, lambda count: f"{count} lines")
    any_harness.fail(child, Declined("no stock"), times=1)
    any_harness.calls.clear()
    with pytest.raises(RolledBack, match="no stock"):
        await any_harness.run(place_order, "rejected", id="order")
    assert any_harness.calls == ["ship_order", "Invoice", "run_sequence", "rollback of ship_order"]
    assert any_harness.calls[1].saga_id == "order" and not ledger.log
    assert await any_harness.run(place_order, "ok") == [
        "2 parcels",
        "3 lines",
        "A result",
        "B result",
    ]


async def test_served_workflow_step_runs_its_own_code(temporal_harness):
    @saga
    async def place_order() -> str:
        return await create_invoice(3)

    temporal_harness.serve(workflows=[Invoice])
    assert await temporal_harness.run(place_order) == "served"


async def test_time_is_skipped_across_children_and_runs(any_harness, ledger):
    bill = ledger.define_step("bill")

    @saga
    async def bill_daily(day_count: int) -> None:
        await asyncio.sleep(86_400)
        await bill()
        if day_count > 1:
            await sagas.continue_as_new(day_count - 1)

    @saga
    async def run_parent() -> None:
        await asyncio.sleep(86_400)
        await bill_daily.run_child("first", 2)
        await bill_daily.run_child("second", 3)

    handle = await any_harness.start(run_parent)
    await any_harness.advance(timedelta(days=4.5))
    assert ledger.applied_entries == ["bill"] * 3
    await handle.result()
    assert ledger.applied_entries == ["bill"] * 5


async def test_mocked_child_does_not_open_its_resources(harness):
    @sagas.resource
    async def open_pool():
        raise OSError("no database")
        yield

    @step(read_only=True)
    async def read_row() -> str:
        return open_pool.get()

    child = define_sequence(read_row)
    harness.mock("run_sequence", lambda: ["mocked"])
    assert await harness.run(define_parent(child)) == ["mocked"]
    harness.restore(child)
    with pytest.raises(OSError, match="no database"):
        await harness.run(define_parent(child))
    with pytest.raises(NotFound, match="advance"):
        harness.get_handle(child, "missing")


async def test_mock_of_saga_that_is_not_run_as_child_warns(harness, ledger):
    sequence = define_sequence(ledger.define_step("A"))
    harness.mock(sequence, list)
    assert await harness.run(sequence) == ["A result"]
    with pytest.warns(UserWarning, match="'run_sequence'.*run_child"):
        await harness.aclose()


async def test_stub_never_runs_in_process(harness):
    @saga
    async def place_order() -> str:
        return await ship_order.run_child("ship", 1)

    with pytest.raises(RolledBack, match="is a stub"):
        await place_order.run_in_process()
    with pytest.raises(UsageError, match="is a stub"):
        await ship_order.run_in_process(1)
    with pytest.raises(UsageError, match="is a stub"):
        await harness.start(ship_order, 1)


async def test_run_in_process_raises_for_stuck_child_after_its_sibling_ends(ledger):
    held = ledger.define_step("A", after=OSError(), on_doubt="hold", retry=ONE_ATTEMPT)
    stuck_child, later_step = define_sequence(held), ledger.define_step("B")

    @saga
    async def run_later() -> None:
        await asyncio.sleep(0.05)
        await later_step()

    @saga
    async def run_parent() -> None:
        await asyncio.gather(stuck_child.run_child("stuck"), run_later.run_child("later"))

    with pytest.raises(Stuck, match="in child saga 'stuck'"):
        await run_parent.run_in_process()
    assert ledger.remaining_effects == ["A", "B"]


async def test_run_in_process_raises_for_blocked_child():
    @saga
    async def divide_after_pivot() -> float:
        await pivot()
        return 1 / 0

    @saga
    async def run_parent() -> None:
        await pivot(divide_after_pivot.run_child("child"))

    with pytest.raises(Stuck, match=r"in child saga 'child'.*ZeroDivisionError") as error:
        await run_parent.run_in_process()
    assert error.value.report.status is Status.BLOCKED


async def test_endless_continue_as_new_can_be_observed_and_cancelled(harness):
    @saga
    async def continue_forever() -> None:
        await sagas.continue_as_new()

    handle = await harness.start(continue_forever)
    assert {(await handle.report()).status for _ in range(20)} == {Status.RUNNING}
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)


def define_payroll(effects, *, is_refund_idempotent=True):
    """Return a saga whose second run has a pivoting child, and whose third has its pivot."""

    @step
    async def reserve() -> None:
        effects.setdefault(sagas.current().key, 1)

    @reserve.compensation
    async def release(_: None) -> None:
        effects[sagas.current().key] = 0

    @step
    async def transfer() -> None:
        effects[sagas.current().key] = 10

    @step
    async def refund() -> None:
        effects[sagas.current().key if is_refund_idempotent else len(effects)] = -11

    @saga
    async def pay_employee() -> None:
        await reserve()
        await pivot(transfer())

    @pay_employee.compensation
    async def reverse_payment(_: None) -> None:
        await refund()

    @saga
    async def reserve_budget() -> None:
        await reserve()

    @saga
    async def run_payroll(run_number: int) -> None:
        if run_number == 1:
            await reserve()
        elif run_number == 2:
            await pay_employee.run_child("payment")
        else:
            await pivot(reserve_budget.run_child("budget"))
            return
        await sagas.continue_as_new(run_number + 1)

    async def scenario(harness):
        effects.clear()
        return await harness.start(run_payroll, 1)

    def check(report):
        assert sum(effects.values()) == (13 if report.status is Status.COMPLETED else 0)

    return scenario, check


async def test_explore_repairs_and_checks_children_in_later_runs():
    result = await explore(*define_payroll({}))
    assert (result.never_ran, result.needed_person) == ([], [])
    assert set(result.endings) == {Status.COMPLETED, Status.COMPENSATED}


async def test_explore_finds_defect_in_compensation_of_child_saga():
    with pytest.raises(AssertionError) as error:
        await explore(*define_payroll({}, is_refund_idempotent=False))
    lines = [line.partition(". ")[2] for line in str(error.value).splitlines()]
    assert {"the saga continues as new", "[payment] the child saga is COMPLETED"} <= set(lines)
    assert any(line.startswith("[payment] step refund()  <- lost reply") for line in lines)


async def test_explore_retries_child_that_fault_rolled_back_after_pivot(ledger):
    child = define_sequence(ledger.define_step("A"))

    @saga
    async def run_parent() -> None:
        await pivot()
        await child.run_child("child")
        await ship_order.run_child("ship", 1)

    async def scenario(harness):
        harness.mock(ship_order, lambda count: "shipped")
        return await harness.start(run_parent)

    result = await explore(scenario)
    assert set(result.endings) == {Status.COMPLETED} and result.schedules > 8


async def test_explore_reports_violation_of_child_that_its_parent_hides():
    @saga
    async def use_undefined_name() -> None:
        undefined_name()  # noqa: F821

    @saga
    async def wait_for_approval() -> None:
        await approval.wait()

    @saga
    async def run_parent(should_wait: bool) -> None:
        with suppress(sagas.StepFailed):
            await (wait_for_approval if should_wait else use_undefined_name).run_child("child")

    with pytest.raises(AssertionError, match=r"\[child\] a programming error"):
        await explore(lambda harness: harness.start(run_parent, False))
    with pytest.raises(AssertionError, match=r"\[child\] the saga waits .* signal approval"):
        await explore(lambda harness: harness.start(run_parent, True))
