import os
import shutil
import subprocess

import pytest
import yaml

from tests.telemetry.worker_process import REPOSITORY_ROOT


@pytest.fixture(scope="session")
def compose_config():
    """The output of `docker compose config`, which does not require a Docker daemon."""
    compose_command = (
        ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    )
    environment = {name: value for name, value in os.environ.items() if "_DB_PASSWORD" not in name}
    command = [*compose_command, "--file", "docker-compose.yml", "config"]
    return yaml.safe_load(subprocess.check_output(command, cwd=REPOSITORY_ROOT, env=environment))
