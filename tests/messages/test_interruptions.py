"""Events, updates and context across a worker kill, a `resume` and a recovery."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import ExternalStorage

import sagas
from sagas import Conflict, Failed, Refused, RolledBack, SyncClient
from tests.cli.terminal import Terminal
from tests.messages import cart_worker
from tests.messages.cart_worker import add_item, fill_cart, proceed, progress, tenant
from tests.support.backends import TemporalBackend, wait_until
from tests.support.converters import DirectoryDriver


async def test_update_is_applied_once_across_sigkill_and_resume(temporal, address, queue, tmp_path):
    (effects := tmp_path / "effects").mkdir()

    def read_effects():
        return sorted(path.read_text() for path in effects.iterdir())

    def continue_saga():
        with pytest.raises(Failed):
            handle.wait_for_event(progress)
        with tenant.set("operator"):
            handle.resume(reason="terminated by mistake")
            assert handle.execute_update(add_item, "kettle", id="first") == "1 in the cart"
            with pytest.raises(Conflict):
                handle.execute_update(add_item, "toaster", id="first")
            assert handle.execute_update(add_item, "toaster") == "2 in the cart"
        assert handle.wait_for_event(progress) == "toaster"
        handle.send(proceed)
        assert handle.result() == ["kettle", "toaster"]
        assert read_effects() == ["acme kettle", "acme toaster"]
        with pytest.raises(Refused):
            handle.execute_update(add_item, "late")

    command = [sys.executable, "-m", cart_worker.__name__, address, queue]
    with SyncClient(address) as client:
        process = subprocess.Popen(command, env=os.environ | {"SHOULD_HANG": "1"})
        try:
            with tenant.set("acme"):
                handle = client.start(fill_cart.options(task_queue=queue), queue, str(effects))
            assert handle.wait_for_event(progress) == "open"
            reply = asyncio.create_task(
                asyncio.to_thread(handle.execute_update, add_item, "kettle", "first")
            )
            await wait_until(lambda: read_effects() == ["acme kettle"])
        finally:
            process.kill()
            process.wait()
        await temporal.start_worker(fill_cart)
        assert await reply == "1 in the cart"
        await temporal.client.get_workflow_handle(queue).terminate()
        await asyncio.to_thread(continue_saga)
        output = await Terminal(tmp_path, TEMPORAL_ADDRESS=address)("show", queue)
        assert 'progress = "toaster"' in output.stdout
        await asyncio.to_thread(handle.compensate, reason="refund")
    assert read_effects() == []


async def test_events_and_recovery_work_with_every_payload_in_external_storage(
    address, queue, tmp_path
):
    (effects := tmp_path / "effects").mkdir()
    storage = ExternalStorage([DirectoryDriver(tmp_path)], payload_size_threshold=0)
    converter = replace(pydantic_data_converter, external_storage=storage)
    client = await sagas.connect(address, data_converter=converter)
    async with TemporalBackend(client, queue) as backend:
        with tenant.set("acme"):
            handle = await backend.start_saga(fill_cart, str(effects))
        await handle.execute_update(add_item, "kettle")
        assert await handle.wait_for_event(progress) == "kettle"
        assert [path.read_text() for path in effects.iterdir()] == ["acme kettle"]
        await client.get_workflow_handle(handle.id).terminate()
        await handle.recover()
        with pytest.raises(RolledBack):
            await handle.wait_for_event(progress)
    assert not list(effects.iterdir())
