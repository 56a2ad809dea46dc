"""The heartbeat details of an external step, whose first attempt is an activity of its own."""

import asyncio

import pytest
from temporalio import activity, client, worker

import sagas
from sagas import Retry, step
from tests.support.backends import TemporalBackend
from tests.support.ledger import define_sequence
from tests.temporal.test_codec import SECRET, XorCodec

RETRY = Retry(attempts=100, base=0.01)


@pytest.mark.parametrize("codec", [None, XorCodec()])
async def test_details_reach_every_later_attempt(address, queue, codec):
    received = []

    @activity.defn
    def read_rows() -> str:
        received.append(list(activity.info().heartbeat_details))
        if len(received) == 1:
            activity.heartbeat(SECRET, 500)
        if len(received) < 3:
            raise OSError("down")
        return "done"

    saga = define_sequence(step(read_rows, read_only=True, retry=RETRY))
    async with TemporalBackend(await sagas.connect(address, codec=codec), queue) as backend:
        handle = await backend.start_saga(saga)
        assert await handle.result() == ["done"]
    assert received == [[], [SECRET, 500], [SECRET, 500]]
    history = await (await sagas.connect(address)).get_workflow_handle(handle.id).fetch_history()
    is_readable = any(b"sagas_heartbeat" in event.SerializeToString() for event in history.events)
    assert is_readable == (codec is None)
    received.clear()
    await saga.run_in_process()
    assert received == [[], [SECRET, 500], [SECRET, 500]]


async def test_details_survive_a_timeout(temporal):
    started_count = 0

    @activity.defn
    async def read_rows() -> str:
        nonlocal started_count
        if (started_count := started_count + 1) == 1:
            activity.heartbeat(500)
            await asyncio.Event().wait()
        return str(list(activity.info().heartbeat_details))

    saga = define_sequence(step(read_rows, read_only=True, retry=RETRY, heartbeat_timeout=1))
    handle = await temporal.start_saga(saga)
    result = await handle.result()
    # On an overloaded machine, the timeout may precede the heartbeat.
    events = (await temporal.fetch_history(handle.id)).events
    failures = [event.activity_task_timed_out_event_attributes.failure for event in events]
    is_recorded = any(f.timeout_failure_info.last_heartbeat_details.payloads for f in failures)
    assert result == ["[500]" if is_recorded else "[]"]


async def test_interceptor_of_the_client_sees_the_exceptions_of_steps(address, queue):
    errors, attempts = [], []

    class ErrorTracker(client.Interceptor, worker.Interceptor):
        def intercept_activity(self, next):
            class Inbound(worker.ActivityInboundInterceptor):
                async def execute_activity(self, input):
                    try:
                        return await super().execute_activity(input)
                    except Exception as error:
                        errors.append((type(error), input.fn.__module__))
                        raise

            return Inbound(next)

    def fail_once(name):
        activity.heartbeat(1)
        if name not in attempts:
            attempts.append(name)
            raise KeyError(name)
        return name

    @step(read_only=True, retry=RETRY)
    async def read_managed() -> str:
        return fail_once("managed")

    @activity.defn
    async def read_external() -> str:
        return fail_once("external")

    tracked_client = await sagas.connect(address, interceptors=[ErrorTracker()])
    async with TemporalBackend(tracked_client, queue) as backend:
        saga = define_sequence(read_managed, step(read_external, read_only=True, retry=RETRY))
        assert await backend.run_saga(saga) == ["managed", "external"]
    assert errors == [(KeyError, __name__)] * 2
