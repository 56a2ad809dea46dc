"""Detects the closed sagas that retention will soon delete with their pending compensations."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from sagas.cli.causes import CauseReader
from sagas.cli.formatting import format_count, format_duration
from sagas.client.find import Listed

_MIN_WARNING_PERIOD = timedelta(days=1)
_WARNING_FRACTION = 0.25


async def fetch_retention(client: Client) -> timedelta:
    """Return how long the namespace keeps a closed workflow, or raise `RPCError`."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    response = await client.workflow_service.describe_namespace(request, retry=True)
    return response.config.workflow_execution_retention_ttl.ToTimedelta()


async def build_retention_warning(reader: CauseReader, sagas: Iterable[Listed]) -> str | None:
    """Return a warning if any of `sagas` has pending compensations and will soon be deleted.

    That is within a day, or within the last quarter of the retention period if that is longer.
    """
    closed = [saga for saga in sagas if saga.closed_at and saga.needs_person]
    deletion_bases = [
        (cause.interrupted_at or saga.closed_at or saga.started_at, saga.id)
        for saga, cause in zip(closed, await reader.read_causes(closed), strict=True)
        if cause.may_have_pending_compensations
    ]
    if not deletion_bases:
        return None
    try:
        retention = await fetch_retention(reader.client)
    except RPCError as error:
        return (
            "retention will delete the closed sagas with pending compensations at an unknown "
            f"time, because DescribeNamespace failed with {error.status.name}"
        )
    now, warning_period = datetime.now(UTC), max(_MIN_WARNING_PERIOD, retention * _WARNING_FRACTION)
    expiring = [
        (remaining, saga_id)
        for closed_at, saga_id in deletion_bases
        if (remaining := closed_at + retention - now) <= warning_period
    ]
    if not expiring or not retention:
        return None
    remaining, saga_id = min(expiring)
    return (
        f"retention is about to delete {format_count(len(expiring), 'saga')} with pending "
        f"compensations, starting with {saga_id!r} in {format_duration(remaining.total_seconds())}"
        "; recover or resume each first, or increase the namespace's retention"
    )
