"""Starts a saga on Temporal, idempotently."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.common import SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from sagas.client.start_validation import check_same_input, check_same_saga, validate_start
from sagas.definitions.errors import InvalidValue
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.serialization import Json
from sagas.engine.saga_run import hash_arguments
from sagas.runtimes.temporal.context_propagation import get_context_client
from sagas.runtimes.temporal.history.composition import read_continued_input
from sagas.runtimes.temporal.history.names import FORMAT_MEMO_KEY
from sagas.runtimes.temporal.history.payloads import StoredPayloads, wrap_json
from sagas.runtimes.temporal.history.reader import get_workflow_converter
from sagas.runtimes.temporal.history.schema import FORMAT_VERSION
from sagas.runtimes.temporal.history.search_attributes import (
    SAGA_ATTRIBUTE,
    STATUS_ATTRIBUTE,
    ensure_search_attributes,
)
from sagas.runtimes.temporal.payload_sizes import measure_stored_size
from sagas.runtimes.temporal.throttling import get_retrying_client
from sagas.runtimes.temporal.ui.summaries import get_workflow_display_options
from sagas.runtimes.temporal.workflow.overrides import build_overrides_memo
from sagas.worker.eager_start import can_start_eagerly

_FORMAT_MEMO = {FORMAT_MEMO_KEY: wrap_json(b"%d" % FORMAT_VERSION)}
"""Tells the worker which format the caller can read."""


async def start_saga(
    client: Client, saga: SagaDefinition[..., Any], saga_id: str, args: Sequence[Json]
) -> bool:
    """Start `saga`, or return False if `saga_id` was already started with the same `args`."""
    validate_start(saga, saga_id, args, await measure_stored_size(client.data_converter, args))
    client = get_context_client(get_retrying_client(client))
    options = build_start_options(saga)
    options["memo"] = _FORMAT_MEMO | (options["memo"] or {})
    is_eager = "start_delay" not in options and can_start_eagerly(client, options["task_queue"])
    try:
        await start_listed_workflow(
            client,
            saga.name,
            saga.name,
            args=list(map(wrap_json, args)),
            id=saga_id,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            # A worker that shares this client receives the first task in the server's response.
            request_eager_start=is_eager,
            **options,
        )
    except WorkflowAlreadyStartedError:
        pass
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT or not saga.request_options:
            raise
        raise InvalidValue(
            f"saga {saga.name}: Temporal refused the start request: {error.message}; "
            f"check {', '.join(saga.request_options)} in .options(...)"
        ) from None
    else:
        return True
    await _check_existing_workflow(client, saga, saga_id, args)
    return False


def build_start_options(saga: SagaDefinition[..., Any]) -> dict[str, Any]:
    """Return the keyword arguments of `Client.start_workflow` that the options of `saga` set."""
    options = {
        "task_queue": saga.settings.task_queue,
        "search_attributes": TypedSearchAttributes.empty,
        **get_workflow_display_options(saga),
        **saga.request_options,
    }
    memo = options.get("memo", {}) | (build_overrides_memo(saga) or {})
    options["memo"] = memo or None
    if delay := options.pop("start_delay", None):
        options["start_delay"] = timedelta(seconds=delay)
    return options


async def start_listed_workflow(
    client: Client, saga_name: str, workflow_type: str, **options: Any
) -> None:
    """Start a workflow with the search attributes, or without if they cannot be registered."""
    # The empty status makes the server verify that both attributes exist.
    pairs: list[SearchAttributePair[Any]] = [
        SearchAttributePair(SAGA_ATTRIBUTE, saga_name),
        SearchAttributePair(STATUS_ATTRIBUTE, None),
    ]
    custom_attributes = options.pop("search_attributes", ())
    attributes = TypedSearchAttributes([*custom_attributes, *pairs])
    try:
        await client.start_workflow(workflow_type, search_attributes=attributes, **options)
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT or "attribute" not in error.message:
            raise
        registered = attributes if await ensure_search_attributes(client) else custom_attributes
        await client.start_workflow(workflow_type, search_attributes=registered, **options)


async def _check_existing_workflow(
    client: Client, saga: SagaDefinition[..., Any], saga_id: str, args: Sequence[Json]
) -> None:
    started = await _fetch_started_attributes(client, saga_id, None)
    converter = get_workflow_converter(client, saga_id)
    existing_args = await StoredPayloads(converter, started.input.payloads).decode_json()
    # The first run's history may have expired, so a continued run has its input or a hash of it.
    _, state = read_continued_input(existing_args, started.continued_execution_run_id)
    if state and state.digest == hash_arguments(args):
        existing_args = list(args)
    elif state and state.args is not None:
        existing_args = [arg.encode() for arg in state.args]
    elif started.continued_execution_run_id:
        started = await _fetch_started_attributes(client, saga_id, started.first_execution_run_id)
        existing_args = await StoredPayloads(converter, started.input.payloads).decode_json()
    check_same_saga(saga, saga_id, started.workflow_type.name)
    check_same_input(saga, saga_id, args, existing_args)


async def _fetch_started_attributes(client: Client, workflow_id: str, run_id: str | None) -> Any:
    handle = client.get_workflow_handle(workflow_id, run_id=run_id)
    first_event = await anext(handle.fetch_history_events(page_size=1))
    return first_event.workflow_execution_started_event_attributes
