"""The compensation stack, unknown outcomes, idempotency keys, retries and the `policy` option."""

import asyncio
import logging
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from sagas import (
    Rejected,
    Retry,
    RolledBack,
    Status,
    StepFailed,
    Stuck,
    UsageError,
    current,
    saga,
    step,
)
from tests.support.backends import wait_for_error
from tests.support.ledger import FAST_RETRY, ONE_ATTEMPT, Declined, block_forever, define_sequence


async def test_saga_completes_when_all_steps_succeed(backend, ledger):
    handle = await backend.start_saga(define_sequence(*ledger.define_steps("ABC")))
    assert await handle.result() == ["A result", "B result", "C result"]
    report = await handle.report()
    assert (report.status, report.cause, report.owed) == (Status.COMPLETED, None, [])
    assert [
        (step_report.call, step_report.name, step_report.state, step_report.attempts)
        for step_report in report.steps
    ] == [
        (1, "A", "DONE", 1),
        (2, "B", "DONE", 1),
        (3, "C", "DONE", 1),
    ]
    assert ledger.applied_entries == ["A", "B", "C"]


async def test_rejection_compensates_earlier_steps_in_reverse_order(backend, ledger):
    step_c = ledger.define_step("C", before=Declined("no funds"))
    error = await backend.run_expecting_error(
        RolledBack, define_sequence(*ledger.define_steps("AB"), step_c)
    )
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert ledger.log.count(">C") == 1
    assert ledger.compensation_results == {"A": "A result", "B": "B result"}
    assert (type(error.__cause__), str(error.__cause__)) == (Declined, "no funds")
    assert (error.report.status, error.report.cause) == ("COMPENSATED", "Declined: no funds")
    assert [step_report.state for step_report in error.report.steps] == [
        "UNDONE",
        "UNDONE",
        "REJECTED",
    ]


async def test_exception_in_saga_body_rolls_back(backend, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def raise_after_step() -> None:
        await step_a()
        raise ExceptionGroup("one", [KeyError("sku")])

    error = await backend.run_expecting_error(RolledBack, raise_after_step)
    assert repr(error.__cause__) == "KeyError('sku')"
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_system_exit_in_saga_body_rolls_back(backend, ledger):
    step_a = ledger.define_step("A")

    @saga
    async def exit_after_step() -> None:
        await step_a()
        raise SystemExit(3)

    assert (
        await backend.run_expecting_error(RolledBack, exit_after_step)
    ).report.cause == "SystemExit: 3"
    assert ledger.applied_entries == ["A", "compensate A"]


async def test_step_rejected_after_timed_out_attempt_is_compensated(backend, ledger):
    step_b = ledger.define_step(
        "B", after=block_forever, before=[None, Declined("duplicate")], timeout=0.3
    )
    error = await backend.run_expecting_error(
        RolledBack, define_sequence(ledger.define_step("A"), step_b)
    )
    assert ledger.applied_entries == ["A", "B", "compensate B", "compensate A"]
    assert error.report.steps[1].attempts == 2


async def test_compensation_after_lost_response_receives_none_arguments_and_idempotency_key(
    backend,
):
    recorded_calls = []

    @step(retry=ONE_ATTEMPT)
    async def create_volume(name: str, *, size: int = 3) -> int:
        recorded_calls.append(current().key)
        raise ConnectionError("reply lost")

    @create_volume.compensation
    async def delete_volume(result: int | None, name: str, *, size: int = 3) -> None:
        recorded_calls.append(
            (result, name, size, current().key, current().undo_key != current().key)
        )

    @saga
    async def provision_volume() -> None:
        await create_volume("disk")

    error = await backend.run_expecting_error(RolledBack, provision_volume)
    assert recorded_calls[1:] == [(None, "disk", 3, recorded_calls[0], True)]
    assert isinstance(error.__cause__, StepFailed)
    assert repr(error.__cause__.__cause__) == "ConnectionError('reply lost')"


async def test_step_with_unknown_outcome_is_compensated_before_fallback_starts(backend, ledger):
    step_b, step_c = ledger.define_step("B", after=OSError("lost")), ledger.define_step("C")

    @saga
    async def run_with_fallback() -> str:
        try:
            return await step_b()
        except StepFailed:
            return await step_c()

    assert await backend.run_saga(run_with_fallback) == "C result"
    assert ledger.applied_entries == ["B", "B", "B", "compensate B", "C"]
    assert ledger.remaining_effects == ["C"]


async def test_result_of_wrong_type_is_unknown_outcome(backend):
    compensation_results = []

    @step(name="count")
    async def increment_count() -> int:
        return "many"

    @increment_count.compensation
    def decrement_count(result: int | None) -> None:
        compensation_results.append(result)

    error = await backend.run_expecting_error(RolledBack, define_sequence(increment_count))
    assert "count: the result is invalid" in error.report.cause
    assert (compensation_results, error.report.steps[0].attempts) == ([None], 1)


async def test_on_doubt_hold_opens_incident_instead_of_compensating(backend, ledger):
    step_b = ledger.define_step("B", before=OSError("lost"), on_doubt="hold")
    handle = await backend.start_saga(define_sequence(ledger.define_step("A"), step_b))
    (incident,) = (await wait_for_error(Stuck, handle)).report.incidents
    assert (incident.name, incident.in_doubt, ledger.applied_entries) == ("B", True, ["A"])
    await handle.reject(reason="the provider has no record")
    await wait_for_error(RolledBack, handle)
    assert ledger.applied_entries == ["A", "compensate A"]


class Cart(BaseModel):
    items: list[str]
    total: Decimal
    token: bytes = b"\xff\x00"


async def test_compensation_receives_typed_values_unaffected_by_later_mutation(backend):
    compensation_args = []

    @step
    async def create_quote(cart: Cart) -> Cart:
        return cart

    @create_quote.compensation
    async def delete_quote(result: Cart | None, cart: Cart) -> None:
        compensation_args.extend([result, cart])

    @saga
    async def mutate_cart(items: list[str]) -> None:
        cart = Cart(items=items, total=Decimal("1.10"), token=b"ok")
        result = await create_quote(cart)
        cart.items.append("later")
        result.items.clear()
        raise Declined

    await backend.run_expecting_error(RolledBack, mutate_cart, ["tea"])
    assert compensation_args == [Cart(items=["tea"], total=Decimal("1.10"), token=b"ok")] * 2


@dataclass
class InsufficientStock(Rejected):
    missing: Decimal
    sku: str


class LimitExceeded(Rejected):
    def __init__(self, *, limit: Decimal):
        super().__init__(f"over {limit}")
        self.limit = limit


@pytest.mark.parametrize(
    "rejection", [InsufficientStock(Decimal("2.5"), "tea"), LimitExceeded(limit=Decimal(9))]
)
async def test_rejection_preserves_class_and_fields(backend, ledger, rejection):
    step_a = ledger.define_step("A", before=rejection)
    caught_fields = []

    @saga
    async def place_order() -> None:
        try:
            await step_a()
        except (InsufficientStock, LimitExceeded) as error:
            caught_fields.append(vars(error))
            raise

    cause = (await backend.run_expecting_error(RolledBack, place_order)).__cause__
    assert (type(cause), vars(cause)) == (type(rejection), vars(rejection))
    assert caught_fields[0] == vars(rejection)


async def test_idempotency_key_is_unique_per_call_and_shared_by_attempts(backend, ledger):
    step_a = ledger.define_step("A", after=[OSError()])
    two_call_saga = define_sequence(step_a, step_a)
    await backend.run_saga(two_call_saga)
    await backend.run_saga(two_call_saga)
    first_key, retry_key, *later_keys = ledger.get_keys("A")
    assert first_key == retry_key
    assert len({first_key, *later_keys}) == 4
    assert [context.attempt for context in ledger.contexts] == [1, 2, 1, 1, 1]
    assert uuid.UUID(first_key).version == 4


async def test_compensation_uses_own_retry_policy_with_backoff(backend, ledger):
    attempt_times = []

    def fail_first_five_attempts():
        attempt_times.append(time.monotonic())
        if len(attempt_times) <= 5:
            raise OSError("down")

    step_a = ledger.define_step(
        "A",
        retry=ONE_ATTEMPT,
        compensation=fail_first_five_attempts,
        compensation_options={"retry": Retry(base=0.02)},
    )
    error = await backend.run_expecting_error(
        RolledBack, define_sequence(step_a, ledger.define_step("B", before=Declined()))
    )
    assert (ledger.remaining_effects, error.report.steps[0].undo_attempts) == ([], 6)
    assert attempt_times[5] - attempt_times[4] >= 0.3


async def test_retry_fields_fall_back_from_call_to_step_to_saga(backend, ledger):
    step_a = ledger.define_step("A", before=OSError(), retry=Retry(attempts=4))
    step_b = ledger.define_step("B", before=OSError(), retry=None)

    @saga(retry=Retry(attempts=2, base=0.01, cap=0.01))
    async def call_failing_steps() -> None:
        for failing_step in (step_a, step_a.options(retry=Retry(attempts=5)), step_b):
            with pytest.raises(StepFailed):
                await failing_step()

    handle = await backend.start_saga(call_failing_steps)
    await handle.result()
    assert [step_report.attempts for step_report in (await handle.report()).steps] == [4, 5, 2]


@pytest.mark.parametrize("unless", [LookupError, lambda error: isinstance(error, KeyError)])
@pytest.mark.parametrize("level", ["step", "call", "saga"])
async def test_matching_unless_stops_retries(backend, ledger, unless, level):
    retry = Retry(attempts=9, base=0.01, unless=unless)
    step_a = ledger.define_step(
        "A", before=[OSError(), KeyError()], retry=retry if level == "step" else None
    )
    configured_step = step_a.options(retry=retry) if level == "call" else step_a
    await backend.run_expecting_error(
        RolledBack, define_sequence(configured_step, retry=retry if level == "saga" else None)
    )
    assert ledger.log == [">A", ">A", ">compensate A", "compensate A"]


async def test_within_timeout_fails_call_with_attempts_remaining(backend, ledger):
    step_a = ledger.define_step("A", before=block_forever, retry=Retry(attempts=99, within=0.5))
    error = await backend.run_expecting_error(RolledBack, define_sequence(step_a))
    assert "TimeoutError" in error.report.cause
    assert ledger.applied_entries == ["compensate A"]


async def test_compensation_waits_for_timed_out_attempt_to_stop(backend):
    log = []

    @step(timeout=0.1, retry=ONE_ATTEMPT)
    def block_thread() -> None:
        try:
            while True:
                time.sleep(0.02)
        finally:
            time.sleep(0.5)
            log.append("stopped")

    @block_thread.compensation
    def record_compensation(result: None) -> None:
        log.append("compensated")

    await backend.run_expecting_error(RolledBack, define_sequence(block_thread))
    assert log == ["stopped", "compensated"]


async def test_settle_delays_compensation_until_in_flight_request_is_applied(backend, ledger):
    def schedule_effect_and_fail():
        idempotency_key = current().key
        asyncio.get_running_loop().call_later(
            0.2, ledger.effects.__setitem__, idempotency_key, "late"
        )
        raise OSError

    step_a = ledger.define_step("A", before=schedule_effect_and_fail, retry=ONE_ATTEMPT, settle=1)
    (step_report,) = (
        await backend.run_expecting_error(RolledBack, define_sequence(step_a))
    ).report.steps
    assert step_report.undo_started_at - step_report.finished_at >= timedelta(seconds=0.9)
    assert ledger.remaining_effects == []


async def test_step_without_compensation_raises_usage_error_before_running(backend, ledger):
    step_without_compensation = ledger.define_step("B", compensation=False)
    error = await backend.run_expecting_error(
        RolledBack, define_sequence(ledger.define_step("A"), step_without_compensation)
    )
    assert isinstance(error.__cause__, UsageError)
    assert "step B runs before the pivot and has no compensation" in str(error)
    assert ledger.applied_entries == ["A", "compensate A"]


@pytest.mark.parametrize(("policy", "expected_warning_count"), [("warn", 1), ("off", 0)])
async def test_warn_and_off_policies_allow_step_without_compensation(
    backend, ledger, caplog, policy, expected_warning_count
):
    steps = ledger.define_step("A", read_only=True), ledger.define_step("B", compensation=False)
    with caplog.at_level(logging.WARNING, "sagas"):
        await backend.run_saga(define_sequence(*steps, policy=policy, retry=FAST_RETRY))
    assert ledger.applied_entries == ["A", "B"]
    assert caplog.text.count("step B runs before the pivot") == expected_warning_count
