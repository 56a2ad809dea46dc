"""Tests for the versioning techniques in docs/how-to/changing-sagas.md."""

import asyncio
import sys
import textwrap
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import WorkerDeploymentConfig

import sagas
from sagas import RolledBack
from tests.analysis.command import ROOT
from tests.docs.pages import read_code_blocks
from tests.support.backends import wait_for_error, wait_until

SHOP_TEMPLATE = """
from sagas import Signal, patched, saga, step

log = []
approval = Signal[bool]("approval")

{steps}

@saga(task_queue={queue!r})
async def place_order(item: int) -> None:
{body}
    if not await approval.wait():
        raise ValueError("not approved")
"""
RESERVE_STEP = """
@step
async def reserve(item: int) -> None:
    log.append("reserve")

@reserve.compensation
async def release(result: None, item: int) -> None:
    log.append("release")
"""
SCREEN_STEP = """
@step(read_only=True)
async def screen(item: int) -> None:
    log.append("screen")
"""
PATCHED_BODY = """
if patched("screen-first"):
    await screen(item)
await reserve(item)
"""
RENAMED_STEP = """
@step(name="reserve")
async def hold_stock(item: int) -> None:
    log.append("hold_stock")


@hold_stock.compensation(name="release")
async def free_stock(result: None, item: int) -> None:
    log.append("free_stock")
"""


@pytest.fixture
def write_shop(write_module, queue):
    def write_shop_module(steps, body):
        return write_module(
            SHOP_TEMPLATE.format(steps=steps, body=textwrap.indent(body, "    "), queue=queue)
        )

    return write_shop_module


async def test_patched_keeps_open_sagas_on_original_code_path(deployment, write_shop):
    handle = await deployment.create_waiting_saga(write_shop(RESERVE_STEP, "await reserve(item)"))
    new_module = write_shop(RESERVE_STEP + SCREEN_STEP, PATCHED_BODY)
    async with deployment.run_worker(new_module):
        new_handle = await deployment.start_waiting_saga(new_module)
        assert [result.outcome for result in await deployment.replay_task_queue(new_module)] == [
            "ok",
            "ok",
        ]
        for saga_handle in (handle, new_handle):
            await saga_handle.send(new_module.approval, True)
            await saga_handle.result()
    assert [step.name for step in (await handle.report()).steps] == ["reserve"]
    assert new_module.log == ["screen", "reserve"]


async def test_renamed_function_with_same_step_name_compensates_open_sagas(deployment, write_shop):
    handle = await deployment.create_waiting_saga(write_shop(RESERVE_STEP, "await reserve(item)"))
    new_module = write_shop(RENAMED_STEP, "await hold_stock(item)")
    assert [result.outcome for result in await deployment.replay_task_queue(new_module)] == ["ok"]
    async with deployment.run_worker(new_module):
        await handle.send(new_module.approval, False)
        await wait_for_error(RolledBack, handle)
    assert new_module.log == ["free_stock"]


@asynccontextmanager
async def run_worker_in_process(client, address, shop, name, build_id):
    versioned = WorkerDeploymentConfig(
        version=WorkerDeploymentVersion(name, build_id),
        use_worker_versioning=True,
        default_versioning_behavior=VersioningBehavior.PINNED,
    )
    worker = sagas.Worker(client, shop, deployment_config=versioned)
    async with worker:
        yield


@asynccontextmanager
async def run_worker_subprocess(client, address, shop, name, build_id):
    options = ["--address", address, "--deployment", name, "--build-id", build_id]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sagas.cli", "worker", shop.__file__, *options, cwd=ROOT
    )
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


@pytest.mark.parametrize("run_worker", [run_worker_in_process, run_worker_subprocess])
async def test_worker_versioning_pins_saga_to_its_initial_version(
    deployment, write_shop, client, address, queue, run_worker
):
    async def set_current_version(build_id):
        request = SetWorkerDeploymentCurrentVersionRequest(
            namespace=client.namespace, deployment_name=queue, build_id=build_id
        )
        with suppress(RPCError):  # The call fails until a worker of this version has polled.
            return await client.workflow_service.set_worker_deployment_current_version(request)

    async def start_on_version(module, first_step):
        """Start sagas until one runs `first_step`: a version change propagates with a delay."""

        async def try_start_saga():
            handle = await deployment.start_waiting_saga(module)
            return (await handle.report()).steps[0].name == first_step and handle

        return await wait_until(try_start_saga)

    old_module, new_module = (
        write_shop(RESERVE_STEP, "await reserve(item)"),
        write_shop(SCREEN_STEP, "await screen(item)"),
    )
    async with (
        run_worker(client, address, old_module, queue, "1"),
        run_worker(client, address, new_module, queue, "2"),
    ):
        await wait_until(lambda: set_current_version("1"))
        old_handle = await start_on_version(old_module, "reserve")
        await wait_until(lambda: set_current_version("2"))
        new_handle = await start_on_version(new_module, "screen")
        await old_handle.send(old_module.approval, False)
        await new_handle.send(new_module.approval, True)
        report = (await wait_for_error(RolledBack, old_handle)).report
        await new_handle.result()
    assert [(step.name, step.state) for step in report.steps] == [("reserve", "UNDONE")]


def test_documented_snippets_appear_in_this_module():
    test_source = "".join(Path(__file__).read_text().split())
    snippets = [
        block.content
        for block in read_code_blocks("docs/how-to/changing-sagas.md")
        if block.info == "python"
    ]
    assert (
        [snippet for snippet in snippets if "".join(snippet.split()) in test_source]
        == snippets
        != []
    )
