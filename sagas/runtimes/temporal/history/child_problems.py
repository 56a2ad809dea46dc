"""Adds to a saga's report what keeps its children from making progress.

A child that is blocked or has no worker cannot signal its parent, so the reader inspects it.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from temporalio.client import Client

from sagas.definitions.errors import NotFound, Refused
from sagas.definitions.report import StepReport, StepState
from sagas.definitions.saga_ids import get_recovered_saga_id
from sagas.definitions.status import Status
from sagas.runtimes.temporal.history.names import PAGE_WORKFLOW, RECOVERY_WORKFLOW
from sagas.runtimes.temporal.history.runs import describe_workflow
from sagas.runtimes.temporal.history.snapshot import SagaSnapshot, fetch_snapshot
from sagas.runtimes.temporal.history.visibility import is_overdue

UNSTARTED_THRESHOLD = timedelta(seconds=5)
_MAX_INSPECTED_CHILDREN = 20


async def add_child_problems(client: Client, snapshot: SagaSnapshot) -> list[str]:
    """Set the error of each step whose child or descendant has a problem, and return the errors.

    Only the oldest children are inspected, which those with a problem soon are.
    """
    report, inspector, problems = snapshot.report, _Inspector(client), []
    stuck_calls = {incident.call for incident in report.incidents}
    for step in report.steps if report.status.is_open else ():
        if step.call in stuck_calls or not step.child:
            continue
        for workflow_id in _get_workflow_ids(snapshot, step):
            if problem := await inspector.find_problem(workflow_id):
                setattr(step, "error" if step.state is StepState.RUNNING else "undo_error", problem)
                problems.append(problem)
    return problems


def _get_workflow_ids(snapshot: SagaSnapshot, step: StepReport) -> list[str]:
    """Return the workflows that `step` may be waiting for: its child, and that child's recovery."""
    assert step.child
    if step.state is not StepState.UNDOING:
        return [step.child] if step.state is StepState.RUNNING else []
    description = snapshot.description
    return [
        child.workflow_id
        for child in (description.raw_description.pending_children if description else ())
        if child.workflow_type_name == RECOVERY_WORKFLOW
        and get_recovered_saga_id(child.workflow_id) == step.child
    ] or [step.child]


@dataclass
class _Inspector:
    _client: Client
    _remaining_count: int = _MAX_INSPECTED_CHILDREN

    async def find_problem(self, workflow_id: str) -> str | None:
        if self._remaining_count <= 0:
            return None
        self._remaining_count -= 1
        child = await describe_workflow(self._client, workflow_id)
        if child is None or child.close_time:
            return None
        is_recovery = child.workflow_type == RECOVERY_WORKFLOW
        subject = f"child {workflow_id!r}"
        if is_recovery:
            subject = f"the compensation of child {get_recovered_saga_id(workflow_id)!r}"
        task = child.raw_description.pending_workflow_task
        if task.attempt > 1:
            with suppress(NotFound, Refused):  # The child may have another codec.
                report = (await fetch_snapshot(self._client, workflow_id)).report
                if report.status is Status.BLOCKED:
                    return f"{subject} is BLOCKED: {report.cause}"
        if is_overdue(child):
            return f"{subject} is overdue: one of its calls keeps failing"
        is_waiting = task.attempt == 1 and not task.HasField("started_time")
        waited = datetime.now(UTC) - task.scheduled_time.ToDatetime(UTC)
        if is_waiting and waited > UNSTARTED_THRESHOLD:
            return f"{subject} is waiting for a worker on task queue {child.task_queue!r}"
        for descendant in child.raw_description.pending_children:
            if descendant.workflow_type_name != PAGE_WORKFLOW and (
                problem := await self.find_problem(descendant.workflow_id)
            ):
                return problem
        return None
