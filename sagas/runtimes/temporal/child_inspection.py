"""The internal activities that read the state of a related workflow."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from pydantic_core import from_json
from temporalio import activity
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import RawValue
from temporalio.service import RPCError

from sagas.definitions.errors import NotFound, Unreachable
from sagas.definitions.saga_ids import get_recovery_id
from sagas.definitions.status import ROLLED_BACK, Status
from sagas.engine import dispatcher
from sagas.engine.events import IncidentOpened, SavedStack
from sagas.engine.failures import Failure
from sagas.engine.runtime import ChildState
from sagas.engine.saga_run import hash_arguments
from sagas.runtimes.temporal.history import names
from sagas.runtimes.temporal.history.composition import CHILD_QUERY, ChildQuery, write_child_state
from sagas.runtimes.temporal.history.lookup import fetch_latest_snapshot
from sagas.runtimes.temporal.history.payloads import extract_json, wrap_json
from sagas.runtimes.temporal.history.read_errors import describe_read_error
from sagas.runtimes.temporal.history.reader import RunHistory, fetch_run_history
from sagas.runtimes.temporal.history.recoveries import find_unfinished_recovery
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.snapshot import (
    SagaSnapshot,
    build_snapshot,
    read_recovery_input,
)
from sagas.runtimes.temporal.history.visibility import get_listed_status
from sagas.runtimes.temporal.throttling import get_retrying_client, is_transient

_MAX_COMPARED_INPUT_BYTES = 200_000


@activity.defn(name=names.CHECK_OWNER_ACTIVITY)
async def is_page_needed(owner_ids: RawValue) -> bool:
    """Return whether the page's saga or its outermost ancestor is open or needs an operator."""
    client, saga_ids = get_retrying_client(activity.client()), from_json(extract_json(owner_ids))
    return any([await _is_unfinished(client, saga_id) for saga_id in set(saga_ids)])


async def _is_unfinished(client: Client, saga_id: str) -> bool:
    owner = await describe_workflow(client, saga_id)
    if owner is None:
        return await find_unfinished_recovery(client, saga_id) is not None
    if owner.status is WorkflowExecutionStatus.CONTINUED_AS_NEW:
        return True
    recovery = await describe_workflow(client, get_recovery_id(saga_id, owner.run_id))
    status = get_listed_status(recovery or owner)
    return status.is_open or status.needs_person


@activity.defn(name=names.INSPECT_CHILD_ACTIVITY)
async def inspect_child(query_data: RawValue) -> RawValue:
    """Return the `ChildState` that the `ChildQuery` selects, and cancel the child if requested."""
    client, query = (
        get_retrying_client(activity.client()),
        CHILD_QUERY.deserialize(extract_json(query_data)),
    )
    try:
        state = await (_fetch_saga_state if query.key else _fetch_workflow_state)(client, query)
    except NotFound:
        state = ChildState(None)
    except Exception as error:
        if isinstance(error, Unreachable) or (isinstance(error, RPCError) and is_transient(error)):
            # The child may be running, so the parent must poll again.
            return wrap_json(write_child_state(ChildState(Status.RUNNING, key=query.key or "")))
        cause = Failure("Unreadable", describe_read_error(error))
        state = ChildState(Status.FAILED, cause=cause, key=query.key or "")
    is_own = query.key in (None, state.key)
    if query.should_cancel and is_own and state.status and state.status.is_open:
        with suppress(RPCError):  # It has closed, or the next inspection repeats the request.
            await client.get_workflow_handle(query.workflow_id).cancel()
    return wrap_json(write_child_state(state))


async def _fetch_saga_state(client: Client, query: ChildQuery) -> ChildState:
    snapshot = await fetch_latest_snapshot(client, query.workflow_id)
    run, report = snapshot.histories[0], snapshot.report
    state = ChildState(report.status, cause=snapshot.cause, parent_id=run.parent_id)
    state.incident = _get_first_incident(snapshot)
    state.key = run.parent_call.key if run.parent_call else ""
    if query.saga_name and state.key != query.key:
        state.is_superseded = report.status in ROLLED_BACK and await _has_earlier_parent(
            client, run
        )
        args, continued = await run.decode_first_args(), run.continued_state
        digest = continued.digest if continued else hash_arguments(args or ())
        state.saga_name = run.workflow_type
        if digest != query.digest:
            is_comparable = args is not None and sum(map(len, args)) <= _MAX_COMPARED_INPUT_BYTES
            state.args = [arg.decode() for arg in args or () if is_comparable]
            state.saga_name = run.workflow_type if is_comparable else ""  # It then conflicts.
    if report.status is Status.COMPLETED:
        result, state.saved_stack = await run.decode_result()
        # Only a step needs the result. A compensation has no `saga_name`.
        state.result = result.decode() if query.saga_name else None
    is_final = (report.pivoted or report.undecided) and not snapshot.has_completed
    is_recoverable = report.status is Status.INTERRUPTED and not (is_final or report.acknowledged)
    if state.saved_stack is None and (is_recoverable or report.status is Status.COMPLETED):
        state.saved_stack = SavedStack(run.workflow_type, run.workflow_id, run.run_id)
    return state


async def _has_earlier_parent(client: Client, run: RunHistory) -> bool:
    """Return whether the parent of `run` has the current workflow's id, but another run chain."""
    info = activity.info()
    if run.parent_id != info.workflow_id:
        return False
    child = await describe_workflow(client, run.workflow_id, run.run_id)
    current = await describe_workflow(client, run.parent_id, info.workflow_run_id or "")
    if not (child and child.parent_run_id and current):
        return False
    parent = await describe_workflow(client, run.parent_id, child.parent_run_id)
    if parent is None:  # Retention has deleted it.
        return current.raw_info.first_run_id == current.run_id
    return parent.raw_info.first_run_id != current.raw_info.first_run_id


def _find_stall(description: WorkflowExecutionDescription) -> Failure | None:
    """Return why the open workflow of `description` cannot complete its workflow task."""
    task, subject = description.raw_description.pending_workflow_task, repr(description.id)
    if task.attempt > 1:
        return Failure("Stalled", f"the workflow task of workflow {subject} keeps failing")
    waited = datetime.now(UTC) - task.scheduled_time.ToDatetime(UTC)
    is_waiting = task.attempt == 1 and not task.HasField("started_time")
    if is_waiting and waited.total_seconds() > dispatcher.OVERDUE_SECONDS / 3:
        queue = description.task_queue
        return Failure("Stalled", f"workflow {subject} has no worker on task queue {queue!r}")
    return None


async def _fetch_workflow_state(client: Client, query: ChildQuery) -> ChildState:
    description = await describe_workflow(client, query.workflow_id)
    if description is None:
        return ChildState(None)
    if get_listed_status(description) is Status.STUCK:
        run = await fetch_run_history(client, description.id, description.run_id)
        return ChildState(Status.RUNNING, incident=_get_first_incident(build_snapshot([run])))
    if (
        description.close_time is None
        or description.status is WorkflowExecutionStatus.CONTINUED_AS_NEW
    ):
        return ChildState(Status.RUNNING, cause=_find_stall(description))
    run = await fetch_run_history(client, description.id, description.run_id)
    if run.result:
        run.result.is_external = True
        return ChildState(Status.COMPLETED, (await run.decode_result())[0].decode())
    is_failed = description.status is WorkflowExecutionStatus.FAILED
    state = ChildState(Status.FAILED if is_failed else Status.INTERRUPTED, cause=run.close_failure)
    if run.workflow_type == names.RECOVERY_WORKFLOW:
        state.earlier_run_ids = [*(await read_recovery_input(run)).earlier_run_ids, run.run_id]
    return state


def _get_first_incident(snapshot: SagaSnapshot) -> IncidentOpened | None:
    open_ids = [incident.id for incident in snapshot.report.incidents[:1]]
    for event in reversed(snapshot.latest.events):
        if isinstance(event, IncidentOpened) and event.incident_id in open_ids:
            return replace(event, child_id=event.child_id or snapshot.latest.workflow_id)
    return None
