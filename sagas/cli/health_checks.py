"""The read-only checks that `sagas doctor` runs."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client
from temporalio.service import RPCError

from sagas.cli.causes import CauseReader
from sagas.cli.connection import ConnectionOptions
from sagas.cli.formatting import format_count, format_duration
from sagas.cli.pollers import ACTIVITY_QUEUE, WORKFLOW_QUEUE, format_no_pollers, list_pollers
from sagas.cli.retention import build_retention_warning, fetch_retention
from sagas.client.find import Listed, find
from sagas.definitions.errors import Unreachable
from sagas.definitions.saga_options import DEFAULT_TASK_QUEUE
from sagas.runtimes.temporal.history.search_attributes import (
    SAGA_ATTRIBUTE,
    STATUS_ATTRIBUTE,
    format_registration_command,
    has_search_attributes,
)
from sagas.runtimes.temporal.throttling import retry_throttled

_MAX_SAMPLED_SAGAS = 1_000


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. The field names are the keys of the `--json` output."""

    name: str
    outcome: Literal["ok", "warning", "failed"]
    detail: str


async def run_checks(
    connection: ConnectionOptions, task_queues: list[str]
) -> AsyncIterator[CheckResult]:
    """Yield the result of each check. If `task_queues` is empty, check the task queues in use."""
    try:
        client = await connection.connect_client()
    except Unreachable as error:
        if server_result := await _check_server(connection):
            yield server_result
        yield CheckResult("namespace" if server_result else "server", "failed", str(error))
        return
    yield await _check_server(connection) or CheckResult(
        "server", "failed", "the server has stopped responding"
    )
    yield await _check_namespace(client)
    can_list = await has_search_attributes(client)
    command = format_registration_command(client)
    yield CheckResult(
        "search attributes",
        "ok" if can_list else "failed",
        f"{SAGA_ATTRIBUTE.name} and {STATUS_ATTRIBUTE.name} exist"
        if can_list
        else f"sagas cannot be listed; start a worker, or run: {command}",
    )
    if not task_queues and can_list:
        task_queues = await _find_task_queues_in_use(client)
    for task_queue in task_queues or [DEFAULT_TASK_QUEUE]:
        yield await _check_pollers(client, task_queue)
    if can_list:
        sagas = [saga async for saga in find(client, needs_person=True)]
        yield _check_sagas(sagas)
        if warning := await build_retention_warning(CauseReader(client), sagas):
            yield CheckResult("retention", "warning", warning)


async def _check_server(connection: ConnectionOptions) -> CheckResult | None:
    """Return a result with the server's version, or None if the server does not respond."""
    try:
        client = await connection.connect_client(lazy=True)
        system_info = await retry_throttled(
            lambda: client.workflow_service.get_system_info(GetSystemInfoRequest())
        )
    except Unreachable, RPCError, RuntimeError:
        return None
    address = client.service_client.config.target_host
    return CheckResult("server", "ok", f"Temporal {system_info.server_version} at {address}")


async def _check_namespace(client: Client) -> CheckResult:
    try:
        retention = format_duration((await fetch_retention(client)).total_seconds())
    except RPCError as error:
        detail = f"DescribeNamespace failed for {client.namespace}: {error}"
        return CheckResult("namespace", "warning", detail)
    detail = f"{client.namespace} retains closed sagas for {retention}"
    return CheckResult("namespace", "ok", detail)


async def _find_task_queues_in_use(client: Client) -> list[str]:
    """Return the task queues of the open sagas or, if none is open, of the last one to close."""
    task_queues: dict[str, None] = {}
    saga_count = 0
    async for saga in find(client):
        saga_count += 1
        if saga_count > _MAX_SAMPLED_SAGAS or (task_queues and not saga.status.is_open):
            break
        task_queues[saga.task_queue] = None
    return list(task_queues)


async def _check_pollers(client: Client, task_queue: str) -> CheckResult:
    saga_pollers = await list_pollers(client, task_queue, WORKFLOW_QUEUE)
    step_pollers = await list_pollers(client, task_queue, ACTIVITY_QUEUE)
    if saga_pollers is None or step_pollers is None:
        detail = f"the credentials lack permission to describe task queue {task_queue!r}"
        return CheckResult("pollers", "warning", detail)
    if not saga_pollers and not step_pollers:
        detail = f"{format_no_pollers(task_queue)}; run `sagas worker MODULE`"
        return CheckResult("pollers", "failed", detail)
    detail = (
        f"task queue {task_queue!r} has {format_count(len(saga_pollers), 'worker')} for sagas "
        f"and {len(step_pollers)} for steps"
    )
    return CheckResult("pollers", "ok" if saga_pollers else "warning", detail)


def _check_sagas(sagas: list[Listed]) -> CheckResult:
    """Return a warning if `sagas`, those that need an operator, is not empty."""
    if sagas:
        detail = "at least one saga needs an operator; run `sagas list --needs-person`"
        return CheckResult("sagas", "warning", detail)
    return CheckResult("sagas", "ok", "no saga needs an operator")
