"""Sagas under Temporal's worker versioning, pausing and patch activation."""

from contextlib import suppress

import pytest
from temporalio import workflow
from temporalio.api.workflowservice.v1 import (
    PauseWorkflowExecutionRequest,
    SetWorkerDeploymentCurrentVersionRequest,
)
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.service import RPCError
from temporalio.worker import Worker, WorkerDeploymentConfig

import sagas
from sagas import Refused, RolledBack, Status
from sagas.client.dev_server import start_dev_server
from sagas.runtimes.temporal.history.versions import get_pinned_version
from sagas.worker.eager_start import can_start_eagerly
from sagas.worker.replay import SagaReplayer
from tests.analysis.command import run_sagas_command
from tests.analysis.deployments import Deployment
from tests.support.backends import wait_for_error, wait_for_report, wait_until

FIRST_TASK_TIMEOUT = "sagas.runtimes.temporal.history.versions.FIRST_TASK_TIMEOUT"
FAILING_COMPENSATION = (
    "step_a = ledger.define_step("
    "'A', compensation=OSError(), compensation_options={'retry': ONE_ATTEMPT})"
)
APPLICATION_WORKFLOW = """
from temporalio import workflow
from temporalio.common import VersioningBehavior

@workflow.defn({options})
class Application:
    @workflow.run
    async def run(self) -> None: ...
"""
DYNAMIC_WORKFLOW = """
from collections.abc import Sequence
from temporalio import workflow
from temporalio.common import RawValue

@workflow.defn(dynamic=True)
class Dynamic:
    @workflow.run
    async def run(self, args: Sequence[RawValue]) -> None:
        await workflow.wait_condition(lambda: False)
"""


def build_config(name, build_id):
    """Return a configuration without a default versioning behavior."""
    return WorkerDeploymentConfig(WorkerDeploymentVersion(name, build_id), True)


async def set_current_version(client, name, build_id):
    request = SetWorkerDeploymentCurrentVersionRequest(
        namespace=client.namespace, deployment_name=name, build_id=build_id
    )

    async def try_set_version():
        with suppress(RPCError):  # The call fails until a worker of this version has polled.
            return await client.workflow_service.set_worker_deployment_current_version(request)

    await wait_until(try_set_version)


async def fetch_build_id(client, workflow_id):
    return get_pinned_version(await client.get_workflow_handle(workflow_id).describe()).build_id


async def was_started_eagerly(client, workflow_id):
    event = await anext(client.get_workflow_handle(workflow_id).fetch_history_events())
    return event.workflow_execution_started_event_attributes.eager_execution_accepted


async def test_start_recovery_and_replay_respect_versions(
    deployment, client, address, queue, monkeypatch
):
    monkeypatch.setattr(FIRST_TASK_TIMEOUT, 120)
    old_module = deployment.write_version("await step_a()")
    new_module = deployment.write_version("await step_b()")
    remote = Deployment(await sagas.connect(address), queue, None)
    async with (
        remote.run_worker(old_module, deployment_config=build_config(queue, "1")),
        deployment.run_worker(new_module, deployment_config=build_config(queue, "2")),
    ):
        await set_current_version(client, queue, "1")
        handle = await deployment.start_waiting_saga(old_module)
        assert (await fetch_build_id(client, handle.id), new_module.ledger.log) == ("1", [])

        replayer = SagaReplayer([new_module], pydantic_data_converter)
        summary = await replayer.replay_open_sagas(client, [queue])
        assert (summary.is_ok, summary.pinned) == (True, {(deployment.name, queue, "1"): 1})
        command = await run_sagas_command(
            "replay", new_module.__file__, "--address", address, "--task-queue", queue
        )
        assert (command.exit_code, command.stdout.startswith("Pinned: 1 of")) == (0, True)
        summary = await replayer.replay_open_sagas(client, [queue], ["1"])
        assert [result.outcome for result in summary.replayed] == ["blocked"]

        async def starts_on_new_version():
            new_handle = await deployment.start_waiting_saga(new_module)
            return await fetch_build_id(client, new_handle.id) == "2"

        await set_current_version(client, queue, "2")
        await wait_until(starts_on_new_version)
        await client.get_workflow_handle(handle.id).terminate()
        assert (await handle.recover()).status is Status.COMPENSATED
        recovery_id = (await handle.fetch_snapshot()).latest.workflow_id
        assert await fetch_build_id(client, recovery_id) == "1"
        assert old_module.ledger.log[-1] == "compensate A"


async def test_recovery_runs_on_current_version_if_its_own_has_stopped(
    deployment, client, queue, monkeypatch
):
    monkeypatch.setattr(FIRST_TASK_TIMEOUT, 0.3)
    old_module, new_module = (deployment.write_version("await step_a()") for _ in range(2))
    async with deployment.run_worker(old_module, deployment_config=build_config(queue, "1")):
        await set_current_version(client, queue, "1")
        handle = await deployment.start_waiting_saga(old_module)
    await client.get_workflow_handle(handle.id).terminate()
    async with deployment.run_worker(new_module, deployment_config=build_config(queue, "2")):
        await set_current_version(client, queue, "2")
        assert (await handle.recover()).status is Status.COMPENSATED
    assert new_module.ledger.log == [">compensate A", "compensate A"]


async def test_resumed_saga_runs_on_current_version_if_its_own_has_stopped(
    deployment, client, queue, monkeypatch
):
    monkeypatch.setattr(FIRST_TASK_TIMEOUT, 0.3)
    old_module, new_module = (deployment.write_version("await step_a()") for _ in range(2))
    async with deployment.run_worker(old_module, deployment_config=build_config(queue, "1")):
        await set_current_version(client, queue, "1")
        handle = await deployment.start_waiting_saga(old_module)
    await client.get_workflow_handle(handle.id).terminate()
    async with deployment.run_worker(new_module, deployment_config=build_config(queue, "2")):
        await set_current_version(client, queue, "2")
        await handle.resume()
        await handle.cancel()
        await wait_for_error(RolledBack, handle)
    assert new_module.ledger.log == [">compensate A", "compensate A"]


async def test_unversioned_worker_starts_eagerly_until_its_task_queue_has_a_version(
    deployment, client, address, queue, monkeypatch, write_module
):
    monkeypatch.setattr("sagas.worker.eager_start.ROUTING_POLL_INTERVAL", 0.1)
    module = deployment.write_version("await step_a()")
    async with deployment.run_worker(module, max_cached_workflows=100):
        assert await was_started_eagerly(client, (await deployment.start_waiting_saga(module)).id)
        # It has no plugin, like a worker in another process, so it is not a local worker.
        application = write_module(
            APPLICATION_WORKFLOW.format(options="versioning_behavior=VersioningBehavior.PINNED")
        )
        async with Worker(
            await sagas.connect(address),
            task_queue=queue,
            workflows=[application.Application],
            deployment_config=build_config(queue, "1"),
        ):
            await set_current_version(client, queue, "1")
        await wait_until(lambda: not can_start_eagerly(client, queue))
        await module.place_order.start(client, queue, 1)
        assert not await was_started_eagerly(client, queue)


async def test_only_application_workflows_must_declare_a_versioning_behavior(
    client, queue, write_module
):
    def create_worker(options):
        return Worker(
            client,
            task_queue=queue,
            workflows=[write_module(APPLICATION_WORKFLOW.format(options=options)).Application],
            plugins=[sagas.Plugin()],
            deployment_config=build_config(queue, "1"),
        )

    with pytest.raises(ValueError, match="Workflow Application must specify"):
        create_worker("")
    behavior = VersioningBehavior.AUTO_UPGRADE
    async with create_worker(f"versioning_behavior=VersioningBehavior.{behavior.name}"):
        await set_current_version(client, queue, "1")
        await client.execute_workflow("Application", id=queue, task_queue=queue)
    assert get_pinned_version(await client.get_workflow_handle(queue).describe()) is None


async def test_patch_activation_callback_decides_only_application_patches(
    deployment, client, queue
):
    patch_ids = []

    def deactivate_patch(patch):
        patch_ids.append(patch.patch_id)
        return False

    module = deployment.write_version(
        "await (step_b() if patched('sagas-rollout') else step_a())",
        definitions=FAILING_COMPENSATION,
    )

    async def find_stuck():
        return [entry.id async for entry in sagas.find(client, Status.STUCK, deployment.name)]

    async with deployment.run_worker(module, patch_activation_callback=deactivate_patch):
        handle = await client.start_workflow(deployment.name, 1, id=queue, task_queue=queue)
        await handle.signal("approval", False)
        assert await wait_until(find_stuck) == [queue]
    assert set(patch_ids) == {"sagas-rollout"}


async def test_paused_saga_keeps_its_status_and_is_replayed(queue, write_module):
    settings = {"frontend.WorkflowPauseEnabled": "true"}
    async with await start_dev_server(settings=settings) as server:
        client = await sagas.connect(server.client.service_client.config.target_host)
        deployment = Deployment(client, queue, write_module)
        module = deployment.write_version("await step_a()", definitions=FAILING_COMPENSATION)
        async with deployment.run_worker(module):
            running, stuck = [await deployment.start_waiting_saga(module) for _ in range(2)]
            await stuck.send(module.approval, False)
            await wait_for_report(stuck, "STUCK")
        for handle in (running, stuck):
            request = PauseWorkflowExecutionRequest(
                namespace=client.namespace, workflow_id=handle.id, request_id=handle.id
            )
            await client.workflow_service.pause_workflow_execution(request)
            await deployment.wait_until_listed(handle.id, "ExecutionStatus = 'Paused'")

        async def find_statuses(**filters):
            return {entry.id: entry.status async for entry in sagas.find(client, **filters)}

        assert await find_statuses() == {running.id: "RUNNING", stuck.id: "STUCK"}
        assert await find_statuses(needs_person=True) == {stuck.id: "STUCK"}
        assert await find_statuses(status="RUNNING") == {running.id: "RUNNING"}
        assert await find_statuses(status="INTERRUPTED") == {}
        assert (await running.report()).status is Status.RUNNING
        with pytest.raises(Refused, match="is RUNNING"):
            await running.recover()
        assert [result.outcome for result in await deployment.replay_task_queue(module)] == [
            "ok"
        ] * 2


async def test_replay_covers_dynamic_workflows(deployment, client, queue, write_module):
    module = write_module(DYNAMIC_WORKFLOW)
    await client.start_workflow("any type", id=queue, task_queue=queue)
    await deployment.wait_until_listed(queue)
    assert [result.outcome for result in await deployment.replay_task_queue(module)] == ["ok"]
    module = deployment.write_version("pass", definitions=DYNAMIC_WORKFLOW)
    summary = await SagaReplayer([module], pydantic_data_converter).replay_open_sagas(client)
    assert [(result.id, result.outcome) for result in summary.replayed] == [(queue, "ok")]


async def test_rollback_needs_no_event_group_and_its_summaries_are_limited_in_bytes(
    ledger, client, queue, monkeypatch
):
    monkeypatch.delattr(workflow, "create_event_group")
    step_a = ledger.define_step("注" * 50)

    @sagas.saga(task_queue=queue)
    async def fail_after_step() -> None:
        await step_a()
        raise ValueError

    fail_after_step.__doc__ = "🛒" * 150
    async with sagas.Worker(client, fail_after_step):
        await wait_for_error(RolledBack, await fail_after_step.start(client, queue))
    events = (await client.get_workflow_handle(queue).fetch_history()).events
    sizes = [size for event in events if (size := event.user_metadata.summary.ByteSize())]
    assert (len(sizes), max(sizes) <= 200, ledger.log[-1]) == (2, True, f"compensate {step_a.name}")
