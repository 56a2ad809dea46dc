"""`Harness` and `TemporalHarness`. A test that uses `any_harness` runs once with each."""

import asyncio
import sqlite3
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from sagas import (
    Conflict,
    InvalidValue,
    RolledBack,
    Signal,
    Status,
    Stuck,
    UsageError,
    current,
    method_step,
    now,
    remote_step,
    resource,
    saga,
    step,
)
from sagas.runtimes.process import loop
from sagas.testing import Harness, step_context
from tests.support.backends import wait_for_error
from tests.support.ledger import FAST_RETRY, TWO_ATTEMPTS, Declined, block_forever

approval = Signal[bool]("approval")


@pytest.fixture(params=["harness", "temporal_harness"])
def any_harness(request):
    return request.getfixturevalue(request.param)


def define_item_saga(*steps, **options):
    """Return a saga that calls `steps` sequentially, each with the saga's `item` argument."""

    @saga(**options)
    async def process_item(item: int = 0) -> list[str]:
        return [await item_step(item) for item_step in steps]

    return process_item


@saga
async def wait_for_approval(seconds: float) -> tuple[bool, float]:
    start_time = now()
    try:
        is_approved = await approval.wait(timeout=seconds)
    except TimeoutError:
        is_approved = False
    return is_approved, (now() - start_time).total_seconds()


def define_database(log):
    """Return a resource that appends "open" and "close" to `log`, and a step that reads it."""

    @resource
    async def database():
        log.append("open")
        yield "real"
        log.append("close")

    @step(read_only=True)
    async def read_database(item: int) -> str:
        return database.get()

    return database, read_database


async def test_mocks_and_injected_failures_replace_step_code(any_harness, ledger):
    step_a, step_b, step_c = ledger.define_steps("ABC")
    any_harness.mock(step_a, lambda item: f"mock {item}")
    any_harness.fail(step_b, OSError("lost"), times=1, when="after")
    any_harness.fail(step_c, Declined("no funds"))
    any_harness.fail(step_b.compensation_definition.fn, OSError, times=2)
    handle = await any_harness.start(define_item_saga(step_a, step_b, step_c), 7)
    error = await wait_for_error(RolledBack, handle)
    assert (type(error.__cause__), str(error.__cause__)) == (Declined, "no funds")
    calls = any_harness.calls
    assert calls == [
        "A",
        "B",
        "B",
        "C",
        "compensate B",
        "compensate B",
        "compensate B",
        "compensate A",
    ]
    assert ledger.applied_entries == ["B", "B", "compensate B", "compensate A"]
    assert ledger.compensation_results == {"A": "mock 7", "B": "B result"}
    first_attempt, retry, compensation = calls[1], calls[2], calls[6]
    assert (first_attempt.attempt, retry.attempt, first_attempt.key) == (1, 2, compensation.key)
    assert (type(first_attempt.error), retry.result) == (OSError, "B result")
    assert compensation.args == ("B result", 7)


async def test_retry_repairs_stuck_saga_after_restore(any_harness, ledger):
    step_a = ledger.define_step("A", compensation_options={"retry": TWO_ATTEMPTS})
    step_b = ledger.define_step("B", before=Declined())
    any_harness.fail("compensate A", OSError("down"))
    handle = await any_harness.start(define_item_saga(step_a, step_b), id="order-1")
    await wait_for_error(Stuck, handle)
    assert ledger.remaining_effects == ["A"]
    any_harness.restore(step_a.compensation_definition.fn)
    await handle.retry()
    await wait_for_error(RolledBack, handle, wait_for_repair=True)
    assert (handle.id, ledger.remaining_effects) == ("order-1", [])


async def test_harness_mocks_remote_steps_and_runs_steps_of_other_task_queues(any_harness, ledger):
    @remote_step("Charge", "payments", rejects={"NoFunds": Declined}, read_only=True)
    async def charge_card(item: int) -> str: ...

    @activity.defn
    def get_activity_id(item: int) -> str:
        activity.heartbeat()
        return activity.info().activity_id

    routed_step = ledger.define_step("A", task_queue="other-task-queue")
    item_saga = define_item_saga(routed_step, step(get_activity_id, read_only=True), charge_card)
    any_harness.mock(charge_card, lambda item: "paid")
    assert await any_harness.run(item_saga) == ["A result", any_harness.calls[1].key, "paid"]
    any_harness.fail(charge_card, Declined("no"))
    error = await wait_for_error(RolledBack, await any_harness.start(item_saga))
    assert type(error.__cause__) is Declined
    assert ledger.applied_entries == ["A", "A", "compensate A"]


async def test_resource_is_opened_once_and_can_be_overridden(any_harness):
    database, read_database = define_database(log := [])
    item_saga = define_item_saga(read_database, read_database)
    assert await any_harness.run(item_saga) + await any_harness.run(item_saga) == ["real"] * 4
    any_harness.override(database, "fake")
    assert await any_harness.run(item_saga) == ["fake"] * 2
    await any_harness.aclose()
    assert log == ["open", "close"]


async def test_temporal_harness_runs_saga_that_uses_temporal_sdk(temporal_harness):
    @activity.defn
    async def convert_to_uppercase(text: str) -> str:
        return text.upper()

    @saga(policy="off")
    async def get_uppercase_id() -> str:
        return await workflow.execute_activity(
            "convert_to_uppercase",
            workflow.info().workflow_id,
            start_to_close_timeout=timedelta(seconds=30),
        )

    temporal_harness.serve(activities=[convert_to_uppercase])
    assert await temporal_harness.run(get_uppercase_id, id="order") == "ORDER"
    assert (await temporal_harness.client.get_workflow_handle("order").describe()).close_time


async def test_temporal_harness_skips_days_or_raises_if_server_cannot(temporal_harness):
    day_seconds = timedelta(days=1).total_seconds()
    short_handle = await temporal_harness.start(wait_for_approval, 0.1)
    await temporal_harness.advance(1)
    assert (await short_handle.report()).status is Status.COMPLETED
    approved_handle, timed_out_handle = [
        await temporal_harness.start(wait_for_approval, 3 * day_seconds) for _ in range(2)
    ]
    if not temporal_harness._clock.can_skip_time:
        with pytest.raises(UsageError, match="cannot skip 86400 s"):
            await temporal_harness.advance(day_seconds)
        return
    await temporal_harness.advance(day_seconds)
    await approved_handle.send(approval, True)
    assert await approved_handle.result() == (True, pytest.approx(day_seconds, rel=0.01))
    assert await timed_out_handle.result() == (False, pytest.approx(3 * day_seconds, rel=0.01))


async def test_advance_moves_clock_by_exactly_the_duration(harness):
    day = timedelta(days=1)
    handle = await harness.start(wait_for_approval, 3 * day.total_seconds())
    await harness.advance(2 * day)
    assert (await handle.report()).waiting_for == ["approval"]
    await handle.send(approval, True)
    assert await handle.result() == (True, pytest.approx(2 * day.total_seconds()))


async def test_advance_fires_timer_due_exactly_at_end_of_duration(harness):
    handle = await harness.start(wait_for_approval, 60)
    await harness.advance(60)
    assert (await handle.report()).status is Status.COMPLETED


async def test_advance_fires_timer_that_starts_after_real_time_step(harness, ledger):
    step_a = ledger.define_step("A", before=lambda: asyncio.sleep(0.01))

    @saga
    async def sleep_after_step() -> None:
        await step_a()
        await asyncio.sleep(60)

    handle = await harness.start(sleep_after_step)
    await harness.advance(60)
    assert (await handle.report()).status is Status.COMPLETED


async def test_awaiting_result_skips_one_hour_of_retry_backoff(harness, ledger):
    step_a = ledger.define_step("A", compensation_options={"retry": None})
    step_b = ledger.define_step("B", before=Declined())
    harness.fail("compensate A", OSError)
    error = await wait_for_error(Stuck, await harness.start(define_item_saga(step_a, step_b)))
    [step_report, _] = error.report.steps
    assert step_report.undo_attempts > 60
    assert step_report.undo_finished_at - step_report.undo_started_at > timedelta(minutes=58)


async def test_clock_does_not_skip_while_step_does_real_io(harness, tmp_path):
    @step(read_only=True)
    def create_table(item: int) -> str:
        with sqlite3.connect(tmp_path / "db") as connection:
            connection.execute("create table t (x)")
        connection.close()
        return "written"

    @step(read_only=True)
    async def read_from_socket(item: int) -> str:
        async def handle_connection(reader, writer):
            writer.write(b"echo")
            writer.close()

        async with await asyncio.start_server(handle_connection, "127.0.0.1") as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            response = await reader.read()
            writer.close()
        return response.decode()

    item_saga = define_item_saga(create_table, read_from_socket, deadline=600)
    assert await harness.run(item_saga) == ["written", "echo"]


async def test_advance_expires_deadline_while_step_is_blocked(harness, ledger, monkeypatch):
    monkeypatch.setattr(loop, "_ATTEMPT_WAIT_TIMEOUT", 0.05)
    step_a = ledger.define_step("A")
    step_b = ledger.define_step("B", after=block_forever, timeout=7200)
    handle = await harness.start(define_item_saga(step_a, step_b, deadline=3600))
    await harness.advance(3600)
    assert (await handle.report()).status is Status.COMPENSATING
    await harness.advance(5)  # The grace period of the running attempt.
    assert (await handle.report()).status is Status.EXPIRED
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


async def test_hanging_step_times_out_on_virtual_clock(harness, ledger):
    step_a = ledger.define_step("A", timeout=timedelta(minutes=10))
    harness.hang(step_a, when="after")
    error = await wait_for_error(RolledBack, await harness.start(define_item_saga(step_a)))
    assert "timed out after 600 s" in str(error)
    assert ledger.applied_entries == ["A", "A", "A", "compensate A"]
    assert ledger.compensation_results == {"A": None}


async def test_cancellation_during_hanging_step_rolls_back(any_harness, ledger):
    step_a, step_b = ledger.define_steps("AB")
    any_harness.hang(step_b, when="after")
    handle = await any_harness.start(define_item_saga(step_a, step_b))
    await ledger.wait_for_entry("B")
    assert await handle.cancel()
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]


async def test_result_timeout_expires_when_saga_loops_forever(harness):
    @saga
    async def sleep_forever() -> None:
        while True:
            await asyncio.sleep(1)

    with pytest.raises(TimeoutError, match="still open"):
        await (await harness.start(sleep_forever)).result(timeout=0.05)


async def test_values_are_serialized_as_on_temporal(harness):
    @dataclass
    class Price:
        amount: Decimal

    @step(read_only=True)
    async def get_quote(items: list[str]) -> Price:
        items.clear()

    @saga
    async def price_items() -> tuple[Price, list[str]]:
        return await get_quote(items := ["tea"]), items

    harness.mock(get_quote, lambda items: items.clear() or {"amount": "1.50"})
    assert await harness.run(price_items) == (Price(Decimal("1.50")), ["tea"])
    assert harness.calls[0].args == (["tea"],)
    harness.mock(get_quote, lambda items: object())
    with pytest.raises(RolledBack, match="get_quote: the result is invalid"):
        await harness.run(price_items)


async def test_saga_id_is_idempotency_key(harness, ledger):
    item_saga = define_item_saga(ledger.define_step("A"))
    first_handle, second_handle = await asyncio.gather(
        *(harness.start(item_saga, 1, id="x") for _ in range(2))
    )
    assert (
        await first_handle.result()
        == await second_handle.result()
        == await harness.run(item_saga, item=1, id="x")
    )
    assert ledger.applied_entries == ["A"]
    with pytest.raises(Conflict, match="a different value for argument item"):
        await harness.start(item_saga, 2, id="x")
    with pytest.raises(Conflict, match="belongs to process_item"):
        await harness.start(wait_for_approval, 1, id="x")


async def test_id_keyword_is_passed_to_saga_parameter_named_id(harness):
    @saga
    async def return_id(id: int) -> int:
        return id

    assert await harness.run(return_id, id=5) == 5
    assert (await harness.start(return_id, 5, id="key")).id == "key"


async def test_aclose_discards_open_sagas_and_cancels_their_steps(ledger):
    _, read_database = define_database(log := [])
    step_a, step_b = ledger.define_step("A"), ledger.define_step("B", after=block_forever)
    async with Harness() as harness:
        handle = await harness.start(define_item_saga(read_database, step_a, step_b))
        await ledger.wait_for_entry("B")
    assert (ledger.applied_entries, log) == (["A", "B"], ["open", "close"])
    assert type(harness.calls[-1].error) is asyncio.CancelledError
    assert (await handle.report()).status is Status.RUNNING
    with pytest.raises(UsageError, match="was dropped"):
        await handle.result()
    with pytest.raises(UsageError, match="closed"):
        await harness.start(wait_for_approval, 1)


def test_resources_of_unclosed_harness_close_at_event_loop_shutdown():
    _, read_database = define_database(log := [])
    harness = Harness()
    item_saga = define_item_saga(read_database)
    result = asyncio.run(harness.run(item_saga), loop_factory=asyncio.new_event_loop)
    assert (result, log) == (["real"], ["open", "close"])


def test_harness_raises_usage_error_on_second_event_loop():
    harness = Harness()
    asyncio.run(harness.run(wait_for_approval, 1), loop_factory=asyncio.new_event_loop)
    with pytest.raises(UsageError, match="another event loop"):
        asyncio.run(harness.advance(1), loop_factory=asyncio.new_event_loop)


async def test_dependencies_of_mocked_step_or_overridden_resource_are_not_opened(harness):
    database, read_database = define_database(log := [])

    @resource
    async def repository():
        yield database.get()

    @step(read_only=True)
    async def read_repository(item: int) -> str:
        return repository.get()

    harness.mock(read_database, lambda item: "mock")
    harness.override(repository, "fake")
    result = await harness.run(define_item_saga(read_database, read_repository))
    assert (result, log) == (["mock", "fake"], [])
    harness.restore()
    assert (await harness.run(define_item_saga(read_database)), log) == (["real"], ["open"])


async def test_start_raises_error_of_resource_that_fails_to_open(harness):
    @resource
    async def unavailable_database():
        raise OSError("no database")
        yield

    @step(read_only=True)
    async def read_database(item: int) -> str:
        return unavailable_database.get()

    with pytest.raises(OSError, match="no database"):
        await harness.start(define_item_saga(read_database))


async def test_unmocked_method_step_fails_with_error_that_suggests_mock(harness):
    class Bank:
        @activity.defn
        async def send_payment(self, item: int) -> str: ...

    with pytest.raises(RolledBack, match=r"harness.mock\(send_payment"):
        await harness.run(define_item_saga(method_step(Bank.send_payment, read_only=True)))


async def test_external_activity_errors_are_classified_as_on_temporal(harness):
    @activity.defn
    async def raise_mapped_error(item: int) -> str:
        raise ApplicationError("no", type="NoFunds")

    @activity.defn
    async def raise_unmapped_error(item: int) -> str:
        raise Declined("no")

    external_steps = [
        step(function, rejects="NoFunds", read_only=True, retry=FAST_RETRY)
        for function in (raise_mapped_error, raise_unmapped_error)
    ]
    errors = [
        await wait_for_error(RolledBack, await harness.start(define_item_saga(external_step)))
        for external_step in external_steps
    ]
    assert [error.report.steps[0].state for error in errors] == ["REJECTED", "IN_DOUBT"]


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda harness, step_a: harness.fail(step_a, "text"), "exc='text' is not an exception"),
        (lambda harness, step_a: harness.fail(step_a, OSError, times=-1), "times=-1 must be"),
        (
            lambda harness, step_a: harness.fail(step_a, OSError, when="during"),
            "when='during' must be",
        ),
        (
            lambda harness, _: harness.fail(approval, OSError),
            "is not a step or a compensation",
        ),
        (lambda harness, step_a: harness.mock(step_a, 5), "fn=5 is not a function"),
        (lambda harness, step_a: harness.override(step_a, 5), "is not a @resource"),
        (lambda harness, _: harness.advance(-1), "advance: duration=-1 must be zero or more"),
        (lambda harness, step_a: harness.start(step_a), "is not a saga"),
        (
            lambda harness, _: harness.start(wait_for_approval, "soon"),
            "argument seconds is invalid",
        ),
        (lambda harness, _: harness.start(wait_for_approval, 1, id=""), "the saga's id is ''"),
    ],
)
async def test_invalid_argument_raises_invalid_value(
    harness, ledger, invalid_call, expected_message
):
    with pytest.raises(InvalidValue, match=expected_message):
        await invalid_call(harness, ledger.define_step("A"))


async def test_aclose_warns_about_target_that_matches_no_step(harness, ledger):
    harness.fail("relaese", OSError)
    await harness.run(define_item_saga(ledger.define_step("A")))
    with pytest.warns(UserWarning, match=r"target 'relaese' .* matches no step or compensation"):
        await harness.aclose()


async def test_step_context_provides_idempotency_key_and_resources(ledger):
    step_a = ledger.define_step("A")
    database, read_database = define_database(log := [])
    with step_context(key="k", resources={database: "fake"}) as context:
        await step_a()
        await step_a()
        assert (ledger.effects, await read_database(0), log) == ({"k": "A"}, "fake", [])
        assert current().undo_key == context.undo_key != "k"
        await step_a.compensation_definition.fn(None)
    assert ledger.effects == {}
    with pytest.raises(UsageError):
        current()
