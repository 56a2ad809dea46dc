"""The report that a short, plain rollback stores in the failure that closes its workflow.

The caller receives that failure anyway, so it need not read the history. A payload codec covers it.
"""

from contextlib import suppress
from dataclasses import dataclass

from pydantic_core import to_json
from temporalio.api.failure.v1 import Failure as FailureProto
from temporalio.client import Client, WorkflowHistoryEventFilterType
from temporalio.converter import DataConverter, WorkflowSerializationContext
from temporalio.exceptions import ApplicationError

from sagas.definitions.errors import NeedsCodec, Unreachable
from sagas.definitions.report import Report
from sagas.definitions.serialization import Json
from sagas.definitions.status import ROLLED_BACK
from sagas.engine import events
from sagas.engine.failures import Failure
from sagas.engine.report_builder import ReportBuilder
from sagas.runtimes.temporal.history.names import ROLLED_BACK_ERROR_TYPE
from sagas.runtimes.temporal.history.payloads import StoredPayloads
from sagas.runtimes.temporal.history.schema import StoredType

# For a larger or a longer saga, reading the history is a small part of the cost.
MAX_EVENT_COUNT = 200
MAX_DURATION_SECONDS = 60
_MAX_BYTES = 24_000
_PLAIN_EVENT_TYPES = {
    events.SagaOpened,
    events.SignalWait,
    events.UpdateHandled,
    events.RollbackStarted,
    events.SagaClosed,
}


@dataclass(slots=True)
class RollbackDetails:
    report: Report
    cause: Failure


ROLLBACK_DETAILS = StoredType(RollbackDetails)


def write_rollback_details(
    saga_id: str, saga_name: str, started_at: float, log: list[events.Event]
) -> Json | None:
    """Return the details of an id's first run, or `None` if its history may differ from `log`."""
    if len(log) > MAX_EVENT_COUNT or log[-1].timestamp - started_at > MAX_DURATION_SECONDS:
        return None
    if not all(map(_is_plain_event, log)):
        return None
    builder = ReportBuilder(saga_id, saga_name, log)
    report, cause = builder.build_report(), builder.state.failure
    if report.status not in ROLLED_BACK or cause is None:
        return None
    report.started_at = events.to_datetime(started_at)
    data = ROLLBACK_DETAILS.serialize(RollbackDetails(report, cause))
    return data if len(data) <= _MAX_BYTES else None


def _is_plain_event(event: events.Event) -> bool:
    """Only the history counts the attempts of an external call, or of one that timed out."""
    if type(event) is events.CallStarted:
        return not (event.is_external or event.child_id)
    if type(event) is events.CallEnded:
        return event.error is None or event.is_definite
    return type(event) in _PLAIN_EVENT_TYPES


def get_rollback_details(error: BaseException | None) -> RollbackDetails | None:
    """Return the details of `error`, the cause of a `WorkflowFailureError`, if it has them."""
    if isinstance(error, ApplicationError) and error.type == ROLLED_BACK_ERROR_TYPE:
        return _parse_details([to_json(detail, fallback=repr) for detail in error.details])
    return None


async def fetch_rollback_details(client: Client, saga_id: str) -> RollbackDetails | None:
    """Return the details in the close event of the latest run of `saga_id`, if it has them."""
    events = client.get_workflow_handle(saga_id).fetch_history_events(
        event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT
    )
    await events.fetch_next_page()
    for event in events.current_page or ():
        context = WorkflowSerializationContext(client.namespace, saga_id)
        failure = event.workflow_execution_failed_event_attributes.failure
        return await decode_rollback_details(client.data_converter.with_context(context), failure)
    return None


async def decode_rollback_details(
    converter: DataConverter, failure: FailureProto
) -> RollbackDetails | None:
    """Return the details of the `failure` in a WorkflowExecutionFailed event, if it has them."""
    info = failure.application_failure_info
    if info.type == ROLLED_BACK_ERROR_TYPE:
        with suppress(NeedsCodec, Unreachable):
            payloads = StoredPayloads(converter, info.details.payloads)
            return _parse_details(await payloads.decode_json())
    return None


def _parse_details(values: list[Json]) -> RollbackDetails | None:
    # A child saga has other details, and so may a workflow of the application.
    with suppress(ValueError):
        return ROLLBACK_DETAILS.deserialize(values[0]) if values else None
    return None


def copy_times(source: Report, target: Report) -> None:
    """Give `target`, from the history, the times of the report that the caller has received.

    The workflow's clock is the start of its task, which follows an activity's end in the history.
    """
    target.started_at, target.closed_at = source.started_at, source.closed_at
    source_steps = {step.call: step for step in source.steps}
    for step in target.steps:
        if other := source_steps.get(step.call):
            step.finished_at, step.undo_finished_at = other.finished_at, other.undo_finished_at
            step.started_at, step.undo_started_at = other.started_at, other.undo_started_at
