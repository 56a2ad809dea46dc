"""Tests of `sagas init` and of the installed package, outside this checkout."""

import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from sagas import Status
from tests.cli.terminal import Terminal

ROOT = Path(__file__).parents[2]


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


async def test_generated_project_passes_its_tests_and_readme_commands_run(client, queue, tmp_path):
    project = tmp_path / "My Shop"
    assert (await Terminal(tmp_path)("init", "My Shop")).exit_code == 0
    assert 'name = "my-shop"' in (project / "pyproject.toml").read_text()
    assert "3 passed" in run_checked(
        sys.executable, "-m", "pytest", "-p", "no:asyncio", cwd=project
    )

    address = client.service_client.config.target_host
    async with Terminal(project, TEMPORAL_ADDRESS=address, SAGAS_TASK_QUEUE=queue) as terminal:
        assert (await terminal("check", "orders")).exit_code == 0
        await terminal.start_worker("orders")
        readme = (project / "README.md").read_text().replace("--id order", f"--id {queue}")
        run_commands = [
            shlex.split(line)[1:] for line in readme.splitlines() if "sagas run" in line
        ]
        assert [(await terminal(*args)).exit_code for args in run_commands] == [0, 3]


async def test_init_does_not_overwrite_existing_files(tmp_path):
    terminal = Terminal(tmp_path)
    (tmp_path / "README.md").write_text("existing content")
    assert (await terminal("init", ".", "--json")).json["kept"] == ["README.md"]
    (tmp_path / "orders.py").write_text("existing content")
    (await terminal("init", ".")).assert_error(2, "already has", "orders.py")
    (await terminal("init", "README.md")).assert_error(2, "README.md cannot be written")
    for filename in ("README.md", "orders.py"):
        assert (tmp_path / filename).read_text() == "existing content"


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_installed_package_runs_user_saga_and_contains_only_library(idle_shop, source):
    """A .pth file exposes the installed dependencies, so pip fetches only the build backend."""
    venv_directory = idle_shop.directory / "venv"
    venv.create(venv_directory, symlinks=True)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, executable = venv_directory / "bin/python", venv_directory / "bin/sagas"
    pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]

    if source == "wheel":
        run_checked(*pip, "wheel", "--no-deps", "--wheel-dir", venv_directory, ROOT)
        (location,) = venv_directory.glob("*.whl")
    else:
        git = ["git", "--git-dir", idle_shop.directory / "repo.git", "--work-tree", ROOT]
        run_checked("git", "init", "--bare", git[2])
        run_checked(*git, "add", "--all", cwd=ROOT)
        author_options = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        run_checked(
            *git, *author_options, "commit", "--no-gpg-sign", "--no-verify", "--message", "Copy"
        )
        location = f"git+{git[2].as_uri()}"
    run_checked(*pip, "install", "--no-deps", "--ignore-installed", location)

    installed_names = {
        path.name for path in site_packages.iterdir() if "temporal_sagas" not in path.name
    }
    assert installed_names == {"sagas", "dependencies.pth"}
    import_path = run_checked(
        python, "-c", "import sagas; print(sagas.__file__)", cwd=idle_shop.directory
    )
    assert import_path.startswith(str(site_packages))
    run_checked(executable, "init", idle_shop.directory / "new")
    assert (idle_shop.directory / "new/.gitignore").exists()
    run_checked(*pip, "install", "--no-deps", idle_shop.directory / "new")
    assert (site_packages / "orders.py").exists()
    await idle_shop.start_process("worker", "shop", program=executable).wait_for_output(
        "worker is ready"
    )
    assert (await idle_shop.start_order(Status.COMPLETED)).effects == ["reserve", "charge", "ship"]
