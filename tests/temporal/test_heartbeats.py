"""The heartbeats of managed steps, and the SDK's features inside them."""

import asyncio
import os
import subprocess
import sys
from contextvars import ContextVar

import pytest
from temporalio import activity, worker
from temporalio.service import RPCError

import sagas
from sagas import DefinitionError, Rejected, Retry, RolledBack, current, step
from sagas.definitions.saga_ids import get_recovery_id
from sagas.engine import settling
from sagas.runtimes.temporal import heartbeats
from tests.support.backends import TemporalBackend, wait_until
from tests.support.ledger import define_sequence
from tests.temporal import checkpoint_worker
from tests.temporal.test_codec import XorCodec

PRODUCTION_FREQUENCY = heartbeats.heartbeats_per_timeout.get()
PRODUCTION_TIMEOUT = settling.DEFAULT_HEARTBEAT_TIMEOUT


async def get_pending_activity(client, saga_id):
    description = await client.get_workflow_handle(saga_id).describe()
    return description.raw_description.pending_activities[0]


def test_default_interval_is_8_seconds_and_detects_dead_worker_within_20():
    assert PRODUCTION_TIMEOUT / PRODUCTION_FREQUENCY == 8
    assert PRODUCTION_TIMEOUT < 20
    with pytest.raises(DefinitionError, match=r"heartbeat_timeout=0\.5 must be at least 1 s"):
        step(heartbeat_timeout=0.5)(get_pending_activity)


async def test_short_attempts_send_no_heartbeat_and_details_are_throttled(temporal, monkeypatch):
    frequency = ContextVar("heartbeats_per_timeout", default=PRODUCTION_FREQUENCY)
    monkeypatch.setattr(heartbeats, "heartbeats_per_timeout", frequency)
    sent, observed = [], []
    send_heartbeat = heartbeats._Watchdog.send_heartbeat

    def count_heartbeat(watchdog, attempt):
        sent.append(attempt)
        send_heartbeat(watchdog, attempt)

    monkeypatch.setattr(heartbeats._Watchdog, "send_heartbeat", count_heartbeat)

    @step(read_only=True, heartbeat_timeout=600, retry=Retry(base=0.01))
    async def read_rows() -> str:
        if current().attempt == 1:
            raise OSError
        pending = await get_pending_activity(temporal.client, current().saga_id)
        observed.append((pending.HasField("last_heartbeat_time"), len(sent)))
        for index in range(20):
            current().save_checkpoint(index)
            await asyncio.sleep(0.001)
        await wait_until(lambda: sent)
        return "rows"

    await temporal.run_saga(define_sequence(read_rows))
    assert (observed, len(sent)) == ([(False, 0)], 1)


@pytest.mark.parametrize("is_local", [False, True], ids=["regular", "local"])
async def test_heartbeat_details_reach_later_attempts_unchanged(backend, is_local):
    received = []

    @step(read_only=True, local=is_local, retry=Retry(base=0.01))
    def read_rows() -> str:
        received.append((list(activity.info().heartbeat_details), current().checkpoint))
        if current().attempt == 1:
            activity.heartbeat(500, b"\xff")
            current().save_checkpoint("cursor")
        if current().attempt < 3:
            raise OSError
        return "rows"

    await backend.run_saga(define_sequence(read_rows))
    assert received == [([], None), *[([500, b"\xff"], "cursor")] * 2]


async def test_encoded_checkpoint_survives_automatic_heartbeats_and_sigkill(address, queue):
    client = await sagas.connect(address, codec=XorCodec())
    command = [sys.executable, "-m", checkpoint_worker.__name__, address, queue]
    process = subprocess.Popen(command, env=os.environ | {"SHOULD_HANG": "1"})
    async with TemporalBackend(client, queue) as backend:
        try:
            handle = await backend.start_saga(checkpoint_worker.import_file, serve=False)
            heartbeat_times = set()

            async def get_details_of_second_heartbeat():
                description = await client.get_workflow_handle(handle.id).describe()
                for pending in description.raw_description.pending_activities:
                    if pending.heartbeat_details.payloads:
                        heartbeat_times.add(pending.last_heartbeat_time.ToNanoseconds())
                        return len(heartbeat_times) > 1 and pending.heartbeat_details
                return None

            await wait_until(get_details_of_second_heartbeat)
            raw_client = await sagas.connect(address)
            details = (await get_pending_activity(raw_client, handle.id)).heartbeat_details
        finally:
            process.kill()
            process.wait()
        assert b"cursor" not in details.SerializeToString()
        await backend.start_worker(checkpoint_worker.import_file)
        assert await handle.result(timeout=90) == ["cursor", 500]


@pytest.mark.parametrize("is_local", [False, True], ids=["regular", "local"])
async def test_interceptor_sees_step_exception_and_cannot_suppress_it(temporal, is_local):
    captured = []

    class Inbound(worker.ActivityInboundInterceptor):
        async def execute_activity(self, input):
            try:
                return await super().execute_activity(input)
            except Exception as error:
                captured.append((type(error), input.fn.__module__, input.fn.__name__))

    class ErrorTracker(worker.Interceptor):
        def intercept_activity(self, next):
            return Inbound(next)

    @step(read_only=True, local=is_local, retry=Retry(base=0.01))
    async def read_rows() -> None:
        raise KeyError if current().attempt == 1 else Rejected

    definition = define_sequence(read_rows)
    await temporal.start_worker(definition, interceptors=[ErrorTracker()])
    error = await temporal.run_expecting_error(RolledBack, definition)
    assert isinstance(error.__cause__, Rejected)
    assert captured == [(KeyError, __name__, "read_rows"), (Rejected, __name__, "read_rows")]


async def test_recovery_waits_for_recorded_heartbeat_timeout(temporal):
    started = asyncio.Event()

    @step(heartbeat_timeout=3000, timeout=3000, settle=0)
    async def write_row() -> None:
        started.set()
        await asyncio.Event().wait()

    @write_row.compensation
    async def delete_row(result: None) -> None: ...

    handle = await temporal.start_saga(define_sequence(write_row))
    await started.wait()
    workflow_handle = temporal.client.get_workflow_handle(handle.id)
    run_id = (await workflow_handle.describe()).run_id
    await workflow_handle.terminate()
    recovery = asyncio.create_task(handle.recover())

    async def get_recovery_timers():
        try:
            history = await temporal.fetch_history(get_recovery_id(handle.id, run_id))
        except RPCError:
            return None
        return [
            event.timer_started_event_attributes.start_to_fire_timeout.seconds
            for event in history.events
            if event.HasField("timer_started_event_attributes")
        ]

    assert (await wait_until(get_recovery_timers))[0] > 2000
    recovery.cancel()
    await temporal.client.get_workflow_handle(get_recovery_id(handle.id, run_id)).terminate()
