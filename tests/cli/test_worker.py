import json
import os
import signal
import uuid

import httpx
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.service import RPCError

from sagas import Status
from tests.cli.terminal import find_free_port_range, wait_for_processes_to_exit
from tests.support.backends import wait_until


def list_worker_pids(process):
    return [pid for pid, command in process.list_descendants().items() if "spawn_main" in command]


async def test_sigterm_drains_running_step_and_exits_zero(idle_shop):
    worker = await idle_shop.start_worker("shop", SAGAS_LOG_FORMAT="json")
    completed_order = await idle_shop.start_order(Status.COMPLETED)
    order = await idle_shop.start_order(reserve="hang")
    await order.wait_until_started("reserve")
    worker.terminate()
    await worker.wait_for_output("draining")
    worker.terminate()
    order.set_faults(reserve="")
    assert await worker.wait_for_exit() == 0
    assert order.effects == ["reserve"]
    await order.wait_for_report(lambda report: report.steps[0].state == "DONE")
    records = [json.loads(line) for line in worker.output.splitlines()]
    logged_steps = [(record.get("saga_id"), record.get("step")) for record in records]
    assert (completed_order.id, "ship_order") in logged_steps


async def test_worker_reconnects_after_server_restart(isolated_shop):
    worker = await isolated_shop.start_worker("shop")
    await isolated_shop.restart_server()
    order = await isolated_shop.start_order(Status.COMPLETED)
    assert order.effects == ["reserve", "charge", "ship"] and worker.poll() is None


async def test_each_process_has_own_port_and_killed_process_is_restarted(idle_shop):
    port = find_free_port_range(2)
    supervisor = idle_shop.start_process("worker", "shop", "--processes", "2", "--http", str(port))
    await supervisor.wait_for_output("worker is ready", count=2)
    killed_pid, _ = list_worker_pids(supervisor)
    os.kill(killed_pid, signal.SIGKILL)
    await supervisor.wait_for_output("worker is ready", count=3)
    assert f"worker process {killed_pid} was killed by signal 9" in supervisor.output
    async with httpx.AsyncClient(trust_env=False) as http_client:
        for worker_port in (port, port + 1):
            response = await http_client.get(f"http://127.0.0.1:{worker_port}/healthz")
            assert response.status_code == 200
    await idle_shop.start_order(Status.COMPLETED)

    descendants = supervisor.list_descendants()
    os.killpg(supervisor.pid, signal.SIGINT)
    assert await supervisor.wait_for_exit() == 0
    assert (
        supervisor.output.count("worker has stopped") == 2 and "Traceback" not in supervisor.output
    )
    await wait_for_processes_to_exit(descendants)


async def test_startup_failure_of_several_processes_prints_one_error(idle_shop):
    supervisor = idle_shop.start_process(
        "worker", "shop", "--processes", "2", "--namespace", "nowhere"
    )
    assert await supervisor.wait_for_exit() == 1
    assert supervisor.output.count("\n") == 1 and "no namespace 'nowhere'" in supervisor.output


async def test_resource_startup_failure_prints_one_error(idle_shop):
    (idle_shop.directory / "pooled.py").write_text(
        "import sagas\n"
        "@sagas.resource\n"
        "async def connection_pool():\n"
        "    raise ConnectionError('the database is down')\n"
        "    yield\n"
        "@sagas.step\n"
        "async def use_pool() -> None:\n"
        "    connection_pool.get()\n"
    )
    (await idle_shop("worker", "pooled")).assert_error(1, "the database is down", "pooled.py:4")


async def test_versioned_worker_pins_new_sagas(idle_shop):
    deployment_name = f"shop-{uuid.uuid4()}"
    await idle_shop.start_worker(
        "shop",
        "--task-queue",
        idle_shop.task_queue,
        "--deployment",
        deployment_name,
        "--build-id",
        "7",
    )
    request = SetWorkerDeploymentCurrentVersionRequest(
        namespace="default", deployment_name=deployment_name, build_id="7"
    )

    async def set_current_version():
        try:
            return await idle_shop.client.workflow_service.set_worker_deployment_current_version(
                request
            )
        except RPCError:
            return None

    await wait_until(set_current_version)
    order = await idle_shop.start_order(Status.COMPLETED)
    description = await idle_shop.client.get_workflow_handle(order.id).describe()
    versioning = description.raw_info.versioning_info
    assert versioning.deployment_version.build_id == "7" and "PINNED" in str(versioning)
