"""Count the billed Actions and the RPCs of one saga, from the server's own metrics."""

import asyncio
import re
import uuid
from collections import Counter
from dataclasses import dataclass
from urllib.request import ProxyHandler, build_opener

from benchmarks.implementations import RunSaga, hand_written, library
from benchmarks.tables import print_table
from benchmarks.workloads import Job
from sagas.client.dev_server import find_free_port, start_dev_server

JOBS = {
    "Five steps": Job(),
    "Rejection at step 5": Job(reject_index=4),
    "Five steps of 5 s": Job(step_seconds=5),
}
IMPLEMENTATIONS = {
    "Hand-written": (hand_written, "regular"),
    "sagas": (library, "regular"),
    "sagas, local": (library, "local"),
}
_SAMPLE = re.compile(r"^(action|service_requests)\{(.*)\} (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_CALLER_OPERATION = re.compile(r"(Start|Describe)WorkflowExecution|.*WorkflowExecutionHistory")
_WORKER_OPERATION = re.compile(r"Respond.*|RecordActivityTaskHeartbeat.*")


@dataclass
class Usage:
    """The server's counters for one namespace."""

    actions: Counter[str]
    """By action type."""
    requests: Counter[str]
    """By operation."""

    def __sub__(self, earlier: Usage) -> Usage:
        return Usage(self.actions - earlier.actions, self.requests - earlier.requests)

    def count_requests(self, operation: re.Pattern[str]) -> int:
        return sum(count for name, count in self.requests.items() if operation.fullmatch(name))


async def fetch_usage(metrics_port: int, namespace: str = "default") -> Usage:
    """Read the counters of the local server. It publishes them about once a second."""

    def read_metrics() -> str:
        opener = build_opener(ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{metrics_port}/metrics") as response:
            return str(response.read().decode())

    usage, namespace = Usage(Counter(), Counter()), re.sub(r"\W", "_", namespace)
    for metric, label_text, value in _SAMPLE.findall(await asyncio.to_thread(read_metrics)):
        labels = dict(_LABEL.findall(label_text))
        if (labels.get("namespace"), labels.get("service_name")) != (namespace, "frontend"):
            continue
        if metric == "action":
            usage.actions[labels["action_type"]] += int(float(value))
        else:
            usage.requests[labels["operation"]] += int(float(value))
    return usage


async def benchmark_cost() -> None:
    metrics_port, rows = find_free_port(), {}
    async with await start_dev_server(metrics_port=metrics_port) as server:
        address = server.client.service_client.config.target_host
        for label, (module, variant) in IMPLEMENTATIONS.items():
            async with module.start_worker(address, variant) as run_saga:
                await run_saga(str(uuid.uuid4()), Job(reject_index=1))  # Warm-up.
                for title, job in JOBS.items():
                    if not (job.step_seconds and variant == "local"):
                        rows[title, label] = await _measure_saga(run_saga, job, metrics_port)
    headers = ["Workload", "Implementation", "Actions", "Caller RPCs", "Worker RPCs"]
    keys = sorted(rows, key=lambda key: list(JOBS).index(key[0]))
    print_table("Actions and RPCs per saga", headers, [[*key, *rows[key]] for key in keys])


async def _measure_saga(run_saga: RunSaga, job: Job, metrics_port: int) -> list[str]:
    await asyncio.sleep(1.5)
    initial_usage = await fetch_usage(metrics_port)
    await run_saga(str(uuid.uuid4()), job)
    await asyncio.sleep(1.5)
    usage = await fetch_usage(metrics_port) - initial_usage
    request_counts = map(usage.count_requests, (_CALLER_OPERATION, _WORKER_OPERATION))
    return [str(count) for count in (usage.actions.total(), *request_counts)]
