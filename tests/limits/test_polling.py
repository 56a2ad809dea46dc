"""Poll intervals grow with the elapsed time and with the number of callers in the process."""

import asyncio
from types import SimpleNamespace

import pytest

from sagas import pivot, saga
from sagas.runtimes.temporal import polling
from tests.support.backends import wait_until
from tests.temporal.test_recovery import define_waiting_saga, proceed_signal


@pytest.mark.parametrize(
    ("caller_count", "elapsed", "timeout", "expected"),
    [
        (1, 0, 60, 0.02),
        (1, 1, 60, 0.5),
        (1, 600, 60, 1),
        (100, 0, 60, 0.02),
        (100, 6, 60, 3),
        (100, 600, 60, 20),
        (100, 600, 2, 2),
    ],
)
async def test_interval_grows_with_elapsed_time_and_callers(
    monkeypatch, caller_count, elapsed, timeout, expected
):
    clock, intervals = SimpleNamespace(now=1.0), []

    async def record_interval(interval):
        intervals.append(interval)
        await asyncio.sleep(0)

    monkeypatch.setattr(polling, "_sleeping", set())
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(polling, "asyncio", SimpleNamespace(sleep=record_interval))
    backoffs = [polling.PollBackoff() for _ in range(caller_count)]
    await asyncio.gather(*(backoff.sleep() for backoff in backoffs))
    clock.now += elapsed
    await asyncio.gather(*(backoff.sleep(timeout) for backoff in backoffs))
    assert intervals[-1] == expected
    assert not polling._sleeping


async def test_cancellations_and_early_signals_share_the_backoff(temporal, ledger, monkeypatch):
    monkeypatch.setattr(polling, "_sleeping", set())
    may_capture = asyncio.Event()
    capture = ledger.define_step("P", before=may_capture.wait, compensation=False, timeout=300)
    waiting_saga = define_waiting_saga(ledger.define_step("A"))

    @saga
    async def capture_payment() -> None:
        await pivot(capture())

    await temporal.start_worker(capture_payment, waiting_saga)
    pivoting = await temporal.start_saga(capture_payment)
    await ledger.wait_for_entry(">P")
    unstarted = temporal.get_handle(waiting_saga, f"later-{pivoting.id}")
    callers = asyncio.gather(
        pivoting.cancel(), unstarted.send(proceed_signal, None, wait_for_start=120)
    )
    await wait_until(lambda: len(polling._sleeping) == 2)

    may_capture.set()
    await temporal.start_saga(waiting_saga, id=unstarted.id)
    assert await callers == [False, None]
    await unstarted.result(timeout=90)
    assert ledger.remaining_effects == ["A", "P"]
