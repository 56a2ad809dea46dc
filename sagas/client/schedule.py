"""Creates a Temporal Schedule that starts a saga."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleHandle,
    ScheduleIntervalSpec,
    ScheduleSpec,
)
from temporalio.common import SearchAttributePair
from temporalio.service import RPCError, RPCStatusCode

from sagas.client.start import build_start_options
from sagas.client.start_validation import validate_start
from sagas.definitions.durations import Duration, validate_duration_argument
from sagas.definitions.errors import Conflict, InvalidValue, UsageError
from sagas.definitions.saga import SagaDefinition
from sagas.definitions.saga_ids import MAX_ID_BYTES
from sagas.definitions.serialization import Json
from sagas.runtimes.temporal.context_propagation import add_context
from sagas.runtimes.temporal.history.payloads import wrap_json
from sagas.runtimes.temporal.history.search_attributes import (
    SAGA_ATTRIBUTE,
    ensure_search_attributes,
)
from sagas.runtimes.temporal.payload_sizes import measure_stored_size
from sagas.runtimes.temporal.throttling import get_retrying_client

# Temporal appends the scheduled time to the workflow id of each run.
_MAX_SCHEDULE_ID_BYTES = MAX_ID_BYTES - len("-2000-01-01T00:00:00Z")


async def create_saga_schedule(
    client: Client,
    saga: SagaDefinition[..., Any],
    schedule_id: str,
    args: Sequence[Json],
    cron: str | None,
    every: Duration | None,
) -> ScheduleHandle:
    """Validate the request, and create the schedule. `Saga.create_schedule` lists the errors."""
    spec = _build_spec(cron, every)
    is_text = isinstance(schedule_id, str) and schedule_id.strip()
    if not is_text or len(schedule_id.encode()) > _MAX_SCHEDULE_ID_BYTES:
        raise InvalidValue(
            f"create_schedule: id={schedule_id!r:.80} must be a string of 1 to "
            f"{_MAX_SCHEDULE_ID_BYTES} bytes"
        )
    validate_start(saga, schedule_id, args, await measure_stored_size(client.data_converter, args))
    options = build_start_options(saga)
    if delay := options.pop("start_delay", None):
        raise UsageError(
            f"create_schedule: start_delay={delay} does not apply to a schedule; "
            "remove it from .options(...), and put the start time in cron"
        )
    attributes = options.pop("search_attributes")
    if await ensure_search_attributes(client):
        attributes = attributes.updated(SearchAttributePair(SAGA_ATTRIBUTE, saga.name))
    action = ScheduleActionStartWorkflow(
        saga.name,
        args=list(map(wrap_json, args)),
        id=schedule_id,
        typed_search_attributes=attributes,
        **options,
    )
    add_context(action, has_codec=client.data_converter.payload_codec is not None)
    try:
        return await get_retrying_client(client).create_schedule(
            schedule_id, Schedule(action, spec)
        )
    except ScheduleAlreadyRunningError:
        raise Conflict(
            f"schedule {schedule_id!r} already exists; use a new id, or update or delete it "
            f"through client.get_schedule_handle({schedule_id!r})"
        ) from None
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT:
            raise
        timing = f"every={every!r}" if cron is None else f"cron={cron!r}"
        raise InvalidValue(
            f"create_schedule: Temporal refused the schedule with {timing}: {error.message}"
        ) from None


def _build_spec(cron: str | None, every: Duration | None) -> ScheduleSpec:
    if (cron is None) == (every is None):
        raise InvalidValue(
            f"create_schedule: got cron={cron!r} and every={every!r}; pass exactly one of them"
        )
    if every is None:
        if not isinstance(cron, str) or not cron.strip():
            raise InvalidValue(f'create_schedule: cron={cron!r} must be a string like "0 2 * * *"')
        return ScheduleSpec(cron_expressions=[cron])
    seconds = validate_duration_argument(every, "create_schedule: every")
    if not seconds or seconds % 1:
        raise InvalidValue(
            f"create_schedule: every={every!r} must be a whole number of seconds, at least 1"
        )
    return ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=seconds))])
