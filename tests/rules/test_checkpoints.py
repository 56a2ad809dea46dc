"""Checkpoints, `RetryAfter` and `next_retry_delay`, on both runtimes."""

from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

from sagas import (
    InvalidValue,
    Rejected,
    Retry,
    RetryAfter,
    RolledBack,
    Stuck,
    UsageError,
    current,
    step,
)
from sagas.testing import step_context
from tests.support.backends import wait_for_error
from tests.support.ledger import ONE_ATTEMPT, Declined, define_sequence

STEP_KINDS = {
    "regular": {},
    "local": {"local": True},
    "predicate": {"retry": Retry(unless=lambda error: isinstance(error, RetryAfter))},
}


@pytest.mark.parametrize("options", STEP_KINDS.values(), ids=STEP_KINDS)
async def test_checkpoint_reaches_later_attempts_of_same_call_only(backend, ledger, options):
    checkpoints = []

    def advance_cursor():
        checkpoints.append(current().checkpoint)
        if current().attempt != 2:
            current().save_checkpoint({"row": current().attempt})
        if current().attempt < 4:
            raise OSError if current().attempt == 1 else RetryAfter(0)

    @step(retry=Retry(attempts=2, base=0.01))
    def import_rows() -> None:
        advance_cursor()

    @import_rows.compensation(retry=Retry(attempts=2, base=0.01))
    async def delete_rows(result: None) -> None:
        advance_cursor()

    rejected = ledger.define_step("B", before=Declined())
    await backend.run_expecting_error(
        RolledBack, define_sequence(import_rows.options(**options), rejected)
    )
    assert checkpoints == [None, {"row": 1}, {"row": 1}, {"row": 3}] * 2


@pytest.mark.parametrize("is_local", [False, True], ids=["regular", "local"])
@pytest.mark.parametrize(
    ("faults", "is_compensated"),
    [
        ([RetryAfter(0), RetryAfter(0), Declined()], False),
        ([RetryAfter(timedelta(days=1))], False),
        ([OSError(), RetryAfter(0), Declined()], True),
        ([RetryAfter(0), OSError(), RetryAfter(timedelta(days=1))], True),
    ],
    ids=["rejected", "beyond within", "failed then rejected", "failed then beyond within"],
)
async def test_call_is_compensated_unless_every_attempt_had_no_effect(
    backend, faults, is_compensated, is_local
):
    log = []

    @step(local=is_local, retry=Retry(attempts=2, base=0.01), settle=0)
    async def charge_card() -> None:
        log.append("attempt")
        raise faults[current().attempt - 1]

    @charge_card.compensation
    async def refund_card(result: None) -> None:
        log.append("refund")

    await backend.run_expecting_error(RolledBack, define_sequence(charge_card))
    assert log == ["attempt"] * len(faults) + ["refund"] * is_compensated


async def test_operator_retry_keeps_checkpoint(backend):
    checkpoints = []

    @step
    async def import_rows() -> None: ...

    @import_rows.compensation(retry=ONE_ATTEMPT)
    async def delete_rows(result: None) -> None:
        checkpoints.append(current().checkpoint)
        if current().checkpoint is None:
            current().save_checkpoint(7)
            raise OSError

    @step(read_only=True)
    async def reject_order() -> None:
        raise Rejected

    handle = await backend.start_saga(define_sequence(import_rows, reject_order))
    await wait_for_error(Stuck, handle)
    await handle.retry()
    await wait_for_error(RolledBack, handle, wait_for_repair=True)
    assert checkpoints == [None, 7]


@pytest.mark.parametrize("kind", ["regular", "local", "external"])
async def test_next_retry_delay_replaces_backoff_and_counts_as_attempt(backend, kind):
    attempts = []

    async def poll_status() -> None:
        attempts.append(None)
        raise ApplicationError("busy", next_retry_delay=timedelta(milliseconds=1))

    function = activity.defn(poll_status) if kind == "external" else poll_status
    retry = Retry(attempts=3, base=600)
    polled = step(function, read_only=True, retry=retry, local=kind == "local")
    await backend.run_expecting_error(RolledBack, define_sequence(polled))
    assert len(attempts) == 3


async def test_asynchronous_completion_is_refused_once_and_compensated(backend):
    log = []

    @step
    async def request_approval() -> None:
        log.append("request")
        activity.raise_complete_async()

    @request_approval.compensation
    async def withdraw_request(result: None) -> None:
        log.append("withdraw")

    error = await backend.run_expecting_error(RolledBack, define_sequence(request_approval))
    assert isinstance(error.__cause__.__cause__, UsageError)
    assert "step(an_activity)" in str(error.__cause__)
    assert log == ["request", "withdraw"]


def test_invalid_checkpoint_and_delay_are_refused():
    with step_context(checkpoint=[1]) as context:
        for value in (object(), "x" * 32_000):
            with pytest.raises(InvalidValue, match="save_checkpoint: value"):
                context.save_checkpoint(value)
        assert context.checkpoint == [1]
    with pytest.raises(InvalidValue, match="delay=-1"):
        RetryAfter(-1)
