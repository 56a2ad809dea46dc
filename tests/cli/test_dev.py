import os
import signal

import httpx
import pytest

from tests.cli.terminal import Terminal, find_free_port_range, wait_for_processes_to_exit

APP_TEMPLATE = """
from sagas import Retry, saga, step

@step(read_only=True, retry=Retry(attempts=1))
async def connect_host(host: str) -> None:
    raise ConnectionError(f"no route to {{host}}")

@saga
async def ping_host(host: str) -> None:
    await connect_host(host)

@saga
async def get_version() -> int:
    return {}
"""


@pytest.fixture
async def project(tmp_path):
    port = find_free_port_range(4)
    (tmp_path / "app.py").write_text(APP_TEMPLATE.format(1))
    async with Terminal(tmp_path, TEMPORAL_ADDRESS=f"localhost:{port}") as terminal:
        terminal.port = port
        yield terminal


def build_port_options(first_port):
    return f"--port={first_port}", f"--ui-port={first_port + 1}"


async def start_dev(project, **variables):
    process = project.start_process("dev", "app", *build_port_options(project.port), **variables)
    await process.wait_for_output("Ready.")
    return process


async def test_dev_reloads_on_edit_survives_syntax_error_and_keeps_state_after_sigkill(project):
    source_path = project.directory / "app.py"

    async def get_version(saga_id):
        return (await project("run", "app:get_version", "--id", saga_id, "--json")).json["result"]

    dev_process = await start_dev(project, TEMPORAL_API_KEY="for another server")
    assert await get_version("first") == 1
    assert (await project("run", "app:ping_host", "--input", '"db-1"')).exit_code == 3
    await dev_process.wait_for_output("ConnectionError: no route to db-1")
    async with httpx.AsyncClient(trust_env=False) as http_client:
        assert (await http_client.get(f"http://127.0.0.1:{project.port + 1}/")).status_code == 200

    source_path.write_text(APP_TEMPLATE.format("("))
    await dev_process.wait_for_output("The previous worker is still running")
    assert "app.py:14" in dev_process.output
    source_path.write_text(APP_TEMPLATE.format(2))
    await dev_process.wait_for_output("Reloaded.")
    assert await get_version("second") == 2

    second_process = project.start_process("dev", "app", *build_port_options(project.port + 2))
    assert (
        await second_process.wait_for_exit() == 2 and "another `sagas dev`" in second_process.output
    )

    descendants = dev_process.list_descendants()
    assert any("start-dev" in command for command in descendants.values())
    dev_process.kill()
    await wait_for_processes_to_exit(descendants)

    dev_process = await start_dev(project)
    assert await get_version("first") == 1
    descendants = dev_process.list_descendants()
    os.killpg(dev_process.pid, signal.SIGINT)
    assert await dev_process.wait_for_exit() == 0 and "Traceback" not in dev_process.output
    await wait_for_processes_to_exit(descendants)


async def test_dev_exits_when_server_is_killed(project):
    dev_process = await start_dev(project)
    descendants = dev_process.list_descendants()
    (server_pid,) = [pid for pid, command in descendants.items() if "start-dev" in command]
    os.kill(server_pid, signal.SIGKILL)
    assert await dev_process.wait_for_exit() == 1 and "the server" in dev_process.output
    await wait_for_processes_to_exit(descendants)
