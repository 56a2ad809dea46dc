"""The two search attributes by which sagas are listed."""

import asyncio
import shlex
from contextlib import suppress

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import (
    AddSearchAttributesRequest,
    ListSearchAttributesRequest,
)
from temporalio.api.workflowservice.v1 import CountWorkflowExecutionsRequest
from temporalio.client import Client
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode

from sagas.definitions.status import Status
from sagas.runtimes.temporal.cloud import is_cloud_client
from sagas.runtimes.temporal.throttling import get_retrying_client, is_transient

SAGA_ATTRIBUTE = SearchAttributeKey.for_keyword("Saga")
"""The saga's name. The start request sets it, so it costs no history event."""
STATUS_ATTRIBUTE = SearchAttributeKey.for_keyword("SagaStatus")
"""The saga's status. It is unset while a saga has only been `RUNNING` or `COMPLETED`."""
OVERDUE_VALUES = {Status.RUNNING: "RUNNING_OVERDUE", Status.COMPENSATING: "COMPENSATING_OVERDUE"}
"""The values of `STATUS_ATTRIBUTE` while a call is overdue. A third attribute would have to be
registered by the namespace's administrator."""

_NAMES = (SAGA_ATTRIBUTE.name, STATUS_ATTRIBUTE.name)
_KEYWORD = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD
# A server's namespace cache shows a new attribute only after its next refresh.
_PROPAGATION_DELAYS = (0, 0.5, 1, 2, 4, 8)


def format_registration_command(client: Client) -> str:
    """Return the shell command that adds both attributes to the namespace of `client`."""
    if is_cloud_client(client):
        command, option = "tcld namespace search-attributes add", "--search-attribute {}=Keyword"
    else:
        command, option = "temporal operator search-attribute create", "--name {} --type Keyword"
    options = " ".join(map(option.format, _NAMES))
    return f"{command} --namespace {shlex.quote(client.namespace)} {options}"


async def has_search_attributes(client: Client) -> bool:
    """Return whether the client can use both attributes. Raise `RPCError` if that is unknown."""
    client = get_retrying_client(client)
    with suppress(RPCError):
        return await _query_attributes(client, retry=False)
    # This does not depend on the visibility store, but needs operator permissions.
    with suppress(RPCError):
        request = ListSearchAttributesRequest(namespace=client.namespace)
        types = (await client.operator_service.list_search_attributes(request)).custom_attributes
        return all(types.get(name) == _KEYWORD for name in _NAMES)
    try:
        return await _query_attributes(client, retry=True)
    except RPCError as error:
        if error.status is not RPCStatusCode.PERMISSION_DENIED:
            raise
        return False


async def ensure_search_attributes(client: Client) -> bool:
    """Register missing attributes if the client may. Return as `has_search_attributes` does."""
    if await has_search_attributes(client):
        return True
    if not is_cloud_client(client) and all([await _add_attribute(client, n) for n in _NAMES]):
        for delay in _PROPAGATION_DELAYS:
            await asyncio.sleep(delay)
            if await has_search_attributes(client):
                return True
    return False


async def _query_attributes(client: Client, *, retry: bool) -> bool:
    query = " AND ".join(f"{name} = ''" for name in _NAMES)
    request = CountWorkflowExecutionsRequest(namespace=client.namespace, query=query)
    try:
        await client.workflow_service.count_workflow_executions(request, retry=retry)
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT:
            raise
        return False
    return True


async def _add_attribute(client: Client, name: str) -> bool:
    """Return False if the server refuses to register `name`."""
    request = AddSearchAttributesRequest(
        namespace=client.namespace, search_attributes={name: _KEYWORD}
    )
    try:
        await get_retrying_client(client).operator_service.add_search_attributes(
            request, retry=True
        )
    except RPCError as error:
        if is_transient(error):
            raise
        return error.status is RPCStatusCode.ALREADY_EXISTS
    return True
