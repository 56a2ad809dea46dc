import re
import subprocess
from pathlib import Path

import pytest

from tests.telemetry.worker_process import REPOSITORY_ROOT

ONE_SHOT_SERVICES = {"temporal-schema", "temporal-namespace"}


def test_every_image_is_pinned_to_a_version(compose_config):
    images = [
        service["image"] for service in compose_config["services"].values() if "image" in service
    ]
    images += re.findall(r"^FROM (\S+)", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.MULTILINE)

    assert [image for image in images if not re.search(r":v?\d+\.\d+", image)] == []


def test_every_published_port_binds_to_loopback(compose_config):
    ports = [
        port for service in compose_config["services"].values() for port in service.get("ports", ())
    ]
    # A port is a mapping or a string, depending on the Compose version.
    hosts = {port["host_ip"] if isinstance(port, dict) else port.split(":")[0] for port in ports}

    assert hosts == {"127.0.0.1"}


def test_temporal_has_an_explicit_history_shard_count(compose_config):
    assert compose_config["services"]["temporal"]["environment"]["NUM_HISTORY_SHARDS"] == "512"


def test_every_long_running_service_has_a_health_check(compose_config):
    services = compose_config["services"]

    assert {
        name for name, service in services.items() if "healthcheck" not in service
    } == ONE_SHOT_SERVICES


def test_every_mount_is_a_named_volume_or_an_existing_path(compose_config):
    mounts = [
        mount
        for service in compose_config["services"].values()
        for mount in service.get("volumes", ())
    ]
    sources = {
        mount["source"] if isinstance(mount, dict) else mount.split(":")[0] for mount in mounts
    }

    assert {source for source in sources if not Path(source).is_absolute()} == set(
        compose_config["volumes"]
    )
    assert all(Path(source).exists() for source in sources - set(compose_config["volumes"]))


def test_worker_service_is_scalable_and_runs_as_non_root(compose_config):
    assert not {"ports", "container_name", "user"} & set(compose_config["services"]["worker"])
    assert re.search(r"^USER [1-9]", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    "command",
    ["check config deploy/prometheus/prometheus.yml", "test rules tests/deploy/alerts_test.yml"],
)
def test_promtool_accepts_configuration_and_alert_rule_tests_pass(command):
    process = subprocess.run(
        ["promtool", *command.split()], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )

    assert process.returncode == 0, process.stdout + process.stderr
