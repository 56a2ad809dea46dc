"""Events and updates with the test kit, the static checks, a codec, telemetry and the UI."""

import logging
from dataclasses import replace

import pytest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import UnsandboxedWorkflowRunner

import sagas
from sagas import Rejected, StepError, UsageError
from sagas.analysis.check import check_modules
from sagas.analysis.flow_builder import build_saga_flow
from sagas.analysis.outline import build_outline
from sagas.analysis.saga_diagram import render_saga_diagram
from sagas.runtimes.temporal.ui.details import render_details
from sagas.testing import Harness, TemporalHarness, explore
from tests.messages import shop
from tests.messages.shop import add_item, fill_cart, proceed, progress
from tests.support.backends import TemporalBackend
from tests.temporal.test_codec import SECRET, XorCodec


async def test_harness_does_not_skip_time_past_an_event_or_a_reply():
    async with Harness() as harness:
        delayed = await harness.start(fill_cart.options(start_delay=60))
        assert await delayed.execute_update(add_item, "toaster") == "toaster"
        handle = await harness.start(fill_cart)
        assert await handle.wait_for_event(progress) == "open"
        assert await handle.execute_update(add_item, "kettle") == "kettle"
        assert '**Event** `progress`: `"kettle"`' in render_details(await handle.report())
        await handle.send(proceed, wait_for_start=1)
        await handle.result()
        with pytest.raises(UsageError, match=r"pivot\(\) is inside a savepoint"):
            await (await harness.start(shop.misuse_handler)).execute_update(add_item, "kettle")


async def test_temporal_harness_skips_time_up_to_an_event_or_a_reply():
    converter = replace(pydantic_data_converter, payload_codec=XorCodec())
    async with TemporalHarness(data_converter=converter) as harness:
        await harness.start(fill_cart)
        # An older server cannot skip time.
        delay = 600 if harness._clock.can_skip_time else 0.1
        handle = await harness.start(
            shop.open_cart_slowly.options(start_delay=delay), delay, SECRET
        )
        assert await handle.wait_for_event(progress) == SECRET
        assert await handle.execute_update(add_item, "kettle") == "kettle"
        await handle.send(proceed)
        await handle.result()
        history = await harness.client.get_workflow_handle(handle.id).fetch_history()
    assert not any(SECRET.encode() in event.SerializeToString() for event in history.events)


async def test_explore_injects_faults_into_a_handler():
    errors = []

    async def run_scenario(harness):
        handle = await harness.start(fill_cart)
        await handle.wait_for_event(progress)
        try:
            await handle.execute_update(add_item, "kettle")
        except StepError as error:
            errors.append(error)
        await handle.send(proceed)
        return handle

    await explore(run_scenario)
    assert errors


def test_check_and_graph_include_handlers_and_events():
    (finding,) = check_modules([shop]).findings
    assert "savepoint" in finding.problem
    chart = render_saga_diagram(build_outline("fill_cart", build_saga_flow(fill_cart)))
    for label in ("publish progress", "wait for update add_item", "reserve_item", "release_item"):
        assert label in chart


async def test_values_stay_out_of_the_history_and_the_logs(address, queue, caplog):
    caplog.set_level(logging.INFO, "sagas")
    async with TemporalBackend(await sagas.connect(address, codec=XorCodec()), queue) as backend:
        handle = await backend.start_saga(fill_cart)
        assert await handle.execute_update(add_item, SECRET) == SECRET
        assert await handle.wait_for_event(progress) == SECRET
        for prefix in ("invalid", "sold"):
            with pytest.raises(Rejected, match=f"{prefix} {SECRET}"):
                await handle.execute_update(add_item, f"{prefix} {SECRET}")
        for event in (await backend.fetch_history(handle.id)).events:
            assert SECRET.encode() not in event.SerializeToString()
        description = await backend.client.get_workflow_handle(handle.id).describe()
        assert SECRET not in str(await description.memo())
    assert "saga published event progress" in caplog.messages
    assert "saga handled update add_item, which raised Rejected" in caplog.messages
    assert SECRET not in caplog.text


async def test_update_waits_for_a_transaction_block(temporal, queue):
    temporal.replay_on_exit = False
    runner = UnsandboxedWorkflowRunner()
    await temporal.start_worker(shop.reserve_item, workflows=[shop.Cart], workflow_runner=runner)
    await temporal.client.start_workflow(shop.Cart.run, id=queue, task_queue=queue)
    handle = sagas.attach(temporal.client, queue)
    assert await handle.execute_update(add_item, "kettle", timeout=60) == "kettle"
    await handle.send(proceed)
    await handle.result(timeout=60)
    assert await handle.wait_for_event(progress) == "kettle"


async def test_update_does_not_shorten_the_start_delay(temporal):
    handle = await temporal.start_saga(fill_cart.options(start_delay=3600))
    with pytest.raises(TimeoutError):
        await handle.execute_update(add_item, "kettle", timeout=1)
    assert (await handle.report()).status == "PENDING"
    temporal.replay_on_exit = False
