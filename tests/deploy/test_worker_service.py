"""Runs the Compose worker's command and environment, with addresses replaced by local ones."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import sagas
from benchmarks.postgres import start_postgres_server
from sagas.client.dev_server import find_free_port, find_temporal
from sagas.runtimes.temporal.history.search_attributes import has_search_attributes
from tests.support.backends import wait_until
from tests.telemetry.capture import format_span_tree
from tests.telemetry.collector import run_http_collector
from tests.telemetry.worker_process import (
    REPOSITORY_ROOT,
    fetch_path,
    run_worker_process,
    scrape_metrics,
)
from workers.orders import Order, place_order


@pytest.fixture
def image_directory(tmp_path):
    """A directory with the files that the Dockerfile's last stage copies from the repository."""
    last_stage = (REPOSITORY_ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    for source, target in re.findall(r"^COPY (\w+) (\w+)$", last_stage, re.MULTILINE):
        shutil.copytree(REPOSITORY_ROOT / source, tmp_path / "app" / target)
    return tmp_path / "app"


def run_namespace_job(address, namespace):
    path = os.pathsep.join([str(Path(find_temporal()).parent), os.environ["PATH"]])
    variables = {"PATH": path, "TEMPORAL_ADDRESS": address, "TEMPORAL_NAMESPACE": namespace}
    command = ["/bin/sh", REPOSITORY_ROOT / "deploy/temporal/namespace.sh"]
    subprocess.run(command, env=os.environ | variables, check=True)


async def test_worker_service_runs_order_on_postgresql_with_health_metrics_traces_and_json_logs(
    compose_config, address, queue, image_directory, tmp_path
):
    service, namespace, port = compose_config["services"]["worker"], queue, find_free_port()
    for _ in range(2):
        await asyncio.to_thread(run_namespace_job, address, namespace)
    client = await sagas.connect(address, namespace=namespace)
    assert await has_search_attributes(client)

    with start_postgres_server() as database_url, run_http_collector() as jaeger:
        local_values = {
            "temporal:7233": address,
            "default": namespace,
            "shop:shop@shop-db:5432/shop": database_url.partition("://")[2],
            "http://jaeger:4318": jaeger.url,
            "0.0.0.0:9464": f"127.0.0.1:{port}",
            "127.0.0.1:9464": f"127.0.0.1:{port}",
        }

        def substitute_local_values(text):
            return re.sub(
                "|".join(map(re.escape, local_values)), lambda match: local_values[match[0]], text
            )

        variables = {
            name: substitute_local_values(value) for name, value in service["environment"].items()
        }
        async with run_worker_process(
            service["command"], variables, tmp_path / "log", image_directory
        ) as worker:
            await worker.wait_until_ready()
            receipt = await place_order.run(client, "o-1", Order(customer="alice", sku="kettle"))
            _, _, *health_check_args = map(substitute_local_values, service["healthcheck"]["test"])
            await asyncio.to_thread(
                subprocess.run, [sys.executable, *health_check_args], check=True
            )

            async def has_all_gauges():
                gauges = {"sagas_in_flight", "sagas_currently_interrupted"}
                return gauges <= set(await scrape_metrics(port))

            await wait_until(has_all_gauges)
            metrics_text, metrics = (
                (await fetch_path(port, "/metrics")).text,
                await scrape_metrics(port),
            )
            assert await worker.terminate_process() == 0

    assert receipt.shipment.tracking == "post-000001"
    assert metrics["sagas_completed_total"] == 1
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=metrics_text, text=True, capture_output=True
    )
    # The SDK's metrics keep the names that Temporal's dashboards use.
    assert [line for line in lint.stderr.splitlines() if not line.startswith("temporal_")] == []
    assert read_alert_metric_names() - set(metrics) == {"sagas_compensations_failed_total"}
    assert jaeger.service_names == {"orders"}
    assert format_span_tree(jaeger.spans)[-1] == "  end place_order completed"
    assert not jaeger.requests_by_signal["metrics"] and not jaeger.requests_by_signal["logs"]
    records = [json.loads(line) for line in worker.log.splitlines()]
    assert {record["level"] for record in records} == {"INFO"}
    assert any(record.get("saga_id") == "o-1" and "trace_id" in record for record in records)


def read_alert_metric_names():
    (group,) = yaml.safe_load((REPOSITORY_ROOT / "deploy/prometheus/alerts.yml").read_text())[
        "groups"
    ]
    return {name for rule in group["rules"] for name in re.findall(r"sagas_\w+", rule["expr"])}
