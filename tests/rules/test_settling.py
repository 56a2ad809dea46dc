"""A compensation starts only after the attempts of its step have ended, under default settings."""

import asyncio
import subprocess
import time

import pytest
from temporalio import activity
from temporalio.converter import PayloadCodec

import sagas
from sagas import Rejected, Retry, RolledBack, Status, Stuck, saga, step
from sagas.client.dev_server import find_temporal
from sagas.runtimes.temporal.local_batches import instance
from tests.support.backends import TemporalBackend, wait_for_error, wait_for_report, wait_until
from tests.support.ledger import ONE_ATTEMPT, Declined, block_forever, define_sequence


class Service:
    """A remote service, whose writes may take effect after the caller has stopped waiting."""

    def __init__(self):
        self.log, self.request_count = [], 0

    def write_later(self, seconds):
        self.request_count += 1
        asyncio.get_running_loop().call_later(seconds, self.log.append, "write")

    def write_blocking(self, seconds):
        self.request_count += 1
        time.sleep(seconds)
        self.log.append("write")

    def add_compensation(self, write):
        @write.compensation
        async def delete_record(result: None) -> None:
            self.log.append("delete")

        return write


@pytest.fixture
def service():
    return Service()


def define_rejecting_sibling(service):
    @step(read_only=True)
    async def reject_order() -> None:
        await wait_until(lambda: service.request_count)
        raise Rejected("declined")

    return reject_order


async def test_rollback_lets_thread_of_async_step_finish(backend, service):
    @service.add_compensation
    @step
    async def write_record() -> None:
        await asyncio.to_thread(service.write_blocking, 2.5)

    reject_order = define_rejecting_sibling(service)

    @saga
    async def place_order() -> None:
        await asyncio.gather(write_record(), reject_order())

    report = (await backend.run_expecting_error(RolledBack, place_order)).report
    # The attempt succeeded within the grace period, so nothing had to settle.
    assert (service.log, report.steps[0].error) == (["write", "delete"], None)


async def test_attempt_that_outlasts_grace_period_is_cancelled_and_settles(
    backend, service, monkeypatch
):
    monkeypatch.setattr("sagas.engine.settling.CANCEL_GRACE_SECONDS", 0.1)
    monkeypatch.setattr("sagas.engine.settling.MAX_DEFAULT_SETTLE_SECONDS", 1.5)

    @service.add_compensation
    @step
    async def write_record() -> None:
        service.request_count += 1
        try:
            await block_forever()
        finally:
            service.write_later(0.5)

    reject_order = define_rejecting_sibling(service)

    @saga
    async def place_order() -> None:
        await asyncio.gather(write_record(), reject_order())

    await backend.run_expecting_error(RolledBack, place_order)
    assert service.log == ["write", "delete"]


@pytest.mark.parametrize("is_external", [False, True], ids=["managed", "external"])
async def test_write_that_arrives_after_timeout_is_compensated(backend, service, is_external):
    async def write_record() -> None:
        service.write_later(2.3)
        await asyncio.sleep(2.4)

    function = activity.defn(write_record) if is_external else write_record
    write = service.add_compensation(step(function, timeout=1.5, retry=ONE_ATTEMPT))
    await backend.run_expecting_error(RolledBack, define_sequence(write))
    assert service.log == ["write", "delete"]


class ReadTimeout(Exception):
    """Like the timeout classes of HTTP clients, it does not derive from `TimeoutError`."""


async def test_successful_retry_settles_if_earlier_attempt_timed_out(backend, service, ledger):
    @service.add_compensation
    @step(timeout=2, retry=Retry(base=0.01))
    async def write_record() -> None:
        if sagas.current().attempt == 1:
            service.write_later(1)
            raise ReadTimeout
        if sagas.current().attempt == 2:
            raise ConnectionRefusedError

    rejected = ledger.define_step("B", before=Declined())
    await backend.run_expecting_error(RolledBack, define_sequence(write_record, rejected))
    assert service.log == ["write", "delete"]


@pytest.mark.parametrize("faults", [[], [OSError(), OSError()]], ids=["success", "clean retries"])
async def test_rollback_after_rejection_starts_no_timer(temporal, ledger, faults):
    retried = ledger.define_step("A", before=list(faults), settle=None)
    rejected = ledger.define_step("B", before=Declined(), settle=None)
    error = await temporal.run_expecting_error(RolledBack, define_sequence(retried, rejected))
    events = (await temporal.fetch_history(error.report.id)).events
    assert not any(event.HasField("timer_started_event_attributes") for event in events)
    assert ledger.remaining_effects == []


async def test_recovery_waits_for_timeout_of_synchronous_step(temporal, service, monkeypatch):
    monkeypatch.setattr("sagas.runtimes.temporal.workflow.recovery.MIN_ORPHAN_TIMEOUT", 0.1)
    monkeypatch.setattr("sagas.engine.settling.MAX_DEFAULT_SETTLE_SECONDS", 0.1)

    @service.add_compensation
    @step(timeout=4, heartbeat_timeout=4)
    def write_record() -> None:
        service.request_count += 1
        try:
            time.sleep(3)
        finally:
            service.log.append("write")

    handle = await temporal.start_saga(define_sequence(write_record))
    await wait_until(lambda: service.request_count)
    await temporal.client.get_workflow_handle(handle.id).terminate()
    assert (await handle.recover()).status is Status.COMPENSATED
    assert service.log == ["write", "delete"]


async def test_rejection_after_activity_reset_is_compensated(temporal, address, ledger):
    charge = ledger.define_step(
        "A", before=[None, Declined("duplicate")], after=[OSError()], retry=Retry(base=600)
    )
    handle = await temporal.start_saga(define_sequence(charge))
    report = await wait_for_report(handle, lambda report: report.steps and report.steps[0].error)
    command = [find_temporal(), "activity", "reset", "--address", address]
    command += ["--workflow-id", handle.id, "--activity-id", report.steps[0].key]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    await wait_for_error(RolledBack, handle)
    assert [context.attempt for context in ledger.contexts if context.step == "A"] == [1, 1]
    assert ledger.remaining_effects == []


class FailingCodec(PayloadCodec):
    """Fails once to encode the result of the local step B, which fails its local activity."""

    has_failed = False

    async def encode(self, payloads):
        has_result = any(b'{"result":"B result"' in payload.data for payload in payloads)
        if has_result and not self.has_failed:
            self.has_failed = True
            raise ConnectionError("the key service is down")
        return list(payloads)

    async def decode(self, payloads):
        return list(payloads)


async def test_batch_that_fails_in_sdk_is_repeated(address, queue, ledger, monkeypatch):
    monkeypatch.setattr(instance, "_TASK_TIMEOUT_FRACTION", 100)
    client = await sagas.connect(address, codec=FailingCodec())
    async with TemporalBackend(client, queue) as backend:
        await backend.run_saga(define_sequence(*ledger.define_steps("AB"), local=True))
    assert (ledger.remaining_effects, ledger.log.count("B") > 1) == (["A", "B"], True)


async def test_local_step_that_fails_in_sdk_is_reported_and_recovered(
    address, queue, ledger, monkeypatch
):
    monkeypatch.setattr(instance, "_TASK_TIMEOUT_FRACTION", 0)
    client = await sagas.connect(address, codec=FailingCodec())
    reserve, charge = ledger.define_steps("AB", local=True)

    @saga
    async def place_order() -> None:
        await reserve(1)
        await charge(2)

    async with TemporalBackend(client, queue) as backend:
        handle = await backend.start_saga(place_order)
        report = (await wait_for_error(Stuck, handle)).report
        assert [(call.name, call.owed) for call in report.steps] == [("A", True), ("B", True)]
        await client.get_workflow_handle(handle.id).terminate()
        await handle.recover()
    assert ledger.remaining_effects == []
