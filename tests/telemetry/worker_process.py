"""Runs the `sagas` command in a subprocess, and queries its HTTP endpoints."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.backends import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]

_EXCLUDED_VARIABLE_PREFIXES = ("OTEL_", "SAGAS_", "TEMPORAL_")


class WorkerProcess:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path

    @property
    def log(self):
        return self._log_path.read_text()

    async def wait_until_ready(self):
        await wait_until(lambda: "worker is ready" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    async def terminate_process(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return await asyncio.to_thread(self.process.wait, 60)


@asynccontextmanager
async def run_worker_process(command, environment, log_path, cwd=REPOSITORY_ROOT, stdout_path=None):
    inherited_environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)
    }
    program = Path(sys.executable).with_name(command[0])
    with (
        log_path.open("w") as log_file,
        stdout_path.open("w") if stdout_path else nullcontext(log_file) as stdout_file,
    ):
        process = subprocess.Popen(
            [program, *command[1:]],
            env=inherited_environment | environment,
            cwd=cwd,
            stdout=stdout_file,
            stderr=log_file,
        )
        try:
            yield WorkerProcess(process, log_path)
        finally:
            process.kill()
            process.wait()


async def fetch_path(port, path):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http_client:
        return await http_client.get(f"http://127.0.0.1:{port}{path}")


async def scrape_metrics(port):
    families = text_string_to_metric_families((await fetch_path(port, "/metrics")).text)
    return {sample.name: sample.value for family in families for sample in family.samples}
