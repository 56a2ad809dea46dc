"""What a worker process writes to stdout and stderr, including the SDK's and its core's records."""

import asyncio
import json
import logging
import subprocess
import sys
import uuid
from importlib import import_module

import pytest

from sagas.client.dev_server import find_free_port
from sagas.telemetry.redaction import REDACTED_MESSAGE
from sagas.telemetry.sdk_logs import SDK_LOGGER_NAMES
from tests.support.backends import wait_for_report, wait_until
from tests.telemetry import leaking_sagas
from tests.telemetry.collector import parse_attributes, run_http_collector
from tests.telemetry.worker_process import run_worker_process, scrape_metrics

CARD = "4111-1111"
CORE_MESSAGE = "Failing workflow task"

PYTHON_WORKER = """
import asyncio, sagas
from tests.telemetry import leaking_sagas
async def main():
    await sagas.Worker(await sagas.connect(), leaking_sagas).run()
asyncio.run(main())
"""


def parse_json_lines(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


@pytest.fixture
def environment(address, queue):
    return {"TEMPORAL_ADDRESS": address, "TEST_QUEUE": queue}


@pytest.fixture
def saga_blocker(client, queue):
    async def block_saga(process):
        charge_card = leaking_sagas.charge_card.options(task_queue=queue)
        handle = await charge_card.start(client, f"charge-{uuid.uuid4()}", CARD)
        await wait_for_report(handle, lambda report: CARD in (report.cause or ""))
        await wait_until(lambda: CORE_MESSAGE in process.log)
        await client.get_workflow_handle(handle.id).terminate()

    return block_saga


async def test_json_output_and_exports_have_every_record_and_no_user_value(
    environment, saga_blocker, tmp_path
):
    port = find_free_port()
    command = ["sagas", "worker", leaking_sagas.__name__, "--log-format", "json"]
    with run_http_collector() as collector:
        environment |= {
            "SAGAS_HTTP": str(port),
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }
        async with run_worker_process(
            command, environment, tmp_path / "stderr", stdout_path=tmp_path / "stdout"
        ) as process:
            await process.wait_until_ready()
            await saga_blocker(process)
            samples = await scrape_metrics(port)
            await wait_until(lambda: any(CORE_MESSAGE in str(log.body) for log in collector.logs))
            assert await process.terminate_process() == 0

    assert (tmp_path / "stdout").read_text() == ""
    assert CARD not in f"{process.log} {collector.requests_by_signal}"
    messages = "\n".join(record["message"] for record in parse_json_lines(process.log))
    for expected in (
        f"UserWarning: {REDACTED_MESSAGE}",
        "UserWarning: a literal warning",
        "uncaught exception in a thread",
        "unraisable exception",
        "Exception in callback",
        "Task exception was never retrieved (parse_in_background at",
        "failed with TypeError",
        "Completing activity as failed",
        "Failed activation",
        f"{CORE_MESSAGE} run_id=",
    ):
        assert expected in messages
    assert "sagas_started_total" in samples
    assert samples["temporal_request_total"] >= 1
    (attributes,) = [
        parse_attributes(log.attributes)
        for log in collector.logs
        if log.body.string_value == "uncaught exception in a thread"
    ]
    assert attributes["exception.type"] == "ValueError"
    assert attributes["exception.message"] == REDACTED_MESSAGE
    assert attributes["exception.stacktrace"].startswith("Traceback")


async def test_text_output_of_child_processes_has_no_user_value(
    environment, saga_blocker, tmp_path
):
    command = ["sagas", "worker", leaking_sagas.__name__, "--processes", "2"]
    async with run_worker_process(command, environment, tmp_path / "log") as process:
        await wait_until(lambda: process.log.count("worker is ready") == 2)
        await saga_blocker(process)
        assert await process.terminate_process() == 0

    assert CARD not in process.log
    assert "\x1b" not in process.log
    assert "return int(card)" in process.log


async def test_worker_started_from_python_redacts_sdk_and_core_records(
    environment, client, queue, tmp_path
):
    async with run_worker_process(
        ["python", "-c", PYTHON_WORKER],
        environment,
        tmp_path / "stderr",
        stdout_path=tmp_path / "stdout",
    ) as process:
        parse_after_pivot = leaking_sagas.parse_after_pivot.options(task_queue=queue)
        handle = await parse_after_pivot.start(client, f"parse-{uuid.uuid4()}", CARD)
        await wait_until(lambda: CORE_MESSAGE in process.log)
        await client.get_workflow_handle(handle.id).terminate()

    assert (tmp_path / "stdout").read_text() == ""
    assert "return int(card)" in process.log
    assert CARD not in process.log


async def test_start_up_error_is_a_json_record():
    command = [sys.executable, "-m", "sagas.cli", "worker", "missing_module", "--log-format=json"]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    (record,) = parse_json_lines(result.stderr)
    assert (result.returncode, result.stdout, record["level"]) == (2, "", "CRITICAL")
    assert "missing_module" in record["message"]


def test_every_logger_of_the_sdk_worker_is_filtered():
    modules = [
        import_module(f"temporalio.worker.{name}")
        for name in ("_activity", "_worker", "_workflow", "_workflow_instance")
    ]
    assert all(isinstance(module.logger, logging.Logger) for module in modules)
    assert {module.logger.name for module in modules} <= set(SDK_LOGGER_NAMES)
