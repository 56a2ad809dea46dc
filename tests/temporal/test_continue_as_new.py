"""`workflow.continue_as_new` carries unconsumed signals, and the status covers every run."""

import asyncio
import hashlib
import uuid
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.worker import Replayer, Worker

import sagas
from sagas import Failed, Report, RolledBack, Status, pivot, saga, savepoint, step
from sagas.engine.carried_state import CarriedState
from sagas.runtimes.temporal import signal_reader
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.ledger import Declined, block_forever
from tests.temporal import continuing_workflows
from tests.temporal.continuing_workflows import (
    ScriptedWorkflow,
    collect_items,
    item_signal,
    proceed_signal,
    reserve_item,
)
from tests.temporal.test_codec import SECRET, XorCodec


async def fetch_histories(client, workflow_id):
    """Return the history of each run in the chain, oldest first."""
    histories, run_id = [], None
    while run_id != "":
        history = await client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()
        histories.insert(0, history)
        started = history.events[0].workflow_execution_started_event_attributes
        run_id = started.continued_execution_run_id
    return histories


async def replay_chain(client, workflow_id, *definitions, workflows=()):
    replayer = Replayer(
        workflows=workflows,
        plugins=[sagas.Plugin(*definitions)],
        data_converter=client.data_converter,
    )
    for history in await fetch_histories(client, workflow_id):
        await replayer.replay_workflow(history)


async def wait_until_listed(client, saga_id, status):
    async def is_listed():
        rows = [row async for row in sagas.find(client, needs_person=True)]
        return (saga_id, status) in [(row.id, row.status) for row in rows]

    await wait_until(is_listed, timeout=20)


async def wait_for_signal_wait(handle, name):
    await wait_for_report(handle, lambda report: name in report.waiting_for)


def hash_items(items):
    return [hashlib.sha256(item.encode()).hexdigest() for item in items]


@saga
async def consume_one_item_per_run(skipped_run_count: int, digests: list[str]) -> list[str]:
    """Each run waits for `proceed_signal`. It consumes an item, except in the first runs."""
    await proceed_signal.wait()
    if skipped_run_count:
        workflow.continue_as_new(args=[skipped_run_count - 1, digests])
    item = await item_signal.wait()
    if item != "end":
        workflow.continue_as_new(args=[0, digests + hash_items([item])])
    return digests + hash_items(await collect_items())


@pytest.mark.parametrize("padding", ["", '"é' * 300_000], ids=["small", "larger than a memo"])
async def test_signals_carry_over_once_in_order_and_encoded(address, queue, padding):
    client = await sagas.connect(address, codec=XorCodec())
    items = [f"{SECRET} {index} {padding}" for index in range(3)]
    async with TemporalBackend(client, queue) as backend:
        handle = await backend.start_saga(consume_one_item_per_run, 1, [])
        for item in items:
            await handle.send(item_signal, item)
        await handle.send(proceed_signal)

        async def has_continued():
            return len(await fetch_histories(client, handle.id)) == 2

        await wait_until(has_continued)
        for item in ("sent to run 2", "end"):
            await handle.send(item_signal, item)
        for _ in range(5):
            await handle.send(proceed_signal)
        assert await handle.result(timeout=60) == hash_items([*items, "sent to run 2"])
        for history in await fetch_histories(client, handle.id):
            assert all(SECRET.encode() not in event.SerializeToString() for event in history.events)
        await replay_chain(client, handle.id, consume_one_item_per_run)


async def test_saga_is_blocked_when_history_with_large_signals_is_missing(temporal, monkeypatch):
    iterate_signals = signal_reader._iterate_received_signals
    monkeypatch.setattr(
        signal_reader, "_iterate_received_signals", lambda _: iterate_signals(str(uuid.uuid4()))
    )
    temporal.replay_on_exit = False
    handle = await temporal.start_saga(consume_one_item_per_run, 1, [])
    await handle.send(item_signal, "x" * 40_000)
    await handle.send(proceed_signal)
    assert "has been deleted" in (await wait_for_report(handle, Status.BLOCKED)).cause
    await temporal.client.get_workflow_handle(handle.id).terminate()


async def test_signals_that_arrive_while_last_step_finishes_carry_over(temporal, ledger):
    step_released = asyncio.Event()
    slow_step = ledger.define_step("A", before=step_released.wait)

    @saga
    async def continue_with_step_in_flight(is_first_run: bool) -> list[str]:
        if is_first_run:
            await pivot()
            tasks = [asyncio.create_task(item_signal.wait()), asyncio.create_task(slow_step())]
            await asyncio.wait(tasks, timeout=0.001)
            workflow.continue_as_new(False)
        return await collect_items()

    handle = await temporal.start_saga(continue_with_step_in_flight, True)

    async def has_called_continue():
        events = (await temporal.fetch_history(handle.id)).events
        return any(event.HasField("timer_fired_event_attributes") for event in events)

    await wait_until(has_called_continue)
    for item in "abc":
        await handle.send(item_signal, item)
    step_released.set()
    assert await handle.result(timeout=60) == ["a", "b", "c"]
    assert ledger.remaining_effects == ["A"]
    await replay_chain(temporal.client, handle.id, continue_with_step_in_flight)


@pytest.mark.parametrize("memo", [None, {"owner": "second"}])
async def test_options_and_memo_survive(temporal, ledger, memo):
    step_a = ledger.define_step("A", compensation=False)

    @saga
    async def read_memo(is_first_run: bool) -> str:
        if is_first_run:
            workflow.upsert_memo({"owner": "first"})
            workflow.continue_as_new(False, memo=memo)
        await step_a()
        return workflow.memo_value("owner")

    owner = await temporal.run_saga(read_memo.options(policy="off"), True)
    assert (owner, ledger.remaining_effects) == ("second" if memo else "first", ["A"])


@pytest.mark.parametrize("has_effects", [False, True])
@pytest.mark.parametrize("cause", ["rejection", "deadline", "cancellation", "termination"])
async def test_rollback_of_later_run_is_failed_if_earlier_run_left_effects(
    temporal, ledger, cause, has_effects
):
    step_a, step_b = ledger.define_steps("AB")
    dead_letters = []

    @step
    async def record_dead_letter(report: Report) -> None:
        dead_letters.append(report)

    @saga(dead_letter=record_dead_letter, deadline=1.5 if cause == "deadline" else None)
    async def run_iterations(index: int) -> None:
        if index == 0 and has_effects:
            await pivot(step_a())
        if index < 2:
            workflow.continue_as_new(index + 1)
        await step_b()
        await proceed_signal.wait()
        raise Declined

    handle = await temporal.start_saga(run_iterations, 0)
    if cause != "deadline":
        await wait_for_signal_wait(handle, "proceed")
    if cause == "rejection":
        await handle.send(proceed_signal)
    elif cause == "cancellation":
        assert await handle.cancel() is not has_effects
    elif cause == "termination":
        await temporal.client.get_workflow_handle(handle.id).terminate()
        await handle.recover(wait=False)
    report = (await wait_for_error(Failed if has_effects else RolledBack, handle)).report
    assert ledger.remaining_effects == (["A"] if has_effects else [])
    if has_effects:
        assert report.status is Status.FAILED
        assert "an earlier run applied steps" in report.cause
        assert [(letter.status, letter.cause) for letter in dead_letters] == [
            (Status.FAILED, report.cause)
        ]
        await wait_until_listed(temporal.client, handle.id, Status.FAILED)
    else:
        assert report.status is (Status.EXPIRED if cause == "deadline" else Status.COMPENSATED)
        assert dead_letters == []


@pytest.mark.parametrize(
    ("first_run", "status", "effects"),
    [
        ("compensated step", Status.COMPENSATED, []),
        ("read-only step", Status.COMPENSATED, []),
        ("step without compensation", Status.FAILED, ["N"]),
        ("step in a task that has not started", Status.FAILED, ["A"]),
    ],
)
async def test_status_depends_on_steps_that_earlier_run_left_applied(
    temporal, ledger, first_run, status, effects
):
    step_a = ledger.define_step("A")
    rejected_step = ledger.define_step("X", before=Declined())
    read_only_step = ledger.define_step("R", read_only=True)
    uncompensated_step = ledger.define_step("N", compensation=False)

    @saga(policy="off")
    async def fail_in_second_run(is_first_run: bool) -> None:
        if not is_first_run:
            await rejected_step()
        if first_run == "compensated step":
            with pytest.raises(Declined):
                async with savepoint():
                    await asyncio.gather(step_a(), rejected_step())
        elif first_run == "step in a task that has not started":
            asyncio.create_task(step_a())  # noqa: RUF006
        else:
            await (read_only_step if first_run == "read-only step" else uncompensated_step)()
        workflow.continue_as_new(False)

    error = await temporal.run_expecting_error(sagas.SagaError, fail_in_second_run, True)
    assert (error.report.status, ledger.remaining_effects) == (status, effects)


@pytest.mark.parametrize("should_pivot", [False, True])
@pytest.mark.parametrize("caller", ["savepoint", "nested saga", "task", "task group", "handler"])
async def test_continue_from_any_caller_is_refused_or_accounted_for(
    temporal, ledger, caller, should_pivot
):
    step_a = ledger.define_step("A")

    async def request_next_run():
        workflow.continue_as_new(False)

    @saga
    async def continue_in_nested_saga() -> None:
        await request_next_run()

    @saga
    async def continue_from_caller(is_first_run: bool) -> None:
        if not is_first_run:
            raise Declined(*await collect_items())
        await step_a()
        if should_pivot:
            await pivot()
        await proceed_signal.wait()
        if caller == "savepoint":
            async with savepoint():
                await request_next_run()
        elif caller == "nested saga":
            await continue_in_nested_saga()
        elif caller == "task":
            await asyncio.create_task(request_next_run())
        elif caller == "task group":
            async with asyncio.TaskGroup() as group:
                group.create_task(request_next_run())
        workflow.set_signal_handler("restart", request_next_run)
        await block_forever()

    handle = await temporal.start_saga(continue_from_caller, True)
    await handle.send(item_signal, "carried")
    if caller == "handler":
        await temporal.client.get_workflow_handle(handle.id).signal("restart")
    await handle.send(proceed_signal)
    report = (await wait_for_error(Failed if should_pivot else RolledBack, handle)).report
    assert ("Declined: carried" if should_pivot else "would drop the pending") in report.cause
    assert ledger.remaining_effects == (["A"] if should_pivot else [])
    await replay_chain(temporal.client, handle.id, continue_from_caller)


async def test_continue_from_handler_waits_for_step_in_flight(temporal, ledger):
    step_released = asyncio.Event()
    slow_step = ledger.define_step("A", before=step_released.wait)

    @saga
    async def continue_on_signal(is_first_run: bool) -> str:
        if not is_first_run:
            return "second run"
        workflow.set_signal_handler("restart", lambda: workflow.continue_as_new(False))
        await pivot()
        await slow_step()
        return "first run"

    handle = await temporal.start_saga(continue_on_signal, True)
    await ledger.wait_for_entry(">A")
    await temporal.client.get_workflow_handle(handle.id).signal("restart")
    step_released.set()
    assert (await handle.result(timeout=60), ledger.remaining_effects) == ("second run", ["A"])
    await replay_chain(temporal.client, handle.id, continue_on_signal)


async def test_continue_from_unawaited_task_rolls_back(temporal, ledger):
    step_a = ledger.define_step("A")

    async def apply_and_continue():
        await step_a()
        workflow.continue_as_new()

    @saga
    async def leave_task_unawaited() -> None:
        await asyncio.wait([asyncio.create_task(apply_and_continue())])

    error = await temporal.run_expecting_error(RolledBack, leave_task_unawaited)
    assert "never awaited" in error.report.cause
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_cancellation_in_same_task_as_continue_rolls_back(temporal):
    handle = await temporal.start_saga(consume_one_item_per_run, 1, [], serve=False)
    await handle.send(proceed_signal)
    assert await handle.cancel()
    await temporal.start_worker(consume_one_item_per_run)
    await wait_for_error(RolledBack, handle)
    assert len(await fetch_histories(temporal.client, handle.id)) == 1


async def test_cancel_returns_false_when_pivot_step_succeeds_and_saga_continues(temporal, ledger):
    step_released = asyncio.Event()
    pivot_step = ledger.define_step("P", before=step_released.wait)

    @saga
    async def continue_after_pivot(is_first_run: bool) -> None:
        if is_first_run:
            await pivot(pivot_step())
            workflow.continue_as_new(False)
        await proceed_signal.wait()

    async def is_cancel_requested():
        return (await handle.fetch_snapshot()).latest.is_cancel_requested

    handle = await temporal.start_saga(continue_after_pivot, True)
    await ledger.wait_for_entry(">P")
    cancel_task = asyncio.create_task(handle.cancel())
    await wait_until(is_cancel_requested)
    step_released.set()
    assert await asyncio.wait_for(cancel_task, 20) is False
    await wait_for_signal_wait(handle, "proceed")
    await handle.send(proceed_signal)
    await handle.result(timeout=60)
    assert ledger.remaining_effects == ["P"]


def test_cron_run_does_not_inherit_state_of_previous_chain():
    state = CarriedState("first", has_applied_effects=True, signals={"item": ["1"]})
    assert state.select_for_run("first", attempt=1, is_cron=True) == state
    assert state.select_for_run("second", attempt=1, is_cron=True) == CarriedState()


@pytest.fixture
async def start_script(client, queue):
    """A function that starts a `ScriptedWorkflow`. Every run is replayed at teardown."""
    continuing_workflows.reserved_items.clear()
    workflow_id = str(uuid.uuid4())

    async def start_workflow(*actions, **options):
        await client.start_workflow(
            ScriptedWorkflow.run, list(actions), id=workflow_id, task_queue=queue, **options
        )
        return sagas.attach(client, workflow_id)

    plugins = [sagas.Plugin(reserve_item)]
    async with Worker(client, task_queue=queue, workflows=[ScriptedWorkflow], plugins=plugins):
        yield start_workflow
    await replay_chain(client, workflow_id, reserve_item, workflows=[ScriptedWorkflow])


@pytest.mark.parametrize(
    ("action", "item_size"), [("continue inside", 1), ("continue after", 40_000)]
)
async def test_transaction_carries_signals_through_run_without_block(
    start_script, action, item_size
):
    handle = await start_script(action, "no block", "collect")
    items = ["a" * item_size, "b"]
    for item in items:
        await handle.send(item_signal, item)
    await handle.send(proceed_signal)
    assert await handle.result(timeout=60) == items


async def test_workflow_retry_does_not_receive_carried_signals_again(start_script, client):
    retry_policy = RetryPolicy(initial_interval=timedelta(milliseconds=10))
    handle = await start_script("continue after", "collect and retry", retry_policy=retry_policy)
    await handle.send(item_signal, "a")
    await handle.send(proceed_signal)
    assert await client.get_workflow_handle(handle.id).result() == []
    failed_event = (await fetch_histories(client, handle.id))[1].events[-1]
    assert "['a']" in failed_event.workflow_execution_failed_event_attributes.failure.message


@pytest.mark.parametrize(
    ("action", "status"),
    [
        ("continue inside", Status.FAILED),
        ("continue from handler", Status.FAILED),
        ("continue after", Status.COMPENSATED),
    ],
)
async def test_transaction_rollback_is_failed_only_after_continue_inside_block(
    start_script, client, action, status
):
    handle = await start_script(action, "no block", "reject")
    if action == "continue from handler":
        await wait_for_report(handle, lambda report: report.pivoted)
        await client.get_workflow_handle(handle.id).signal(ScriptedWorkflow.restart_run)
    else:
        await handle.send(proceed_signal)
    with pytest.raises(WorkflowFailureError):
        await client.get_workflow_handle(handle.id).result()
    assert (await handle.report()).status is status
    assert continuing_workflows.reserved_items == ["first"]


async def test_run_that_fails_before_its_block_is_listed_after_continue_inside_block(
    start_script, client
):
    handle = await start_script("continue inside", "fail")
    await handle.send(proceed_signal)
    await wait_until_listed(client, handle.id, Status.INTERRUPTED)
    assert (await handle.recover(wait=False)).status is not Status.COMPENSATED
    await wait_for_report(handle, Status.FAILED)
    assert continuing_workflows.reserved_items == ["first"]


async def test_continue_outside_open_transaction_waits_for_block(start_script):
    await (await start_script("continue beside", "return")).result(timeout=60)
    assert continuing_workflows.reserved_items == ["first", "second"]


@pytest.mark.parametrize("actions", [["collect"], ["return"], ["replace attributes", "return"]])
async def test_chain_with_abandoned_transaction_stays_listed(start_script, client, actions):
    handle = await start_script("abandon", *actions)
    await client.get_workflow_handle(handle.id).result()
    assert (await handle.report()).status is Status.COMPENSATION_FAILED
    await wait_until_listed(client, handle.id, Status.COMPENSATION_FAILED)
    assert continuing_workflows.reserved_items == ["unreleasable"]
