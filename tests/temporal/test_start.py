"""Starting a saga on Temporal: its id, its input, its options and its history."""

import asyncio
import subprocess
import uuid
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel
from temporalio import workflow
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

import sagas
from sagas import Conflict, InvalidValue, NotFound, Retry, RolledBack, Signal, Status, pivot, saga
from sagas.client.dev_server import find_temporal
from tests.support.backends import wait_for_error, wait_for_report, wait_until
from tests.support.ledger import Declined, define_sequence


class Order(BaseModel):
    total: Decimal
    tags: set[str] = set()


def define_payment_saga(payment_step):
    @saga(name="pay")
    async def pay_order(order: Order, express: bool = False) -> Decimal:
        await payment_step()
        return order.total

    return pay_order


async def test_start_with_same_id_attaches_to_completed_saga(temporal, ledger):
    payment_saga, saga_id = define_payment_saga(ledger.define_step("A")), str(uuid.uuid4())
    for total in ("1.5", "1.50"):
        handle = await temporal.start_saga(
            payment_saga, Order(total=total, tags=set("abc")), id=saga_id
        )
        assert await handle.result() == Decimal("1.5")
    assert ledger.applied_entries == ["A"]
    with pytest.raises(Conflict, match="a different value for argument order"):
        await temporal.start_saga(payment_saga, Order(total=2), id=saga_id)
    with pytest.raises(Conflict, match="belongs to pay"):
        await temporal.start_saga(define_sequence(), id=saga_id)


async def test_start_with_same_id_attaches_during_and_after_rollback(temporal, ledger):
    release_event, saga_id = asyncio.Event(), str(uuid.uuid4())
    order_saga = define_sequence(
        ledger.define_step("A", compensation=release_event.wait),
        ledger.define_step("B", before=Declined()),
    )
    await temporal.start_saga(order_saga, id=saga_id)
    await ledger.wait_for_entry(">compensate A")
    attached_handle = await temporal.start_saga(order_saga, id=saga_id)
    assert (await attached_handle.report()).status is Status.COMPENSATING
    release_event.set()
    await wait_for_error(RolledBack, attached_handle)
    await wait_for_error(RolledBack, await temporal.start_saga(order_saga, id=saga_id))
    assert ledger.log == [">A", "A", ">B", ">compensate A", "compensate A"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (['{"total": "lots"}', "false"], "argument order is invalid: total:"),
        (['{"total": "lots"}'], "argument order is invalid: total:"),
        ([], "is missing the argument order"),
    ],
)
async def test_invalid_input_from_temporal_cli_fails_workflow_before_any_step(
    temporal, ledger, address, inputs, message
):
    await temporal.start_worker(define_payment_saga(ledger.define_step("A")))
    saga_id = str(uuid.uuid4())
    options = ["--address", address, "-w", saga_id, "--type", "pay", "-t", temporal.queue]
    options += [argument for value in inputs for argument in ("--input", value)]
    command = [find_temporal(), "workflow", "start", *options]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    with pytest.raises(WorkflowFailureError) as exc_info:
        await temporal.client.get_workflow_handle(saga_id).result()
    assert message in str(exc_info.value.cause)
    assert ledger.log == []

    async def list_statuses():
        return [
            summary.status async for summary in sagas.find(temporal.client) if summary.id == saga_id
        ]

    await wait_until(lambda: _has_result(list_statuses(), [Status.COMPENSATED]))


async def _has_result(awaitable, expected):
    return await awaitable == expected


async def test_invalid_input_or_id_starts_no_workflow(client, ledger):
    payment_saga = define_payment_saga(ledger.define_step("A"))
    with pytest.raises(InvalidValue, match="total"):
        await payment_saga.start(client, "never-started", {"total": "lots"})
    for saga_id in ("", " ", "x" * 300, 42):
        with pytest.raises(InvalidValue, match="must be a string"):
            await payment_saga.start(client, saga_id, Order(total=1))
    for method_name in ("report", "result", "cancel", "retry", "recover"):
        with pytest.raises(NotFound, match="never-started"):
            await getattr(payment_saga.handle(client, "never-started"), method_name)()


async def test_saga_that_expires_in_task_queue_runs_no_step(temporal, ledger):
    order_saga = define_sequence(ledger.define_step("A"))
    handle = await temporal.start_saga(order_saga.options(deadline=0.001), serve=False)
    assert (await handle.report()).status is Status.PENDING
    await temporal.start_worker(order_saga)
    assert (await wait_for_error(RolledBack, handle)).report.status is Status.EXPIRED
    assert ledger.log == []


async def test_options_are_serialized_in_start_request(temporal, ledger):
    order_saga = define_sequence(ledger.define_step("A", before=OSError(), retry=None))
    await temporal.start_worker(order_saga)
    await temporal.run_expecting_error(
        RolledBack, order_saga.options(retry=Retry(5, timedelta(milliseconds=5)))
    )
    assert ledger.log.count(">A") == 5


async def test_cancel_sent_without_worker_takes_precedence_over_later_signal(temporal, ledger):
    step_a, pivot_step, proceed_signal = *ledger.define_steps("AP"), Signal[None]("proceed")

    @saga
    async def place_order() -> None:
        await step_a()
        await proceed_signal.wait()
        await pivot(pivot_step())

    handle = await temporal.start_saga(place_order)
    await wait_for_report(handle, lambda report: report.waiting_for)
    await temporal.stop_worker()
    assert await handle.cancel()
    await handle.send(proceed_signal)
    await temporal.start_worker(place_order)
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "compensate A"]
    description = await temporal.client.get_workflow_handle(handle.id).describe()
    assert description.status is WorkflowExecutionStatus.CANCELED


async def test_completed_saga_has_same_event_count_as_hand_written_workflow(temporal, ledger):
    step_a, step_b, pivot_step, step_d, step_e = ledger.define_steps("ABPDE")

    @saga
    async def place_order() -> None:
        await step_a()
        await step_b()
        await pivot(pivot_step())
        await step_d()
        await pivot()
        await step_e()

    handle = await temporal.start_saga(place_order)
    await handle.result()
    assert len((await temporal.fetch_history(handle.id)).events) == 35


async def test_500_retries_after_pivot_add_no_history_events(temporal, ledger):
    step_b = ledger.define_step("B", before=[OSError() for _ in range(500)])

    @saga(roll_forward=Retry(base=0.001, cap=0.001))
    async def place_order() -> None:
        await pivot()
        await step_b()

    handle = await temporal.start_saga(place_order)
    retrying_report = await wait_for_report(
        handle, lambda report: report.steps and report.steps[0].attempts > 2
    )
    assert retrying_report.steps[0].error == "OSError"
    await handle.result()
    report = await handle.report()
    assert (report.steps[0].attempts, report.pivoted) == (501, True)
    assert len((await temporal.fetch_history(handle.id)).events) == 11


async def test_step_on_task_queue_without_pollers_times_out(temporal, ledger):
    step_b = ledger.define_step("B", task_queue="unpolled", read_only=True, retry=Retry(within=0.5))
    error = await temporal.run_expecting_error(
        RolledBack, define_sequence(ledger.define_step("A"), step_b)
    )
    assert "no worker started it" in error.report.cause
    assert ledger.applied_entries == ["A", "compensate A"]


@pytest.mark.parametrize("should_pivot", [False, True])
async def test_continue_as_new_fails_with_pending_compensations(temporal, ledger, should_pivot):
    step_a = ledger.define_step("A")

    @saga
    async def run_iterations(remaining_count: int, should_pivot: bool) -> str:
        await step_a()
        if should_pivot:
            await pivot()
        if remaining_count:
            workflow.continue_as_new(args=[remaining_count - 1, should_pivot])
        return "done"

    handle = await temporal.start_saga(run_iterations, 1, should_pivot)
    if should_pivot:
        assert await handle.result() == "done"
        assert (
            await (await temporal.start_saga(run_iterations, 1, True, id=handle.id)).result()
            == "done"
        )
    else:
        assert "continue_as_new" in (await wait_for_error(RolledBack, handle)).report.cause
    assert ledger.remaining_effects == (["A", "A"] if should_pivot else [])


async def test_saga_rolls_back_when_history_nears_event_limit(temporal, ledger, monkeypatch):
    monkeypatch.setattr("sagas.engine.limits._MAX_HISTORY_EVENTS", 60)
    temporal.replay_on_exit = False
    step_a = ledger.define_step("A")

    @saga
    async def start_timers_forever() -> None:
        await step_a()
        while True:
            await asyncio.sleep(0.001)

    error = await temporal.run_expecting_error(RolledBack, start_timers_forever)
    assert "history is nearing Temporal's limit" in error.report.cause
    assert ledger.remaining_effects == []


async def test_saga_cancelled_before_first_workflow_task_runs_no_step(temporal, ledger, caplog):
    order_saga = define_sequence(ledger.define_step("A"))
    handle = await temporal.start_saga(order_saga, serve=False)
    assert await handle.cancel()
    await temporal.start_worker(order_saga)
    await wait_for_error(RolledBack, handle)
    assert (ledger.log, [record for record in caplog.records if record.levelname == "ERROR"]) == (
        [],
        [],
    )
