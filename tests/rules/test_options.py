"""An option or a limit is honoured or refused wherever it is passed."""

import asyncio
import time
from contextlib import suppress

import pytest
from temporalio import activity

import sagas
from sagas import (
    DefinitionError,
    Failed,
    Report,
    RolledBack,
    Status,
    Stuck,
    remote_step,
    saga,
    step,
    transaction,
)
from sagas.engine.limits import MAX_PAYLOAD_BYTES
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import Declined, define_sequence


@pytest.mark.parametrize("is_local", [False, True])
async def test_nested_saga_runs_its_steps_on_its_task_queue(temporal, ledger, is_local):
    task_queues, inner_queue = [], f"{temporal.queue}-inner"

    def record_queue():
        task_queues.append(activity.info().task_queue)

    step_a, step_b, step_c = ledger.define_steps(
        "ABC", before=record_queue, compensation=record_queue
    )
    innermost = define_sequence(step_c, name="innermost", task_queue="declared")
    inner = define_sequence(step_b, innermost, name="inner", task_queue=inner_queue)

    @saga(task_queue="declared", local=is_local)
    async def call_inner() -> None:
        await step_a()
        await inner()
        raise Declined

    await temporal.start_worker(call_inner.options(task_queue=temporal.queue))
    async with sagas.Worker(temporal.client, inner):
        await temporal.run_expecting_error(RolledBack, call_inner)
    assert task_queues == [temporal.queue, inner_queue, temporal.queue] * 2
    assert ledger.remaining_effects == []


def define_dead_letter(name, deliveries):
    @step(name=name)
    async def send_alert(report: Report) -> None:
        deliveries.append((name, report.status))

    return send_alert


@pytest.mark.parametrize("is_transaction", [False, True])
async def test_nested_when_stuck_fail_closes_saga_and_sends_each_dead_letter(
    backend, ledger, is_transaction
):
    deliveries = []
    step_a = ledger.define_step("A", compensation=Declined())
    inner_alert = define_dead_letter("inner", deliveries)
    inner = define_sequence(step_a, when_stuck="fail", dead_letter=inner_alert)

    @saga(dead_letter=define_dead_letter("outer", deliveries))
    async def call_inner() -> None:
        if is_transaction:
            async with transaction(when_stuck="fail", dead_letter=inner_alert):
                await step_a()
        else:
            await inner()
        raise Declined

    await backend.run_expecting_error(Failed, call_inner)
    status = Status.COMPENSATION_FAILED
    assert sorted(deliveries) == [("inner", status), ("outer", status)]


async def test_nested_when_stuck_wait_overrides_outer_fail(backend, ledger):
    deliveries = []
    step_a = ledger.define_step("A", compensation=[Declined()])
    alert = define_dead_letter("shared", deliveries)
    inner = define_sequence(step_a, when_stuck="wait", dead_letter=alert)

    @saga(when_stuck="fail", dead_letter=alert)
    async def call_inner() -> None:
        await inner()
        raise Declined

    handle = await backend.start_saga(call_inner)
    await wait_for_error(Stuck, handle)
    await wait_until(lambda: deliveries)
    await handle.retry()
    await wait_for_error(RolledBack, handle, wait_for_repair=True)
    assert (deliveries, ledger.remaining_effects) == ([("shared", Status.STUCK)], [])


async def test_nested_options_do_not_apply_to_outer_steps(backend, ledger):
    deliveries = []
    step_a, step_b = ledger.define_step("A", compensation=Declined()), ledger.define_step("B")
    alert = define_dead_letter("inner", deliveries)
    inner = define_sequence(step_b, when_stuck="fail", dead_letter=alert)

    @saga
    async def call_inner() -> None:
        await step_a()
        await inner()
        raise Declined

    await backend.run_expecting_error(Stuck, call_inner)
    assert (deliveries, ledger.remaining_effects) == ([], ["A"])


async def do_nothing() -> None: ...


@pytest.mark.parametrize(
    ("define_step", "fragment"),
    [
        (lambda: remote_step("Debit")(do_nothing).options(local=True), "cannot be local"),
        (lambda: step(do_nothing, task_queue="stock").options(local=True), "task_queue='stock'"),
        (lambda: step(do_nothing).options(local=True, task_queue="stock"), "task_queue='stock'"),
        (lambda: step(do_nothing, read_only=True, on_doubt="hold"), "on_doubt='hold'"),
        (lambda: step(do_nothing, read_only=True).options(on_doubt="hold"), "on_doubt='hold'"),
    ],
)
def test_conflicting_step_options_are_refused(define_step, fragment):
    with pytest.raises(DefinitionError, match=fragment):
        define_step()


async def test_conflicting_call_options_in_saga_body_roll_back(backend, ledger):
    step_a, step_b = ledger.define_steps("AB")

    @saga
    async def call_with_conflict() -> None:
        await step_a()
        await step_b.options(local=True, task_queue="stock")()

    error = await backend.run_expecting_error(RolledBack, call_with_conflict)
    assert "task_queue='stock'" in str(error)
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_size_limit_applies_to_steps_of_undo_with(backend, ledger):
    step_a, received_sizes = ledger.define_step("A", compensation=False), []

    @step
    async def upload_text(text: str) -> None:
        received_sizes.append(len(text))

    @step_a.undo_with
    async def compensate_a(result: str | None, item: int = 0) -> None:
        await upload_text("x" * 2 * MAX_PAYLOAD_BYTES)

    rejected_step = ledger.define_step("B", before=Declined())
    error = await backend.run_expecting_error(Stuck, define_sequence(step_a, rejected_step))
    assert error.report.status is Status.STUCK
    assert "too large" in error.report.incidents[0].reason
    assert received_sizes == []


@pytest.mark.parametrize("is_in_savepoint", [False, True])
async def test_nondeterminism_in_undo_with_blocks_until_fixed(temporal, ledger, is_in_savepoint):
    temporal.replay_on_exit = False
    refund = ledger.define_step("refund", compensation=False)

    def define_saga(is_defective):
        step_a = ledger.define_step("A", compensation=False)

        @step_a.undo_with
        async def compensate_a(result: str | None, item: int = 0) -> None:
            if is_defective:
                time.time()
            await refund()

        @saga
        async def reject_after_step() -> None:
            if is_in_savepoint:
                with suppress(Exception):
                    async with sagas.savepoint():
                        await step_a()
                        raise Declined
            else:
                await step_a()
            raise Declined

        return reject_after_step

    handle = await temporal.start_saga(define_saga(is_defective=True))
    report = await wait_for_report(handle, lambda report: report.status.needs_person)
    assert (report.status, report.incidents) == (Status.BLOCKED, [])
    assert ledger.applied_entries == ["A"]
    if is_in_savepoint:  # The retry of a failed workflow task takes 10 s, so one case has it.
        await temporal.start_worker(define_saga(is_defective=False))
        await wait_for_error(RolledBack, handle, wait_for_repair=True)
        assert ledger.applied_entries == ["A", "refund"]


async def test_failure_of_step_that_undo_with_left_in_flight_needs_operator(backend, ledger):
    step_a = ledger.define_step("A", compensation=False)
    refund = ledger.define_step("refund", before=Declined(), compensation=False)

    @step_a.undo_with
    async def compensate_a(result: str | None, item: int = 0) -> None:
        task = asyncio.create_task(refund())
        await asyncio.sleep(0)
        assert not task.done()

    rejected_step = ledger.define_step("B", before=Declined())
    error = await backend.run_expecting_error(Stuck, define_sequence(step_a, rejected_step))
    assert "Declined" in error.report.incidents[0].reason
    assert ledger.remaining_effects == ["A"]
